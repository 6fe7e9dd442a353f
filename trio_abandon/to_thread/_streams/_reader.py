"""`wrap_reader`: a receive stream over a blocking binary file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import trio
from trio.lowlevel import checkpoint, enable_ki_protection

from ..._util._checks import check_count
from ._files import CHUNK_SIZE, check_binary_file, chunk_reader, describe
from ._worker import SerialWorker, UsageGuard

#: The longest line that `readline` accepts unless told otherwise.
MAX_LINE = 16 * 2**20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


class _Bytes(Protocol):
    """A `ReadBuffer`, or for `stdin` something that picks one at each call."""

    async def receive_some(self, max_bytes: int | None) -> bytes: ...
    async def readline(self, max_bytes: int) -> bytes: ...
    def discard(self) -> None: ...


class Reader(trio.abc.ReceiveStream):
    """The `trio.abc.ReceiveStream` that `wrap_reader` and `stdin` return.

    A cancelled read leaves at once, and the bytes that it was waiting for go to the
    next read. If `wrap_reader` was given ``close_on_abandon``, ``on_abandon`` or
    ``interrupt_sockets``, a cancelled read closes the stream instead.

    As with Trio's own streams, one task reads at a time. A second gets
    `trio.BusyResourceError`.
    """

    def __init__(self, guard: UsageGuard, buffer: _Bytes) -> None:
        self._guard = guard
        self._buffer = buffer

    @enable_ki_protection
    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Return some bytes as soon as there are any, or ``b""`` at the end.

        If cancelled, it takes none: what it was waiting for goes to the next read.
        """
        if max_bytes is not None:
            check_count("max_bytes", max_bytes)
        with self._guard:
            return await self._buffer.receive_some(max_bytes)

    @enable_ki_protection
    async def __anext__(self) -> bytes:
        # Trio's own is open to Ctrl-C, which could land there with the bytes taken.
        if data := await self.receive_some():
            return data
        raise StopAsyncIteration

    @enable_ki_protection
    async def readline(self, max_bytes: int = MAX_LINE) -> bytes:
        r"""Return a line with its ``b"\n"``, the last one maybe without, then ``b""``.

        If cancelled, the part of the line that has come goes to the next read.

        Raises:
            ValueError: The line is longer than ``max_bytes``. It is kept.
        """
        check_count("max_bytes", max_bytes)
        with self._guard:
            return await self._buffer.readline(max_bytes)

    @enable_ki_protection
    def discard_pending(self) -> None:
        """Drop the bytes that were taken from the file and that no read has returned.

        Call it before a new question, so that a late answer to the last one is not
        taken for the reply. On `stdin`, it also drops what was typed ahead.
        """
        self._guard.worker.check_open()
        self._buffer.discard()

    @enable_ki_protection
    async def aclose(self) -> None:
        """Close the stream, and the file off the Trio thread, even if cancelled.

        It never waits for a stuck read: the worker closes the file once it is free.
        """
        await self._guard.worker.aclose()


class ReadBuffer(ABC):
    """Cuts chunks to size or into lines. It holds one line and one chunk at most.

    A call takes bytes out only after its last checkpoint. So if it is cancelled, or
    Ctrl-C comes, they are all still here.
    """

    def __init__(self) -> None:
        self.pending = bytearray()
        self._scanned = 0  # no newline before here, which keeps a long line linear

    @abstractmethod
    async def fetch(self) -> bytes:
        """Get the next chunk, empty at the end. A checkpoint that loses nothing."""

    def discard(self) -> None:
        self.pending.clear()
        self._scanned = 0

    async def receive_some(self, max_bytes: int | None) -> bytes:
        if self.pending:
            await checkpoint()
        if not self.pending:
            chunk = await self.fetch()
            if max_bytes is None or len(chunk) <= max_bytes:
                return chunk
            self.pending += chunk
        return self.pop(max_bytes or len(self.pending))

    async def readline(self, max_bytes: int) -> bytes:
        if self.pending:
            await checkpoint()
        while (end := self.pending.find(b"\n", self._scanned, max_bytes)) < 0:
            self._scanned = min(len(self.pending), max_bytes)
            if len(self.pending) > max_bytes:
                raise ValueError(
                    f"the line is longer than max_bytes, which is {max_bytes};"
                    " it is still there to read"
                )
            chunk = await self.fetch()
            if not chunk:
                return self.pop(len(self.pending))
            self.pending += chunk
        return self.pop(end + 1)

    def pop(self, count: int) -> bytes:
        data = bytes(self.pending[:count])
        del self.pending[:count]
        self._scanned = max(0, self._scanned - count)
        return data


class _FileBuffer(ReadBuffer):
    def __init__(self, worker: SerialWorker, file: Readable, chunk_size: int) -> None:
        super().__init__()
        self._worker = worker
        self._read = chunk_reader(file)
        self._chunk_size = chunk_size

    async def fetch(self) -> bytes:
        worker = self._worker
        while True:
            await worker.resume_or_run(self._read, self._chunk_size)
            if worker.value == b"":  # left in place, so that the end repeats
                return b""
            chunk: bytes | None = worker.take()
            if chunk is not None:
                return chunk

    def discard(self) -> None:
        super().discard()
        if self._worker.value:
            self._worker.value = None


def wrap_reader(
    file: Readable,
    *,
    chunk_size: int = CHUNK_SIZE,
    close_on_abandon: bool = False,
    on_abandon: Callable[[], object] | None = None,
    interrupt_sockets: bool = False,
) -> Reader:
    """Wrap a blocking binary file in a `trio.abc.ReceiveStream` that loses nothing.

    A read that is abandoned in a plain thread still takes its bytes, and nobody ever
    sees them. Here a cancelled read leaves at once, and what it was waiting for goes to
    the next one. So a timeout is safe::

        async with to_thread.wrap_reader(port) as reader:
            with trio.move_on_after(1):
                return await reader.readline()
            print("still waiting")
            return await reader.readline()  # the whole line

    At most one read is in flight, and none starts unasked. The end of the file repeats.
    So does an error, as a `trio.BrokenResourceError` from it. The stream owns the file
    from here on, and closes it.

    Args:
        chunk_size: The most that one blocking read asks for.
        close_on_abandon: A cancelled call closes the stream for good, and the file
            once its worker is free.
        on_abandon: Frees the worker, as a socket's ``shutdown`` or a process's ``kill``
            does. It runs once, on another thread, when a call is cancelled or the
            stream is closed during a read. It implies ``close_on_abandon``.
        interrupt_sockets: When a call is cancelled, hang up on the socket that the
            worker is blocked on, and raise `Interrupted` there, as `run_sync` does. The
            close that follows counts as cleanup. It implies ``close_on_abandon``.
    """
    check_binary_file(file, "read", "use wrap_iterator() for its lines")
    check_count("chunk_size", chunk_size)
    worker = SerialWorker(
        f"wrap_reader({describe(file)})",
        file,
        close=getattr(file, "close", None),
        on_abandon=on_abandon,
        interrupt_sockets=interrupt_sockets,
    )
    return Reader(
        UsageGuard(worker, close_on_abandon), _FileBuffer(worker, file, chunk_size)
    )
