"""`stdin` and `input`."""

from __future__ import annotations

import io
import os
import selectors
import stat
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from ..._util._checks import require_trio
from ..._util._fork import reset_in_child
from .._calls._registry import lock
from .._streams import _files
from .._streams._files import poll, read_some
from .._streams._read_buffer import MAX_LINE, ReadBuffer
from .._streams._reader import CHUNK_SIZE, Reader
from .._streams._serial_worker import SerialWorker
from .._streams._usage_guard import UsageGuard, unless_closed
from ._fair_lock import FairLock
from ._stdout import lock_for, write_and_wait

_NAME = "to_thread.stdin()"

#: The most seconds that `discard_pending` waits for a read that should not block.
_SETTLE = 1.0

_reader: Reader | None = None
_sources: dict[int, _Source] = {}


def _forget_parent() -> None:
    """What a parent has read is not its forked child's."""
    global _reader
    _reader = None
    _sources.clear()


class _Source(ReadBuffer):
    """One object that is or was `sys.stdin`, and what has been read from it.

    Neither the end nor an error stays: a terminal can be read again after Ctrl-D.
    """

    def __init__(self, file: Any) -> None:
        super().__init__()
        self.file = file
        self.lock = FairLock()
        self.raw = _raw_file(file)
        #: Whether the reader whose turn it is wants text, if `file` has both kinds.
        self.wants_text = False
        buffer = None if self.raw else getattr(file, "buffer", None)
        self._worker = SerialWorker(_NAME, buffer, capped=False)

    def idle(self) -> bool:
        return not (self.pending or self._worker.operation or self.lock.locked())

    async def fetch(self) -> bytes:
        worker = self._worker
        while True:
            if worker.operation is None:
                await self._start_read()
            await worker.wait()
            error = worker.recover()
            chunk: bytes | None = worker.take()
            if error is not None:
                raise error
            if chunk is not None:
                return chunk

    async def _start_read(self) -> None:
        await checkpoint_if_cancelled()
        if self.raw is None:
            self._worker.start(_read_stand_in, self.file, self.wants_text)
        elif _files.CAN_POLL:
            # A thread that waited in `read` would take a key meant for someone else.
            if not poll(self.raw, selectors.EVENT_READ, 0):
                await trio.lowlevel.wait_readable(self.raw)
                await checkpoint_if_cancelled()
            self._worker.start(_read_if_ready, self.raw)
        else:
            self._worker.start(read_some, self.raw, CHUNK_SIZE)

    def discard(self) -> None:
        super().discard()
        if _files.CAN_POLL and self.raw:
            # A worker in flight was sent for bytes that had come, which are stale too.
            # It blocks only if another process took them, and then none are left.
            operation = self._worker.in_flight()
            if operation is None or operation.ready.wait_sync(_SETTLE):
                _drop_typed_ahead(self.raw.fileno())
        self._worker.value = None

    def decode(self, line: bytes) -> str:
        """Give what the built-in gives for `line`."""
        if self.raw is None:
            return line.decode("utf-8", "surrogatepass").removesuffix("\n")
        # Only the interpreter's own stdin on POSIX leaves newlines untranslated.
        if os.name != "posix" or self.file is not sys.__stdin__:
            line = line.replace(b"\r\n", b"\n")
        return line.decode(self.file.encoding, self.file.errors).removesuffix("\n")


def _raw_file(file: Any) -> io.RawIOBase | None:
    """The file under `file`, if it is the real stdin or else may block.

    Reading that takes no lock, where a thread stuck in `sys.stdin` aborts the exit.
    """
    raw = getattr(getattr(file, "buffer", None), "raw", None)
    if not isinstance(raw, io.RawIOBase):
        return None
    if file is sys.__stdin__ or (isinstance(raw, io.FileIO) and not raw.seekable()):
        return raw
    return None


def _drop_typed_ahead(fd: int) -> None:
    if sys.platform == "win32":  # pragma: no cover
        return
    import fcntl
    import termios

    mode = os.fstat(fd).st_mode
    if os.isatty(fd):
        termios.tcflush(fd, termios.TCIFLUSH)
    elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        size = fcntl.ioctl(fd, termios.FIONREAD, bytes(4))
        os.read(fd, int.from_bytes(size, sys.byteorder))


