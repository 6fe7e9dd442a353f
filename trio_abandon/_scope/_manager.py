"""`ScopeManager`: puts a scope together, and decides how its block ends."""

from __future__ import annotations

import sys
from collections.abc import Container
from types import TracebackType
from typing import Any

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._cancel._cancellation import reason_text
from .._cancel._errors import cancel_reason
from .._cancel._token import CancelToken, TokenCancelled
from .._util._checks import require_trio
from .._util._errors import raise_as_is
from ._errors import NoResult, combine
from ._failures import Failures
from ._joiners import Joiner
from ._owned_values import OwnedValues
from ._scope import Scope, label
from ._stopper import Stopper
from ._subtask import Subtask
from ._types import NOTHING, Limiter

#: The open scopes by their nurseries, so that `dump()` can tell the two apart.
open_scopes: dict[trio.Nursery, ScopeManager] = {}


class ScopeManager:
    """The context manager that `open_scope` returns."""

    __slots__ = (
        "_failures",
        "_joiner",
        "_limiter",
        "_name",
        "_nursery",
        "_nursery_manager",
        "_outer_error",
        "_scope",
        "_stopper",
        "_timeout",
        "_token",
        "_values",
        "_why_no_answer",
    )

    def __init__(
        self,
        joiner: Joiner[Any, Any],
        timeout: float | None,
        token: CancelToken | None,
        limiter: Limiter | None,
        values: OwnedValues | None,
        name: str | None,
    ) -> None:
        self._joiner = joiner
        self._timeout = timeout
        self._token = token
        self._limiter = limiter
        self._values = values
        self._name = name
        self._failures = Failures()
        self._why_no_answer = ""

    def name_and_reason(self) -> tuple[str | None, object]:
        return self._name, self._stopper.reason

    @enable_ki_protection
    async def __aenter__(self) -> Scope[Any]:
        require_trio("a scope, race, gather or hedge")
        self._joiner._claim_for_scope()
        # If the block is inside an `except`, that error is no failure of its body.
        self._outer_error = sys.exception()
        self._nursery_manager = trio.open_nursery(strict_exception_groups=True)
        self._nursery = nursery = await self._nursery_manager.__aenter__()
        self._stopper = Stopper(nursery.cancel_scope, self._timeout, self._token)
        self._scope: Scope[Any] = Scope(
            nursery,
            self._joiner,
            self._stopper,
            self._failures,
            self._values,
            self._limiter,
            self._name,
        )
        open_scopes[nursery] = self
        return self._scope

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        scope, failures = self._scope, self._failures
        passing = None
        if exc is not None:
            failure, passing = self._stopper.split(exc)
            exc_type = None if passing is None else type(passing)
            if failures.found:
                failures.add_displaced(exc, "the body", ignore=self._outer_error)
            if failure is not None:
                scope._fail(failure, f"the body of the {label(self._name)}")
        self._outer_error = None
        scope._end_body()

        # From here on, `error` is what the block will raise.
        error: BaseException | None = None
        try:
            await self._nursery_manager.__aexit__(exc_type, passing, tb)
        except BaseException as escaped:
            error = escaped
            if isinstance(exc, GeneratorExit) and _holds_only(error, exc):
                error = exc  # or closing an async generator would fail
        del open_scopes[self._nursery]
        if self._token is not None:
            self._stopper.close()

        answer, unused = NOTHING, None
        try:
            cause = self._stopper.cause
            if not failures.fatal and (
                cause == "joiner" or (error is None and cause not in ("token", "error"))
            ):
                answer, unused = self._ask_joiner()
            if error is None and not failures.fatal and failures.bad_argument is None:
                await checkpoint_if_cancelled()
        except BaseException as escaped:
            error = combine(error, escaped)
        if (
            error is not None
            or answer is NOTHING
            or self._token is not None
            or failures.found
        ):
            error = self._choose_error(error, answered=answer is not NOTHING)
        if self._values is not None:
            interrupt = await self._values.release(unused if error is None else None)
            error = combine(error, interrupt)
            del interrupt

        if error is None:
            scope._close(answer, self._why_no_answer)
            return True
        scope._close(NOTHING, f"its block raised {type(error).__name__}")
        try:
            raise_as_is(error)
        finally:
            del error, passing, exc  # this frame is in the traceback: leave no cycle

    def _ask_joiner(self) -> tuple[Any, Container[Subtask[Any]] | None]:
        """Get the answer, or `NOTHING`, and the subtasks whose values it leaves out."""
        joiner = self._joiner
        cut_short = self._stopper.cause in ("timeout", "cancel")
        try:
            answer = joiner.partial_result() if cut_short else joiner.result()
            return answer, None if self._values is None else set(joiner.unused())
        except NoResult as exc:
            self._why_no_answer = reason_text(exc)
            if not cut_short and self._failures.any_in_time():
                self._failures.make_fatal()
        except Exception as exc:
            self._scope._fail(exc, "the joiner's result")
        return NOTHING, None

    def _choose_error(
        self, escaped: BaseException | None, *, answered: bool
    ) -> BaseException | None:
        """Pick what the block raises, and log each failure that is not part of it.

        `escaped` is an enclosing scope's `trio.Cancelled`, or Ctrl-C and its like.
        """
        stopper, failures, name = self._stopper, self._failures, label(self._name)
        if escaped is not None:
            stopper.explain(cancel_reason(escaped))

        error: BaseException | None = None
        if failures.fatal:
            error = failures.take_group(name, with_late=True)
        elif failures.bad_argument is not None:
            error = failures.take_bad_argument()
        elif escaped is not None:
            pass
        elif self._token is not None and self._token.cancelled:
            error = TokenCancelled(self._token)
            stopper.explain(error.reason)
        elif stopper.cause == "timeout" and not answered:
            error = trio.TooSlowError(f"{name} timed out after {self._timeout} s")
            if failures.any_in_time():
                error.__cause__ = failures.take_group(name, with_late=False)
        failures.log_rest(name)
        return combine(error, escaped)


def _holds_only(group: BaseException, exc: BaseException) -> bool:
    return (
        isinstance(group, BaseExceptionGroup)
        and len(group.exceptions) == 1
        and group.exceptions[0] is exc
    )
