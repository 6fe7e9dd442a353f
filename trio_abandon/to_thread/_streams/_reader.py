"""`wrap_reader`: a receive stream over a blocking binary file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import trio
from trio.lowlevel import enable_ki_protection

from ..._util._checks import check_count
from ._files import check_binary_file, describe, read_some
from ._guard import Guard, closes_on_abandon
from ._read_buffer import MAX_LINE, Intake
from ._serial_worker import Lane

CHUNK_SIZE = 65536


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


class _Bytes(Protocol):
    async def receive_some(self, max_bytes: int | None) -> bytes: ...
    async def readline(self, max_bytes: int) -> bytes: ...
    def discard(self) -> None: ...


class Reader(trio.abc.ReceiveStream):
    """What `wrap_reader` and `stdin` return."""

    def __init__(self, guard: Guard, intake: _Bytes) -> None:
        self._guard = guard
        self._intake = intake

    @enable_ki_protection
    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Return some bytes as soon as there are any, or ``b""`` at the end.

        If cancelled, it takes none: what it was waiting for goes to the next read.
        """
        if max_bytes is not None:
            check_count("max_bytes", max_bytes)
        with self._guard:
            return await self._intake.receive_some(max_bytes)

    @enable_ki_protection
    async def readline(self, max_bytes: int = MAX_LINE) -> bytes:
        r"""Return a line with its ``b"\n"``, the last one maybe without, then ``b""``.

        If cancelled, the part of the line that has come goes to the next read.

        Raises:
            ValueError: The line is longer than `max_bytes`. It is kept.
        """
        check_count("max_bytes", max_bytes)
        with self._guard:
            return await self._intake.readline(max_bytes)

    @enable_ki_protection
    def discard_pending(self) -> None:
        """Drop the bytes that were taken from the file and that no read has returned.

        Call it before a new question, so that a late answer to the last one is not
        taken for the reply. On `stdin`, it also drops what was typed ahead.
        """
        self._guard.lane.check_open()
        self._intake.discard()

    @enable_ki_protection
    async def aclose(self) -> None:
        """Close the stream, and the file off the Trio thread, even if cancelled.

        It never waits for a stuck read: the worker closes the file once it is free.
        """
        await self._guard.lane.aclose()


class _FileIntake(Intake):
    def __init__(self, lane: Lane, file: Readable, chunk_size: int) -> None:
        super().__init__()
        self._lane = lane
        self._file = file
        self._chunk_size = chunk_size

    async def fetch(self) -> bytes:
        lane = self._lane
        while True:
            await lane.resume_or_run(read_some, self._file, self._chunk_size)
            if lane.value == b"":  # left in place, so that the end repeats
                return b""
            chunk: bytes | None = lane.take()
            if chunk is not None:
                return chunk

    def discard(self) -> None:
        super().discard()
        if self._lane.value:
            self._lane.value = None


def wrap_reader(
    file: Readable,
    *,
    chunk_size: int = CHUNK_SIZE,
    close_on_abandon: bool = False,
    on_abandon: Callable[[], object] | None = None,
) -> Reader:
    """Wrap a blocking binary file in a `trio.abc.ReceiveStream` that loses nothing.

    A cancelled read leaves at once, and what it was waiting for goes to the next
    read. At most one read is in flight, and none starts unasked. The end of the file
    repeats, and so does an error, as a `trio.BrokenResourceError` from it. The stream
    owns the file from here on.

    Args:
        chunk_size: The most that one blocking read asks for.
        close_on_abandon: A cancelled call closes the stream for good, and the file
            once its worker is free.
        on_abandon: Frees the worker, as a socket's ``shutdown`` or a process's ``kill``
            does. It runs once, on another thread, when a call is cancelled or the
            stream is closed during a read. It implies `close_on_abandon`.
    """
    check_binary_file(file, "read", "use wrap_iterator() for its lines")
    check_count("chunk_size", chunk_size)
    close_on_abandon = closes_on_abandon(close_on_abandon, on_abandon)
    lane = Lane(
        f"wrap_reader({describe(file)})",
        file,
        close=getattr(file, "close", None),
        on_abandon=on_abandon,
    )
    return Reader(Guard(lane, close_on_abandon), _FileIntake(lane, file, chunk_size))
