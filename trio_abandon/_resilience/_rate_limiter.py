"""`RateLimiter`: token buckets behind one fair queue."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import TypeAlias, final

import trio
from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint,
    checkpoint_if_cancelled,
    current_clock,
    enable_ki_protection,
)

from .._cancel._latch import Latch, TrioListener
from .._util._checks import check_finite, check_number, check_type, require_trio
from .._util._clock import Moment, runs_in_real_time
from .._util._fork import process_id

# Seconds. A caller who slept for exactly ``retry_after`` must not be refused again
# over the rounding of the clock's floats.
_ROUNDING = 1e-8

# Seconds by which the system's timer is late, about.
_TIMER_LAG = 0.001

# Tokens, by the name of their bucket. A bucket that is left out counts as 0. The first
# bucket is named "cost", after the argument that takes from it.
Costs: TypeAlias = dict[str, float]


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

    #: The tokens in the first bucket, those that waiters are about to take included.
    tokens: float
    #: The tasks inside `RateLimiter.acquire`.
    tasks_waiting: int
    #: The calls that got their tokens.
    acquired: int
    #: The calls that raised `RateLimited`.
    refused: int


class Limits:
    """The buckets that a user asked for, and the checks of amounts against them.

    The shared limiter uses it too, so that both accept the same arguments.
    """

    def __init__(
        self,
        rate: float,
        burst: float,
        max_wait: float,
        also: Mapping[str, tuple[float, float]] | None,
    ) -> None:
        check_finite("rate", rate, positive=True)
        check_finite("burst", burst, positive=True)
        check_number("max_wait", max_wait)
        self.max_wait = max_wait
        #: What ``max_wait`` becomes once a call is queued. Timers are late, and nobody
        #: should lose a place in the queue over that.
        self.longest_wait = 1.1 * max_wait + 0.02
        #: Each bucket's rate and burst.
        self.buckets = {"cost": (rate, burst)}
        if also is None:
            return
        check_type("also", also, Mapping)
        for name, pair in also.items():
            check_type("each name in also", name, str)
            if name == "cost":
                raise ValueError("'cost' names the first bucket, so also cannot use it")
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise TypeError(f"also[{name!r}] must be (rate, burst), not {pair!r}")
            check_finite(f"the rate of {name!r}", pair[0], positive=True)
            check_finite(f"the burst of {name!r}", pair[1], positive=True)
            self.buckets[name] = (pair[0], pair[1])

    def check_costs(self, costs: Costs) -> None:
        for name in costs:
            if name not in self.buckets:
                raise self._no_bucket(name)
            cost, burst = costs[name], self.buckets[name][1]
            if type(cost) is not int or not 0 <= cost <= burst:  # else plainly fine
                check_number(name, cost)
            if cost > burst:
                raise ValueError(
                    f"{name} must not exceed burst ({burst!r}), not {cost!r}"
                )

    def check_refunds(self, amounts: Costs) -> None:
        for name, amount in amounts.items():
            if name not in self.buckets:
                raise self._no_bucket(name)
            if isinstance(amount, bool) or not isinstance(amount, (int, float)):
                raise TypeError(f"{name} must be a number, not {amount!r}")
            if not -1e300 < amount < 1e300:
                raise ValueError(f"{name} must be finite, not {amount!r}")

    def _no_bucket(self, name: str) -> TypeError:
        names = ", ".join(map(repr, self.buckets))
        return TypeError(f"the limiter has no bucket named {name!r}, only {names}")


class _Bucket:
    __slots__ = ("burst", "queued", "rate", "tokens")

    def __init__(self, rate: float, burst: float) -> None:
        self.rate = rate
        self.burst = burst
        #: What it held at the limiter's last count. Below 0, it is in debt.
        self.tokens = burst
        #: What all the waiters will take from it. It is kept only with a ``max_wait``.
        self.queued: float = 0

    def level_after(self, seconds: float) -> float:
        level = self.tokens + seconds * self.rate
        return level if level < self.burst else self.burst


class _Waiter:
    """A place in the queue."""

    __slots__ = ("costs", "wake")

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        #: Set when it has reached the front, or when its wait changes there.
        self.wake: Latch[bool] | None = None


@final
class RateLimiter:
    """Token buckets that serve their waiters strictly in order of arrival.

    In any ``t`` seconds a bucket hands out at most ``burst + rate * t`` tokens, and
    what was refunded. For a provider that limits both requests and a model's tokens::

        quota = RateLimiter(50, burst=10, also={"tokens": (20_000, 100_000)})

        await quota.acquire(tokens=estimate)
        reply = await ask_the_model()
        quota.refund(tokens=estimate - reply.usage.total_tokens)

    A call that is cancelled while it waits spends nothing, and those behind it move up.

    ``async with`` is ``acquire()`` on entry, and gives nothing back. One limiter serves
    any threads and Trio runs. For several processes, see
    `trio_abandon.redis.SharedRateLimiter`.

    Args:
        rate: Tokens a second, for the first bucket.
        burst: The size of that bucket. Every bucket starts full.
        max_wait: A call that would wait longer than this many seconds is refused at
            once. That bounds the queue, at about ``rate * max_wait`` tokens. If a
            pause, a debt or a busy loop holds the queue up later, those in it are
            refused then.
        also: More buckets, as ``{name: (rate, burst)}``.
    """

    # Only the waiter at the front pays, at the moment that it is let through. So a
    # waiter is promised nothing: a cancellation has nothing to undo, and a refund, a
    # pause or a new rate has only the front to wake.

    def __init__(
        self,
        rate: float,
        *,
        burst: float = 1,
        max_wait: float = math.inf,
        also: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self._limits = Limits(rate, burst, max_wait, also)
        self._buckets = {
            name: _Bucket(*pair) for name, pair in self._limits.buckets.items()
        }
        self._bounded = max_wait != math.inf
        self._counted = Moment()  # when the buckets and the pause were last updated
        self._paused: float = 0  # the seconds of pause that were left then
        self._acquired = self._refused = 0
        self._new_queue()

    def _new_queue(self) -> None:
        self._lock = threading.RLock()  # for all of the limiter's state
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()
        for bucket in self._buckets.values():
            bucket.queued = 0
        self._process = process_id()

    def _locked(self) -> threading.RLock:
        """The lock. A forked child first drops its parent's lock and waiters."""
        if self._process != process_id():
            self._new_queue()
        return self._lock

    def __repr__(self) -> str:
        return (
            f"<RateLimiter at {id(self):#x}, {self.rate:g} a second,"
            f" {len(self._queue)} waiting>"
        )

    @property
    def rate(self) -> float:
        """The first bucket's tokens a second.

        Any thread may set it. The new rate counts from that moment, also for those who
        are waiting already.
        """
        return self._buckets["cost"].rate

    @rate.setter
    @enable_ki_protection
    def rate(self, rate: float) -> None:
        check_finite("rate", rate, positive=True)
        with self._locked():
            self._count()
            self._buckets["cost"].rate = rate
            self._wake_front()

    def statistics(self) -> RateLimiterStatistics:
        """Report ``tokens``, ``tasks_waiting``, ``acquired`` and ``refused``."""
        with self._locked():
            level = self._buckets["cost"].level_after(self._counted.age())
            return RateLimiterStatistics(
                max(level, 0), len(self._queue), self._acquired, self._refused
            )

    @enable_ki_protection
    def pause(self, seconds: float) -> None:
        """Hand out nothing for ``seconds``, as a server's ``Retry-After`` asks.

        ``max_wait`` counts the pause, also for those who are waiting already. A shorter
        pause never cuts a longer one short. Any thread may call this.
        """
        check_number("seconds", seconds)
        with self._locked():
            self._count()
            if seconds > self._paused:
                self._paused = seconds
                self._wake_front()

    @enable_ki_protection
    def refund(self, /, cost: float = 0, **costs: float) -> None:
        """Give tokens back: ``cost`` to the first bucket, and ``costs`` by name.

        A bucket fills no further than its ``burst``. A negative amount is a debt, which
        all later calls wait out, even those that take nothing from that bucket. Any
        thread may call this.
        """
        costs["cost"] = cost
        self._limits.check_refunds(costs)
        with self._locked():
            self._count()
            for name, amount in costs.items():
                bucket = self._buckets[name]
                bucket.tokens = min(bucket.tokens + amount, bucket.burst)
            self._wake_front()

    @enable_ki_protection
    async def acquire(self, /, cost: float = 1, **costs: float) -> None:
        """Wait until every bucket can pay, and take from them all at one moment.

        ``cost`` comes from the first bucket, and ``costs`` from those that they name.
        A cancelled call spends nothing, and those behind it move up.

        Raises:
            RateLimited: The wait would be longer than ``max_wait``.
            ValueError: A cost is above its bucket's ``burst``, so could never be met.
        """
        costs["cost"] = cost
        self._limits.check_costs(costs)
        require_trio("RateLimiter.acquire()")
        give_up = math.inf
        if self._bounded:
            await checkpoint_if_cancelled()
            give_up = trio.current_time() + self._limits.longest_wait
        waiter = _Waiter(costs)
        with self._locked():
            excess = self._excess_wait(costs) if self._bounded else 0
            if not excess:
                turn = waiter.wake = Latch() if self._queue else None
                self._queue[waiter] = None
                if self._bounded:
                    self._count_queued(costs, 1)
        if excess:
            # Or a caller that retries in a loop would freeze the queue ahead of it.
            await cancel_shielded_checkpoint()
            raise self._refusal(excess)
        try:
            if turn is not None:
                await turn.wait()
            await checkpoint()
            if not self._try_to_pay(costs):
                await self._pay_when_due(waiter, give_up)
        finally:
            self._leave_queue(waiter)

    @enable_ki_protection
    def _try_acquire(self) -> bool:
        """Take one token if that needs no wait, and passes no waiter and no pause."""
        with self._locked():
            return not self._queue and self._try_to_pay({"cost": 1})

    def _count(self) -> None:
        """Bring the buckets and the pause up to now, and onto this thread's clock."""
        now = Moment()
        elapsed = now.since(self._counted)
        self._counted = now
        for bucket in self._buckets.values():
            level = bucket.tokens + elapsed * bucket.rate
            bucket.tokens = level if level < bucket.burst else bucket.burst
        if self._paused:
            self._paused = max(self._paused - elapsed, 0)

    def _try_to_pay(self, costs: Costs) -> bool:
        with self._lock:
            self._count()
            if self._paused:
                return False
            for name, bucket in self._buckets.items():
                if bucket.tokens < costs.get(name, 0):
                    return False
            self._pay(costs)
            return True

    def _pay(self, costs: Costs) -> None:
        for name in costs:
            self._buckets[name].tokens -= costs[name]
        self._acquired += 1

    def _wait_for(self, costs: Costs) -> float:
        """The seconds until the slowest bucket will have handed out its part."""
        elapsed = self._counted.age()
        paused = max(self._paused - elapsed, 0)
        refill: float = 0
        for name, bucket in self._buckets.items():
            missing = costs.get(name, 0) - bucket.level_after(elapsed + paused)
            refill = max(refill, missing / bucket.rate)
        return paused + refill

    def _excess_wait(self, costs: Costs) -> float:
        """By how much a new call's wait would be too long, or 0."""
        with_queue = {
            name: bucket.queued + costs.get(name, 0)
            for name, bucket in self._buckets.items()
        }
        wait = self._wait_for(with_queue)
        if wait > self._limits.max_wait + _ROUNDING:
            return wait - self._limits.max_wait
        if wait and self._queue and runs_in_real_time(current_clock()):
            # Each waiter wakes late. What a full bucket cannot hold by then is lost.
            first = self._buckets["cost"]
            room = (first.burst - costs["cost"]) / first.rate
            wait += len(self._queue) * max(_TIMER_LAG - room, 0)
        return max(wait - self._limits.longest_wait, 0)

    def _refusal(self, retry_after: float) -> RateLimited:
        with self._lock:
            self._refused += 1
        return RateLimited(retry_after)

    async def _pay_when_due(self, waiter: _Waiter, give_up: float) -> None:
        """Sleep at the front and pay, or refuse if that is after ``give_up``."""
        while True:
            with self._lock:
                if self._try_to_pay(waiter.costs):
                    return
                wake = waiter.wake = Latch()
                wait = self._wait_for(waiter.costs)
            if trio.current_time() + wait > give_up:
                raise self._refusal(max(wait - self._limits.max_wait, 0))
            with trio.move_on_after(wait) as sleep:
                listener = TrioListener(wake, sleep.cancel)
                try:
                    await trio.sleep_forever()
                finally:
                    listener.close()
            await checkpoint_if_cancelled()
            # We race with a thread that brings a debt, a pause or a lower rate as the
            # timer fires. It sets ``wake`` under the lock, so we either see that here,
            # or have paid before its change.
            with self._lock:
                if not wake.get():
                    # Trust the timer. Rounding may leave a bucket short by an amount
                    # that is too small for the clock to wait for.
                    self._count()
                    self._paused = 0
                    self._pay(waiter.costs)
                    return

    def _leave_queue(self, waiter: _Waiter) -> None:
        with self._lock:
            has_next = len(self._queue) > 1 and next(iter(self._queue)) is waiter
            del self._queue[waiter]
            if self._bounded:
                self._count_queued(waiter.costs, -1)
            if has_next:
                self._wake_front(direct=True)

    def _count_queued(self, costs: Costs, sign: int) -> None:
        for name, bucket in self._buckets.items():
            bucket.queued += sign * costs.get(name, 0)
            if not self._queue:
                bucket.queued = 0  # which sheds what rounding has left in the sum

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
