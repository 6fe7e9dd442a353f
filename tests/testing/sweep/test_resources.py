"""The kind "leaked resource"."""

import builtins
import gc
import io
import operator
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.testing import sweep_cancellation
from trio_abandon.testing._sweep import _resources

from ...helpers import PATIENCE, posix_only
from ...to_thread.tools import wait_for
from .tools import assert_replays, blamed, bug_in, module

SLEEPER = [sys.executable, "-SI", "-c", "import time; time.sleep(60)"]
descriptors = []
shut = operator.methodcaller("close")


async def trio_socket():
    return trio.socket.socket().close


async def plain_socket():
    return socket.socket().close


async def text_file():
    return open(__file__).close


async def path_file():
    return Path(__file__).open("rb").close


async def trio_file():
    return (await trio.open_file(__file__)).wrapped.close


async def file_from_a_worker():
    return (await to_thread.run_sync(open, __file__, discard=shut)).close


async def temporary_file():
    return tempfile.TemporaryFile().close


async def named_temporary_file():
    return tempfile.NamedTemporaryFile().close


async def spooled_file():
    return tempfile.SpooledTemporaryFile().close


async def temporary_directory():
    return tempfile.TemporaryDirectory().cleanup


async def archive():
    return zipfile.ZipFile(os.devnull, "w").close


async def descriptor():
    descriptors.append(os.open(__file__, os.O_RDONLY))
    return lambda: os.close(descriptors.pop())


async def pipe():
    descriptors.extend(os.pipe())
    return lambda: [os.close(descriptors.pop()) for _ in range(2)]


async def process():
    child = subprocess.Popen(SLEEPER, stdin=subprocess.PIPE)
    return lambda: (child.kill(), child.communicate())


@pytest.mark.parametrize(
    ("opener", "words"),
    [
        (trio_socket, "a socket was left open"),
        (plain_socket, "a socket was left open"),
        (text_file, "a file was left open"),
        (path_file, "a file was left open"),
        (trio_file, "a file was left open"),
        (file_from_a_worker, "a file was left open"),
        (temporary_file, "a file was left open"),
        (named_temporary_file, "a file was left open"),
        (spooled_file, "a file was left open"),
        (temporary_directory, "a temporary directory was not removed"),
        (archive, "a file was left open"),
        (descriptor, "a file descriptor was left open"),
        (pipe, "a file descriptor was left open"),
        (process, "a subprocess was never waited for"),
    ],
)
def test_a_leak_is_reported_at_its_opening_line(opener, words):
    async def scenario(trial, fixed=False):
        with trial.cancellable():
            close = await opener()
            try:
                await trio.sleep(1)
            except trio.Cancelled:
                if fixed:
                    close()
                raise
            close()

    try:
        bug = bug_in(scenario, thread_wait=PATIENCE)
    finally:
        while descriptors:
            os.close(descriptors.pop())
    line = opener.__code__.co_firstlineno + 1
    assert str(bug).startswith(
        f"[leaked resource] {words} (test_resources.py:{line})\n"
    )
    assert (bug.kind, bug.filename, bug.lineno) == ("leaked resource", __file__, line)
    fixed = partial(scenario, fixed=True)
    assert sweep_cancellation(fixed, thread_wait=PATIENCE).warnings == ()


