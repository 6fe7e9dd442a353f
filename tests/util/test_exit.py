"""Processes that end without `atexit` still drain their writes and run their hooks."""

import multiprocessing
import sys
import textwrap

import pytest

from ..helpers import posix_only, run_python, run_script

PROGRAM = """
import functools, multiprocessing, os, sys, threading, time, warnings
import trio
from trio_abandon import to_thread
from trio_abandon._util import _exit

warnings.simplefilter("ignore", DeprecationWarning)  # fork with threads
_exit.EXIT_WAIT = 30  # so that a loaded machine does not run into the real limit

def slowly(text):
    time.sleep(0.1)
    os.write(1, text + b" ")
    return len(text)

class File:
    write = staticmethod(lambda data: slowly(bytes(data)))
    flush = close = int

async def abandon(work, **options):
    with trio.CancelScope() as scope:
        cancel = functools.partial(trio.from_thread.run_sync, scope.cancel)
        await to_thread.run_sync(work, cancel, **options)

def late(cancel):
    cancel()
    return b"discard"

def stuck(cancel):
    cancel()
    threading.Event().wait()

def stuck_in_block(cancel):
    with to_thread.on_abandon(lambda: slowly(b"block")):
        stuck(cancel)

async def write():
    await to_thread.wrap_writer(File()).send_all(b"write")

async def close_an_idle_stream():
    def rows():
        with to_thread.on_abandon(lambda: slowly(b"idle")):
            yield

    global kept
    kept = rows()
    channel = to_thread.wrap_iterator(iter(kept.__next__, "end"))
    await channel.receive()
    await channel.aclose()

OWING = {
    "write": write,
    "discard": functools.partial(abandon, late, discard=slowly),
    "hook": functools.partial(abandon, stuck, on_abandon=lambda: slowly(b"hook")),
    "block": functools.partial(abandon, stuck_in_block),
    "idle": close_an_idle_stream,
}

def owe(*kinds):
    async def main():
        for kind in kinds:
            await OWING[kind]()

    trio.run(main)

if __name__ == "__main__":
"""
KINDS = ["block", "discard", "hook", "write"]


@pytest.fixture
def output(tmp_path):
    def run(source):
        path = tmp_path / "program.py"  # which a spawned child imports
        path.write_text(PROGRAM + textwrap.indent(textwrap.dedent(source), "    "))
        done = run_python(path)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run


def test_threading_still_has_its_own_exit_hooks():
    done = run_script("""
        import threading
        threading._register_atexit(lambda: print("ran"))
    """)
    assert done.stdout == "ran\n", (
        "CPython's threading._register_atexit has changed: see _util/_exit.py"
    )


@pytest.mark.parametrize(
    "method",
    [
        each if each == "fork" else pytest.param(each, marks=pytest.mark.slow)
        for each in multiprocessing.get_all_start_methods()
    ],
)
def test_multiprocessing_children(method, output):
    words = output(f"""
        context = multiprocessing.get_context({method!r})
        for _ in range(2):  # the second time, the parent has its own exit hooks
            child = context.Process(target=owe, args={KINDS})
            child.start()
            child.join()
            to_thread.submit(int).result()
        pool = context.Pool(1)
        pool.apply(owe, {KINDS})
        pool.close()
        pool.join()
    """)
    assert sorted(words) == sorted(KINDS * 3)


@posix_only
def test_the_child_of_a_bare_fork_waits_at_the_end_of_its_run(output):
    assert output("""
        for kind in OWING:
            if (pid := os.fork()) == 0:
                owe(kind)
                os._exit(0)
            os.waitpid(pid, 0)
            to_thread.submit(int).result()
    """) == ["write", "discard", "hook", "block", "idle"]


@posix_only
def test_the_end_of_a_run_reports_a_cancelled_write_once_and_flushes_nothing(output):
    words = output("""
        async def cancelled_write():
            writer = to_thread.wrap_writer(File())
            await writer.send_all(b"never")
            await trio.aclose_forcefully(writer)

        if (pid := os.fork()) == 0:
            _exit.EXIT_WAIT, File.write = 0.01, lambda *args: threading.Event().wait()
            os.dup2(1, 2)
            sys.stdout = File()
            sys.stdout.flush = lambda: slowly(b"flushed")
            trio.run(cancelled_write)
            owe("discard")
            os._exit(0)
        os.waitpid(pid, 0)
    """)
    assert (words.count("gave"), "flushed" in words) == (1, False)


@posix_only
def test_a_write_that_nothing_cancelled_has_no_limit_in_any_child(output):
    assert output("""
        _exit.EXIT_WAIT = 0
        if (pid := os.fork()) == 0:
            owe("write")
            os._exit(0)
        os.waitpid(pid, 0)
        child = multiprocessing.get_context("fork").Process(target=owe, args=["write"])
        child.start()
        child.join()
    """) == ["write", "write"]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="may start no thread at exit")
@pytest.mark.parametrize("used_before", [False, True])
def test_a_run_in_an_atexit_function(used_before, output):
    words = output(f"""
        import atexit
        atexit.register(owe, *{KINDS})
        if {used_before}:
            to_thread.submit(int).result()
    """)
    assert sorted(words) == KINDS


@posix_only
def test_no_other_process_waits_at_the_end_of_a_run(output):
    assert output("""
        def main():
            freed = threading.Event()
            work = lambda cancel: (cancel(), freed.wait(), b"discard")[-1]
            trio.run(functools.partial(abandon, work, discard=slowly))
            os.write(1, b"%d " % to_thread.statistics().abandoned)
            freed.set()

        _exit._run_waits, real = lambda _: slowly(b"waited"), _exit._run_waits
        def in_child():
            main()
            _exit._run_waits = real

        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join()
        in_child()
    """) == ["1", "discard", "1", "discard"]


@posix_only
def test_a_child_that_gets_two_chances_waits_one_time_in_all(output):
    assert output("""
        def main():
            _exit.EXIT_WAIT, left = 0.2, []

            def wait(deadline):
                left.append(deadline - time.monotonic())
                time.sleep(max(0, left[-1]))

            _exit.wait_at_exit(wait)
            _exit._wait_if_multiprocessing()
            _exit._wait_before_exit()
            print(len(left), left[1] < 0.02)

        child = multiprocessing.get_context("fork").Process(target=main)
        child.start()
        child.join()
    """) == ["2", "True"]


@posix_only
@pytest.mark.parametrize("used_before", [False, True])
def test_a_thread_that_outlives_a_multiprocessing_childs_target(used_before, output):
    words = output(f"""
        def owe_late():
            threading.main_thread().join()
            owe("write", "hook")

        def target():
            if {used_before}:
                to_thread.submit(int).result()
            threading.Thread(target=owe_late).start()

        child = multiprocessing.get_context("fork").Process(target=target)
        child.start()
        child.join()
    """)
    assert sorted(words) == ["hook", "write"]
