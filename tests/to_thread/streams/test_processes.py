"""Whole programs, with real standard streams: pipes, files and terminals."""

import gzip
import os
import re
import select
import subprocess
import sys

import pytest

from tests.helpers import PATIENCE, posix_only

from .tools import ENV, Terminal, fill, program, run

pytestmark = pytest.mark.slow

ECHO = """
try:
    while True:
        print(ascii({}input("> ")))
except EOFError as error:
    print(error)
"""
# 65,536 bytes end in the middle of a character.
AWKWARD = ("a" + "é" * 40_000 + "\n\ncrlf\r\ncr\rx\nno newline").encode()


@pytest.mark.parametrize("kind", ["pipe", "file", "null"])
def test_input_gives_what_the_built_in_gives(kind, poll, tmp_path):
    (tmp_path / "input").write_bytes(AWKWARD)

    def output(prefix):
        with open(tmp_path / "input" if kind == "file" else os.devnull) as file:
            source = {"input": AWKWARD} if kind == "pipe" else {"stdin": file}
            done = run(program(ECHO.format(prefix), poll=poll), **source)
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout

    assert output("await to_thread.") == output("")


@pytest.mark.parametrize("encoding", ["utf-8", "ascii:backslashreplace", "utf-16"])
def test_print_mixes_with_the_built_in(encoding):
    body = """
    for file in (sys.stdout, sys.stderr):
        print("one", end=" ", file=file)
        {0}print("twö", file=file)
        print("three", file=file)
        {0}print(4, 5, file=file)
    """
    ours, theirs = (
        run(program(body.format(prefix)), env=ENV | {"PYTHONIOENCODING": encoding})
        for prefix in ("await to_thread.", "")
    )
    assert (ours.returncode, ours.stdout) == (0, theirs.stdout)
    assert ours.stderr == theirs.stderr


def test_streams_serve_several_runs_and_leave_their_descriptors_open():
    body = """
    async def copy_a_line():
        async with to_thread.stdin() as source, to_thread.stdout() as sink:
            await sink.send_all(await source.readline())
    print("start", end=" ")
    for _ in range(2):
        await trio.to_thread.run_sync(trio.run, copy_a_line)
    to_thread.stdin().discard_pending()
    os.fstat(0)
    print("end", end="")
    """
    done = run(program(body), input=b"a\nb\n")
    assert (done.stdout, done.stderr) == (b"start a\nb\nend", b"")


def test_discard_pending_does_not_skip_a_regular_file(tmp_path):
    (tmp_path / "input").write_bytes(b"kept")
    body = "to_thread.stdin().discard_pending(); print(await to_thread.input(), end='')"
    with open(tmp_path / "input") as file:
        assert run(program(body), stdin=file).stdout == b"kept"


def leave(call, setup=""):
    """The body of a program that cancels `call` and exits."""
    return f"""
    {setup}
    async def call():
        {call}
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await trio.sleep(0.1)
        from trio.testing import wait_all_tasks_blocked
        await wait_all_tasks_blocked()  # on a loaded machine, it may not be yet
        nursery.cancel_scope.cancel()
    """


# If the exit waited for a read, it would outlast the test's patience.
ENDLESS_BOUND = "from trio_abandon._util import _exit; _exit.EXIT_WAIT = 1000"
SHORT_BOUND = "from trio_abandon._util import _exit; _exit.EXIT_WAIT = 0.05"
READS = [
    ("await to_thread.input()", True),
    ("await to_thread.input()", False),
    ("await to_thread.stdin().receive_some()", False),
    ("await to_thread.wrap_reader(sys.stdin.buffer).receive_some()", True),
    ("await to_thread.wrap_iterator(sys.stdin).receive()", True),
    ("await to_thread.wrap_iterator(iter(input, None)).receive()", True),
    ("await to_thread.wrap_reader(gzip.open(sys.stdin.buffer)).readline()", True),
    ("await to_thread.run_sync(input)", True),
    ("await to_thread.run_sync(sys.stdin.buffer.read)", False),
    ("to_thread.submit(sys.stdin.readline)", True),
]
WRITES = [
    ("while True: await to_thread.print('x' * 10**6)", True),
    ("while True: await to_thread.print('x' * 10**6)", False),
    ("while True: await to_thread.stdout().send_all(bytes(10**6))", True),
    (
        "out = to_thread.wrap_writer(sys.stdout.buffer);"
        " await out.send_all(bytes(10**6)); await out.flush()",
        True,
    ),
]


def given_up(stderr):
    """The names of the writes that the exit gave up on. It must say nothing else."""
    line = r"trio_abandon: gave up waiting for '(.*)'; some of its data was not written"
    return [re.fullmatch(line, each)[1] for each in stderr.decode().splitlines()]


