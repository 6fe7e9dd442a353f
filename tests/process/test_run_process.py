"""`run_process` on every system, with Python programs for commands."""

import socket
import subprocess
import sys
import textwrap
from functools import partial

import pytest
import trio

from trio_abandon import run_process

from ..helpers import PATIENCE

pytestmark = pytest.mark.slow

either = pytest.mark.parametrize(
    "run", [trio.run_process, run_process], ids=["trio", "ours"]
)


def python(source, *args):
    return [sys.executable, "-I", "-S", "-c", textwrap.dedent(source), *map(str, args)]


CAT = python("import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())")

#: Three generations. Each connects to the test, and exits when it is told to.
FAMILY = """
import socket, subprocess, sys
port, depth = map(int, sys.argv[1:])
line = socket.create_connection(("127.0.0.1", port))
if depth < 2:
    subprocess.Popen([*sys.orig_argv[:-1], str(depth + 1)], stdout=1)
print(depth, flush=True)
line.sendall(b"%d" % depth)
sys.exit(int(line.recv(1) or 9))
"""


class Family:
    def __init__(self, listener):
        self.listener = listener
        self.command = python(FAMILY, listener.getsockname()[1], 0)
        self.lines = {}

    async def wait_started(self):
        while len(self.lines) < 3:
            await trio.lowlevel.wait_readable(self.listener)
            line, _ = self.listener.accept()
            line.settimeout(PATIENCE)
            self.lines[int(line.recv(1))] = line

    def assert_gone(self):
        """Left alone, they would wait for us for ever."""
        assert len(self.lines) == 3
        for line in self.lines.values():
            try:
                assert line.recv(1) == b""
            except ConnectionResetError:
                pass


@pytest.fixture
def family():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        family = Family(listener)
        yield family
    for line in family.lines.values():
        line.close()


async def test_a_cancel_ends_every_generation(family):
    async with trio.open_nursery() as nursery:
        process = await nursery.start(run_process, family.command)
        await family.wait_started()
        nursery.cancel_scope.cancel()
    assert process.returncode not in (None, 0)
    family.assert_gone()


@pytest.mark.parametrize("status", [0, 3])
async def test_children_that_hold_the_pipe_end_with_the_command(family, status):
    async def release():
        await family.wait_started()
        family.lines[0].sendall(b"%d" % status)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(release)
        done = await run_process(
            family.command, capture_stdout=True, check=False, grace=1000
        )
    assert done.returncode == status
    assert sorted(done.stdout.split()) == [b"0", b"1", b"2"]
    family.assert_gone()


async def test_killing_the_process_object_ends_its_children(family):
    async with trio.open_nursery() as nursery:
        process = await nursery.start(partial(run_process, family.command, check=False))
        await family.wait_started()
        process.kill()
        assert await process.wait() != 0
    family.assert_gone()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no way to do this")
async def test_they_end_when_our_own_process_is_killed(family):
    source = (
        "import sys, trio, trio_abandon as t; trio.run(t.run_process, sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", source, *family.command]) as owner:
        try:
            await family.wait_started()
        finally:
            owner.kill()
    family.assert_gone()


async def test_deliver_cancel_goes_first_and_is_cancelled_when_the_command_exits(
    family,
):
    async def ask(process):
        family.lines[0].sendall(b"7")
        await trio.sleep_forever()

    run = partial(run_process, family.command, deliver_cancel=ask, grace=1000)
    async with trio.open_nursery() as nursery:
        process = await nursery.start(run)
        await family.wait_started()
        nursery.cancel_scope.cancel()
    assert process.returncode == 7
    family.assert_gone()


async def test_a_deliver_cancel_that_does_nothing_gets_only_the_grace(family):
    async def ask(process):
        pass

    run = partial(run_process, family.command, deliver_cancel=ask, grace=0.05)
    async with trio.open_nursery() as nursery:
        await nursery.start(run)
        await family.wait_started()
        nursery.cancel_scope.cancel()
    family.assert_gone()


