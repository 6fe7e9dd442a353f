"""A forked child has none of its parent's locks, input or output."""

import io
import os
import subprocess

from tests.helpers import posix_only

from .tools import fill, program, run

pytestmark = posix_only

SETUP = """
import multiprocessing, threading, time, warnings
from trio_abandon._util import _exit
from trio_abandon.to_thread._streams._operation import files_in_use
warnings.simplefilter("ignore", DeprecationWarning)
_exit.EXIT_WAIT = 0.05

async def leave_stuck(call):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        while not files_in_use:
            await trio.sleep(0.001)
        await trio.sleep(0.05)  # for the last few bytecodes before the lock
        nursery.cancel_scope.cancel()

def in_child(fn):
    if not (pid := os.fork()):
        signal.set_wakeup_fd(-1)  # the parent's run had it
        signal.alarm(20)
        try:
            fn()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0, "the child hung on its parent's lock"
"""


def test_after_a_cancelled_read_of_stdin():
    body = """
for wrap in (
    lambda: to_thread.wrap_reader(sys.stdin.buffer).receive_some,
    lambda: to_thread.wrap_iterator(sys.stdin).receive,
    lambda: to_thread.wrap_iterator(line for line in sys.stdin).receive,
):
    read_fd, write_fd = os.pipe()
    os.dup2(read_fd, 0)
    await leave_stuck(read := wrap())
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0, "the child hung on its parent's lock"
    os.write(write_fd, b"kept\\n")
    assert await read() in ("kept\\n", b"kept\\n")
"""
    done = run(program(SETUP + body), stdin=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_child_has_no_input_or_output_of_its_parents():
    body = """
assert await to_thread.input() == "one"
async def child_reads():
    try:
        print(await to_thread.input(), file=sys.stderr)
    except EOFError:
        pass
await trio.to_thread.run_sync(in_child, lambda: trio.run(child_reads))
assert await to_thread.input() == "two"

sys.stdout.buffer.write(b"parent")
await leave_stuck(lambda: to_thread.print(end=""))
def child_prints():
    os.dup2(2, 1)
    print("child", end="", flush=True)
in_child(child_prints)
os._exit(0)
"""
    read_fd, write_fd = os.pipe()
    with open(read_fd), open(write_fd) as full:
        fill(write_fd)
        done = run(program(SETUP + body), stdout=full, input=b"one\ntwo\n")
    assert (done.returncode, done.stderr) == (0, b"child")


def test_only_the_process_that_made_a_stream_runs_its_hook():
    body = """
channel = to_thread.wrap_iterator(iter([1]), on_abandon=lambda: os.write(2, b"hook "))
async def close(who):
    await channel.aclose()
    await to_thread.wait_abandoned_done()
    os.write(2, who)
await trio.to_thread.run_sync(in_child, lambda: trio.run(close, b"child "))
await close(b"parent")
"""
    done = run(program(SETUP + body))
    assert (done.returncode, done.stderr) == (0, b"child hook parent")


def test_cpython_still_lets_a_buffered_file_be_initialised_again():
    file = io.BufferedWriter(raw := io.BytesIO())
    file.write(b"parent")
    io.BufferedWriter.__init__(file, raw)
    file.write(b"child")
    file.flush()
    assert raw.getvalue() == b"child", "mend unlock_files_in_use()"
