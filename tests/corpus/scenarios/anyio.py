"""Scenarios for AnyIO, on its Trio backend."""

import os
import subprocess
import tempfile
from pathlib import Path

import anyio
import anyio.from_thread
import trio
from anyio.streams.file import FileWriteStream
from anyio.streams.tls import TLSStream

from ..peers import HOST, serving, tls_contexts


async def stream_keeps_item(trial):
    send, receive = anyio.create_memory_object_stream(1)
    received = []
    with send, receive:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send.send, "item")
            with trial.cancellable():
                received.append(await receive.receive())
        buffered = receive.statistics().current_buffer_used
    assert len(received) + buffered == 1, "the item was lost"


async def condition_passes_notification(trial):
    condition = anyio.Condition()
    woken = []

    async def wait():
        async with condition:
            await condition.wait()
            woken.append(True)

    async def wait_second():
        await trio.sleep(1)
        with trio.move_on_after(10):
            await wait()

    async def notify():
        await trio.sleep(2)
        async with condition:
            condition.notify()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait_second)
        nursery.start_soon(notify)
        with trial.cancellable():
            await wait()
    assert woken, "the notification woke nobody"


async def process_is_cleaned_up(trial):
    with trial.cancellable():
        async with await anyio.open_process(["cat"], stderr=subprocess.DEVNULL):
            pass


async def directory_is_removed_on_exit(trial):
    with tempfile.TemporaryDirectory() as parent:
        directory = anyio.TemporaryDirectory(dir=parent)
        await directory.__aenter__()  # entering had a bug of its own, mended later
        with trial.cancellable():
            await directory.__aexit__(None, None, None)
        assert not os.listdir(parent), "the directory was left behind"


async def directory_is_removed_on_entry(trial):
    with tempfile.TemporaryDirectory() as parent:
        directory = anyio.TemporaryDirectory(dir=parent)
        with trial.cancellable():
            async with directory:
                pass
        assert not os.listdir(parent), "the directory was left behind"


async def directory_is_removed_by_cleanup(trial):
    with tempfile.TemporaryDirectory() as parent:
        directory = anyio.TemporaryDirectory(dir=parent)
        async with directory:
            with trial.cancellable():
                await directory.cleanup()
            assert not os.listdir(parent), "the directory was left behind"


async def file_is_closed(trial):
    with trial.cancellable():
        async with await anyio.open_file(__file__) as file:
            await file.readline()


async def file_stream_is_flushed(trial):
    with tempfile.TemporaryDirectory() as parent:
        path, sent = Path(parent, "file"), b""
        stream = await FileWriteStream.from_path(path)
        with trial.cancellable():
            async with stream:
                await stream.send(b"data")
                sent = b"data"
        assert path.read_bytes() == sent, "a write was lost"


async def rollover_keeps_contents(trial):
    async with anyio.SpooledTemporaryFile(max_size=100) as file:
        await file.write(b"data")
        with trial.cancellable():
            await file.rollover()
        await file.seek(0)
        assert await file.read() == b"data", "the contents were lost"


async def tcp_socket_is_closed(trial):
    async with serving(trio.aclose_forcefully) as port:
        with trial.cancellable():
            async with await anyio.connect_tcp(HOST, port):
                pass


async def udp_socket_is_closed(trial):
    with trial.cancellable():
        async with await anyio.create_udp_socket(local_host=HOST):
            pass


async def closing_is_a_checkpoint(trial):
    socket = await anyio.create_udp_socket(local_host=HOST)
    with trial.cancellable() as scope:
        was_cancelled = scope.cancel_called
        await socket.aclose()
    assert scope.cancelled_caught or not was_cancelled, "aclose() was no checkpoint"


async def tls_sends_no_garbage(trial):
    server_context, client_context = tls_contexts()
    done, received = trio.Event(), bytearray()

    async def read(stream):
        stream = trio.SSLStream(
            stream, server_context, server_side=True, https_compatible=True
        )
        try:
            async for data in stream:
                received.extend(data)
        except trio.BrokenResourceError:
            pass
        done.set()

    async with serving(read) as port, await anyio.connect_tcp(HOST, port) as tcp:
        stream = await TLSStream.wrap(tcp, hostname=HOST, ssl_context=client_context)
        with trial.cancellable():
            await stream.send(b"first")
        try:
            await stream.send(b"second")
        except anyio.BrokenResourceError:
            return
        await tcp.send_eof()
        await done.wait()
    assert received.endswith(b"second"), "the peer could not read what was sent"


async def primitives_are_released(trial):
    lock, semaphore = anyio.Lock(), anyio.Semaphore(1)
    limiter = anyio.CapacityLimiter(1)

    async def use():
        async with limiter:
            await anyio.sleep(1)
        async with semaphore:
            await anyio.sleep(1)
        async with lock:
            await anyio.sleep(1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(use)
        with trial.cancellable():
            await use()
    assert (lock.locked(), semaphore.value, limiter.borrowed_tokens) == (False, 1, 0)


async def task_group_ends_its_tasks(trial):
    running = set()

    async def child(name, task_status=anyio.TASK_STATUS_IGNORED):
        running.add(name)
        try:
            await anyio.to_thread.run_sync(int)
            task_status.started()
            with anyio.move_on_after(1):
                await anyio.sleep_forever()
        finally:
            running.remove(name)

    with trial.cancellable():
        async with anyio.create_task_group() as group:
            await group.start(child, "started")
            group.start_soon(child, "soon")
    assert not running


async def portal_passes_cancellation_on(trial):
    with trial.cancellable():
        async with anyio.from_thread.BlockingPortal() as portal:
            await anyio.to_thread.run_sync(portal.start_task_soon, anyio.sleep, 1)