@posix_only
@pytest.mark.filterwarnings("ignore:unclosed file <_io.FileIO")  # Trio's, for the pid
def test_a_subprocess_that_nobody_has_any_more_is_ended():
    async def scenario(trial):
        with trial.cancellable():
            child = await trio.lowlevel.open_process(SLEEPER)
            pids.append(child.pid)
            await trio.sleep(1)
            child.kill()
            await child.wait()

    pids = []
    bug = bug_in(scenario, thread_wait=PATIENCE)
    assert "open_process" in blamed(bug)
    with pytest.raises(ProcessLookupError):
        os.kill(pids[-1], 0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists the orphans")
@pytest.mark.parametrize("own_session", [False, True])
def test_what_a_subprocess_started_and_left_behind(own_session):
    async def scenario(trial, fixed=False):
        # The child speaks once it runs: during an `exec` it shows no environment.
        child = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
        command = shlex.join([sys.executable, "-c", child]) + " & wait"
        options = {"stdout": subprocess.PIPE, "start_new_session": own_session}
        with subprocess.Popen(command, shell=True, **options) as shell:
            pids.append(int(shell.stdout.readline()))
            with trial.cancellable() as block:
                await trio.sleep(1)
            if fixed or not block.cancelled_caught:
                os.kill(pids[-1], signal.SIGKILL)
            shell.kill()

    pids = []
    bug = bug_in(scenario, thread_wait=0.3)
    assert "processes that it had started still ran" in str(bug).splitlines()[0]
    assert "subprocess.Popen" in blamed(bug)
    assert sweep_cancellation(partial(scenario, fixed=True), thread_wait=PATIENCE)

    def has_ended(pid):
        status = _resources._status_of(pid)
        return status is None or status.has_ended

    wait_for(lambda: all(map(has_ended, pids)))


def test_a_socket_that_a_child_task_of_trios_opens():
    async def scenario(trial):
        with socket.create_server(("127.0.0.1", 0)) as listener, trial.cancellable():
            stream = await trio.open_tcp_stream(*listener.getsockname())
            await trio.sleep(1)
            await stream.aclose()

    assert "open_tcp_stream" in blamed(bug_in(scenario, thread_wait=PATIENCE))


def test_only_more_than_the_uncancelled_run_leaves_counts():
    async def scenario(trial, extra):
        with trial.cancellable() as block:
            await trio.sleep(1)
        for _ in range(1 + extra * block.cancelled_caught):
            kept.append(socket.socket())

    kept = []
    try:
        assert sweep_cancellation(partial(scenario, extra=0)).warnings == ()
        bug = bug_in(leaky := partial(scenario, extra=1))
        assert_replays(leaky, bug)
        assert all(sock.fileno() != -1 for sock in kept)  # they are not ours to close
    finally:
        for sock in kept:
            sock.close()


def test_what_is_opened_once_and_kept_is_no_leak():
    async def scenario(trial):
        with trial.cancellable() as block:
            await trio.sleep(1)
        if block.cancelled_caught and not cache:
            cache.append(socket.socket())

    cache = []
    sweep_cancellation(scenario)
    cache.pop().close()


def test_code_that_counts_on_a_finalizer_works_as_it_does_unswept(tmp_path):
    async def scenario(trial):
        open(tmp_path / "file", "w").write("flushed")  # noqa: SIM115
        assert (tmp_path / "file").read_text() == "flushed"
        with trio.socket.socketpair()[0] as ours, trial.cancellable():
            assert await ours.recv(1) == b""

    assert sweep_cancellation(scenario).warnings == ()


def test_a_file_that_owns_no_descriptor_is_no_leak():
    async def scenario(trial):
        with trial.cancellable() as block:
            await trio.sleep(1)
        if block.cancelled_caught:
            with open(__file__).detach() as buffer:
                open(buffer.fileno(), closefd=False)  # noqa: SIM115

    assert sweep_cancellation(scenario).warnings == ()


def test_the_openers_are_put_back_and_mocks_of_them_work():
    def openers():
        return builtins.open, io.open, os.open, os.pipe, socket.socket.__init__

    async def scenario(trial):
        class Loader:
            opener = open

        Loader().opener(__file__).close()
        with pytest.raises(FileNotFoundError):
            open(__file__ + "x")  # noqa: SIM115
        with mock.patch("builtins.open", mock.mock_open(read_data="fake")):
            with trial.cancellable(), open("nowhere") as file:
                assert file.read() == "fake"
                await trio.sleep(1)

    before = openers()
    sweep_cancellation(scenario)
    assert openers() == before


LIBRARY = """
async def connect(callback=lambda: None):
    close = inner["make"]().close
    other = callback()
    await trio.sleep(1)
    close()
    if other:
        other.close()
"""


def test_ignore_covers_what_a_package_calls_but_not_the_users_callback(tmp_path):
    folder = tmp_path / "site-packages"
    inner = module("inner", "make = lambda: socket.socket()", folder, socket=socket)
    outer = module("outer.pool", LIBRARY, folder, trio=trio, inner=inner)

    async def scenario(trial, args=()):
        with trial.cancellable():
            await outer["connect"](*args)

    for name in "inner", "outer", "outer.pool":
        [warning] = sweep_cancellation(scenario, ignore=[name]).warnings
        assert warning.startswith("ignored [leaked resource] a socket was left open")
    assert bug_in(scenario, ignore=["out"]).replay["ignore"] == ["out"]
    with_callback = partial(scenario, args=[lambda: socket.socket()])
    assert blamed(bug_in(with_callback, ignore=["outer"])).startswith("with_callback")


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_leak_that_is_plainly_lost_costs_no_full_collection(in_a_cycle):
    async def scenario(trial):
        with trial.cancellable():
            holder = [socket.socket()]
            if in_a_cycle:
                holder.append(holder)
            await trio.sleep(1)
            holder[0].close()

    gc.disable()  # or a collection during the run could make the cycle an old one
    try:
        with mock.patch("gc.collect", wraps=gc.collect) as collect:
            [warning] = sweep_cancellation(scenario, ignore=[__name__]).warnings
    finally:
        gc.enable()
    assert warning.startswith("ignored [leaked resource] a socket was left open")
    if not in_a_cycle:
        collect.assert_not_called()
    elif sys.version_info < (3, 13):  # later collectors may have no generations
        assert {call.args for call in collect.call_args_list} == {(1,)}
