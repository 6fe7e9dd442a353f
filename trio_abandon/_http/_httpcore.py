"""Sending a request so that httpcore survives its cancellation.

httpcore, the library under httpx, can lose a pool slot, a socket or a whole HTTP/2
connection when a request is cancelled at the wrong moment, and hedging cancels all the
time. We let the cancellation in, and clean up after it:

- `mend_pool` makes a pool take its lost slots back.
- `TracedRequest` follows one request, and closes the socket of a cut handshake.
- `Http2Stream` resets that request's stream, and spares the others on its connection.

No public interface of httpcore's can do this. This is the one module that touches its
private parts, which are listed in `POOL_PARTS` and `HTTP2_PARTS`.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import trio
from trio.lowlevel import checkpoint, enable_ki_protection

from .._util._background_task import BackgroundTask

Trace: TypeAlias = Callable[[str, dict[str, Any]], Awaitable[None]]

POOL_PARTS = (
    "_assign_requests_to_connections",
    "_connections",
    "_http2",
    "_max_connections",
    "_requests",
)

HTTP2_PARTS = (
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


def _find_caller(parts: Sequence[str]) -> Any:
    """The object of httpcore's that has all of ``parts`` and is sending, or None.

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


def mend_pool(pool: Any) -> None:
    """Put `_assign_connections` in place of the pool's own method, once.

    Anything that is not a pool as we know it is left alone, and then behaves as it
    does without us.
    """
    if all(hasattr(pool, name) for name in POOL_PARTS):
        # A weak reference, or a client that is dropped would keep its sockets until
        # the collector found the cycle.
        method = partial(_assign_connections, weakref.proxy(pool))
        vars(pool).setdefault("_assign_requests_to_connections", method)


def _assign_connections(pool: Any) -> list[Any]:
    """Hand connections to waiting requests, and return those that are to be closed.

    The pool calls this whenever a request enters or leaves it, for whatever reason.
    """
    requests = pool._requests
    held = {request.connection for request in requests}
    busy = [
        connection
        for connection in pool._connections
        if not (connection.is_idle() or connection.is_closed())
    ]

    # The pool makes a connection for one request, and counts on that request to drive
    # it until it is idle or closed. But the request may be cancelled, or reach its
    # `PoolTimeout`, in the very tick in which it is given the connection. Or it is
    # cancelled between connecting and sending, or in a proxy's handshake. The
    # connection then stays busy for ever, with nobody on it.
    lost = [connection for connection in busy if connection not in held]
    for connection in lost:
        pool._connections.remove(connection)

    # httpcore 1.0 compares every waiting request with every connection, each time, so
    # cancelling 500 of them would freeze the loop for seconds. An HTTP/1.1 connection
    # serves one request, so we show the pool only as many as it has room for, oldest
    # first. The others go on waiting, and are shown as room is made.
    room = pool._max_connections - len(busy) + len(lost)
    if len(requests) > pool._max_connections and not _may_multiplex(pool, room):
        served = [request for request in requests if request.connection is not None]
        waiting = (request for request in requests if request.connection is None)
        pool._requests = [*served, *islice(waiting, room)]
    try:
        to_close: list[Any] = pool.__class__._assign_requests_to_connections(pool)
    finally:
        pool._requests = requests
    return lost + to_close


def _may_multiplex(pool: Any, room: int) -> bool:
    """Whether an HTTP/2 connection, open or new, might take the whole queue now."""
    if not pool._http2:
        return False
    return room > 0 or any(each.is_available() for each in pool._connections)


_CONNECTS = ("connect_tcp", "connect_unix_socket")

# Until the last of these is complete, no connection owns the socket.
_HANDSHAKES = (*_CONNECTS, "setup_socks5_connection", "start_tls")

# Most events of a request. We have nothing to do in them.
_ROUTINE = frozenset(
    f"{protocol}.{event}"
    for protocol in ("http11", "http2")
    for event in (
        "send_request_headers.complete",
        "send_request_body.started",
        "send_request_body.complete",
        "receive_response_headers.started",
        "receive_response_headers.complete",
        "receive_response_body.started",
        "receive_response_body.complete",
        "response_closed.complete",
    )
)