@pytest.mark.parametrize(
    ("body", "poll"),
    [
        pytest.param(
            leave(call, bound), poll, id=call, marks=posix_only if poll else ()
        )
        for calls, bound in [(READS, ENDLESS_BOUND), (WRITES, SHORT_BOUND)]
        for call, poll in calls
    ],
)
class TestExitWhileStuck:
    def test_on_a_pipe(self, body, poll):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(program(body, poll=poll), env=ENV, **pipes) as process:
            try:
                assert process.wait(PATIENCE) == 0
                writes = 1 if SHORT_BOUND in body else 0
                assert len(given_up(process.stderr.read())) == writes
            finally:
                process.kill()

    @posix_only
    def test_on_a_terminal(self, body, poll):
        with Terminal(program(body, poll=poll)) as terminal:
            status, screen = terminal.finish()
            assert status == 0
            given_up(screen.strip("x\0\n").encode())  # if the terminal had room
            assert terminal.mode_unchanged()


@pytest.mark.parametrize(
    "call",
    [
        "await to_thread.wrap_reader(sys.held.buffer).readline()",
        "await to_thread.run_sync(sys.held.buffer.readline)",
    ],
)
def test_exit_while_stuck_under_some_other_text_file(call):
    setup = f"{ENDLESS_BOUND}; sys.held = open(os.pipe()[0])"
    done = run(program(leave(call, setup)))
    assert (done.returncode, done.stderr) == (0, b"")


@posix_only
def test_exit_while_stuck_behind_a_stand_in_for_stdout():
    setup = f"""{SHORT_BOUND}
    class Proxy:
        def __getattr__(self, name):
            return getattr(sys.__stdout__, name)
    sys.stdout = Proxy()
    """
    read_fd, write_fd = os.pipe()
    with open(read_fd), open(write_fd) as full:
        fill(write_fd)
        done = run(program(leave("await to_thread.print(1)", setup)), stdout=full)
    assert (done.returncode, given_up(done.stderr)) == (0, ["to_thread.print(Proxy)"])


@posix_only
@pytest.mark.parametrize(
    "call",
    [
        "print('kept', end=''); await to_thread.input()",
        "sys.stdout.reconfigure(encoding='utf-8-sig');"
        " await to_thread.print('x' * 10**6, end='kept')",
        "await to_thread.run_sync(sys.stdout.write, 'x' * 10**6 + 'kept')",
    ],
    ids=["text of the built-in", "no way around the file", "an abandoned call"],
)
def test_exit_waits_for_a_worker_that_is_inside_stdout(call):
    # Python gives that lock one second once it is finalizing, and then aborts.
    setup = f"""{SHORT_BOUND}
    import atexit
    await to_thread.print(end="")  # so that our exit hook is not the first to run
    atexit.register(os.write, 2, b"!")
    """
    read_fd, write_fd = os.pipe()
    fill(write_fd)
    if "to_thread.print" in call:
        os.read(read_fd, 8192)  # room for the write to begin
    pipes = {"stdin": subprocess.PIPE, "stdout": write_fd, "stderr": subprocess.PIPE}
    command = program(leave(call, setup))
    with subprocess.Popen(command, env=ENV, **pipes) as process:
        with open(read_fd, "rb") as output:
            os.close(write_fd)
            assert os.read(process.stderr.fileno(), 1) == b"!"
            assert not select.select([process.stderr], [], [], 1.5)[0]
            assert output.read().endswith(b"kept")
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, b"")


def test_exit_with_a_stuck_write_and_no_standard_output():
    setup = f"{SHORT_BOUND}; sys.stdout.close()"
    call = (
        "out = to_thread.wrap_writer(open(os.pipe()[1], 'wb'));"
        " await out.send_all(bytes(10**6)); await out.aclose()"
    )
    done = run(program(leave(call, setup)))
    assert (done.returncode, len(given_up(done.stderr))) == (0, 1)


@pytest.mark.parametrize("can_poll", [pytest.param(True, marks=posix_only), False])
def test_a_write_that_is_stuck_in_stderr_is_given_up_in_silence(can_poll):
    call = "while True: await to_thread.stderr().send_all(bytes(10**6))"
    command = program(leave(call, SHORT_BOUND), poll=can_poll)
    with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


#: The exit says "!" on stderr as it begins, and gives cancelled work no time at all.
SLOW_READER = """
import atexit
from trio_abandon._util import _exit
_exit.EXIT_WAIT = 0
await {}.send_all(bytes(10**6))
atexit.register(os.write, 2, b"!")
"""


