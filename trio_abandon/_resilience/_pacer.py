"""`Pacer`: a race's joiner that also says when each attempt starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import trio
from trio.lowlevel import ParkingLot, checkpoint_if_cancelled, enable_ki_protection

from .._scope._guard import Accept, check_accepted
from .._scope._joiners import AnySuccessful
from .._scope._scope import Scope
from .._scope._subtask import Subtask
from .._scope._tolerance import Tolerate
from .._scope.shortcuts._fork_all import fork_all


class NoMoreAttempts(Exception):
    """An attempt's failure after which its call starts nothing more.

    If it is tolerated, the attempts that are running go on, and one may still win.
    """


class Pacer(AnySuccessful):
    """Serves one call. A subclass rations and watches it through the three hooks."""

    def __init__(self, delay: float, accept: Accept | None, tolerate: Tolerate) -> None:
        super().__init__(tolerate)
        self.delay = delay
        self._accept = accept
        self._attempts: list[Subtask[Any]] = []
        self._ended: set[int] = set()
        self._unreplaced: list[Exception] = []  # each is owed one more attempt
        self._doomed = False  # an error outside `tolerate` is on its way to the scope
        self._lot = ParkingLot()

    def may_start(self) -> bool:
        """Whether an extra attempt is allowed now."""
        return True

    def started(self, index: int, cause: Exception | None) -> None:
        """An attempt was forked: on time, or in place of the failure `cause`."""

    def ended(self, index: int, error: Exception | None) -> None:
        """An attempt succeeded or failed before the scope stopped."""

    def on_fork(self, subtask: Subtask[Any]) -> bool:
        self._attempts.append(subtask)
        return super().on_fork(subtask)

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        self._end(self._attempts.index(subtask), subtask.exception())
        return super().on_complete(subtask)

    def _judge(self, accept: Accept, index: int, value: object) -> bool:
        try:
            check_accepted(accept, value)
        except Exception as error:
            # The scope reports this only after `discard`, which may take seconds.
            self._doomed |= not self._tolerates(error)
            self._end(index, error)
            raise
        return True

    @enable_ki_protection
    def _end(self, index: int, error: Exception | None) -> None:
        if index not in self._ended:
            self._ended.add(index)
            self.ended(index, error)
            if error is not None:
                self._doomed |= issubclass(type(error), NoMoreAttempts)
                self._unreplaced.append(error)
                self._lot.unpark()

    async def run(
        self, scope: Scope[Any], async_fns: Sequence[Callable[[], object]]
    ) -> None:
        """Be the scope's body: fork each function when its turn comes."""
        await checkpoint_if_cancelled()
        for index, async_fn in enumerate(async_fns):
            if index and not await self._wait_turn(scope):
                return
            accept = self._accept
            if accept is not None:
                accept = partial(self._judge, accept, index)
            fork_all(scope, (async_fn,), accept, index)
            if len(self._attempts) == index:
                return  # the scope has stopped
            self.started(index, self._unreplaced.pop(0) if self._unreplaced else None)

    async def _wait_turn(self, scope: Scope[Any]) -> bool:
        """Wait for the delay or a failure. False if nothing more is to start."""
        since = trio.current_time()
        wait = self.delay
        failures_refused = 0
        while True:
            if len(self._unreplaced) == failures_refused:
                with trio.move_on_at(since + wait):
                    await self._lot.park()
            # What woke us may be a tick old, and the caller gone since.
            await checkpoint_if_cancelled()
            if self._doomed or not scope._is_open():
                return False
            if self.may_start():
                return True
            if len(self._ended) == len(self._attempts):
                return False
            # Other calls refill the budget. Ask again once this one is twice as late.
            failures_refused = len(self._unreplaced)
            wait = 2 * (trio.current_time() - since) or self.delay or math.inf
