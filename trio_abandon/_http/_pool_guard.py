"""Cancelling a request only where httpcore's connection pool survives it.

In httpcore 1.0, a cancellation that lands at one of these points costs the pool a
slot or a socket for good, and hedging cancels all the time:

- A queued request is cancelled, and is given a new connection before it has woken up
  to leave. Nobody ever connects that connection or removes it.
- A request has been given a new connection through a proxy, and has not begun to
  connect it. That connection is lost in the same way.
- A new HTTP/1.1 connection has not been marked active. It is never reused or closed.
- The TLS handshake is under way. The socket is left to the garbage collector.

So each request runs behind a shield, which the events of the public ``trace``
extension raise and lower. A transport that sends no events is treated as a queue.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import trio
from trio.lowlevel import (
    ParkingLot,
    checkpoint,
    checkpoint_if_cancelled,
    enable_ki_protection,
)

from .._cancel._background_task import BackgroundTask
from .._util._ctrl_c import await_interruptibly

T = TypeVar("T")
Trace: TypeAlias = Callable[[str, dict[str, Any]], Awaitable[None]]

#: The most seconds for which a fragile step holds a cancellation off.
GRACE = 1.0

# A step of httpcore's that does no I/O is over in far fewer scheduler ticks.
_TICKS = 20

_CONNECTS = ("connect_tcp", "connect_unix_socket", "start_tls")

# A proxy's connection keeps its slot if its handshake is cancelled, and a cancelled
# HTTP/2 write drops frames from a connection that other requests share.
_FRAGILE_STEPS = ("proxy.", "socks.", "http2.send_", "http2.receive_remote_settings")


class PoolGuard:
    """Keeps one pool from handing out a slot while a queued request is leaving."""

    def __init__(self) -> None:
        self._leaving = 0
        self._held_back = ParkingLot()
        # One at a time: a request that leaves may itself free a slot.
        self._exit = trio.StrictFIFOLock()

    @enable_ki_protection
    async def send(
        self, send: Callable[[Trace], Awaitable[T]], users_trace: Trace | None
    ) -> T:
        """Await ``send(trace)``. Every request to the pool must come through here."""
        watcher = BackgroundTask("HedgedTransport", shield=False)
        await checkpoint_if_cancelled()
        await self._wait_for_leavers()  # a new request makes the pool assign slots
        request = _Request(self, users_trace)
        await watcher.start(request.pass_on_cancellation)
        try:
            with request.shield:
                response = await await_interruptibly(send, request.trace)
        finally:
            request.ended.set()
            await watcher.stop()
        return response

    async def _wait_for_leavers(self) -> None:
        while self._leaving:
            await self._held_back.park()

    async def _let_out(self, request: _Request) -> None:
        self._leaving += 1
        try:
            # No more slots come free now, but one may be on its way to this request.
            await _spin(lambda: request.queued)
            async with self._exit:
                await request.leave_queue()
        except trio.Cancelled:  # out of time: go out of turn, but ahead of the slots
            with trio.CancelScope(shield=True):
                await request.leave_queue()
            raise
        finally:
            self._leaving -= 1
            if not self._leaving:
                self._held_back.unpark_all()


class _Request:
    def __init__(self, pool: PoolGuard, users_trace: Trace | None) -> None:
        self._pool = pool
        self._users_trace = users_trace
        self._has_connection = False
        self._opening_tunnel = False
        self._overdue = False
        self._stream: Any = None
        self.shield = trio.CancelScope(shield=True)
        self.ended = trio.Event()

    @property
    def queued(self) -> bool:
        return not (self._has_connection or self.ended.is_set())

    async def leave_queue(self) -> None:
        if self.queued:
            self.shield.shield = False
            await _spin(lambda: self.queued)

    @enable_ki_protection
    async def pass_on_cancellation(self) -> None:
        """Run beside the request, where its shield does not hide a cancellation."""
        try:
            await self.ended.wait()
        except trio.Cancelled:
            with trio.move_on_after(GRACE, shield=True):
                if self.queued:
                    await self._pool._let_out(self)
                await self.ended.wait()
            raise
        finally:
            self._overdue = True
            self.shield.shield = False

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        step, _, stage = event.partition(".")[2].partition(".")
        self._has_connection = True
        connected = step in _CONNECTS and stage == "complete"
        if connected:
            self._stream = info["return_value"]
        fragile = connected or event.startswith(_FRAGILE_STEPS)
        self.shield.shield = fragile and not self._overdue
        if (step, stage) == ("send_request_headers", "started"):
            self._opening_tunnel = _is_connect(info)
        frees_slot = self._may_free_slot(step, stage)
        try:
            if self._users_trace is not None:
                await self._users_trace(event, info)
        except BaseException:
            frees_slot = True
            if (step, stage) == ("start_tls", "started") or connected:
                await self._close_stream()
            raise
        finally:
            if step in _CONNECTS and stage == "failed":
                await self._close_stream()
            if frees_slot and self._pool._leaving:
                with trio.CancelScope(shield=True):
                    await self._pool._wait_for_leavers()

    def _may_free_slot(self, step: str, stage: str) -> bool:
        """Whether the pool may hand this request's slot on within a few ticks."""
        if stage == "complete":  # a proxy's refusal closes with no event of its own
            return self._opening_tunnel and step == "receive_response_headers"
        return stage == "failed" or step == "response_closed"

    async def _close_stream(self) -> None:
        if self._stream is not None:
            with trio.CancelScope(shield=True):
                await self._stream.aclose()


def _is_connect(info: dict[str, Any]) -> bool:
    return getattr(info.get("request"), "method", None) == b"CONNECT"


async def _spin(busy: Callable[[], bool]) -> None:
    for _ in range(_TICKS):
        if not busy():
            return
        await checkpoint()
