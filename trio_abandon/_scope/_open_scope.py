"""`open_scope`: puts a scope together, and decides how its block ends."""

from __future__ import annotations

import sys
from collections.abc import Container
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, NamedTuple, TypeVar, overload

import trio
from trio.lowlevel import Task, checkpoint_if_cancelled, enable_ki_protection

from .._cancel._token import (
    CancelToken,
    TokenCancelled,
    cancel_reason,
    is_cancellation,
    reason_text,
)
from .._util._checks import check_hook, check_number, check_type, require_trio
from .._util._errors import raise_as_is
from ._discard import DISCARD_TIMEOUT, Discard, OwnedValues
from ._failures import Failures, combine
from ._joiners import Joiner
from ._scope import SUBTASK_CODE, Scope, Stopper, label
from ._subtask import NOTHING, Limiter, NoResult, Subtask

R = TypeVar("R")


@overload
def open_scope(
    joiner: None = None,
    *,
    timeout: float | None = None,
    token: CancelToken | None = None,
    limiter: Limiter | None = None,
    discard: Discard | None = None,
    discard_timeout: float = ...,
    name: str | None = None,
) -> AbstractAsyncContextManager[Scope[None]]: ...
@overload
def open_scope(
    joiner: Joiner[Any, R],
    *,
    timeout: float | None = None,
    token: CancelToken | None = None,
    limiter: Limiter | None = None,
    discard: Discard | None = None,
    discard_timeout: float = ...,
    name: str | None = None,
) -> AbstractAsyncContextManager[Scope[R]]: ...
def open_scope(
    joiner: Joiner[Any, Any] | None = None,
    *,
    timeout: float | None = None,
    token: CancelToken | None = None,
    limiter: Limiter | None = None,
    discard: Discard | None = None,
    discard_timeout: float = DISCARD_TIMEOUT,
    name: str | None = None,
) -> AbstractAsyncContextManager[Scope[Any]]:
    """Open a nursery with a policy. Leaving the block waits for every subtask.

    The policy, a `Joiner`, says when the scope has its answer. Here the first mirror
    to reply wins, and the others are cancelled::

        async with open_scope(Joiner.any_successful(), timeout=3) as scope:
            for mirror in mirrors:
                scope.fork(download, mirror)
        return scope.result()

    Stopping the scope cancels the block's own body as well as the subtasks. Entering
    is not a checkpoint, and leaving is. A failed block raises `ScopeFailed`.

    Args:
        joiner: The policy; by default `Joiner.await_all_successful`.
        timeout: Seconds until the scope stops. The block then raises
            `trio.TooSlowError`, unless the joiner has a partial result.
        token: When it is cancelled, the block raises `TokenCancelled`.
        limiter: A `trio.CapacityLimiter`, `trio.Semaphore` or `RateLimiter`, held
            around each subtask. Sharing one of the first two with a nested scope
            can deadlock: the outer subtasks hold the slots that the inner ones need.
        discard: Sync or async. Gets each value that the caller will not: those that
            came after the scope stopped, those in `Joiner.unused`, and all of them if
            the block raises or has no answer. It runs shielded, one value at a time,
            before the block exits. Its errors are logged.
        discard_timeout: Seconds that an async ``discard`` may take over one value.
            A sync one runs on the Trio thread, and must not block.
        name: Shown in errors, logs and `dump`.
    """
    if joiner is None:
        joiner = Joiner.await_all_successful()
    elif not isinstance(joiner, Joiner):
        raise TypeError(
            f"joiner must be a Joiner, such as Joiner.all_successful(), not {joiner!r}"
        )
    if timeout is not None:
        check_number("timeout", timeout)
    if token is not None:
        check_type("token", token, CancelToken)
    if limiter is not None and not (
        isinstance(limiter, AbstractAsyncContextManager) and hasattr(limiter, "acquire")
    ):
        raise TypeError(
            "limiter must be a trio.CapacityLimiter, trio.Semaphore or RateLimiter,"
            f" not {limiter!r}"
        )
    if discard is not None:
        check_hook("discard", discard, allow_async=True)
    if discard_timeout is not DISCARD_TIMEOUT:
        check_number("discard_timeout", discard_timeout)
    if name is not None:
        check_type("name", name, str)
    values = None if discard is None else OwnedValues(discard, discard_timeout)
    return ScopeManager(joiner, timeout, token, limiter, values, name)


#: The open scopes by their nurseries, so that `dump()` can tell the two apart.
open_scopes: dict[trio.Nursery, ScopeManager] = {}


class ScopeManager:
    """The context manager that `open_scope` returns.

    Its exit waits for the subtasks, asks the joiner, and then picks the answer or the
    error. The last checkpoint comes before any value is given up to the caller, so a
    cancellation there sends them all to ``discard``, and loses none.
    """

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
        self._stopper.close()

        answer, unused = NOTHING, None
        try:
            if self._joiner_has_a_say(error):
                answer, unused = self._ask_joiner()
            if error is None and not failures.fatal and failures.bad_argument is None:
                await checkpoint_if_cancelled()
        except BaseException as escaped:
            error = combine(error, escaped)
        # Most blocks have nothing to raise or log. Skipping the choice saves a small
        # scope about 5%.
        all_went_well = error is None and answer is not NOTHING and not failures.found
        if not all_went_well or self._token is not None:
            error = self._choose_error(error, answered=answer is not NOTHING)
        if self._values is not None:
            interrupt = await self._values.release(unused if error is None else None)
            error = combine(error, interrupt)
            del interrupt

        if error is None:
            scope._close(answer, self._why_no_answer)
            return True
        if is_cancellation(error):
            scope._close(NOTHING, "its block was cancelled")
        else:
            scope._close(NOTHING, f"its block raised {type(error).__name__}")
        try:
            raise_as_is(error)
        finally:
            del error, passing, exc  # this frame is in the traceback: leave no cycle

    def _joiner_has_a_say(self, escaped: BaseException | None) -> bool:
        cause = self._stopper.cause
        if self._failures.fatal:
            return False
        if cause == "joiner":
            # Even under a cancellation: if it stopped for a failure, that is raised.
            return True
        return escaped is None and cause not in ("token", "error")

    def _ask_joiner(self) -> tuple[Any, Container[Subtask[Any]] | None]:
        """Get the answer, or `NOTHING`, and the subtasks whose values it leaves out."""
        joiner = self._joiner
        cut_short = self._stopper.cause in ("timeout", "cancel")
        try:
            answer = joiner.partial_result() if cut_short else joiner.result()
            if self._values is None:
                return answer, None
            return answer, set(joiner.unused())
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

        ``escaped`` is an enclosing scope's `trio.Cancelled`, or Ctrl-C and its like.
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


################################################################
# What `dump` may know. Nothing here changes a scope.
################################################################


class ScopeDescription(NamedTuple):
    name: str | None
    #: Why it stopped, as far as it has noticed yet.
    reason: object


def describe_scope(nursery: trio.Nursery) -> ScopeDescription | None:
    """Describe the open scope that a nursery belongs to, if there is one."""
    manager = open_scopes.get(nursery)
    return None if manager is None else ScopeDescription(*manager.name_and_reason())


def is_subtask(task: Task) -> bool:
    frame = task.coro.cr_frame
    return frame is not None and frame.f_code is SUBTASK_CODE
