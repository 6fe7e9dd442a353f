"""`stdin` and `input`.

Standard input is shared: with the built-in `input`, with child processes, and with the
shell once we have exited. A thread that waited in ``read`` after its caller had left
would take a line that was meant for one of those. So on POSIX it is Trio that waits,
until the descriptor is readable, and a worker only fetches what has already come.
"""

from __future__ import annotations

import io
import selectors
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ..._util._checks import require_trio
from ..._util._ctrl_c import call_interruptibly
from ..._util._fork import reset_in_child
from .._calls._slots import lock
from .._streams import _files
from .._streams._files import CHUNK_SIZE, built_in_owner, chunk_reader, poll
from .._streams._operation import reset_buffer
from .._streams._reader import MAX_LINE, ReadBuffer, Reader
from .._streams._worker import SerialWorker, UsageGuard, broken_by, unless_closed
from ._stdout import lock_for, write_and_wait
from ._terminal import cut_line_length, drop_typed_ahead, end_console_read
from ._text_files import FileLock, LineFormat, has_read_text, newline_of, own_buffer

NAME = "to_thread.stdin()"

#: The most seconds that `discard_pending` waits for a read that should not block.
_SETTLE = 1.0

#: The most seconds that a worker waits for a key where Trio cannot.
_WATCH = 0.05

#: About the most bytes of a long line that a worker fetches at a time.
_LONGEST_TRIP = 4 * CHUNK_SIZE

#: What `open` puts under a buffer. A Windows console has a class of its own.
_RAW_FILES = io.FileIO, getattr(io, "_WindowsConsoleIO", io.FileIO)

#: How a stand-in's text is kept as bytes: the encoding, and its error handler.
_AS_BYTES = "utf-8", "surrogatepass"


def readable_underneath(file: object) -> io.TextIOWrapper | None:
    """The text file that ``file`` is, if we should read the bytes under it.

    Only there can we wait without reading. So we do that for the real stdin and for
    one that may block, unless some layer of it has been changed. Any other object is
    a stand-in, which we read through its own methods.
    """
    text: io.TextIOWrapper | None = built_in_owner(file, "readline", io.TextIOWrapper)
    if text is None:
        return None
    buffer: Any = text.buffer
    if (
        built_in_owner(buffer, "read", io.BufferedReader) is None
        or built_in_owner(buffer, "read1", io.BufferedReader) is None
    ):
        return None
    if text is sys.__stdin__:
        return text
    is_plain = any(built_in_owner(buffer.raw, "readinto", kind) for kind in _RAW_FILES)
    return text if is_plain and not buffer.raw.seekable() else None


