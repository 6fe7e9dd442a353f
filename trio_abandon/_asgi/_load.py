"""How many requests a middleware serves at once, and what has become of the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import trio

#: A handler can make up any number of reasons. Beyond this many, they share one count.
MAX_REASONS = 100


@dataclass(frozen=True)
class MiddlewareStatistics:
    """What `CancelMiddleware.statistics` returns. WebSockets are not counted."""

    #: The requests whose response the app is still working on.
    running: int
    #: The requests that wait for their turn under ``max_requests``.
    waiting: int
    #: The requests that got no turn, so far.
    shed: int
    #: The requests whose token was cancelled, so far, by the reason's text. Reasons
    #: beyond the first 100 count as ``"other"``.
    cancelled: Mapping[str, int]


class Load:
    """Hands out a place to each request, first come, first served."""

    def __init__(self, max_requests: float, max_wait: float) -> None:
        self._places = trio.CapacityLimiter(max_requests)
        self._max_wait = max_wait
        self._waiting = 0
        self._shed = 0
        self._cancelled: Counter[str] = Counter()

    def enter_nowait(self, request: object) -> bool:
        try:
            self._places.acquire_on_behalf_of_nowait(request)
        except trio.WouldBlock:
            return False
        return True

    async def wait_to_enter(self, request: object) -> bool:
        """Take a place, or return false if none came free in time."""
        if self._max_wait > 0:
            self._waiting += 1
            try:
                with trio.move_on_after(self._max_wait):
                    await self._places.acquire_on_behalf_of(request)
                    return True
            finally:
                self._waiting -= 1
        self._shed += 1
        return False

    def leave(self, request: object) -> None:
        self._places.release_on_behalf_of(request)

    def count_cancelled(self, reason: str) -> None:
        if reason not in self._cancelled and len(self._cancelled) >= MAX_REASONS:
            reason = "other"
        self._cancelled[reason] += 1

    def statistics(self) -> MiddlewareStatistics:
        running = self._places.borrowed_tokens
        cancelled = dict(self._cancelled)  # one step, so any thread may do this
        return MiddlewareStatistics(running, self._waiting, self._shed, cancelled)
