"""`ReadAhead`: a response body that moves to memory, to give its connection back."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import trio

from .._util._errors import raise_as_is

#: Reading ahead stops once it has more bytes than this.
LIMIT = 1024 * 1024


class ReadAhead:
    """Stands in for a response's ``stream``, and gives the same bytes and error."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._chunks: list[bytes] = []
        self._rest: AsyncIterator[bytes] = aiter(stream)
        self._error: Exception | None = None
        self._closed = False

    async def fill(self, wanted: Callable[[], bool]) -> bool:
        """Read to the end. False if it stops at `LIMIT`, or once not `wanted`."""
        size = 0
        try:
            async for chunk in self._rest:
                self._chunks.append(chunk)
                size += len(chunk)
                if size > LIMIT or not wanted():
                    return False
        except Exception as error:
            self._error = error
        return True

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk
        if self._error is not None:
            raise_as_is(self._error)
        if not self._closed:
            async for chunk in self._rest:
                yield chunk

    async def aclose(self) -> None:
        """Close the stream underneath. What has been read ahead can still be read."""
        if not self._closed:
            self._closed = True
            # httpcore's generators are nested, and closing the outer one leaves the
            # others to the garbage collector, which warns. `Cancelled` ends them all.
            with trio.CancelScope() as scope:
                scope.cancel()
                await self.fill(lambda: True)
            await self._stream.aclose()
            if isinstance(self._rest, AsyncGenerator):
                await self._rest.aclose()
