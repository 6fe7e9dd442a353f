"""What ASGI cannot ask of the server, and what stands between the server and us.

ASGI has no message that aborts a response. An app can only return without sending the
end, and that is often not enough. Hypercorn then leaves an HTTP/2 client waiting, and
closes an HTTP/1.0 connection cleanly, which is how a whole response ends there too. So
we go through the internals of Hypercorn 0.18, which its fork anycorn shares. With any
other server, or a test client, plain ASGI is all that we have.
"""

from __future__ import annotations

import socket
import struct
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import trio

#: Seconds that the server gets for a step that a client can hold up for ever.
PATIENCE = 1

_INTERNAL_ERROR, _CANCEL = 2, 8  # HTTP/2's error codes


def identity(scope: Mapping[str, Any]) -> object:
    """An object that the server makes for each request, and copies of `scope` share."""
    return scope.get("asgi", scope)


class Server:
    """The way from the middleware to one request's client. Make it in that request."""

    def __init__(self, scope: Mapping[str, Any], send: object) -> None:
        #: Hypercorn's connection, if that is the server.
        self.connection = _connection_behind(send, scope)
        #: No other middleware stands between Hypercorn and us.
        self.is_next = self.connection is not None
        #: Starlette's ``BaseHTTPMiddleware`` is further out. It takes whatever we have
        #: sent when we return or raise for the whole body, and hands that to code that
        #: may cache it. It also raises an error if we have sent nothing.
        self.is_behind_base_middleware = False
        if self.connection is None:
            self._look_further_out(scope)

    def _look_further_out(self, scope: Mapping[str, Any]) -> None:
        """Find the server's own ``send``, in its function that called the app."""
        for frame in _callers():
            module = frame.f_globals.get("__name__")
            if module == "starlette.middleware.base":
                self.is_behind_base_middleware = True
            elif module in ("hypercorn.trio.task_group", "anycorn.task_group"):
                self.connection = _connection_behind(frame.f_locals.get("send"), scope)
                return


def _callers() -> Iterator[FrameType]:
    """This task's frames from the inside out, and then those of its ancestors."""
    task = trio.lowlevel.current_task()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
    while task.parent_nursery is not None:
        task = task.parent_nursery.parent_task
        yield from reversed([frame for frame, _ in task.iter_await_frames()])


def _connection_behind(send: object, scope: Mapping[str, Any]) -> Connection | None:
    stream: Any = getattr(send, "__self__", None)
    if not type(stream).__module__.endswith((".http_stream", ".ws_stream")):
        return None
    try:
        # A handler may call another app in its own process, as through httpx's
        # `ASGITransport`. That request has no say over the handler's connection.
        if identity(stream.scope) is not identity(scope):
            return None
        if stream.scope["http_version"] == "2":
            return _Http2(stream)
        return _Http1(stream)
    except AttributeError:  # it has changed, or this is HTTP/3
        return None


class Connection:
    """Hypercorn's objects for one request."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._protocol = stream.send.__self__

    def is_mid_response(self) -> bool:
        """Whether the response has begun as the server sees it, and has not ended."""
        return self._stream.state.name in ("RESPONSE", "TRAILERS")

    def can_reset(self) -> bool:
        """Whether `break_off` shows even where only a close marks the body's end."""
        raise NotImplementedError

    async def confirm_disconnect(self) -> bool:
        """Call this when Hypercorn reports a disconnect. False if the client waits."""
        raise NotImplementedError

    async def break_off(self, *, reset: bool, flush: bool) -> None:
        """End the response now, and so that the client sees an error.

        `reset` says that a clean close would look like the end of the body. With
        `flush`, what the app has sent, which may explain why, gets time to go first.
        """
        raise NotImplementedError


class _Http1(Connection):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        transport = self._protocol.send.__self__.stream
        transport = getattr(transport, "transport_stream", transport)  # under TLS
        self._socket: trio.socket.SocketType
        if isinstance(transport, trio.SocketStream):
            self._socket = transport.socket
        else:
            self._socket = transport._trio_socket  # AnyIO's stream, under anycorn

    def can_reset(self) -> bool:
        # A Unix socket has no reset.
        return self._socket.family in (socket.AF_INET, socket.AF_INET6)

    async def confirm_disconnect(self) -> bool:
        # Hypercorn also reports a disconnect when `read_timeout` passes with nothing to
        # read, as it does for every client that waits for a slow answer. It can still
        # send that answer. A socket that its client has closed is readable.
        if not self._stream.config.read_timeout or self._stream.scope["type"] != "http":
            return True
        return self._socket.fileno() == -1 or self._socket.is_readable()

    async def break_off(self, *, reset: bool, flush: bool) -> None:
        if reset and self.is_mid_response():
            # We close the socket ourselves, since Hypercorn would send a FIN first.
            try:
                linger = struct.pack("ii", 1, 0)  # on, for 0 s: closing sends a reset
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            except OSError:
                pass  # it is closed already
            self._socket.close()
        await self._stream.app_send(None)  # what Hypercorn does when an app returns


class _EndedStream:
    async def handle(self, event: object) -> None:
        pass


class _Streams(dict[int, object]):
    def __missing__(self, stream_id: int) -> _EndedStream:
        return _EndedStream()


class _Http2(Connection):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._buffer = self._protocol.stream_buffers.get(stream.stream_id)
        # When request body arrives after its response, Hypercorn looks up a stream that
        # it has forgotten, and the `KeyError` ends the whole server. A 503 or 504
        # during an upload would be enough.
        if type(self._protocol.streams) is dict:
            self._protocol.streams = _Streams(self._protocol.streams)

    def _is_open(self) -> bool:
        state = self._protocol.connection.streams.get(self._stream.stream_id)
        return state is not None and not state.closed and not self._protocol.closed

    def can_reset(self) -> bool:
        return True

    async def confirm_disconnect(self) -> bool:
        await self._drop_buffer_if_closed()
        return True

    async def _drop_buffer_if_closed(self) -> None:
        if self._buffer is not None and not self._is_open():
            # A send that waits for the client's window is never woken once the client
            # has left, and its request would count against `max_requests` for ever.
            await self._buffer.close()
            # Hypercorn forgets a stream only when its sending task finds it closed, and
            # a cancelled handler sends nothing to make that task look. With 1,000 such
            # streams on one connection, the next request would end the server.
            await self._protocol._window_updated(self._stream.stream_id)

    async def break_off(self, *, reset: bool, flush: bool) -> None:
        if self.is_mid_response() and self._is_open():
            if flush and self._buffer.buffer:
                with trio.move_on_after(PATIENCE):
                    await self._buffer.drain()
            await self._reset(_INTERNAL_ERROR if flush else _CANCEL)
        await self._drop_buffer_if_closed()
        await self._stream.app_send(None)  # as on HTTP/1

    async def _reset(self, code: int) -> None:
        try:
            self._protocol.connection.reset_stream(self._stream.stream_id, code)
            await self._drop_buffer_if_closed()  # the flush may wait for the client
            await self._protocol._flush()
        except Exception:  # h2 says that the stream or the connection has just closed
            pass
