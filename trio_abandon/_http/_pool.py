"""Sending a request so that httpcore's pool survives its cancellation.

httpcore loses a pool slot or a socket for good when a request is cancelled at the
wrong moment, and hedging cancels all the time. We let the cancellation in, and clean
up after it: `mend_pool` makes a pool take its lost slots back, and `TracedRequest`
closes the socket of a handshake that was cut.

This is the one module that touches the private parts of httpcore's pool.
"""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import trio

from ._http2 import Http2Stream, find_caller

Trace: TypeAlias = Callable[[str, dict[str, Any]], Awaitable[None]]

PRIVATE_PARTS = (
    "_assign_requests_to_connections",
    "_connections",
    "_http2",
    "_max_connections",
    "_requests",
)


def mend_pool(pool: Any) -> None:
    """Put `_assign_connections` in place of the pool's own method, once.

    Anything that is not a pool as we know it is left alone, and then behaves as it
    does without us.
    """
    if all(hasattr(pool, name) for name in PRIVATE_PARTS):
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
                mend_pool(find_caller(PRIVATE_PARTS))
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
