"""On a busy server, one timer finds the few requests that last long enough to watch.

Under Quart, or with a sync endpoint, even a trivial request waits, and starting its two
tasks there would add a third to its cost.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import TypeAlias

import trio
from trio.lowlevel import RunVar, spawn_system_task

#: A request is watched after one to two of these, in seconds.
PERIOD = 0.02

Start: TypeAlias = Callable[[], None]


class Backlog:
    """The requests of one Trio run that nothing watches yet."""

    def __init__(self) -> None:
        self._last_arrival = -math.inf
        self._ticking = False
        self._young: dict[Start, Context] = {}
        self._old: dict[Start, Context] = {}

    def add(self, start: Start, now: float) -> bool:
        """Have `start` called soon. If the server is not busy, return false instead."""
        gap, self._last_arrival = now - self._last_arrival, now
        if not self._ticking:
            # With no gap at all, the clock is a test's, and may never reach the tick.
            if not 0 < gap < PERIOD:
                return False
            spawn_system_task(self._tick, name="CancelMiddleware timer")
            self._ticking = True
        self._young[start] = copy_context()
        return True

    def discard(self, start: Start) -> None:
        if self._young.pop(start, None) is None:
            self._old.pop(start, None)

    def _is_busy(self) -> bool:
        return trio.current_time() - self._last_arrival < PERIOD

    async def _tick(self) -> None:
        try:
            while self._old or self._young or self._is_busy():
                await trio.sleep(PERIOD)
                due, self._old, self._young = self._old, self._young, {}
                while due:
                    start, context = due.popitem()
                    context.run(start)
        finally:
            self._ticking = False


_backlog: RunVar[Backlog] = RunVar("CancelMiddleware backlog")


def current_backlog() -> Backlog:
    try:
        return _backlog.get()
    except LookupError:
        _backlog.set(backlog := Backlog())
        return backlog
