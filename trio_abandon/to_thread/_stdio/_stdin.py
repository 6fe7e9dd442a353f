"""`stdin` and `input`."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from trio.lowlevel import enable_ki_protection

from ..._util._checks import require_trio
from ..._util._ctrl_c import call_interruptibly
from ..._util._fork import reset_in_child
from .._calls._slots import lock
from .._streams._reader import Reader
from .._streams._serial_worker import SerialWorker, broken_by
from .._streams._usage_guard import UsageGuard, unless_closed
from ._source import NAME, StdinSource, readable_underneath
from ._stdout import lock_for, write_and_wait

_reader: Reader | None = None

#: By a file's id, which its source keeps in use, and whether we read underneath it.
_sources: dict[tuple[int, bool], StdinSource] = {}


def _forget_parent() -> None:
    """What a parent has read is not its forked child's."""
    global _reader
    _reader = None
    _sources.clear()


def _current_source() -> StdinSource:
    file = sys.stdin
    if file is None:
        raise RuntimeError("there is no sys.stdin to read")
    text = readable_underneath(file)
    read_raw = text is not None
    if read_raw:
        file = text
    key = id(file), read_raw
    reset_in_child(_forget_parent, lock)
    with lock:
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

    On POSIX, a cancelled read leaves no thread behind to take the next key.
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

    If cancelled, it takes nothing: what was typed goes to the next read, unless you
    call ``stdin().discard_pending()``. Concurrent calls queue, each with its prompt.

    Raises:
        EOFError: The input has ended.
        ValueError: The line is longer than 16 MiB. The next call skips it.
    """
    require_trio("to_thread.input()")
    text = call_interruptibly(str, prompt)
    source = _current_source()
    ticket = await source.lock.acquire()
    try:
        if b"\n" not in source.pending:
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
