"""`RateLimiter`: a fair token bucket."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from types import TracebackType
from typing import final

import trio
from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    current_clock,
    enable_ki_protection,
    in_trio_run,
)

from .._util._checks import check_finite, check_number, require_trio

# Seconds. A caller who slept for exactly `retry_after` must not be refused again
# over the rounding of the clock's floats.
_ROUNDING = 1e-8


class RateLimited(Exception):
    """A `RateLimiter` refused a call, which would have waited beyond ``max_wait``."""

    __module__ = "trio_abandon"

    def __init__(self, retry_after: float) -> None:
        super().__init__(retry_after)
        #: Seconds until the same call would be let in, if no other comes first.
        self.retry_after: float = retry_after

    def __str__(self) -> str:
        return f"the wait would exceed max_wait; retry after {self.retry_after:.3g} s"


@dataclass(frozen=True)
class RateLimiterStatistics:
    """The state of a `RateLimiter`."""

    #: The tokens in the bucket, those that waiters are about to take included.
    tokens: float
    #: The tasks inside `RateLimiter.acquire`.
    tasks_waiting: int
    #: The calls that got their tokens.
    acquired: int
    #: The calls that raised `RateLimited`.
    refused: int


@final
class RateLimiter:
    """A token bucket that serves its waiters strictly in order of arrival.

    In any ``t`` seconds it hands out at most ``burst + rate * t`` tokens. ``async
    with`` takes one on entry, and gives nothing back. A limiter may serve one Trio
    run after another, but not two threads at once.

    Args:
        rate: Tokens a second.
        burst: The size of the bucket, which starts full.
        max_wait: A call that would wait longer than this many seconds is refused at
            once. That bounds the queue, at about ``rate * max_wait`` tokens.
    """

    def __init__(
        self, rate: float, *, burst: float = 1, max_wait: float = math.inf
    ) -> None:
        check_finite("rate", rate, positive=True)
        check_finite("burst", burst, positive=True)
        check_number("max_wait", max_wait)
        self._rate = rate
        self._burst = burst
        self._max_wait = max_wait
        # Only the task that holds this sleeps, and it pays when it wakes. So nobody
        # has a reservation for a cancellation to undo.
        self._front = trio.StrictFIFOLock()
        self._waiting = self._acquired = self._refused = 0
        self._waiting_cost: float = 0
        # The bucket held `_tokens` at this time on this clock, and this real time.
        self._tokens = burst
        self._clock: trio.abc.Clock | None = None
        self._clock_time = 0.0
        self._real_time = time.monotonic()

    def __repr__(self) -> str:
        return (
            f"<RateLimiter at {id(self):#x}, {self._rate:g} a second,"
            f" {self._waiting} waiting>"
        )

    def statistics(self) -> RateLimiterStatistics:
        """Report ``tokens``, ``tasks_waiting``, ``acquired`` and ``refused``."""
        return RateLimiterStatistics(
            max(self._level(), 0), self._waiting, self._acquired, self._refused
        )

    def _level(self) -> float:
        if in_trio_run() and current_clock() is self._clock:
            elapsed = trio.current_time() - self._clock_time
        else:  # each run's clock has its own offset
            elapsed = time.monotonic() - self._real_time
        return min(self._tokens + elapsed * self._rate, self._burst)

    def _take(self, cost: float) -> None:
        self._tokens = self._level() - cost
        self._clock = current_clock()
        self._clock_time = trio.current_time()
        self._real_time = time.monotonic()

    @enable_ki_protection
    async def acquire(self, cost: float = 1) -> None:
        """Wait for `cost` tokens, and take them.

        A cancelled call spends nothing, and those behind it move up.

        Raises:
            RateLimited: The wait would be longer than ``max_wait``.
            ValueError: `cost` is above ``burst``, so it could never be met.
        """
        check_number("cost", cost)
        if cost > self._burst:
            raise ValueError(
                f"cost must not exceed burst ({self._burst!r}), not {cost!r}"
            )
        require_trio("RateLimiter.acquire()")
        await checkpoint_if_cancelled()
        if current_clock() is not self._clock:
            self._take(0)  # from here on, count by this run's clock
        wait = (self._waiting_cost + cost - self._level()) / self._rate
        if wait > self._max_wait + _ROUNDING:
            self._refused += 1
            # Or a caller that retries in a loop would freeze the queue ahead of it.
            await cancel_shielded_checkpoint()
            raise RateLimited(wait - self._max_wait)
        self._waiting += 1
        self._waiting_cost += cost
        try:
            async with self._front:
                if (missing := cost - self._level()) > 0:
                    await trio.sleep(missing / self._rate)
                await checkpoint_if_cancelled()
                self._take(cost)
                self._acquired += 1
        finally:
            self._waiting -= 1
            # An empty queue sheds what rounding has left in the sum.
            self._waiting_cost = self._waiting_cost - cost if self._waiting else 0

    @enable_ki_protection
    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        pass
