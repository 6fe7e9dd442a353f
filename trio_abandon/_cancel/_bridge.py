"""From a token to a `trio.CancelScope`."""

from __future__ import annotations

from types import TracebackType
from typing import Protocol

import trio
from trio.lowlevel import enable_ki_protection, spawn_system_task

from .._util._checks import check_number, require_trio
from .._util._errors import raise_as_is
from ._latch import TrioListener
from ._state import TokenState


class Token(Protocol):
    """What a bridge needs of a `CancelToken`, whose module imports this one."""

    _state: TokenState

    @property
    def cancelled(self) -> bool: ...
    def raise_if_cancelled(self) -> None: ...
    def _without_own(
        self, exc: BaseException, *, ancestors: bool = ...
    ) -> BaseException | None: ...


class Bridge:
    """The context manager behind `move_on_cancel` and `fail_on_cancel`."""

    __slots__ = (
        "_ancestors",
        "_fail",
        "_grace",
        "_listener",
        "_scope",
        "_timer",
        "_token",
    )

    def __init__(
        self, token: Token, grace: float, fail: bool, ancestors: bool = False
    ) -> None:
        if not isinstance(grace, int) or grace:  # the default needs no check
            check_number("grace", grace)
        self._token = token
        self._grace = grace
        self._fail = fail
        self._ancestors = ancestors
        self._scope = trio.CancelScope()
        self._timer: trio.CancelScope | None = None

    @enable_ki_protection
    def __enter__(self) -> trio.CancelScope:
        try:
            self._scope.__enter__()
        except RuntimeError:
            require_trio("a token's cancel scope")
            raise
        state = self._token._state
        if self._grace and (record := state.get()) is not None:
            self._grace -= record.when.age()
        self._listener = TrioListener(state, self._token_cancelled)
        return self._scope

    def _token_cancelled(self) -> None:
        if self._grace <= 0:
            self._cancel()
            return
        # A deadline would cancel with no reason, so a task has to wait out the grace.
        self._timer = trio.CancelScope()
        deadline = trio.current_time() + self._grace
        try:
            spawn_system_task(self._cancel_at, deadline, self._timer, name="grace")
        except RuntimeError:  # the run is ending and starts no more tasks
            self._scope.deadline = min(self._scope.deadline, deadline)

    async def _cancel_at(self, deadline: float, timer: trio.CancelScope) -> None:
        with timer:
            timer.shield = True  # a system task's block has grace during shutdown too
            await trio.sleep_until(deadline)
            self._cancel()

    def _cancel(self) -> None:
        record = self._token._state.get()
        assert record is not None
        self._scope.cancel(record.text)

    @enable_ki_protection
    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        self._listener.close()
        if self._timer is not None:
            self._timer.cancel()
        if exc is None or not self._token.cancelled:
            absorbed = self._scope.__exit__(exc_type, exc, tb)
            if absorbed and self._fail and self._scope.deadline <= trio.current_time():
                raise trio.TooSlowError("the fail_on_cancel block passed its deadline")
            return absorbed

        rest = self._token._without_own(exc, ancestors=self._ancestors)
        if rest is not exc:
            self._cancel()
            exc_type = None if rest is None else type(rest)
        try:
            absorbed = self._scope.__exit__(exc_type, rest, tb)
        except BaseException as trimmed:  # a group, without its `Cancelled`
            return self._leave(exc, trimmed)
        if rest is not exc:
            self._scope.cancelled_caught = True
        return self._leave(exc, None if absorbed else rest)

    def _leave(self, exc: BaseException, rest: BaseException | None) -> bool:
        if rest is None:
            if not self._fail:
                return True
            if not isinstance(exc, (trio.Cancelled, BaseExceptionGroup)):
                return False  # it is a `TokenCancelled` already
            self._token.raise_if_cancelled()
        elif rest is not exc:
            raise_as_is(rest)
        return False
