"""Cancelling a request only where httpcore's connection pool survives it.

In httpcore 1.0, a cancellation that lands at one of these points costs the pool a
slot or a socket for good, and hedging cancels all the time. httpcore2 has mended the
first two.

- A queued request is cancelled, and is given a new connection before it has woken up
  to leave. Nobody ever connects that connection or removes it.
- A request has been given a new connection through a proxy, and has not begun to
  connect it. That connection is lost in the same way.
- A new HTTP/1.1 connection has not been marked active. It is never reused or closed.
- The TLS handshake is under way. The socket is left to the garbage collector.

So a request passes these points behind a shield, which the events of the public
``trace`` extension raise and lower. A shield hides a cancellation for any length of
time, so a watcher task outside it decides when to let one in. Most requests find an
idle connection, and need neither.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import trio
from trio.lowlevel import (
    ParkingLot,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
)

from .._util._checks import require_trio
from .._util._ctrl_c import await_interruptibly
from .._util._log import logger
from ._grace import GRACE, SET_UP_TICKS, spin
from ._http2 import Http2Stream

Trace: TypeAlias = Callable[[str, dict[str, Any]], Awaitable[None]]
Send: TypeAlias = Callable[[Trace], Awaitable[Any]]

_CONNECTS = ("connect_tcp", "connect_unix_socket", "start_tls")

# A proxy's connection keeps its slot if its handshake is cancelled. An HTTP/2
# connection that is cancelled as it sets itself up miscounts its streams from then on.
_PROXY_STEPS = ("proxy.", "socks.")
_FRAGILE_STEPS = (
    *_PROXY_STEPS,
    "http2.send_connection_init.",
    "http2.receive_remote_settings.",
)

# Most events of a request. They neither raise a shield nor free a slot.
_ROUTINE = frozenset(
    f"{protocol}.{event}"
    for protocol in ("http11", "http2")
    for event in (
        "send_request_headers.complete",
        "send_request_body.started",
        "send_request_body.complete",
        "receive_response_headers.started",
        "receive_response_body.started",
        "receive_response_body.complete",
    )
)


def pool_size(transport: object) -> int:
    """How many requests `transport` surely serves at once, with none in a queue."""
    size = getattr(getattr(transport, "_pool", None), "_max_connections", None)
    return size if type(size) is int else 1


# By the id of the transport, which may be unhashable. Its guard keeps it alive.
_guards: WeakValueDictionary[int, PoolGuard] = WeakValueDictionary()


def guard_of(transport: object) -> PoolGuard:
    """The one guard of `transport`, however many hedged transports send through it."""
    return _guards.setdefault(id(transport), PoolGuard(transport))


class PoolGuard:
    """Keeps one pool from handing out a slot while a queued request is leaving.

    Every request to the pool must come through here.
    """

    def __init__(self, transport: object) -> None:
        self._transport = transport
        #: Whether a cancelled HTTP/2 request was found to be beyond our mending.
        self.loses_streams = False
        self._size = pool_size(transport)
        self._open = 0  # requests that want a connection, or have not given it back
        # Those that came while there was room.
        self._unwatched: set[GuardedRequest] = set()
        self._holds = 0  # see `_hold_slots`
        self._held_back = ParkingLot()
        # One at a time: a request that leaves may itself free a slot.
        self._exit = trio.StrictFIFOLock()

    def _must_wait(self) -> bool:
        """Whether a new request, which makes the pool assign slots, must not go in."""
        if self._open >= self._size:
            # It may take a connection that an earlier request was counting on, so any
            # that has not begun to send may be the one that ends up in the queue.
            while self._unwatched:
                self._unwatched.pop().shield_soon()
        return self._holds > 0

    def _hold_slots(self) -> None:
        """Let no request in, and no slot come free, until `_release_slots`."""
        self._holds += 1

    def _release_slots(self) -> None:
        self._holds -= 1
        if not self._holds:
            self._held_back.unpark_all()

    async def _let_out(self, request: GuardedRequest) -> None:
        """Cancel a queued request, at a moment when it cannot be given a slot."""
        self._hold_slots()
        try:
            # No more slots come free now, but one may be on its way to this request.
            await spin(lambda: request.queued)
            async with self._exit:
                await request.leave_queue()
        except trio.Cancelled:
            # So many are leaving that `GRACE` ran out before its turn. It goes now,
            # while the slots are still held back.
            with trio.CancelScope(shield=True):
                await request.leave_queue()
            raise
        finally:
            self._release_slots()

    async def _wait_for_release(self) -> None:
        with trio.CancelScope(shield=True):
            while self._holds:
                await self._held_back.park()

    def _stop_hedging(self) -> None:
        if not self.loses_streams:
            self.loses_streams = True
            logger.warning(
                "HedgedTransport cannot reset HTTP/2 streams with this version of"
                " httpcore, so it sends each request once from now on"
            )


class GuardedRequest:
    """Follows one request through httpcore's steps."""

    _has_connection = False
    _opening_tunnel = False
    _watched = False
    _overdue = False
    _unwinding = False
    _nursery: trio.Nursery
    _socket: Any = None
    _http2: Http2Stream | None = None
    #: Whether a response has come, and holds its connection until it is closed.
    has_response = False

    def __init__(self, pool: PoolGuard, send: Send, users_trace: Trace | None) -> None:
        self._pool = pool
        self._send = send
        self._users_trace = users_trace
        self.shield = trio.CancelScope()
        self.ended = trio.Event()

    @enable_ki_protection
    async def send(self) -> Any:
        """Await ``send(trace)``."""
        require_trio("HedgedTransport()")
        # Not `async with`: the nursery would wrap the request's error in a group.
        manager = trio.open_nursery(strict_exception_groups=True)
        nursery = await manager.__aenter__()
        try:
            return await self.send_in_own_task(nursery)
        finally:
            try:
                await manager.__aexit__(None, None, None)
            except BaseExceptionGroup as group:  # Ctrl-C
                raise group.exceptions[0] from None

    @enable_ki_protection
    async def send_in_own_task(self, nursery: trio.Nursery | None = None) -> Any:
        """Like `send`, but cheaper: a watcher goes in the current task's nursery.

        Whatever cancels the task must cancel that nursery too.
        """
        pool = self._pool
        await checkpoint_if_cancelled()
        while pool._must_wait():
            await pool._held_back.park()
        nursery = nursery or current_task().parent_nursery
        assert nursery is not None
        self._nursery = nursery
        pool._open += 1
        self._enter_pool()
        try:
            with self.shield:
                return await await_interruptibly(self._send, self.trace)
        finally:
            pool._unwatched.discard(self)
            self.ended.set()
            if not self.has_response:
                pool._open -= 1

    def _enter_pool(self) -> None:
        self._has_connection = False
        if self._pool._open <= self._pool._size:
            self._pool._unwatched.add(self)
        elif not self._overdue:
            # A watcher from an earlier try may be past looking at the queue.
            self._watched = False
            self.raise_shield()

    @property
    def queued(self) -> bool:
        """httpcore sends no event for its queue, so this means "no event so far"."""
        return not (self._has_connection or self.ended.is_set())

    def shield_soon(self) -> None:
        """Like `raise_shield`, for another task to call."""
        if self.queued:
            self._pool._hold_slots()
            self._start_watcher(self._shield_and_watch)

    async def leave_queue(self) -> None:
        if self.queued:
            self.shield.shield = False
            await spin(lambda: self.queued)

    def raise_shield(self) -> None:
        """Only the request's own task may call this."""
        if self._overdue or self.ended.is_set():
            return
        self.shield.shield = True
        if not self._watched:
            self._start_watcher(self._pass_on_cancellation)

    def _start_watcher(self, async_fn: Callable[[], Awaitable[None]]) -> None:
        self._watched = True
        self._nursery.start_soon(async_fn, name="HedgedTransport")

    @enable_ki_protection
    async def _shield_and_watch(self) -> None:
        # A request that is cancelled already may be halfway through a checkpoint, and
        # Trio raises `AssertionError` there if the cancellation is hidden again.
        if self.queued and trio.current_effective_deadline() != -math.inf:
            self.shield.shield = True
        self._pool._release_slots()
        await self._pass_on_cancellation()

    @enable_ki_protection
    async def _pass_on_cancellation(self) -> None:
        """Run beside the request, where its shield does not hide a cancellation."""
        try:
            await self.ended.wait()
        except trio.Cancelled:  # not raised again: the request gets its own
            with trio.move_on_after(GRACE, shield=True):
                if self.queued:
                    await self._pool._let_out(self)
                await self.ended.wait()
            # Other tasks may have used those seconds up, while this one was runnable.
            with trio.CancelScope(shield=True):
                await spin(lambda: not self.ended.is_set(), SET_UP_TICKS)
        finally:
            self._overdue = True
            self.shield.shield = False

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        self._has_connection = True
        if event in _ROUTINE and not self._watched and self._users_trace is None:
            return
        step, _, stage = event.partition(".")[2].partition(".")
        if self._enter_step(event, step, stage, info):
            self.raise_shield()
        elif self._watched:
            self.shield.shield = False
        frees_slot = self._may_free_slot(step, stage)
        try:
            if self._http2 is not None and event == "http2.response_closed.started":
                await self._http2.release()
            if self._users_trace is not None:
                await self._users_trace(event, info)
        except BaseException:
            frees_slot = True
            if step in _CONNECTS:
                await self._close_socket()
            raise
        finally:
            if step in _CONNECTS and stage == "failed":
                await self._close_socket()
            if event == "http2.receive_remote_settings.complete":
                self.shield.shield = False  # the wait for the server goes on
            if frees_slot and self._pool._holds:
                await self._pool._wait_for_release()
            if step == "response_closed" and stage != "started" and self.has_response:
                self.has_response = False
                if self.ended.is_set():
                    self._pool._open -= 1
            if self._may_try_again(step, stage, info):
                self._enter_pool()

    def _enter_step(
        self, event: str, step: str, stage: str, info: dict[str, Any]
    ) -> bool:
        """Note what the event tells. True if what follows must not be cancelled."""
        if step in _CONNECTS and stage == "complete":
            self._socket = info["return_value"]
            return True
        if step == "receive_response_headers" and stage == "complete":
            self.has_response = True
        elif step == "send_request_headers" and stage == "started":
            method = getattr(info.get("request"), "method", None)
            self._opening_tunnel = method == b"CONNECT"
            if event.startswith("http2."):
                self._http2 = Http2Stream.find(info)
                if self._http2 is None:
                    self._pool._stop_hedging()
                    return True
        if self._opening_tunnel or event.startswith(_PROXY_STEPS):
            # Behind a proxy, even a request that is not queued is at risk at first.
            self._pool._size = 0
        return event.startswith(_FRAGILE_STEPS)

    def _may_free_slot(self, step: str, stage: str) -> bool:
        """Whether the pool may hand this request's slot on within a few ticks."""
        if stage == "complete" and step == "receive_response_headers":
            return self._opening_tunnel  # a proxy's refusal closes with no event
        return stage == "failed" or (step, stage) == ("response_closed", "started")

    def _may_try_again(self, step: str, stage: str, info: dict[str, Any]) -> bool:
        """Whether a transport that retries could now put this request in the queue."""
        self._unwinding |= type(info.get("exception")) is trio.Cancelled
        if self._unwinding or self.ended.is_set():
            return False
        if step in _CONNECTS:
            return stage == "failed"
        return step == "response_closed" and stage != "started"

    async def _close_socket(self) -> None:
        if self._socket is not None:
            with trio.CancelScope(shield=True):
                await self._socket.aclose()
