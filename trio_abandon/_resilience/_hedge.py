"""`hedge`: a race whose attempts start one after another.

`Pacer` runs every hedged call in the package. By itself it starts an attempt whenever
one is due. `Hedger` adds a budget by subclassing it, and `Replicas` adds the choice of
a target by subclassing that.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import trio
from trio.lowlevel import ParkingLot, checkpoint_if_cancelled, enable_ki_protection

from .._cancel._token import CancelToken
from .._scope._joiners import Accept, AnySuccessful, Tolerate, check_accepted
from .._scope._open_scope import open_scope
from .._scope._scope import Scope
from .._scope._subtask import Subtask
from .._scope.shortcuts._functions import fork_one, race_rules
from .._util._checks import check_number

T = TypeVar("T")


@enable_ki_protection
async def hedge(
    *async_fns: Callable[[], Awaitable[T]],
    delay: float,
    accept: Callable[[T], object] | None = None,
    tolerate: Tolerate = Exception,
    timeout: float | None = None,
    token: CancelToken | None = None,
    discard: Callable[[T], object] | None = None,
) -> T:
    """Start the functions one at a time, and return the first success.

    ::

        row = await hedge(ask_east, ask_west, delay=0.5)

    The next starts ``delay`` seconds after the last, or at once when one fails. A
    function is not called before its turn, and one that raises when it is called is a
    failed attempt. The losers are cancelled and waited for. The options and errors are
    those of `race`.

    If this is cancelled, it starts nothing more, and cancels and waits for the attempts
    that are running. A value that you will not receive goes to ``discard``.

    Nothing limits the extra load, so a slow server gets every attempt of every
    call. `Hedger` has a budget.
    """
    accept, tolerate = race_rules(async_fns, accept, tolerate)
    check_number("delay", delay)
    winner: T = await Pacer(delay, accept, tolerate).race(
        *async_fns, timeout=timeout, token=token, discard=discard
    )
    return winner


class NoMoreAttempts(Exception):
    """An attempt's failure after which its call starts nothing more.

    If it is tolerated, the attempts that are running go on, and one may still win.
    """

    #: Whether `Replicas` counts it against the target, like any other failure.
    blames_target = True


class Pacer(AnySuccessful):
    """Runs one hedged call, as both the joiner and the body of its scope.

    As the joiner, it sees each attempt end, and stops the scope at the first success.
    As the body, it forks an attempt and sleeps until the next is due: when the delay
    has passed, or when the joiner's half wakes it with a failure.

    A subclass limits and counts the attempts by overriding the methods from
    `claim_extra` to `release`. They are all synchronous, so nothing can come between
    paying for an attempt and starting it.
    """

    #: A call that was refused an attempt asks again once it is later by this share.
    patience = 1.0

    def __init__(self, delay: float, accept: Accept | None, tolerate: Tolerate) -> None:
        super().__init__(tolerate)
        self.delay = delay
        self.won = False
        self._accept = accept
        self._indexes: dict[Subtask[Any], int] = {}
        self._ended: set[int] = set()
        self._to_replace: deque[Exception] = deque()  # each is owed one more attempt
        self._start_no_more = False
        self._wakeup = ParkingLot()  # where the scope's body waits for the next turn

    def any_running(self) -> bool:
        return len(self._ended) < len(self._indexes)

    def claim_extra(self) -> bool:
        """Take the right to start one extra attempt now, if there is one."""
        return True

    def first_wait(self) -> float:
        """The seconds from the start of an attempt until `claim_extra` is asked."""
        return self.delay

    def paused_for(self) -> float:
        """The seconds for which `claim_extra` is sure to refuse."""
        return 0

    def bind(self, index: int, async_fn: Callable[..., object]) -> Callable[[], object]:
        """Give ``async_fn`` its arguments, just before it is called."""
        return async_fn

    def started(self, index: int, cause: Exception | None) -> None:
        """An attempt was forked: on time, or in place of the failure ``cause``."""

    def ended(self, index: int, error: Exception | None) -> None:
        """An attempt succeeded or failed before the scope stopped."""

    def close(self) -> None:
        """The race is over, however it ended."""

    def release(self) -> None:
        """The winner is done with too. For a stream, that is long after `close`."""

    @enable_ki_protection
    async def race(
        self,
        *async_fns: Callable[..., object],
        timeout: float | None = None,
        token: CancelToken | None = None,
        discard: Callable[[Any], object] | None = None,
    ) -> Any:
        """Make the call, and return the winner's value."""
        try:
            async with open_scope(
                self, timeout=timeout, token=token, discard=discard
            ) as scope:
                await self._fork_in_turn(scope, async_fns)
        finally:
            self.close()
        return scope.result()

    def on_fork(self, subtask: Subtask[Any]) -> bool:
        self._indexes[subtask] = len(self._indexes)
        return super().on_fork(subtask)

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        self._end(self._indexes[subtask], subtask.exception())
        decided = super().on_complete(subtask)
        if self.won and len(self._indexes) == 1:
            # The usual case. There is no loser to cancel, and `_end` has woken the
            # body, so the scope ends by itself without the cost of a cancellation.
            return False
        return decided

    def _check_value(self, accept: Accept, index: int, value: object) -> bool:
        try:
            check_accepted(accept, value)
        except Exception as error:
            # The scope reports this failure only after `discard`, which may take
            # seconds. The next attempt must not wait for that, nor start in that time
            # if the error is going to fail the call.
            if not self._tolerates(error):
                self._start_no_more = True
            self._end(index, error)
            raise
        return True

    @enable_ki_protection
    def _end(self, index: int, error: Exception | None) -> None:
        if index in self._ended:
            return  # `_check_value` has reported it already
        self._ended.add(index)
        self.ended(index, error)
        if error is None:
            self.won = self._start_no_more = True
        elif issubclass(type(error), NoMoreAttempts):
            self._start_no_more = True
        else:
            self._to_replace.append(error)
        self._wakeup.unpark()

    async def _fork_in_turn(
        self, scope: Scope[Any], async_fns: Sequence[Callable[..., object]]
    ) -> None:
        """Be the scope's body: fork each function when its turn comes."""
        await checkpoint_if_cancelled()
        for index, async_fn in enumerate(async_fns):
            if index > 0 and not await self._wait_turn(scope):
                return
            accept = self._accept
            if accept is not None:
                accept = partial(self._check_value, accept, index)
            fork_one(scope, self.bind(index, async_fn), index, accept)
            if len(self._indexes) == index:
                return  # the scope has stopped
            cause = self._to_replace.popleft() if self._to_replace else None
            self.started(index, cause)

    async def _wait_turn(self, scope: Scope[Any]) -> bool:
        """Wait for the delay or a failure. False if nothing more is to start."""
        since = trio.current_time()
        deadline = since + self.first_wait()
        failures_refused = 0
        while True:
            # A failure may have come while this task was not parked, and woken nobody.
            # So sleep only if every failure so far has been refused its replacement.
            if len(self._to_replace) == failures_refused:
                with trio.CancelScope(deadline=deadline):
                    await self._wakeup.park()
            if self._start_no_more:
                return False
            # The caller may have been cancelled between the wake-up and this step.
            await checkpoint_if_cancelled()
            if not scope._is_open():
                return False
            if self.claim_extra():
                return True
            if not self.any_running():
                return False
            failures_refused = len(self._to_replace)
            deadline = self._when_to_ask_again(since)

    def _when_to_ask_again(self, since: float) -> float:
        now = trio.current_time()
        if pause := self.paused_for():
            # Rounding can leave too little of a pause to move a virtual clock.
            return max(now + pause, math.nextafter(now, math.inf))
        # Other calls refill the budget, so it is worth asking again. The waits grow,
        # so that a call that hangs for an hour wakes only a few dozen times.
        if now > since:
            return now + self.patience * (now - since)
        if self.delay > 0:
            return now + self.patience * self.delay
        return math.inf