@pytest.mark.parametrize(
    "writer", ["to_thread.stdout()", "to_thread.wrap_writer(sys.stdout.buffer)"]
)
def test_the_exit_waits_for_a_write_that_nothing_cancelled(writer):
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    command = program(SLOW_READER.format(writer))
    with subprocess.Popen(command, env=ENV, **pipes) as process:
        assert os.read(process.stderr.fileno(), 1) == b"!"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        out, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, len(out), errors) == (0, 10**6, b"")


@posix_only
def test_ctrl_c_ends_that_wait_and_says_what_is_lost():
    body = (
        SLOW_READER.format("to_thread.stdout()")
        + """
from trio_abandon._cancel._latch import Latch
def press_ctrl_c(*args):
    signal.raise_signal(signal.SIGINT)
atexit.register(setattr, Latch, "wait_sync", press_ctrl_c)
"""
    )
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(program(body), env=ENV, **pipes) as process:
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()
        assert b"gave up waiting for 'to_thread.stdout()'" in process.stderr.read()


def test_the_exit_waits_for_a_dropped_generators_cleanup():
    body = """
    import time
    def rows():
        try:
            yield
        finally:
            time.sleep(0.1)
            os.write(1, b"cleaned up")
    async for _ in to_thread.wrap_iterator(rows()):
        break
    """
    done = run(program(body))
    assert (done.stdout, done.stderr) == (b"cleaned up", b"")


def test_accepted_data_and_an_owed_close_are_drained_at_exit(tmp_path):
    body = f"""
    import time
    {ENDLESS_BOUND}
    class Slow(gzip.GzipFile):
        def write(self, data):
            time.sleep(0.2)
            return super().write(data)
    writer = to_thread.wrap_writer(Slow("data.gz", "wb"))
    await writer.send_all(b"accepted")
    await trio.aclose_forcefully(writer)
    await to_thread.stdout().send_all(bytes(3_000_000))
    """
    done = run(program(body), cwd=tmp_path)
    assert (len(done.stdout), done.stderr) == (3_000_000, b"")
    assert gzip.decompress((tmp_path / "data.gz").read_bytes()) == b"accepted"


def test_a_write_that_fails_during_the_exit_is_logged():
    body = f"""
    import time
    {ENDLESS_BOUND}
    class Failing:
        def write(self, data):
            time.sleep(0.2)
            raise OSError("disk full")
    sys.held = to_thread.wrap_writer(Failing())
    await sys.held.send_all(b"accepted")
    """
    assert run(program(body)).stderr.count(b"OSError: disk full") == 1


@posix_only
def test_a_closed_pipe_is_a_broken_pipe_error():
    body = """
    try:
        await to_thread.print("lost")
    except BrokenPipeError:
        sys.stderr.write("caught")
    """
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd) as closed:
        done = run(program(body), stdout=closed)
    assert (done.returncode, done.stderr) == (0, b"caught")


@posix_only
def test_a_child_process_gets_the_key_after_a_prompt_has_timed_out():
    body = """
    with trio.move_on_after(0.1):
        await to_thread.input("ours? ")
    subprocess.run([sys.executable, "-c", "print('child got', input('theirs? '))"])
    """
    with Terminal(program(body)) as terminal:
        terminal.expect("theirs? ")
        assert terminal.mode_unchanged()
        terminal.type("k\n")
        terminal.expect("child got k\n")
        assert terminal.finish() == (0, "")


@posix_only
def test_a_late_yes_does_not_answer_the_next_prompt(poll):
    body = """
    import select
    with trio.move_on_after(0.1):
        await to_thread.input("read the file? ")
    await to_thread.print("too late")
    if to_thread._streams._files.CAN_POLL:
        select.select([0], [], [])
    await to_thread.wait_abandoned_done()
    to_thread.stdin().discard_pending()
    print("answer", await to_thread.input("delete the file? "))
    """
    with Terminal(program(body, poll=poll)) as terminal:
        terminal.expect("too late")
        terminal.type("y\n")
        terminal.expect("delete the file? ")
        terminal.type("n\n")
        terminal.expect("answer ")
        assert terminal.finish() == (0, "n\n")


@pytest.mark.skipif(sys.platform != "linux", reason="others refuse the extra keys")
@pytest.mark.parametrize("read", ["input", "stdin().readline"])
def test_a_line_that_the_terminal_has_cut_is_an_error(read):
    body = f"""
    for _ in range(4):
        await to_thread.print("ready")
        try:
            print("got", len((await to_thread.{read}()).strip()), end=".")
        except ValueError as error:
            print("got", error, end=".")
    """
    cut = "the terminal keeps only 4095 bytes"
    with Terminal(program(body)) as terminal:
        for size, got in [(4094, "4094."), (4095, cut), (6000, cut), (3, "3.")]:
            terminal.expect("ready\n")
            for start in range(0, size, 1000):
                terminal.type("x" * min(1000, size - start))
            terminal.type("\n")
            terminal.expect(f"got {got}")
        assert terminal.finish()[0] == 0


