"""The app's ``receive`` and ``send``, and what we send when the app may not.

A `Receiver` reads ahead of the app, to see a disconnect. A `Sender` knows how far the
response has got, and can refuse a request or break its response off. Neither decides
when to: `_request.py` does.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeAlias

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint

from .._util._ctrl_c import await_interruptibly
from .._util._errors import log_error
from ._server import PATIENCE, Server

# ASGI's types, loose enough to match each framework's own spelling of them.
Message: TypeAlias = Mapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Any]]
Send: TypeAlias = Callable[[Any], Awaitable[None]]
App: TypeAlias = Callable[[Any, Any, Any], Awaitable[None]]

#: Reading ahead pauses once it holds more bytes than this, or this many messages.
MAX_BYTES = 1 << 20
MAX_MESSAGES = 4096

#: nginx's status for a request whose client left before the response.
CLIENT_CLOSED_REQUEST = 499

_SERVICE_RESTART = 1012  # a WebSocket's close code


class _Changes:
    """Wakes the tasks that wait for some state to change, so that they look again."""

    _event: trio.Event | None = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = trio.Event()
        await self._event.wait()

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None


class Receiver:
    """Takes the client's messages from the server, and keeps them for the app.

    The server hands each message to one caller, and a disconnect comes behind the body.
    So to see it while the app is busy, we have to take the body first.
    """

    def __init__(self, scope: Message, receive: Receive, server: Server) -> None:
        self._receive = receive
        self._server = server
        self._disconnect: Message = {"type": scope["type"] + ".disconnect"}
        self._changes = _Changes()
        self._messages: deque[Message] = deque()
        self._bytes = 0
        self._error: Exception | None = None
        self._uploaded = False
        self._draining = False
        self._has_gap = False
        self._hides_disconnect = False
        self._disconnect_is_news = True
        #: The server has nothing more for us.
        self.ended = False

    async def read_ahead(self, on_hang_up: Callable[[], None]) -> None:
        """Read until the client disconnects, and pause while the buffer is full."""
        try:
            message = await self._receive()
            while message["type"] != self._disconnect["type"]:
                self._keep(message)
                while self._is_full() and not self._draining:
                    await self._changes.wait()
                if self._has_gap:  # a test client's `receive` may have no checkpoint
                    await checkpoint()
                message = await self._receive()
        except Exception as error:
            # An outer middleware may raise, say on a body that is too large. That is
            # meant for the app, at this point of the body.
            self._error = error
        else:
            self._disconnect = message
            connection = self._server.connection
            if connection is None or await connection.confirm_disconnect():
                on_hang_up()
        self.ended = True
        self._changes.notify()

    def _keep(self, message: Message) -> None:
        self._uploaded = not message.get("more_body", False)
        # After a gap, drop the rest too, or the app would take a part for the whole.
        if self._has_gap or self._is_full():
            self._has_gap = True
        else:
            self._messages.append(message)
            self._bytes += _size(message)
        self._changes.notify()

    def _is_full(self) -> bool:
        return self._bytes > MAX_BYTES or len(self._messages) >= MAX_MESSAGES

    async def receive(self) -> Message:
        """Return the next message. If this is cancelled, no message is lost."""
        if self._messages:
            await checkpoint()
        while not self._messages:
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            if self.ended and not (self._hides_disconnect and self._uploaded):
                return await self._report_disconnect()
            await self._changes.wait()
        message = self._messages.popleft()
        self._bytes -= _size(message)
        self._changes.notify()
        return message

    async def _report_disconnect(self) -> Message:
        if self._disconnect_is_news:
            # Starlette's `is_disconnected()` asks from inside a cancelled scope.
            self._disconnect_is_news = False
            await cancel_shielded_checkpoint()
        else:
            await checkpoint()
        return self._disconnect

    def handler_cancelled(self) -> None:
        """From now on, `receive` raises the `Cancelled`, which has the reason.

        Given the disconnect instead, a framework would cancel the handler itself.
        """
        self._disconnect_is_news = self._hides_disconnect = False
        self.drain()

    def hide_disconnect(self, hide: bool) -> None:
        """Keep the disconnect from an app that has its whole body, or stop doing so."""
        self._hides_disconnect = hide
        self._changes.notify()

    def drain(self) -> None:
        """From now on, drop what does not fit, because the response is ending.

        Hypercorn cannot end a response while its own queue of unread body is full.
        """
        self._draining = True
        self._changes.notify()

    def is_upload_wanted(self) -> bool:
        """Whether more body is to come, for an app that may still read it."""
        return not (self._uploaded or self._draining or self.ended)

    async def wait_for_upload(self) -> None:
        while self.is_upload_wanted():
            await self._changes.wait()

    async def wait_for_end(self) -> None:
        while not self.ended:
            await self._changes.wait()

    def close(self) -> None:
        """Call this when `read_ahead` has stopped and the app has returned."""
        self.ended = True
        self._messages.clear()  # an abandoned worker's context may keep us alive
        self.hide_disconnect(False)
        if self._error is not None:
            message = "the app did not read the error that its ASGI receive() raised"
            log_error(logging.INFO, self._error, message)


def _size(message: Message) -> int:
    return len(message.get("body") or message.get("bytes") or message.get("text") or "")


class Sender:
    """What the responses of HTTP and of WebSockets have in common."""

    #: The messages that may wait for the client to read, and so must be cancellable.
    _DATA: tuple[str, ...]

    def __init__(
        self, scope: Message, send: Send, receiver: Receiver, server: Server
    ) -> None:
        self._scope = scope
        self._send = send
        self._receiver = receiver
        self._server = server
        self._changes = _Changes()
        self._heads_in_flight = 0
        #: It is too late for another status.
        self.begun = False
        #: The client has all that it waits for, and may hang up. With a stated length
        #: or no body, that can be before the app's last message.
        self.complete = False
        #: The app has given us its last message.
        self.ended = False
        #: The server is busy with that message.
        self.in_last_send = False

    def record(self, message: Message) -> None:
        """Note a message of the app's, whether or not it will be forwarded."""
        raise NotImplementedError

    def meets_deadline(self) -> bool:
        """Whether the response is far enough for `timeout` to stop counting."""
        raise NotImplementedError

    def can_break_off(self) -> bool:
        """Whether everyone further out would notice if the response stopped here."""
        raise NotImplementedError

    async def refuse(self, app: App, *, retry: bool) -> None:
        """Let `app` send an error, in place of a response that has not begun."""
        raise NotImplementedError

    async def break_off(self, *, flush: bool) -> None:
        """Stop a response that has begun. For `flush`, see `Connection.break_off`."""
        raise NotImplementedError

    async def forward(self, message: Message) -> None:
        """Send a message that has been recorded."""
        if self.ended:
            await self._send_last(message)
        else:
            await self._send_more(message)

    async def _send_more(self, message: Message) -> None:
        if message["type"] in self._DATA:
            await self._send(message)
            if self._receiver.ended:
                # With the client gone, Hypercorn's send may have no checkpoint left,
                # and an app that sends in a loop would freeze the server.
                await checkpoint()
        else:
            await self._send_head(message)

    async def _send_head(self, message: Message) -> None:
        # Hypercorn encodes headers and then waits for its turn to write. Cancelled
        # there, it crashes on HTTP/1.1, and garbles an HTTP/2 connection.
        self._heads_in_flight += 1
        try:
            with trio.CancelScope(shield=True):
                await self._send(message)
        finally:
            self._heads_in_flight -= 1
            self._changes.notify()

    async def _send_last(self, message: Message) -> None:
        self._receiver.drain()
        self.in_last_send = True
        try:
            await self._send(message)
        finally:
            self.in_last_send = False
            self._changes.notify()

    async def wait_for_heads(self) -> None:
        while self._heads_in_flight:
            await self._changes.wait()

    async def wait_for_last_send(self) -> None:
        while self.in_last_send:
            await self._changes.wait()

    async def _abort(self, *, reset: bool, flush: bool) -> None:
        # With no connection to act on, returning without the end has to do.
        if self._server.connection is not None:
            with trio.CancelScope(shield=True):  # as in `_send_head`
                await self._server.connection.break_off(reset=reset, flush=flush)


