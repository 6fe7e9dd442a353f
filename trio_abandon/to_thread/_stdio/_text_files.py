"""What `input` and `print` must know of a text file, and how they take turns at one.

Both work on the bytes under the text layer where they can. A thread that is stuck in
the text layer holds its lock, and a read there cannot be left without taking a line. So
they have to do that layer's job themselves, exactly as it would have done it.
"""

from __future__ import annotations

import codecs
import gc
import io
import itertools
import math
import re
import sys
from typing import Any

from trio.lowlevel import checkpoint_if_cancelled

from ..._cancel._latch import Latch
from .._calls._slots import Slots, lock
from .._streams._files import bypasses

#: Where a mark gives the byte order, the plain encoding that each mark stands for.
_MARKS = {
    "utf-16": {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"},
    "utf-32": {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"},
}


def own_buffer(file: object, method: str) -> Any:
    """The binary side of a text file, or None if that would skip its ``method``.

    A tee that forwards ``buffer`` along with everything else has no binary side, nor
    has one that keeps some text of its own under that name.
    """
    if bypasses(file, "buffer", method):
        return None
    buffer = getattr(file, "buffer", None)
    if isinstance(buffer, io.TextIOBase):
        return None
    needed = "write" if method == "write" else "read"
    return buffer if hasattr(buffer, needed) else None


def newline_of(file: io.TextIOWrapper) -> str | None:
    """The ``newline`` that ``file`` was opened or reconfigured with.

    No attribute has it. CPython shows it to the collector, right after the encoder and
    the decoder, unless it is None. Text that waits to be written comes next and could
    be taken for it, so flush a file that writes before you ask.

    PyPy does not show it. There we can only tell the two settings apart that files have
    by default: None, and the line feed of the standard streams on POSIX.
    """
    parts = gc.get_referents(file)
    if sys.implementation.name != "cpython":  # pragma: no cover
        translates = any(isinstance(it, io.IncrementalNewlineDecoder) for it in parts)
        return "\n" if file.readable() and not translates else None
    coders = (
        codecs.IncrementalEncoder,
        codecs.IncrementalDecoder,
        io.IncrementalNewlineDecoder,
    )
    for part, following in itertools.pairwise(parts):
        if isinstance(part, coders) and not isinstance(following, coders):
            return str(following) if following in ("", "\n", "\r", "\r\n") else None
    return None


def has_read_text(file: io.TextIOWrapper) -> bool:
    """Whether the text layer has been read from, and so may hold lines of its own."""
    try:
        file.reconfigure(errors=file.errors)  # refused after the first read
    except io.UnsupportedOperation:
        return True
    return False


class LineFormat:
    """Splits and decodes lines as `io.TextIOWrapper` does, with no reading ahead.

    `input` cannot use a real one, because the bytes after its line must stay bytes,
    for `stdin()`.
    """

    def __init__(self, encoding: str, errors: str, newline: str | None) -> None:
        self.settings = encoding, errors, newline
        self._errors = errors
        self._newline = newline
        name = codecs.lookup(encoding).name
        self._marks = _MARKS.get(name, {})  # emptied once the first bytes have come
        self._mark = b""  # what to strip from the first line
        if name == "utf-8-sig":
            self._mark, encoding = codecs.BOM_UTF8, "utf-8"
        self._use(encoding)

    def _use(self, encoding: str) -> None:
        self._decoder = codecs.getincrementaldecoder(encoding)(self._errors)
        mark_size = len("".encode(encoding))
        lf, cr = (each.encode(encoding)[mark_size:] for each in "\n\r")
        if self._newline:
            ends = [self._newline.encode(encoding)[mark_size:]]
        else:  # universal newlines
            ends = [cr + lf, lf, cr]
        self._line_end = re.compile(b"|".join(map(re.escape, ends)))
        # A line end that is none yet, because a line feed may follow it.
        self._maybe_crlf = None if self._newline else cr
        self._width = len(lf)

    def find_end(self, data: bytearray, start: int) -> int | None:
        """The length of the first line, or None if that needs more of ``data``."""
        if self._marks and len(data) >= self._width:
            self._choose_byte_order(data)
        while (match := self._line_end.search(data, start)) is not None:
            if match.start() % self._width:  # the halves of two other characters
                start = match.start() + 1
            elif match[0] == self._maybe_crlf and len(data) < match.end() + self._width:
                return None
            else:
                return match.end()
        return None

    def searched(self, size: int) -> int:
        """How many of ``size`` bytes, in which no end was found, can begin none."""
        return max(0, size - size % self._width - self._width)

    def _choose_byte_order(self, data: bytearray) -> None:
        """With no mark, the decoder stays one that raises for the lack of it."""
        marks, self._marks = self._marks, {}
        for mark, encoding in marks.items():
            if data.startswith(mark):
                self._mark = mark
                self._use(encoding)
                return

    def decode(self, line: bytes) -> str:
        line, self._mark = line.removeprefix(self._mark), b""
        text = self._decoder.decode(line, True)
        if self._newline is None:
            return text.replace("\r\n", "\n").replace("\r", "\n")
        return text


class Ticket:
    """A place in the queue of a `FileLock`, in the shape that `Slots` expects."""

    name = "a turn at a file"
    created = 0.0
    slots: Slots | None = None

    def __init__(self) -> None:
        self.has_turn: Latch[bool] = Latch()

    def admit(self) -> None:
        pass


class FileLock:
    """A first-come, first-served lock: a limiter's queue, with one slot.

    `trio.Lock` will not do. It belongs to one run, where `sys.stdout` belongs to all of
    them. And only its holder may release it, where a `print` that is cancelled leaves
    that to its worker thread.
    """

    def __init__(self) -> None:
        self._slots = Slots(1, math.inf)

    def locked(self) -> bool:
        return bool(self._slots.holders or self._slots.queue)

    async def acquire(self) -> Ticket:
        """Return the ticket for `release`. It does not yield if the lock is free."""
        ticket = Ticket()
        with lock:
            was_free = self._slots.request(ticket, lambda _: ticket.has_turn.set(True))
        try:
            if not was_free:
                await ticket.has_turn.wait()
            await checkpoint_if_cancelled()
        except BaseException:
            self.release(ticket)
            raise
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Give up the lock, or a place in its queue. Any thread may call it."""
        with lock:
            self._slots.release(ticket)
        self._slots.serve()