@pytest.mark.parametrize("kind", ["pipe", "file"])
@pytest.mark.parametrize("turns", ["BOBO", "OBOB", "OOBB"])
def test_input_takes_turns_with_the_built_in(kind, turns, tmp_path):
    (tmp_path / "input").write_bytes(lines := "a\né\nc\nd\nrest".encode())
    body = f"""
    got = [input() if who == "B" else await to_thread.input() for who in {turns!r}]
    print(*got, sys.stdin.read(), end="")
    """
    with open(tmp_path / "input") as file:
        source = {"input": lines} if kind == "pipe" else {"stdin": file}
        done = run(program(body), **source)
    assert (done.stdout.decode(), done.stderr) == ("a é c d rest", b"")


def test_print_writes_the_newline_that_the_file_has():
    body = """
    for newline in (None, "", "\\n", "\\r", "\\r\\n"):
        sys.stdout.reconfigure(newline=newline)
        print()
        {}print("a")
    """
    ours, theirs = (
        run(program(body.format(prefix))) for prefix in ("await to_thread.", "")
    )
    assert (ours.stdout, ours.stderr) == (theirs.stdout, b"")


@posix_only
def test_ctrl_c_and_ctrl_d_at_a_prompt(poll):
    body = """
    for number in range(3):
        try:
            print("got", await to_thread.input(f"{number}> "))
        except (KeyboardInterrupt, EOFError) as error:
            print("got", type(error).__name__)
    """
    with Terminal(program(body, poll=poll)) as terminal:
        for keys, result in [("\3", "KeyboardInterrupt"), ("\4", "EOFError")]:
            terminal.expect("> ")
            terminal.type(keys)
            terminal.expect(f"got {result}")
        terminal.type("still é\n")
        terminal.expect("got still é\n")
        assert terminal.finish() == (0, "")
        assert terminal.mode_unchanged()


@posix_only
def test_ctrl_c_at_any_moment_loses_and_repeats_nothing():
    body = """
    reader = to_thread.wrap_iterator(range(10**9))
    items, interrupts = [], 0
    @trio.lowlevel.enable_ki_protection
    async def loop():
        nonlocal interrupts
        handler = signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGALRM, lambda _, frame: handler(signal.SIGINT, frame))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.0007)
        while interrupts < 300 or len(items) < 100:
            try:
                items.append(await reader.receive())
                await to_thread.stdout().send_all(b"%d " % items[-1])
                sent.append(items[-1])
                await to_thread.print(end=".", file=sys.stderr)
            except KeyboardInterrupt:
                interrupts += 1
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        try:
            await trio.sleep(0.01)
        except KeyboardInterrupt:
            pass
    sent = []
    await loop()
    assert items == list(range(len(items)))
    await to_thread.print("|", *sent)
    """
    done = run(program(body))
    assert (done.returncode, done.stderr.strip(b".")) == (0, b"")
    written, accepted = done.stdout.split(b"|")
    assert written.split() == accepted.split()


@posix_only
def test_a_forked_child_does_not_wait_for_its_parents_workers():
    body = f"""
    import threading, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    {SHORT_BOUND}
    parent = os.getpid()
    class Out:
        def write(self, text):
            if os.getpid() == parent:
                threading.Event().wait()
            os.write(1, text.encode())
    reader = to_thread.wrap_reader(open(os.pipe()[0], "rb"))
    sys.stdout = out = Out()
    await to_thread.stdout().send_all(b"parent")
    for call in (to_thread.stdout().flush, reader.readline):
        with trio.move_on_after(0.05):
            await call()
    async def child():
        await to_thread.print("child", end=" ")
        try:
            await reader.readline()
        except trio.BrokenResourceError as error:
            await to_thread.stdout().send_all(str(error.__cause__).encode())
        await reader.aclose()
        await to_thread.stdout().flush()
    def fork():
        if not os.fork():
            signal.set_wakeup_fd(-1)  # the parent's run had it
            try:
                trio.run(child)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(0)
        sys.stdout = sys.__stdout__
        os.wait()
    await trio.to_thread.run_sync(fork)
    """
    done = run(program(body))
    assert (done.returncode, given_up(done.stderr)) == (0, ["to_thread.stdout()"])
    assert done.stdout == b"child a thread was using it when the process forked"
