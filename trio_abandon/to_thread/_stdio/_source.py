"""One object that is or was `sys.stdin`, and what has been read from it."""

from __future__ import annotations

import io
import os
import selectors
import stat
import sys
from typing import Any

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ..._util._errors import safe_getattr
from .._streams import _files
from .._streams._blocking_io import chunk_reader
from .._streams._files import CHUNK_SIZE, poll
from .._streams._read_buffer import MAX_LINE, ReadBuffer
from .._streams._serial_worker import SerialWorker
from .._streams._wrapping import built_in_owner
from ._fair_lock import FairLock
from ._line_format import LineFormat, newline_of
from ._text_files import own_buffer

NAME = "to_thread.stdin()"

#: The most seconds that `discard_pending` waits for a read that should not block.
_SETTLE = 1.0

#: The most seconds that a worker waits for a key where Trio cannot.
_WATCH = 0.05

#: How a stand-in's text is kept as bytes: the encoding, and its error handler.
_AS_BYTES = "utf-8", "surrogatepass"


def readable_underneath(file: object) -> io.TextIOWrapper | None:
    """The text file that `file` is, if we should read the raw file under it.

    A raw read takes no lock, where a thread that is stuck in `sys.stdin` aborts the
    interpreter's exit. So we do that for the real stdin and for one that may block,
    unless some layer of it has been changed. Any other object is a stand-in, which
    we read through its own methods.
    """
    text: io.TextIOWrapper | None = built_in_owner(file, "readline", io.TextIOWrapper)
    buffer = safe_getattr(text, "buffer")
    if (
        built_in_owner(buffer, "read", io.BufferedReader) is None
        or built_in_owner(buffer, "read1", io.BufferedReader) is None
    ):
        return None
    if text is sys.__stdin__:
        return text
    raw = built_in_owner(buffer.raw, "readinto", io.FileIO)
    return None if raw is None or raw.seekable() else text


class StdinSource(ReadBuffer):
    """Hold `lock` to read.

    Neither the end nor an error stays: a terminal can be read again after Ctrl-D.
    """

    def __init__(self, file: Any, *, read_raw: bool) -> None:
        super().__init__()
        self.lock = FairLock()
        #: Whether the holder of `lock` wants text, of a stand-in that has bytes too.
        self.wants_text = False
        self._file = file
        self._raw = file.buffer.raw if read_raw else None
        used = self._raw if read_raw else safe_getattr(file, "buffer")
        self._worker = SerialWorker(NAME, used, capped=False)
        self._format = LineFormat(*_AS_BYTES, "\n")
        self._fetches_line = False  # the latest read is a stand-in's `readline`
        self._searched = 0  # no line ends before here, which keeps a long one linear
        self._in_refused_line = False

    def idle(self) -> bool:
        return not (
            self.pending
            or self._in_refused_line
            or self._worker.operation
            or self.lock.locked()
        )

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
        worker, raw = self._worker, self._raw
        if raw is None:
            buffer = None if self.wants_text else own_buffer(self._file, "readline")
            self._fetches_line = buffer is None
            if buffer is None:
                worker.start(_read_text_line, self._file)
            else:
                worker.start(chunk_reader(buffer), CHUNK_SIZE)
        elif not _files.CAN_POLL:
            worker.start(chunk_reader(raw), CHUNK_SIZE)
        # A thread that waited in `read` would take a key meant for someone else.
        elif poll(raw, selectors.EVENT_READ, 0) or await _wait_readable(raw):
            worker.start(_read_if_ready, raw)
        else:
            worker.start(_watch, raw)

    async def read_text_line(self) -> str:
        """Return what the file's ``readline`` would. If cancelled, it takes nothing.

        A line that is too long stays for `stdin()`, and the next call here skips it.
        """
        if self.pending:
            await checkpoint()
        line_format = self._current_format()
        self._searched = 0
        while True:
            end = line_format.find_end(self.pending, self._searched)
            self._searched = line_format.searched(len(self.pending))
            if self._in_refused_line:
                self.pop(end or self._searched)
                self._searched = 0
                if end is not None:
                    self._in_refused_line = False
                    continue
            elif (end or len(self.pending)) > MAX_LINE:
                self._in_refused_line = True
                raise ValueError(
                    f"the line is longer than {MAX_LINE} bytes;"
                    " the next input() goes on after it"
                )
            elif end is not None:
                return line_format.decode(self.pop(end))
            chunk = await self.fetch()
            if not chunk:
                rest = self.pop(len(self.pending))
                refused, self._in_refused_line = self._in_refused_line, False
                return "" if refused else line_format.decode(rest)
            is_whole = self._fetches_line and not (
                self.pending or self._in_refused_line
            )
            if is_whole and len(chunk) <= MAX_LINE:  # however it ends
                return line_format.decode(chunk)
            self.pending += chunk

    def _current_format(self) -> LineFormat:
        if self._raw is not None:  # which `reconfigure` may have changed
            file = self._file
            settings = file.encoding, file.errors, newline_of(file)
            if settings != self._format.settings:
                self._format = LineFormat(*settings)
        return self._format

    def passed(self, data: bytes | bytearray) -> None:
        """Note bytes that left by another way than `read_text_line`."""
        if self._in_refused_line and b"\n" in data:
            self._in_refused_line = False

    def discard(self) -> None:
        self.passed(self.pending)
        super().discard()
        self._searched = 0
        if _files.CAN_POLL and self._raw is not None:
            # A worker in flight was sent for bytes that had come, which are stale too.
            # It blocks only if another process took them, and then none are left.
            operation = self._worker.in_flight()
            if operation is None or operation.ready.wait_sync(_SETTLE):
                self.passed(_drop_typed_ahead(self._raw.fileno()))
        self.passed(self._worker.value or b"")
        self._worker.value = None


async def _wait_readable(raw: io.RawIOBase) -> bool:
    """False if Trio cannot wait for `raw`: on macOS, kqueue refuses ``/dev/tty``."""
    try:
        await trio.lowlevel.wait_readable(raw)
    except OSError:
        return False
    await checkpoint_if_cancelled()
    return True


def _drop_typed_ahead(fd: int) -> bytes:
    """Return what was dropped from a pipe. A terminal does not show it."""
    if sys.platform == "win32":  # pragma: no cover
        return b""
    import fcntl
    import termios

    mode = os.fstat(fd).st_mode
    if os.isatty(fd):
        termios.tcflush(fd, termios.TCIFLUSH)
    elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        size = fcntl.ioctl(fd, termios.FIONREAD, bytes(4))
        return os.read(fd, int.from_bytes(size, sys.byteorder))
    return b""


# In the worker. None means "ask again".


def _read_if_ready(raw: io.RawIOBase) -> bytes | None:
    # Another process may have read the bytes since Trio saw them.
    return raw.read(CHUNK_SIZE) if poll(raw, selectors.EVENT_READ, 0) else None


def _watch(raw: io.RawIOBase) -> None:
    """Wait a moment for a key, and leave it unread, as the caller may have gone."""
    poll(raw, selectors.EVENT_READ, _WATCH)


def _read_text_line(file: Any) -> bytes:
    if isinstance(file, (io.RawIOBase, io.BufferedIOBase)):  # say so before it is read
        raise TypeError(
            f"sys.stdin must be a text file, not the binary {type(file).__name__}:"
            " wrap it in io.TextIOWrapper"
        )
    line = file.readline()
    if not isinstance(line, str):
        raise TypeError(
            "sys.stdin must be a text file, but its readline() gave"
            f" {type(line).__name__}, not str"
        )
    return line.encode(*_AS_BYTES)
