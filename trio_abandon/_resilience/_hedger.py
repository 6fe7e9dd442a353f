"""`Hedger`: `hedge` with a budget, and a delay that it learns."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeVar, cast, final

import trio
from trio.lowlevel import enable_ki_protection

from .._cancel._token import CancelToken
from .._scope._guard import Accept
from .._scope._open_scope import open_scope
from .._scope._tolerance import Tolerate
from .._scope.shortcuts._race import race_rules
from .._util._checks import call_sync, check_finite, check_number, check_sync_fn
from .._util._log import logger
from ._budget import Budget
from ._estimate import DelayEstimate
from ._pacer import Pacer
from ._pause import Pause
from ._stream import StreamBlock
from ._stream_source import OpenFn

T = TypeVar("T")

# A delay that spends the whole budget on average runs dry just as a straggler comes.
_AIM = 0.8

# Samples arrive in finish order, so a batch larger than the window would leave only
# its slowest calls there. For each this many running calls, fewer are timed.
_CROWD = 250


@dataclass(frozen=True)
class HedgerStatistics:
    """What a `Hedger` has done so far."""

    #: Calls that started their first attempt.
    calls: int
    #: Those that have not ended.
    running: int
    #: Extra attempts started because the delay passed.
    hedges: int
    #: Extra attempts started because one failed.
    failovers: int
    #: Calls in which an extra attempt was the first to succeed.
    wins: int
    #: Calls that were refused an extra attempt at least once.
    denied: int
    #: The delay that the next call will use.
    delay: float


@final
class Hedger:
    """Hedges the calls to one dependency, within a budget.

    Extra attempts, failovers included, never exceed ``budget * calls + burst``.
    A hedger may serve one Trio run after another, but not two threads at once.

    Args:
        budget: The extra attempts that each call earns: 0.05 is 5% more load.
        burst: The extra attempts that it starts with, and can save up.
        delay: Seconds between attempts. With ``None`` it is learned: the time that
            ``0.8 * budget`` of recent first attempts outlasted. Until 20 calls have
            been timed, it is `max_delay`.
        min_delay: The least that a learned delay may be.
        max_delay: The most that a learned delay may be.
        on_hedge: Called as ``on_hedge(index, error)`` for each extra attempt, with its
            position in ``async_fns`` and the failure that it replaces, or ``None`` if
            the delay passed. It is sync, and its errors are logged.
    """

    def __init__(
        self,
        *,
        budget: float = 0.05,
        burst: float = 10,
        delay: float | None = None,
        min_delay: float = 0,
        max_delay: float = math.inf,
        on_hedge: Callable[[int, Exception | None], object] | None = None,
    ) -> None:
        check_finite("budget", budget)
        check_finite("burst", burst)
        check_number("min_delay", min_delay)
        check_number("max_delay", max_delay)
        if min_delay > max_delay:
            raise ValueError(
                f"min_delay ({min_delay!r}) must not exceed max_delay ({max_delay!r})"
            )
        if delay is not None:
            check_number("delay", delay)
            if not min_delay <= delay <= max_delay:
                raise ValueError(
                    f"delay must be between min_delay and max_delay, not {delay!r}"
                )
            min_delay = max_delay = delay
        if on_hedge is not None:
            check_sync_fn("on_hedge", on_hedge)
        self._budget = Budget(budget, burst)
        self._estimate = DelayEstimate(_AIM * budget)
        self._min_delay = min_delay
        self._max_delay = max_delay
        self._on_hedge = on_hedge
        self._pause = Pause.lasting(0)
        self._calls = self._hedges = self._failovers = self._wins = self._denied = 0

    def __repr__(self) -> str:
        return f"<Hedger at {id(self):#x}, delay {self._delay():.3g} s>"

    def _delay(self) -> float:
        return min(max(self._estimate.seconds, self._min_delay), self._max_delay)

    def statistics(self) -> HedgerStatistics:
        """Report what the hedger has done.

        The fields are ``calls``, ``running``, ``hedges``, ``failovers``, ``wins``,
        ``denied`` and the current ``delay``.
        """
        return HedgerStatistics(
            self._calls,
            self._budget.running,
            self._hedges,
            self._failovers,
            self._wins,
            self._denied,
            self._delay(),
        )

    def pause(self, seconds: float) -> None:
        """Start no extra attempt, not even a failover, for `seconds`.

        First attempts go on, and so do those that are running. A shorter pause never
        cuts a longer one short.
        """
        check_number("seconds", seconds)
        if seconds > self._pause.remaining():
            self._pause = Pause.lasting(seconds)

    @enable_ki_protection
    async def run(
        self,
        *async_fns: Callable[[], Awaitable[T]],
        accept: Callable[[T], object] | None = None,
        tolerate: Tolerate = Exception,
        timeout: float | None = None,
        token: CancelToken | None = None,
        discard: Callable[[T], object] | None = None,
    ) -> T:
        """Like `hedge`, with this hedger's delay and budget.

        Give one function for each attempt: ``run(fetch, fetch)``. With the budget
        spent, running attempts go on, and if none is left `ScopeFailed` is raised at
        once. A cancelled call starts nothing more, and spends only what it started.
        """
        call = _Call(self, *race_rules(async_fns, accept, tolerate))
        try:
            async with open_scope(
                call, timeout=timeout, token=token, discard=discard
            ) as scope:
                try:
                    await call.run(scope, async_fns)
                except BaseException:
                    call.stop_timing()  # now, and not after the losers' cleanup
                    raise
        finally:
            call.close()
        return cast("T", scope.result())

    def stream(
        self,
        *open_fns: OpenFn[T],
        ready: Callable[[T], object] | None = None,
        tolerate: Tolerate = Exception,
        timeout: float | None = None,
        token: CancelToken | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[T], None]:
        """Like `run`, but race streams for their first item.

        Use it as ``async with hedger.stream(ask, ask) as items``. Entering waits for
        a winner, or raises `ScopeFailed`. The losers are cancelled and closed then,
        and the winner when the block exits. The iterator gives the items that the
        winner has read so far, and then reads one for each that is asked for. A
        cancelled read loses nothing. Errors of the winner, of `ready` and of the
        block's body come out ungrouped.

        Each attempt is opened, read and closed in one task, so a stream may hold a
        nursery. Closing is shielded from cancellation, for at most 5 seconds.

        Args:
            open_fns: One for each attempt. It gives an async iterable, an awaitable of
                one, or an async context manager of one.
            ready: An attempt wins with the first item for which this is true; by
                default, with its first item. It also wins by ending without an error,
                or by holding back 1,000 items.
            tolerate: The errors, before a win, that start the next attempt.
            timeout: Seconds to wait for a winner, before `trio.TooSlowError`.
            token: When it is cancelled, at any point of the block, the block raises
                `TokenCancelled`.
        """
        return StreamBlock(self.run, open_fns, ready, tolerate, timeout, token)


class _Call(Pacer):
    """Keeps the hedger's books for one call."""

    _counted = False
    _denied = False
    _timed_since: float | None = None

    def __init__(
        self, hedger: Hedger, accept: Accept | None, tolerate: Tolerate
    ) -> None:
        super().__init__(hedger._delay(), accept, tolerate)
        self._hedger = hedger

    def may_start(self) -> bool:
        if self._hedger._budget.can_spend() and not self._hedger._pause.remaining():
            return True
        if not self._denied:
            self._denied = True
            self._hedger._denied += 1
        return False

    def started(self, index: int, cause: Exception | None) -> None:
        hedger = self._hedger
        if index == 0:
            self._counted = True
            hedger._calls += 1
            hedger._budget.begin_call()
            if hedger._calls % (1 + hedger._budget.running // _CROWD) == 0:
                self._timed_since = trio.current_time()
            return
        hedger._budget.spend()
        if cause is None:
            hedger._hedges += 1
        else:
            hedger._failovers += 1
        if hedger._on_hedge is not None:
            try:
                call_sync("on_hedge", hedger._on_hedge, index, cause)
            except Exception:
                logger.exception("on_hedge failed")

    def ended(self, index: int, error: Exception | None) -> None:
        if index == 0 or error is None:
            self.stop_timing(answered=index == 0 and error is None)
        if index and error is None:
            self._hedger._wins += 1

    def stop_timing(self, answered: bool = False) -> None:
        """Learn from the first attempt, the only one that every call makes.

        One that failed or was cancelled shows only that an answer would have taken
        longer. Past the delay, that is what counts: leaving it out would let the
        estimate drift low. Short of the delay, it says nothing.
        """
        if self._timed_since is not None:
            elapsed = trio.current_time() - self._timed_since
            if answered or self._timed_since + self.delay <= trio.current_time():
                self._hedger._estimate.add(elapsed)
            self._timed_since = None

    def close(self) -> None:
        if self._counted:
            self._hedger._budget.end_call()
            self.stop_timing()
