"""The reader and the writer on real files, and against Trio's own checks."""

import gzip
import io
import os
import random
import selectors
import socket
import subprocess
import sys
import tempfile
import types
from functools import partial

import pytest
import trio
import trio.testing

from tests.helpers import IS_WINE, PATIENCE, posix_only
from trio_abandon import to_thread
from trio_abandon.to_thread import wrap_reader, wrap_writer
from trio_abandon.to_thread._streams import _files

from .tools import cancel_when_blocked, open_pipe, receive_all

DATA = random.Random(0).randbytes(700_000)


def nonblocking_pipe(buffering):
    files = open_pipe(buffering)
    for file in files:
        os.set_blocking(file.fileno(), False)
    return files


def socket_files(buffering, timeout=None):
    left, right = socket.socketpair()
    with left, right:  # the files keep them open
        left.settimeout(timeout)
        return left.makefile("rb", buffering), right.makefile("wb", buffering)


def fifo(buffering):
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := os.path.join(folder, "fifo"))
        read_fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(read_fd, True)
        return open(read_fd, "rb", buffering), open(path, "wb", buffering)


@pytest.fixture(
    params=[
        pytest.param(partial(kind, buffering), id=f"{name}-{label}", marks=marks)
        for name, kind, marks in [
            ("pipe", open_pipe, ()),
            ("nonblocking pipe", nonblocking_pipe, posix_only),
            ("fifo", fifo, posix_only),
            ("socket", socket_files, ()),
            ("socket with a timeout", partial(socket_files, timeout=60), ()),
        ]
        for label, buffering in [("raw", 0), ("buffered", -1)]
    ]
)
def connect(request):
    def connect():
        source, sink = request.param()
        return wrap_writer(sink), wrap_reader(source)

    return connect


async def test_trios_own_checks(connect, request):
    if IS_WINE and "socket" in request.node.name:
        pytest.skip("under Wine, a peer's close may not wake a blocked send")

    async def make():
        return connect()

    async def make_clogged():
        writer, reader = connect()
        await writer.send_all(bytes(4_000_000))
        return writer, reader

    await trio.testing.check_one_way_stream(make, make_clogged)


async def test_more_than_the_os_buffers(connect):
    writer, reader = connect()

    async def send():
        async with writer:
            await writer.send_all(DATA)

    async with reader, trio.open_nursery() as nursery:
        nursery.start_soon(send)
        assert await receive_all(reader) == DATA


async def test_silence_is_not_the_end_and_a_few_bytes_come_at_once(connect):
    writer, reader = connect()
    async with reader, writer:
        with trio.move_on_after(0.02) as scope:
            await reader.receive_some()
        assert scope.cancelled_caught
        await writer.send_all(b"few")
        assert await reader.receive_some() == b"few"


@pytest.mark.parametrize(
    "opener",
    [open, partial(open, buffering=0), gzip.open],
    ids=["buffered", "raw", "gzip"],
)
async def test_files_on_disk(opener, tmp_path):
    async with wrap_writer(opener(tmp_path / "data", "wb")) as writer:
        for start in range(0, len(DATA), 100_000):
            await writer.send_all(DATA[start : start + 100_000])
    with opener(tmp_path / "data", "rb") as file:
        assert file.read() == DATA
    async with wrap_reader(file := opener(tmp_path / "data", "rb")) as reader:
        assert await receive_all(reader) == DATA
    assert file.closed


async def test_bytes_io():
    async with wrap_writer(file := io.BytesIO()) as writer:
        await writer.send_all(DATA)
        await writer.flush()
        assert file.getvalue() == DATA
    async with wrap_reader(io.BytesIO(DATA)) as reader:
        assert await receive_all(reader) == DATA


async def test_what_the_file_had_buffered_keeps_its_place():
    source, sink = open_pipe()
    sink.write(b"one\ntwo\n")
    async with wrap_writer(sink) as writer:
        await writer.send_all(b"three\n")
    assert source.readline() == b"one\n"
    async with wrap_reader(source) as reader:
        assert await receive_all(reader) == b"two\nthree\n"


def child(source):
    return subprocess.Popen(
        [sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


async def test_subprocess_pipes():
    with child("while True: print(input().upper(), flush=True)") as process:
        writer, reader = wrap_writer(process.stdin), wrap_reader(process.stdout)
        assert await cancel_when_blocked(reader.readline)
        for word in (b"one", b"two"):
            await writer.send_all(word + b"\n")
            assert (await reader.readline()).strip() == word.upper()
        await writer.flush()
        process.kill()


async def test_kill_frees_the_worker_and_its_eof_is_not_seen():
    with child("input()") as process:
        reader = wrap_reader(process.stdout, on_abandon=process.kill)
        assert await cancel_when_blocked(reader.receive_some)
        await to_thread.wait_abandoned_done()
        assert process.stdout.closed
        assert process.wait() != 0
        with pytest.raises(trio.ClosedResourceError):
            await reader.receive_some()


@pytest.mark.skipif(IS_WINE, reason="under Wine, a shutdown wakes nothing")
async def test_shutdown_frees_a_stuck_writer():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        file = ours.makefile("wb")
        writer = wrap_writer(file, on_abandon=lambda: ours.shutdown(socket.SHUT_RDWR))
        await writer.send_all(bytes(4_000_000))
        assert await cancel_when_blocked(writer.flush)
        await to_thread.wait_abandoned_done()
        assert file.closed


@pytest.mark.parametrize("buffering", [0, -1])
async def test_the_descriptor_stays_open_until_the_worker_is_out(buffering):
    source, sink = open_pipe(buffering)
    with sink:
        reader = wrap_reader(source)
        assert await cancel_when_blocked(reader.receive_some)
        await reader.aclose()
        assert not source.closed
    await to_thread.wait_abandoned_done()
    assert source.closed


async def test_cancel_a_write_on_a_full_pipe_then_retry():
    source, sink = open_pipe()
    writer = wrap_writer(sink)
    await writer.send_all(DATA)
    for _ in range(3):
        assert await cancel_when_blocked(writer.send_all, b"again")

    async def retry():
        async with writer:
            await writer.send_all(b"again")

    async with wrap_reader(source) as reader, trio.open_nursery() as nursery:
        nursery.start_soon(retry)
        assert await receive_all(reader) == DATA + b"again"


@posix_only
@pytest.mark.parametrize("lowest", [3, 1024])
def test_polling_any_descriptor_as_on_macos(lowest, monkeypatch):
    import fcntl
    import resource

    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] <= lowest:
        pytest.skip("this process may not have such a descriptor")
    source, sink = open_pipe(0)
    high = fcntl.fcntl(source, fcntl.F_DUPFD, lowest)
    monkeypatch.setattr(_files, "sys", types.SimpleNamespace(platform="darwin"))
    with source, sink, open(high, "rb") as file:
        assert not _files.poll(file, selectors.EVENT_READ, 0)
        sink.write(b"x")
        assert _files.poll(file, selectors.EVENT_READ, PATIENCE)
