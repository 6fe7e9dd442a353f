"""Bytes that have been read and not yet handed out."""

from __future__ import annotations

from abc import ABC, abstractmethod

from trio.lowlevel import checkpoint

#: The longest line that `readline` accepts unless told otherwise.
MAX_LINE = 16 * 2**20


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
