"""The app's ``send``, and the answer that takes its place when it is cancelled."""

from __future__ import annotations

import math
from collections.abc import Awaitable
from http import HTTPStatus

import trio
from trio.lowlevel import checkpoint

from . import _hypercorn
from ._progress import BODY_TYPES, Progress
from ._receiver import Receiver
from ._types import Message, Send

#: Seconds that the server gets for a step that may never end.
PATIENCE = 1


class Sender:
    def __init__(self, scope: Message, send: Send, receiver: Receiver) -> None:
        self._send = send
        self._receiver = receiver
        self._http2 = scope.get("http_version") == "2"
        self._upload_must_end_first = self._http2 and not (_hypercorn.mend_http2(send))
        self._heads_in_flight = 0
        self._head_sent: trio.Event | None = None
        self._last_send: trio.CancelScope | None = None
        self.progress = Progress(scope.get("method", ""), self._http2)

    def forward(self, message: Message, watched: bool) -> Awaitable[None]:
        """Send a message that `progress` has recorded.

        `watched` says that `client_left` may be called meanwhile.
        """
        if self.progress.ended:
            self._receiver.drain()
        if self._receiver.disconnected:
            return checkpoint()
        if message["type"] not in BODY_TYPES and not self.progress.ended:
            return self._send_head(message)
        if watched and self.progress.complete:
            return self._send_last(message)
        return self._send(message)

    async def _send_head(self, message: Message) -> None:
        # Hypercorn encodes headers and then waits for its turn to write. Cancelled
        # there, it crashes on HTTP/1.1, and garbles an HTTP/2 connection.
        self._heads_in_flight += 1
        try:
            with trio.CancelScope(shield=True):
                await self._send(message)
        finally:
            self._heads_in_flight -= 1
            if self._head_sent is not None:
                self._head_sent.set()

    async def _send_last(self, message: Message) -> None:
        with trio.CancelScope() as self._last_send:
            await self._send(message)
        self._last_send = None

    def client_left(self) -> None:
        # Hypercorn reports a disconnect during the last send of every response, and
        # must then finish that send. But if an HTTP/2 client has really left, the send
        # waits for ever. We cannot tell which it is, except by waiting.
        if self._last_send is not None:
            self._last_send.relative_deadline = PATIENCE

    async def answer(self, status: HTTPStatus) -> None:
        """End the exchange for a cancelled app: with `status`, if there is time."""
        self._receiver.drain()
        while self._heads_in_flight:
            self._head_sent = trio.Event()
            await self._head_sent.wait()
        if self._receiver.disconnected:
            return
        try:
            await (self._break_off() if self.progress.begun else self._respond(status))
        except OSError:
            pass  # how a server may say that the client has left

    async def app_ended(self) -> None:
        """Leave no client waiting for the rest. On HTTP/1.1, the server sees to it."""
        if self._http2 and self.progress.begun and not self.progress.ended:
            await _hypercorn.reset_unfinished(self._send, PATIENCE)

    async def _respond(self, status: HTTPStatus) -> None:
        body = f"{status.phrase}\n".encode()
        headers = [
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(body)),
        ]
        start = {"type": "http.response.start", "status": status.value}
        await self._send_own({**start, "headers": headers})
        last = {"type": "http.response.body", "body": body}
        if self._upload_must_end_first and not self._receiver.uploaded:
            # See `mend_http2`. The client has the whole answer meanwhile.
            await self._send_own({**last, "more_body": True})
            await self._receiver.wait_uploaded()
            last["body"] = b""
        await self._send_own(last)

    async def _send_own(self, message: Message) -> None:
        self.progress.record(message)
        await self.forward(message, watched=True)

    async def _break_off(self) -> None:
        if await _hypercorn.break_off(self._send, self._http2):
            return
        # In plain ASGI, we break a response off by returning without its end. That
        # needs room in the server's queue, so take the upload out of it first.
        with trio.move_on_after(math.inf if self._upload_must_end_first else PATIENCE):
            await self._receiver.wait_uploaded()