def _read_if_ready(raw: io.RawIOBase) -> bytes | None:
    # Another process may have been quicker.
    return raw.read(CHUNK_SIZE) if poll(raw, selectors.EVENT_READ, 0) else None


def _read_stand_in(file: Any, wants_text: bool) -> bytes:
    if wants_text or not hasattr(file, "buffer"):
        line: str = file.readline()
        return line.encode("utf-8", "surrogatepass")
    return read_some(file.buffer, CHUNK_SIZE)


def _current_source() -> _Source:
    file = sys.stdin
    if file is None:
        raise RuntimeError("there is no sys.stdin to read")
    key = id(file)
    reset_in_child(_forget_parent, lock)
    with lock:
        if key not in _sources:
            for other, source in list(_sources.items()):
                if source.idle():
                    del _sources[other]
            _sources[key] = _Source(file)
        return _sources[key]


class _Stdin:
    """Sends each of the stream's calls to whatever `sys.stdin` is at the time."""

    def __init__(self, worker: SerialWorker) -> None:
        self._worker = worker

    async def receive_some(self, max_bytes: int | None) -> bytes:
        return await unless_closed(
            self._worker, self._read, lambda source: source.receive_some(max_bytes)
        )

    async def readline(self, max_bytes: int) -> bytes:
        return await unless_closed(
            self._worker, self._read, lambda source: source.readline(max_bytes)
        )

    def discard(self) -> None:
        _current_source().discard()

    async def _read(self, read: Callable[[_Source], Awaitable[bytes]]) -> bytes:
        source = _current_source()
        ticket = await source.lock.acquire()
        try:
            source.wants_text = False
            return await read(source)
        except OSError as exc:
            raise trio.BrokenResourceError(f"{_NAME} failed: {exc!r}") from exc
        finally:
            source.lock.release(ticket)


@enable_ki_protection
def stdin() -> Reader:
    """Return the process's stream of bytes from `sys.stdin`.

    It is a stream as from `wrap_reader`, good across `trio.run` calls, and it shares
    its pending bytes with `input`. It follows `sys.stdin` when that is replaced.
    Closing it leaves the descriptor open, and the next call returns a new stream.

    On POSIX, a cancelled read leaves no thread behind to take the next key.
    """
    global _reader
    reset_in_child(_forget_parent, lock)
    with lock:
        if _reader is None or _reader._guard.worker.closed.get():
            worker = SerialWorker(
                _NAME, None
            )  # it runs nothing: the sources outlive a close
            _reader = Reader(UsageGuard(worker), _Stdin(worker))
        return _reader


async def input(prompt: object = "") -> str:
    """Like the built-in `input`, but cancellable, and without line editing.

    If cancelled, it takes nothing: what was typed goes to the next read, unless you
    call ``stdin().discard_pending()``. Concurrent calls queue, each with its prompt.

    Raises:
        EOFError: The input has ended.
        ValueError: The line is longer than 16 MiB.
    """
    require_trio("to_thread.input()")
    return await _input(str(prompt))


@enable_ki_protection
async def _input(prompt: str) -> str:
    source = _current_source()
    ticket = await source.lock.acquire()
    try:
        if b"\n" not in source.pending:
            await _show_buffered_text(sys.stderr)
            if not prompt:
                await _show_buffered_text(sys.stdout)
        if prompt and sys.stdout is not None:
            await write_and_wait(sys.stdout, prompt)
        source.wants_text = True
        line = await source.readline(MAX_LINE)
    finally:
        source.lock.release(ticket)
    if not line:
        raise EOFError("EOF when reading a line")
    return source.decode(line)


async def _show_buffered_text(file: Any) -> None:
    # Not worth a wait in the queue: whoever reads our output may want us to read first.
    if file is not None and not lock_for(file).locked():
        try:
            await write_and_wait(file, "")
        except (OSError, ValueError):  # as in the built-in
            pass
