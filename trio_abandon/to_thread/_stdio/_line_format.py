"""Where a text file's lines end in its bytes, and what they say."""

from __future__ import annotations

import codecs
import gc
import io
import itertools
import re

#: Where a mark gives the byte order, the plain encoding that each mark stands for.
_MARKS = {
    "utf-16": {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"},
    "utf-32": {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"},
}


def newline_of(file: io.TextIOWrapper) -> str | None:
    """The ``newline`` that `file` was opened or reconfigured with.

    No attribute has it. CPython shows it to the collector, right after the decoder,
    unless it is None. For None and "", the decoder is one for universal newlines.
    """
    parts = gc.get_referents(file)
    for part, following in itertools.pairwise(parts):
        if isinstance(part, io.IncrementalNewlineDecoder):
            return "" if following == "" else None
        if isinstance(part, codecs.IncrementalDecoder):
            return str(following)
    return "\n"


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
        ends = {"\n": [lf], "\r": [cr], "\r\n": [cr + lf]}.get(
            self._newline or "", [cr + lf, lf, cr]
        )
        self._line_end = re.compile(b"|".join(map(re.escape, ends)))
        self._maybe_crlf = None if self._newline else cr
        self._width = len(lf)

    def find_end(self, data: bytearray, start: int) -> int | None:
        """The length of the first line, or None if that needs more of `data`."""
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
        """How many of `size` bytes, in which no end was found, can begin none."""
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
