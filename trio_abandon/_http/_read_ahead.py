"""`ReadAhead`: a response body that moves to memory, to give its connection back."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

#: Reading ahead stops once it has more bytes than this.
LIMIT = 1024 * 1024


class ReadAhead:
    """Stands in for a response's ``stream``, and gives the same bytes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._chunks: list[bytes] = []
        self._rest: AsyncIterator[bytes] = aiter(stream)
        self._closed = False

    async def fill(self) -> bool:
        """Read to the end. False if the body is too long for that."""
        size = 0
        async for chunk in self._rest:
            self._chunks.append(chunk)
            size += len(chunk)
            if size > LIMIT:
                return False
        return True

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk
        if not self._closed:
            async for chunk in self._rest:
                yield chunk

    async def aclose(self) -> None:
        """Close the stream underneath. What has been read ahead can still be read."""
        if not self._closed:
            self._closed = True
            await self._stream.aclose()
            if isinstance(self._rest, AsyncGenerator):
                await self._rest.aclose()