class TracedRequest:
    """One attempt's copy of a request, followed through httpcore's steps.

    It listens to the public ``trace`` extension, whose events have names such as
    ``connection.connect_tcp.started``, and passes each on to the user's callback.
    """

    #: httpcore sends no event for its queue, so this means "no event so far".
    queued = True
    #: Whether the server may have seen any of the request.
    sent = False

    _socket: Any = None
    _http2: Http2Stream | None = None

    def __init__(self, request: Any, on_unknown_http2: Callable[[], None]) -> None:
        self._users_trace: Trace | None = request.extensions.get("trace")
        self._on_unknown_http2 = on_unknown_http2
        self._scope = trio.CancelScope()
        # The transport under us may change its request, as a signing one does.
        # Not `copy.copy`, which goes through pickling's hooks and drops the body.
        self.copy: Any = object.__new__(type(request))
        vars(self.copy).update(vars(request))
        # Not `headers.copy()`, which decodes them all to learn their encoding.
        self.copy.headers = type(request.headers)(request.headers)

    async def send(self, transport: Any) -> Any:
        """Send the copy through ``transport``, and return its response."""
        # The copy is about to refer to us, so let go of it: no cycle keeps its body.
        request, self.copy = self.copy, None
        request.extensions = {**request.extensions, "trace": self._trace}
        try:
            with self._scope:
                return await transport.handle_async_request(request)
        finally:
            self.queued = False

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        self.queued = False
        if event not in _ROUTINE:
            await self._follow(event, info)
        if self._users_trace is None:
            return
        # In this step httpcore holds frames that it has read for every stream of the
        # connection. A cancellation in the user's callback would drop them.
        fragile = event.startswith("http2.receive_remote_settings.")
        try:
            with trio.CancelScope(shield=fragile):
                await self._users_trace(event, info)
        except BaseException:
            self._scope.shield = False
            if _step_of(event) in _HANDSHAKES:
                await self._close_socket()
            raise

    async def _follow(self, event: str, info: dict[str, Any]) -> None:
        step = _step_of(event)
        if step in _HANDSHAKES:
            if event.endswith(".complete"):
                self._socket = info["return_value"]
            elif event.endswith(".failed"):
                await self._close_socket()
            elif step in _CONNECTS:
                # A transport that retries may have used another socket before. That
                # one is the pool's now, and may be serving someone else.
                self._socket = None
                # The user's own transport may hide the pool from `HedgedTransport`.
                mend_pool(_find_caller(POOL_PARTS))
        elif step == "send_connection_init":
            # An HTTP/2 connection that is cancelled as it sets itself up miscounts its
            # streams from then on. The set-up lasts until the request's headers. It
            # is a few bytes to a new socket, so it never waits for the server.
            self._scope.shield = not event.endswith(".failed")
        elif event.endswith(".send_request_headers.started"):
            if getattr(info.get("request"), "method", None) != b"CONNECT":
                self.sent = True
            if event.startswith("http2."):
                self._scope.shield = False
                self._http2 = Http2Stream.find(info)
                if self._http2 is None:
                    self._on_unknown_http2()
        elif event == "http2.response_closed.started" and self._http2 is not None:
            await self._http2.release()

    async def _close_socket(self) -> None:
        """httpcore leaves the socket of a cut handshake to the garbage collector."""
        if self._socket is not None:
            with trio.CancelScope(shield=True):
                await self._socket.aclose()


def _step_of(event: str) -> str:
    """The middle part of an event's name."""
    return event.partition(".")[2].partition(".")[0]


class Http2Stream:
    """One request's share of an HTTP/2 connection, which it must leave fit for use.

    httpcore 1.0 and httpcore2 do four things to a request that is cancelled or closed
    early:

    - They leave its stream open. The server goes on working, and once 100 are open
      every new request on the connection fails.
    - They drop the data that it had not read, and never give that much of the
      flow-control window back. In the end the server can send nothing.
    - If it was about to write, they drop the frames that it had taken from the shared
      buffer, which may be another request's.
    - If another request is just starting, they mark the connection idle. httpcore 1.0
      closes it 5 s later, under that request.

    `release` mends the first two, `_WholeWrites` the third, and ``__init__`` the last.
    """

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
        connection = _find_caller(HTTP2_PARTS)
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
