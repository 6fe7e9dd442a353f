"""A forked child has none of its parent's handlers and listeners."""

import textwrap

from ..helpers import posix_only, run_script

pytestmark = posix_only

PRELUDE = """
import multiprocessing, os, signal, threading, time, warnings
from concurrent.futures import Future
import trio
from trio_abandon import CancelToken, cancel_on_signals

warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
fork, token = multiprocessing.get_context("fork"), CancelToken()

def in_child(fn):
    child = fork.Process(target=fn)
    child.start()
    child.join()
"""


def output(source):
    done = run_script(PRELUDE + textwrap.dedent(source))
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_terminate_ends_a_child_however_soon_it_comes():
    assert output("""
    async def main():
        with cancel_on_signals(token), cancel_on_signals(CancelToken(token)):
            for _ in range(20):
                child = fork.Process(target=time.sleep, args=[20])
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM, child.exitcode
            with fork.Pool(2) as pool:
                print(*pool.map(abs, [-1, -2]), token.cancelled)
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            print(token.cancelled)

    trio.run(main)
    """) == ["1", "2", "False", "True"]


def test_a_signal_that_comes_before_the_childs_hooks_is_not_lost():
    assert output("""
    os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGTERM))
    with cancel_on_signals(token):
        if os.fork() == 0:
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """) == ["-15"]


def test_a_child_keeps_a_later_handler_and_may_leave_the_block():
    assert output("""
    with cancel_on_signals(token, signal.SIGINT, signal.SIGTERM):
        signal.signal(signal.SIGINT, mine := lambda *_: None)
        child = os.fork() == 0
    if child:
        print(signal.getsignal(signal.SIGINT) is mine, flush=True)
        with cancel_on_signals(token):
            signal.raise_signal(signal.SIGTERM)
        print(token.reason.name, flush=True)
        os._exit(0)
    os.wait()
    """) == ["True", "SIGTERM"]


def test_a_child_keeps_the_tree_and_runs_only_its_own_callbacks():
    assert output("""
    request = CancelToken(token)
    for each in (token, request):
        each.on_cancel(lambda: print("parent's"))
    future = token.cancel_future(Future())

    def cancel():
        token.on_cancel(lambda: print("child's"))
        token.cancel("stop")
        print(request.reason, future.cancelled())

    in_child(cancel)
    token.cancel()
    """) == ["child's", "stop", "False", "parent's", "parent's"]


def test_a_child_has_its_own_helpers_for_futures():
    assert output("""
    def cancel_by_signal(count, callback):
        token = CancelToken()
        for _ in range(count):
            token.cancel_future(Future()).add_done_callback(callback)
        with cancel_on_signals(token):
            signal.raise_signal(signal.SIGTERM)

    def child():
        done = threading.Event()
        cancel_by_signal(1, lambda _: done.set())
        print(done.wait(20))

    parent = os.getpid()
    cancel_by_signal(10, lambda _: time.sleep(60 if os.getpid() == parent else print()))
    in_child(child)
    """) == ["True"]


def test_a_child_forked_while_ctrl_c_is_held_off_gets_it_back():
    assert output("""
    from trio_abandon._util._ctrl_c import HoldCtrlC

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with HoldCtrlC():
        in_child(lambda: print(signal.getsignal(signal.SIGINT).__name__))
    """) == ["default_int_handler"]