class StdinSource(ReadBuffer):
    """One object that is or was `sys.stdin`, and what has been read from it.

    Hold ``lock`` to read. Neither the end nor an error stays, because a terminal can
    be read again after Ctrl-D.
    """

    def __init__(self, file: Any, *, read_raw: bool) -> None:
        super().__init__()
        self.lock = FileLock()
        #: Whether the holder of `lock` wants text, of a stand-in that has bytes too.
        self.wants_text = False
        self._file = file
        self._raw = file.buffer.raw if read_raw else None
        self._is_terminal = read_raw and file.buffer.raw.isatty()
        #: How many bytes we have left in the file's buffer, where no poll sees them.
        self._left_in_buffer = 0
        self._worker = SerialWorker(NAME, getattr(file, "buffer", None), capped=False)
        self._format = LineFormat(*_AS_BYTES, "\n")
        self._fetches_line = False  # the latest read is a stand-in's `readline`
        self._searched = 0  # no line ends before here, which keeps a long one linear
        self._in_refused_line = False

    def idle(self) -> bool:
        """Whether it can be forgotten without losing input."""
        return not (
            self.pending
            or self._left_in_buffer
            or self._in_refused_line
            or self._worker.operation
            or self.lock.locked()
        )

    def may_block(self) -> bool:
        return not self._left_in_buffer and b"\n" not in self.pending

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
                if self._is_terminal:
                    self._refuse_if_cut(chunk)
                return chunk

    def _refuse_if_cut(self, line: bytes) -> None:
        limit = cut_line_length(self._file.fileno(), line)
        if limit is not None:
            self.pop(len(self.pending))  # a start of it, which Ctrl-D had sent ahead
            raise ValueError(
                f"the terminal keeps only {limit} bytes of a line, and this one filled"
                " them, so it was dropped; pass long text in a file or a pipe"
            )

    async def _start_read(self) -> None:
        """Send a worker for the next bytes, if possible only once they have come."""
        await checkpoint_if_cancelled()
        worker, raw = self._worker, self._raw
        if raw is None:
            buffer = None if self.wants_text else own_buffer(self._file, "readline")
            self._fetches_line = buffer is None
            if buffer is None:
                worker.start(_read_text_line, self._file)
            else:
                worker.start(chunk_reader(buffer), CHUNK_SIZE)
            return
        if _files.CAN_POLL and not self._left_in_buffer:
            is_ready = _has_come(raw) or await _wait_readable(raw)
            if not is_ready:
                worker.start(_watch, raw)
                return
        if not self._is_terminal:
            worker.start(self._read_through_buffer, self.wants_text)
        elif _files.CAN_POLL:
            worker.start(_read_if_ready, raw)
        else:
            worker.start(chunk_reader(raw), CHUNK_SIZE)

    def _read_through_buffer(self, one_line: bool) -> bytes | None:
        """In the worker: read from a pipe or a file. None means "ask again".

        Unlike a terminal, these hand out many lines at a time. Those after ours stay in
        the file's own buffer, where the built-in `input` will find them too.
        """
        buffer: io.BufferedReader = self._file.buffer
        left, self._left_in_buffer = self._left_in_buffer, 0
        must_poll = _files.CAN_POLL and not left
        # Another process may have read the bytes since Trio saw them.
        if must_poll and not _has_come(buffer.raw):
            return None
        if one_line:
            chunk = self._read_up_to_newline(buffer)
        else:  # all that is in the buffer, or else one read
            chunk = buffer.read1(max(CHUNK_SIZE, left))
        return chunk or buffer.raw.read(1)  # which can tell the end from "not yet"

    def _read_up_to_newline(self, buffer: io.BufferedReader) -> bytes:
        # The buffer is small. A trip to a thread for each fill would make a long line
        # several times slower, so go on for as long as that cannot block.
        chunk = bytearray()
        while ahead := buffer.peek():
            if b"\n" in ahead:
                size = ahead.index(b"\n") + 1
                self._left_in_buffer = len(ahead) - size
                chunk += buffer.read(size)
                break
            chunk += buffer.read(len(ahead))
            if len(chunk) >= _LONGEST_TRIP or not _has_come(buffer.raw):
                break
        return bytes(chunk)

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
            length = len(self.pending) if end is None else end
            if self._in_refused_line and end is None:
                self.pop(self._searched)
                self._searched = 0
            elif self._in_refused_line:
                self.pop(length)
                self._searched = 0
                self._in_refused_line = False
                continue
            elif length > MAX_LINE:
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
                if self._in_refused_line:
                    self._in_refused_line = False
                    return ""
                return line_format.decode(rest)
            # What a stand-in's `readline` gives is a line, however it ends.
            starts_line = not self.pending and not self._in_refused_line
            if self._fetches_line and starts_line and len(chunk) <= MAX_LINE:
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
        """Drop stale input from each place where it can wait.

        Those are our own buffer, the read in flight, the file's buffer, and the
        terminal or the pipe.
        """
        self.passed(self.pending)
        super().discard()
        self._searched = 0
        if self._raw is not None and self._settle():
            self._drop_value()
            if self._left_in_buffer:  # in a worker: another thread may hold its lock
                self._worker.start(self._read_through_buffer, False)
            if self._settle():
                self._drop_value()
                self.passed(drop_typed_ahead(self._raw.fileno()))
        self._drop_value()

    def _settle(self) -> bool:
        """Get the read in flight to end, and say whether it has."""
        operation = self._worker.in_flight()
        if operation is None:
            return True
        if _files.CAN_POLL or self._left_in_buffer:
            # The worker was sent for bytes that had come, which are stale too. It
            # blocks only if another process took them, and then none are left.
            return operation.ready.wait_sync(_SETTLE)
        if self._is_terminal:
            # A half-typed line is inside this read. If the user's own Enter beats ours,
            # ours stays in the console, and is dropped with what was typed ahead.
            end_console_read()
            return operation.ready.wait_sync(_SETTLE)
        return False

    def _drop_value(self) -> None:
        self.passed(self._worker.value or b"")
        self._worker.value = None

    def forget_parent(self) -> None:
        if self._left_in_buffer:
            reset_buffer(self._file.buffer)


async def _wait_readable(raw: io.RawIOBase) -> bool:
    """False if Trio cannot wait for `raw`: on macOS, kqueue refuses ``/dev/tty``."""
    try:
        await trio.lowlevel.wait_readable(raw)
    except OSError:
        return False
    await checkpoint_if_cancelled()
    return True


