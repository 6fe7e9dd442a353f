"""The app's ``receive``, and the reading ahead that notices a disconnect.

The server hands each message to one caller, and a disconnect comes behind the body.
So to see it while the app is busy, we have to take the body, and keep it for the app.
"""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Callable

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._util._log import log_error
from ._types import Message, Receive

MAX_BYTES = 1 << 20
MAX_MESSAGES = 4096


class Receiver:
    def __init__(self, receive: Receive, on_disconnect: Callable[[], None]) -> None:
        self._receive = receive
        self._on_disconnect = on_disconnect
        self._messages: deque[Message] = deque()
        self._bytes = 0
        self._error: Exception | None = None
        self._changed: trio.Event | None = None
        self._reading = False
        self._draining = False
        self._dropped = False
        self._closed = False
        #: The server has handed over the last part of the body.
        self.uploaded = False
        self.disconnected = False

    async def receive(self) -> Message:
        """Return the next message. If this is cancelled, no message is lost."""
        if self._messages or self._closed:
            await checkpoint()
        while not self._messages:
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            if self._closed:
                # A disconnect has just cancelled the app. Given the message instead,
                # a framework would cancel the handler itself, with no reason.
                await checkpoint_if_cancelled()
                return {"type": "http.disconnect"}
            if self._reading:
                await self._wait_for_change()
            else:
                await self._read()
        message = self._messages.popleft()
        self._bytes -= len(message.get("body", b""))
        self._notify()
        return message

    async def read_ahead(self) -> None:
        """Read until the client disconnects, and pause while the buffer is full."""
        try:
            for turn in itertools.count(1):
                if self._closed:
                    break
                if self._reading or (self._is_full() and not self._draining):
                    await self._wait_for_change()
                else:
                    await self._read()
                if turn % 64 == 0:  # a test client's `receive` may have no checkpoint
                    await checkpoint()
        except Exception as error:
            # An outer middleware may raise, say on a body that is too large. That is
            # meant for the app, at this point of the body.
            self._error, self._closed = error, True

    async def _read(self) -> None:
        self._reading = True
        try:
            message = await self._receive()
        finally:
            self._reading = False
            self._notify()
        if message["type"] == "http.disconnect":
            self.disconnected = self._closed = True
            self._on_disconnect()
            return
        self.uploaded = not message.get("more_body", False)
        # After a gap, drop the rest too, or the app would take a part for the whole.
        self._dropped = self._dropped or self._is_full()
        if not self._dropped:
            self._messages.append(message)
            self._bytes += len(message.get("body", b""))

    async def _wait_for_change(self) -> None:
        if self._changed is None:
            self._changed = trio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def _is_full(self) -> bool:
        return self._bytes > MAX_BYTES or len(self._messages) >= MAX_MESSAGES

    def drain(self) -> None:
        """From now on, drop what does not fit: the response is ending.

        Hypercorn cannot end a response while its own queue of unread body is full.
        """
        self._draining = True
        self._notify()

    async def wait_uploaded(self) -> None:
        while not (self.uploaded or self._closed):
            await self._wait_for_change()

    def close(self) -> None:
        """Call this when `read_ahead` has stopped and the app has returned."""
        self._on_disconnect = _do_nothing  # it refers back to us: leave no cycle
        if self._error is not None:
            message = "the app did not read the error that its ASGI receive() raised"
            log_error(logging.INFO, self._error, message)


def _do_nothing() -> None:
    pass
