"""One `Hedger` for the whole program: several threads, and forked children."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import trio

from trio_abandon import Hedger

from ..helpers import PATIENCE, posix_only, run_script, succeed
from .attempts import run_virtual


@pytest.mark.slow
def test_runs_on_several_threads_keep_the_books_whole():
    hedger = Hedger(budget=0.25, burst=1)

    async def calls():
        for number in range(300):
            await hedger.run(partial(trio.sleep, 1 + number * 7 % 10), succeed)
            hedger.pause(0)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            for run in [pool.submit(run_virtual, calls) for _ in range(3)]:
                run.result(PATIENCE)
    finally:
        sys.setswitchinterval(interval)
    stats = hedger.statistics()
    assert (stats.calls, stats.running) == (900, 0)
    assert 0 < stats.wins <= stats.hedges <= 900 * 0.25 + 1


@pytest.mark.slow
@posix_only
def test_a_fork_waits_for_a_thread_that_is_inside_the_hedger():
    done = run_script("""
        import os, signal, threading, trio, warnings
        from trio_abandon import Hedger

        warnings.simplefilter("ignore", DeprecationWarning)  # forking beside a thread
        hedger, inside, forking = Hedger(), threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)

        class Slow(float):
            def __gt__(self, other):  # `pause` compares under its lock
                inside.set()
                return forking.wait()

        threading.Thread(target=hedger.pause, args=[Slow(0)]).start()
        inside.wait()
        if not os.fork():
            signal.alarm(30)
            trio.run(hedger.run, trio.lowlevel.checkpoint)
            os._exit(hedger.statistics().calls)
        print(os.waitstatus_to_exitcode(os.wait()[1]), hedger.statistics().calls)
    """)
    assert (done.stdout, done.stderr) == ("1 0\n", "")