# In the worker. None means "ask again".


def _has_come(raw: object) -> bool:
    """Whether we know that a read would not block."""
    return _files.CAN_POLL and poll(raw, selectors.EVENT_READ, 0)


def _read_if_ready(raw: io.RawIOBase) -> bytes | None:
    # Another process may have read the bytes since Trio saw them.
    return raw.read(CHUNK_SIZE) if _has_come(raw) else None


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


# The public side: one stream for the process, over whichever source is current.

_reader: Reader | None = None

#: By a file's id, which its source keeps in use, and whether we read underneath it.
_sources: dict[tuple[int, bool], StdinSource] = {}


def _forget_parent() -> None:
    """What a parent has read is not its forked child's."""
    global _reader
    _reader = None
    while _sources:
        _sources.popitem()[1].forget_parent()


def _current_source() -> StdinSource:
    file = sys.stdin
    if file is None:
        raise RuntimeError("there is no sys.stdin to read")
    text = readable_underneath(file)
    reset_in_child(_forget_parent, lock)
    with lock:
        # Once the built-in has read from a pipe or a file, the next lines are in the
        # text layer, and we must go through that too. We keep to it from then on: while
        # a worker of ours is inside that layer, it looks unused.
        if text is None:
            read_raw = False
        elif text.isatty():
            read_raw = True
        else:
            read_raw = (id(file), False) not in _sources and not has_read_text(text)
        if read_raw:
            file = text
        key = id(file), read_raw
        if key not in _sources:
            for other, source in list(_sources.items()):
                if source.idle():
                    del _sources[other]
            _sources[key] = StdinSource(file, read_raw=read_raw)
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

    async def _read(self, read: Callable[[StdinSource], Awaitable[bytes]]) -> bytes:
        source = _current_source()
        ticket = await source.lock.acquire()
        try:
            source.wants_text = False
            data = await read(source)
            source.passed(data)
            return data
        except OSError as exc:
            raise broken_by(NAME, exc) from exc
        finally:
            source.lock.release(ticket)


@enable_ki_protection
def stdin() -> Reader:
    """Return the process's stream of bytes from `sys.stdin`.

    It is a stream as from `wrap_reader`, good across `trio.run` calls, and it shares
    its pending bytes with `input`. It follows `sys.stdin` when that is replaced.
    Closing it leaves the descriptor open, and the next call returns a new stream.

    A cancelled read loses nothing: what was typed goes to the next read. On POSIX, a
    cancelled read of a terminal leaves no thread behind to take the next key::

        with trio.move_on_after(10):
            line = await to_thread.stdin().readline()
    """
    global _reader
    reset_in_child(_forget_parent, lock)
    with lock:
        if _reader is None or _reader._guard.worker.closed.get():
            # It only records the close. The sources read, and outlive the stream.
            worker = SerialWorker(NAME, None)
            _reader = Reader(UsageGuard(worker), _Stdin(worker))
        return _reader


@enable_ki_protection
async def input(prompt: object = "") -> str:
    """Like the built-in `input`, but cancellable, and without line editing.

    If cancelled, it takes nothing: what was typed goes to the next read. Before a
    question that a late answer must not settle, drop that::

        to_thread.stdin().discard_pending()
        with trio.move_on_after(10):
            answer = await to_thread.input("Delete it? [y/N] ")

    Concurrent calls queue, each with its prompt.

    Raises:
        EOFError: The input has ended.
        ValueError: The line is longer than 16 MiB, or than the terminal keeps, which
            is 4,094 bytes on Linux. The next call goes on after that line.
    """
    require_trio("to_thread.input()")
    text = call_interruptibly(str, prompt)
    source = _current_source()
    ticket = await source.lock.acquire()
    try:
        if source.may_block():
            await _show_buffered_text(sys.stderr)
            if not text:
                await _show_buffered_text(sys.stdout)
        if text and sys.stdout is not None:
            await write_and_wait(sys.stdout, text)
        source.wants_text = True
        line = await source.read_text_line()
    finally:
        source.lock.release(ticket)
    if not line:
        raise EOFError("EOF when reading a line")
    return line.removesuffix("\n")


async def _show_buffered_text(file: Any) -> None:
    # Skipped if a write is under way. That may be stuck on a process which reads our
    # output only once we have read its input, and then both would wait for ever.
    if file is not None and not lock_for(file).locked():
        try:
            await write_and_wait(file, "")
        except Exception:  # the built-in ignores these too
            pass