class HttpSender(Sender):
    _DATA = (
        "http.response.body",
        "http.response.pathsend",
        "http.response.zerocopysend",
    )

    #: The bytes of body that the client still expects. Infinite with no stated length.
    _missing = math.inf
    _has_trailers = False

    def record(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            self._has_trailers = message.get("trailers", False)
            self._missing = self._body_length(message)
        elif kind in self._DATA:
            self._missing -= len(message.get("body", b""))
            self.ended = not (message.get("more_body", False) or self._has_trailers)
        elif kind == "http.response.trailers":
            self.ended = not message.get("more_trailers", False)
        else:
            return  # such as an early hint or a push
        self.begun = True
        self.complete = self.ended or (self._missing <= 0 and not self._has_trailers)

    def _body_length(self, start: Message) -> float:
        if self._scope.get("method") == "HEAD" or start["status"] in (204, 304):
            return 0
        headers = start.get("headers")
        if isinstance(headers, (list, tuple)):  # an iterator is the server's to use up
            for name, value in headers:
                if name.lower() == b"content-length" and value.isdigit():
                    return int(value)
        return math.inf

    def meets_deadline(self) -> bool:
        # An HTTP/2 client may wait for its stream's end. And after the headers of a
        # HEAD, a framework goes on to make the whole body, which may be endless.
        scope = self._scope
        if scope.get("http_version") == "2" or scope.get("method") == "HEAD":
            return self.ended
        return self.complete

    def _may_end_by_closing(self) -> bool:
        """HTTP/1.0, which nginx speaks to us, has no chunks to mark the body's end."""
        if self._scope.get("http_version") != "1.0":
            return False
        # A middleware further out may drop a stated length, say to compress the body.
        return self._missing == math.inf or not self._server.is_next

    def can_break_off(self) -> bool:
        if self._server.is_behind_base_middleware:
            return False
        if self._may_end_by_closing():
            connection = self._server.connection
            return connection is not None and connection.can_reset()
        return True

    async def break_off(self, *, flush: bool) -> None:
        await self._abort(reset=self._may_end_by_closing(), flush=flush)

    async def refuse(self, app: App, *, retry: bool) -> None:
        unread = [{"type": "http.request", "body": b""}]

        async def receive() -> Message:  # the real body is the handler's
            if not unread:
                await trio.sleep_forever()
            await checkpoint()
            return unread.pop()

        async def send(message: Message) -> None:
            if retry and message["type"] == "http.response.start":
                message = _with_retry_after(message)
            is_last = message["type"] in self._DATA and not message.get("more_body")
            if is_last and self._receiver.is_upload_wanted():
                # The handler runs on, and the end of the response would cut its upload
                # short. The client has the status and the body meanwhile.
                await self._send_more({**message, "more_body": True})
                await self._receiver.wait_for_upload()
                message = {"type": "http.response.body", "body": b""}
            await self._send_more(message)

        await await_interruptibly(app, self._scope, receive, send)


def _with_retry_after(start: Message) -> Message:
    headers = list(start.get("headers", ()))
    if all(name.lower() != b"retry-after" for name, _ in headers):
        headers.append((b"retry-after", b"1"))
    return {**start, "headers": headers}


class WebSocketSender(Sender):
    """Here the response is the whole conversation, or else the handshake's denial."""

    _DATA = ("websocket.send", "websocket.http.response.body")

    _accepted = False

    def record(self, message: Message) -> None:
        kind = message["type"]
        self.begun = True
        if kind == "websocket.accept":
            self._accepted = True
        elif kind == "websocket.close":
            self.complete = self.ended = True
        elif kind == "websocket.http.response.body":
            self.complete = self.ended = not message.get("more_body", False)

    def meets_deadline(self) -> bool:
        return True

    def can_break_off(self) -> bool:
        return True

    async def break_off(self, *, flush: bool) -> None:
        if flush:
            return  # the app has returned, and the server closes with its own code
        if self._accepted and not self.ended:
            with trio.move_on_after(PATIENCE):
                await self._send({"type": "websocket.close", "code": _SERVICE_RESTART})
                if self._server.connection is not None:
                    # Let the client answer. Closing a socket on which it still sends
                    # resets the connection, and it might never read the code.
                    await self._receiver.wait_for_end()
        await self._abort(reset=False, flush=False)

    async def refuse(self, app: App, *, retry: bool) -> None:
        if "websocket.http.response" not in (self._scope.get("extensions") or {}):
            # The server makes this a 403.
            await self._send({"type": "websocket.close", "code": _SERVICE_RESTART})
            return

        async def send(message: Message) -> None:
            await self._send({**message, "type": "websocket." + message["type"]})

        await app(self._scope, None, send)


def plain_error(status: int) -> App:
    """The default ``error_app``: the status and its phrase, as plain text."""
    if status == CLIENT_CLOSED_REQUEST:
        body = b""
    else:
        body = f"{HTTPStatus(status).phrase}\n".encode()
    headers = [
        (b"content-type", b"text/plain; charset=utf-8"),
        (b"content-length", b"%d" % len(body)),
    ]

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        start = {"type": "http.response.start", "status": status, "headers": headers}
        await send(start)
        await send({"type": "http.response.body", "body": body})

    return app