async def test_an_error_in_deliver_cancel_is_raised_and_leaves_nothing(family):
    async def ask(process):
        raise KeyError

    with pytest.RaisesGroup(pytest.RaisesGroup(KeyError)):
        async with trio.open_nursery() as nursery:
            await nursery.start(
                partial(run_process, family.command, deliver_cancel=ask)
            )
            await family.wait_started()
            nursery.cancel_scope.cancel()
    family.assert_gone()


@either
@pytest.mark.parametrize("size", [0, 1, 65536, 3_000_000])
async def test_input_and_output_are_whole(run, size):
    data = (bytes(range(256)) * (size // 256 + 1))[:size]
    done = await run(CAT, stdin=memoryview(data), capture_stdout=True)
    assert (done.args, done.returncode, done.stderr) == (CAT, 0, None)
    assert done.stdout == data


@either
async def test_a_failure_carries_the_output(run):
    async def never(process):
        raise AssertionError("nothing was cancelled")

    command = python("import os; os.write(1, b'out'); os.write(2, b'err'); os._exit(3)")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        await run(command, capture_stdout=True, capture_stderr=True)
    error = caught.value
    assert (error.cmd, error.returncode) == (command, 3)
    assert (error.stdout, error.stderr) == (b"out", b"err")
    done = await run(
        command,
        stdin=bytes(1_000_000),  # which it does not read
        capture_stdout=True,
        stderr=subprocess.STDOUT,
        check=False,
        deliver_cancel=never,
    )
    assert (done.returncode, done.stdout) == (3, b"outerr")


@either
async def test_files_a_directory_and_a_shell(run, tmp_path):
    (tmp_path / "in").write_bytes(b"data")
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as sink:
        await run(CAT, stdin=source, stdout=sink)
    await run("echo more>> out", shell=True, cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert (tmp_path / "out").read_text() == "datamore\n"


@either
async def test_nursery_start_gives_the_pipes_that_were_asked_for(run):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    async with trio.open_nursery() as nursery:
        process = await nursery.start(partial(run, CAT, capture_stderr=True, **pipes))
        assert type(process) is trio.Process
        assert process.stderr is None
        await process.stdio.send_all(b"hello")
        await process.stdio.send_eof()
    async with process.stdout:  # which outlives the call
        assert await process.stdout.receive_some() == b"hello"


@either
@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"stdin": "text"}, UnicodeError, "must be bytes"),
        # Trio 0.31 says "stdout" here.
        ({"stdin": subprocess.PIPE}, ValueError, "=subprocess.PIPE.*nursery.start"),
        ({"stdout": subprocess.PIPE}, ValueError, "^stdout=.*nursery.start"),
        ({"stderr": subprocess.PIPE}, ValueError, "^stderr=.*nursery.start"),
        ({"stdout": None, "capture_stdout": True}, ValueError, "both stdout and"),
        ({"stderr": None, "capture_stderr": True}, ValueError, "both stderr and"),
        ({"text": True}, TypeError, "'text' option"),
        ({"timeout": 1}, TypeError, "timeout"),
        ({"executable": "no-such-program"}, FileNotFoundError, None),
    ],
)
async def test_bad_options(run, options, error, match):
    with pytest.raises(error, match=match):
        await run(CAT, **options)


async def test_bad_options_of_ours():
    with pytest.raises(ValueError, match=r"^stdin=.*nursery.start"):
        await run_process(CAT, stdin=subprocess.PIPE)
    with pytest.raises(ValueError, match=r"^grace must"):
        await run_process(CAT, grace=-1)
    with pytest.raises(TypeError, match=r"^deliver_cancel must"):
        await run_process(CAT, deliver_cancel=1)


async def test_a_call_that_is_cancelled_already_starts_nothing():
    with trio.CancelScope() as scope:
        scope.cancel()
        await run_process(["no-such-program"])
    assert scope.cancelled_caught
