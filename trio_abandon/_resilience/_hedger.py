"""`Hedger`: `hedge` with a budget, and a delay that it learns.

Each call is a `HedgedCall`, which asks the hedger's `HedgerState` before every extra
attempt, and reports back how the call went.
"""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TypeVar, final

import trio
from trio.lowlevel import enable_ki_protection

from .._cancel._token import CancelToken
from .._scope._joiners import Accept, Tolerate
from .._scope.shortcuts._functions import race_rules
from .._util._checks import (
    call_hook,
    check_finite,
    check_hook,
    check_number,
    check_type,
)
from .._util._errors import log_error
from ._hedge import Pacer
from ._hedger_state import CallRecord, HedgerState
from ._hedger_state import HedgerStatistics as HedgerStatistics
from ._rate_limiter import RateLimiter
from ._stream import OpenFn, StreamBlock

T = TypeVar("T")


@final
class Hedger:
    """Hedges the calls to one dependency, within a budget.

    Keep one for each dependency, and give `run` one function for each attempt::

        hedger = Hedger()
        row = await hedger.run(query, query)

    An extra attempt is a *hedge* if it starts because the delay has passed, and a
    *failover* if it replaces an attempt that failed. Together they never exceed
    ``budget * calls + burst``. In the long run, hedges also get no more than about
    ``budget`` of the time that the calls take, and while they seldom win, a tenth as
    many are sent. To choose between several servers, give the hedger to `Replicas`.

    A call that is cancelled starts no more attempts. It cancels those that are running
    and waits for them, so none outlives it, and its streams are closed. It spends only
    what it started, and other calls go on. A hedger has no task of its own to close.

    A hedger may serve several Trio runs, one after another or on several threads.

    Args:
        budget: The extra attempts that each call earns: 0.05 is 5% more load.
        burst: The extra attempts that it starts with, and can save up.
        delay: Seconds between attempts. With ``None`` it is learned: the time that
            ``0.8 * budget`` of recent first attempts outlasted. Until 20 calls have
            been timed, it is ``max_delay``.
        min_delay: The least that a learned delay may be.
        max_delay: The most that a learned delay may be.
        limiter: Each extra attempt takes one token from it without waiting, or is not
            made. Take the first attempt's token yourself, before the call.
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
        limiter: RateLimiter | None = None,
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
        if limiter is not None:
            check_type("limiter", limiter, RateLimiter)
        if on_hedge is not None:
            check_hook("on_hedge", on_hedge)
        self._state = HedgerState(budget, burst, min_delay, max_delay, limiter)
        self._on_hedge = on_hedge

    def __repr__(self) -> str:
        return f"<Hedger at {id(self):#x}, delay {self._state.delay():.3g} s>"

    @enable_ki_protection
    def statistics(self) -> HedgerStatistics:
        """Report what the hedger has done.

        The fields are ``calls``, ``running``, ``hedges``, ``failovers``, ``wins``,
        ``denied`` and the current ``delay``.
        """
        return self._state.statistics()

    @enable_ki_protection
    def pause(self, seconds: float) -> None:
        """Start no extra attempt, not even a failover, for ``seconds``.

        First attempts go on, and so do those that are running. A shorter pause never
        cuts a longer one short. Any thread may call this.

        Under `Replicas`, a call still moves from a failing target to a healthy one.
        To keep calls away from one target, use `Replicas.pause`.
        """
        check_number("seconds", seconds)
        self._state.pause(seconds)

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
        once.

        If this is cancelled, it starts nothing more, and cancels and waits for the
        attempts that are running. It spends only what it started.
        """
        accept, tolerate = race_rules(async_fns, accept, tolerate)
        winner: T = await HedgedCall(self, accept, tolerate).race(
            *async_fns, timeout=timeout, token=token, discard=discard
        )
        return winner

    def stream(
        self,
        *open_fns: OpenFn[T],
        ready: Callable[[T], object] | None = None,
        tolerate: Tolerate = Exception,
        timeout: float | None = None,
        token: CancelToken | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[T], None]:
        """Like `run`, but race streams for their first item.

        ::

            async with hedger.stream(ask, ask) as chunks:
                async for chunk in chunks:
                    print(chunk)

        Entering waits for a winner, or raises `ScopeFailed`. The losers are cancelled
        and closed then, and the winner when the block exits. The iterator gives the
        items that the winner has read so far, and then reads one for each that is
        asked for. Errors of the winner, of ``ready`` and of the block's body come out
        ungrouped. Each attempt is opened, read and closed in one task, so a stream
        may hold a nursery.

        A cancelled read loses no item. If the whole block is cancelled, every stream
        is closed first. Closing is shielded from cancellation, for at most 5 seconds.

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
        new_call = partial(HedgedCall, self)
        return StreamBlock(
            "Hedger.stream", new_call, open_fns, ready, tolerate, timeout, token
        )


class HedgedCall(Pacer):
    """Paces one call within its hedger's budget, and tells the hedger how it went.

    An extra attempt that runs beside another is a *duplicate*. Only duplicates make a
    server do work twice, so only their seconds are charged to the budget.
    """

    _began: float | None = None  # when the first attempt started
    _is_sample = False  # whether the delay will learn from the first attempt
    _next_is_duplicate = False  # a note from `claim_extra` to `started`

    def __init__(
        self, hedger: Hedger, accept: Accept | None, tolerate: Tolerate
    ) -> None:
        super().__init__(hedger._state.delay(), accept, tolerate)
        self.state = hedger._state
        self._on_hedge = hedger._on_hedge
        self._record = CallRecord(self.delay)
        self._duplicates: dict[int, float] = {}  # when each that is running started

    def is_timed(self) -> bool:
        """Whether the delay may be learned from this call's first attempt."""
        return True

    def age(self) -> float:
        """The seconds since the first attempt started."""
        assert self._began is not None
        return trio.current_time() - self._began

    def claim_extra(self, *, free: bool = False) -> bool:
        duplicate = self.any_running()
        self._next_is_duplicate = duplicate and not free
        self._record.seconds = self.age()
        return self.state.claim_extra(self._record, duplicate=duplicate, free=free)

    def paused_for(self) -> float:
        return self.state.paused_for()

    def started(self, index: int, cause: Exception | None) -> None:
        if index == 0:
            self._began = trio.current_time()
            # Only the first attempt is timed: it is the only one that every call makes.
            self._is_sample = self.state.begin_call() and self.is_timed()
            return
        if cause is None:
            self._record.hedged = True
        if self._next_is_duplicate:
            self._record.duplicates += 1
            self._duplicates[index] = self.age()
        self.state.count_extra(is_failover=cause is not None)
        if self._on_hedge is not None:
            try:
                call_hook("on_hedge", self._on_hedge, index, cause)
            except Exception as error:
                log_error(logging.ERROR, error, "on_hedge failed")

    def ended(self, index: int, error: Exception | None) -> None:
        record = self._record
        if error is None:
            record.succeeded = True
            record.duplicate_won = index in self._duplicates
            self._stop_clocks()
            self.state.count_success(index, record.seconds if self._is_sample else None)
        elif index == 0:
            self._is_sample = False  # a failure does not show how long answers take
        elif index in self._duplicates:
            record.duplicate_seconds += self.age() - self._duplicates.pop(index)

    def _stop_clocks(self) -> None:
        record = self._record
        record.seconds = self.age()
        while self._duplicates:
            _, since = self._duplicates.popitem()
            record.duplicate_seconds += record.seconds - since

    def close(self) -> None:
        if self._began is not None:
            if not self.won:
                self._stop_clocks()
            self.state.end_call(self._record)
