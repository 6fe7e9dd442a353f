"""Leaving an HTTP/2 connection fit for the requests that share it.

httpcore 1.0 and httpcore2 do four things to a request that is cancelled or closed
early, and no public interface of theirs can undo them:

- They leave its stream open. The server goes on working, and once 100 are open every
  new request on the connection fails.
- They drop the data that it had not read, and never give that much of the
  flow-control window back. In the end the server can send nothing.
- If it was about to write, they drop the frames that it had taken from the shared
  buffer, which may be another request's.
- If another request is just starting, they mark the connection idle. httpcore 1.0
  closes it 5 s later, under that request.

This is the one module that touches the private parts of their HTTP/2 connection.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import trio
from trio.lowlevel import checkpoint, enable_ki_protection

from .._cancel._background_task import BackgroundTask

PRIVATE_PARTS = (
    "_events",
    "_expire_at",
    "_h2_state",
    "_network_stream",
    "_state",
    "_write_outgoing_data",
)

_CANCEL = 0x8  # the error code for a stream that is no longer needed (RFC 9113)

#: The most seconds for which a write may hold a cancellation off.
GRACE = 1.0

# Far more scheduler ticks than a write takes, if it does not wait for the network.
_TICKS = 20


def find_caller(parts: Sequence[str]) -> Any:
    """The object of httpcore's that has all of `parts` and is sending, or None.

    Call this inside a trace event. An event names neither its connection nor its pool,
    and the pool may be hidden in a user's wrapper. But both are on the stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "handle_async_request":
            caller = frame.f_locals.get("self")
            if all(hasattr(caller, name) for name in parts):
                return caller
        frame = frame.f_back
    return None


class Http2Stream:
    """One request's share of a connection."""

    def __init__(self, connection: Any, request: object, stream_id: int) -> None:
        self._connection = connection
        self._request = request
        self._id = stream_id
        if not isinstance(connection._network_stream, _WholeWrites):
            connection._network_stream = _WholeWrites(connection._network_stream)
        if connection.is_idle():
            # The last stream closed after this request had marked the connection
            # active, and before it had a stream of its own.
            connection._state = type(connection._state).ACTIVE
            connection._expire_at = None

    @classmethod
    def find(cls, info: dict[str, Any]) -> Http2Stream | None:
        """Call this inside the trace event ``http2.send_request_headers.started``.

        None if this version of httpcore lacks the parts that we need.
        """
        connection = find_caller(PRIVATE_PARTS)
        if connection is None:
            return None
        return cls(connection, info["request"], info["stream_id"])

    async def release(self) -> None:
        """Call this just before httpcore forgets the stream, behind its shield."""
        connection = self._connection
        h2 = connection._h2_state
        unread = sum(
            getattr(event, "flow_controlled_length", 0)
            for event in connection._events.get(self._id, ())
        )
        is_open = self._id in h2.streams and h2.streams[self._id].open
        if not (is_open or unread):
            return
        try:
            if is_open:
                h2.reset_stream(self._id, _CANCEL)
            h2.acknowledge_received_data(unread, self._id)
            with trio.move_on_after(GRACE):
                await connection._write_outgoing_data(self._request)
        except Exception:
            pass  # the connection is broken, and tells each request that still uses it


class _WholeWrites:
    """Stands in for a connection's network stream, and lets a write finish."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @enable_ki_protection
    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if not buffer:
            return
        shield = trio.CancelScope(shield=True)
        writing = True

        async def limit_once_cancelled() -> None:
            # This task is outside the shield, so it sees the request's cancellation.
            try:
                await trio.sleep_forever()
            finally:
                # Ticks come first. On a busy loop, other tasks could use the seconds
                # up while the write was ready to go on.
                with trio.CancelScope(shield=True):
                    for _ in range(_TICKS):
                        if not writing:
                            break
                        await checkpoint()
                shield.deadline = trio.current_time() + GRACE

        watcher = BackgroundTask("HedgedTransport", shield=False)
        await watcher.start(limit_once_cancelled)
        try:
            with shield:
                await self._stream.write(buffer, timeout)
        finally:
            writing = False
            await watcher.stop()
        if shield.cancelled_caught:
            # The server has stopped reading, and nothing can follow half a frame.
            # The next write fails, and httpcore then retires the connection.
            await trio.aclose_forcefully(self._stream)
            await checkpoint()
