"""`RateLimiter`: a fair token bucket."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from dataclasses import dataclass
from types import TracebackType
from typing import final

import trio
from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint,
    checkpoint_if_cancelled,
    current_clock,
    enable_ki_protection,
)

from .._cancel._latch import Latch, TrioListener
from .._util._checks import check_finite, check_number, require_trio
from .._util._clock import Moment, runs_in_real_time
from .._util._fork import process_id
from ._pause import Pause

# Seconds. A caller who slept for exactly `retry_after` must not be refused again
# over the rounding of the clock's floats.
_ROUNDING = 1e-8

# Seconds by which the system's timer is late, about.
_TIMER_LAG = 0.001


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


class _Waiter:
    """A place in the queue."""

    __slots__ = ("cost", "wake")

    def __init__(self, cost: float) -> None:
        self.cost = cost
        #: Set when it has reached the front, or when a pause begins while it is there.
        self.wake: Latch[bool] | None = None


@final
class RateLimiter:
    """A token bucket that serves its waiters strictly in order of arrival.

    In any ``t`` seconds it hands out at most ``burst + rate * t`` tokens. ``async
    with`` takes one on entry, and gives nothing back. One limiter serves any threads
    and Trio runs.

    Args:
        rate: Tokens a second.
        burst: The size of the bucket, which starts full.
        max_wait: A call that would wait longer than this many seconds is refused at
            once. That bounds the queue, at about ``rate * max_wait`` tokens. If a pause
            or a busy loop holds the queue up later, those in it are refused then.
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
        # Timers are late, and nobody should lose a place in the queue over that.
        self._longest_wait = 1.1 * max_wait + 0.02
        self._acquired = self._refused = 0
        # The bucket held this many tokens at this moment. Only the waiter at the front
        # changes it, and pays when it wakes: a cancellation has nothing to undo.
        self._bucket = (burst, Moment())
        self._pause: Pause | None = None
        self._new_queue()

    def _new_queue(self) -> None:
        self._lock = threading.RLock()  # for the queue and the pause
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()
        self._waiting_cost: float = 0
        self._process = process_id()

    def __repr__(self) -> str:
        return (
            f"<RateLimiter at {id(self):#x}, {self._rate:g} a second,"
            f" {len(self._queue)} waiting>"
        )

    def statistics(self) -> RateLimiterStatistics:
        """Report ``tokens``, ``tasks_waiting``, ``acquired`` and ``refused``."""
        if self._process != process_id():
            self._new_queue()
        tokens = max(self._level(Moment()), 0)
        return RateLimiterStatistics(
            tokens, len(self._queue), self._acquired, self._refused
        )

    @enable_ki_protection
    def pause(self, seconds: float) -> None:
        """Hand out nothing for `seconds`, as a server's ``Retry-After`` asks.

        ``max_wait`` counts the pause, also for those who are waiting already. A shorter
        pause never cuts a longer one short. Any thread may call this.
        """
        check_number("seconds", seconds)
        if self._process != process_id():
            self._new_queue()
        with self._lock:
            if seconds > self._paused_for():
                self._pause = Pause.lasting(seconds)
                self._wake_front()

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
        if self._process != process_id():  # the waiters are a parent process's
            self._new_queue()
        give_up = math.inf
        if self._max_wait != math.inf:
            await checkpoint_if_cancelled()
            give_up = trio.current_time() + self._longest_wait
            if excess := self._excess_wait(cost):
                # Or a caller that retries in a loop would freeze the queue ahead of it.
                await cancel_shielded_checkpoint()
                raise self._refusal(excess)
        waiter = _Waiter(cost)
        with self._lock:
            turn = waiter.wake = Latch() if self._queue else None
            self._queue[waiter] = None
            self._waiting_cost += cost
        try:
            if turn is not None:
                await turn.wait()
            await checkpoint()
            now = Moment()
            level = self._level(now)
            if level < cost or self._pause is not None:
                await self._sleep_at_front(waiter, give_up)
                now = Moment()
                level = self._level(now)
            self._bucket = (level - cost, now)
            self._acquired += 1
        finally:
            self._leave_queue(waiter)

    @enable_ki_protection
    def _try_acquire(self) -> bool:
        """Take one token if that needs no wait, and passes no waiter and no pause."""
        if self._process != process_id():
            self._new_queue()
        with self._lock:
            now = Moment()
            level = self._level(now)
            if self._queue or self._paused_for() or level < 1:
                return False
            self._bucket = (level - 1, now)
            self._acquired += 1
            return True

    def _level(self, now: Moment) -> float:
        tokens, then = self._bucket
        level = tokens + now.since(then) * self._rate
        return level if level < self._burst else self._burst

    def _paused_for(self) -> float:
        pause = self._pause
        return 0 if pause is None else pause.remaining()

    def _wait_for(self, cost: float) -> float:
        """The seconds until `cost` tokens will have been handed out."""
        paused = self._paused_for()
        level = min(self._level(Moment()) + paused * self._rate, self._burst)
        return paused + max(cost - level, 0) / self._rate

    def _excess_wait(self, cost: float) -> float:
        """By how much a new call's wait would be too long, or 0."""
        wait = self._wait_for(self._waiting_cost + cost)
        if wait > self._max_wait + _ROUNDING:
            return wait - self._max_wait
        if wait and self._queue and runs_in_real_time(current_clock()):
            # Each waiter wakes late. What a full bucket cannot hold by then is lost.
            wait += len(self._queue) * max(
                _TIMER_LAG - (self._burst - cost) / self._rate, 0
            )
        return max(wait - self._longest_wait, 0)

    def _refusal(self, retry_after: float) -> RateLimited:
        with self._lock:
            self._refused += 1
        return RateLimited(retry_after)

    async def _sleep_at_front(self, waiter: _Waiter, give_up: float) -> None:
        """Sleep until `waiter` can pay, or refuse it if that is after `give_up`."""
        now = Moment()
        # From here on, count by this run's clock.
        self._bucket = (self._level(now), now)
        while True:
            with self._lock:
                wake = waiter.wake = Latch()
                paused = self._paused_for()
                self._pause = Pause.lasting(paused) if paused else None
            wait = self._wait_for(waiter.cost)
            if not wait:
                return
            if trio.current_time() + wait > give_up:
                raise self._refusal(max(wait - self._max_wait, 0))
            with trio.move_on_after(wait) as sleep:
                listener = TrioListener(wake, sleep.cancel)
                try:
                    await trio.sleep_forever()
                finally:
                    listener.close()
            await checkpoint_if_cancelled()
            if not wake.get():
                return

    def _leave_queue(self, waiter: _Waiter) -> None:
        with self._lock:
            if len(self._queue) == 1:
                del self._queue[waiter]
                self._waiting_cost = 0  # which sheds what rounding has left in the sum
                return
            was_front = next(iter(self._queue)) is waiter
            del self._queue[waiter]
            self._waiting_cost -= waiter.cost
            if was_front:
                self._wake_front(direct=True)

    def _wake_front(self, *, direct: bool = False) -> None:
        wake = next(iter(self._queue)).wake if self._queue else None
        if wake is not None and wake.claim(True):
            wake.notify(direct)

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
