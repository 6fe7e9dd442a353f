"""`open_scope`: the two edges of a scope's block."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar, overload

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._cancel._latch import TrioListener
from .._cancel._token import CancelToken
from .._util._checks import check_callable, check_number, check_type, require_trio
from .._util._errors import raise_as_is
from ._discard import DISCARD_TIMEOUT as DISCARD_TIMEOUT
from ._discard import Discard
from ._guard import NOTHING, Limiter
from ._joiners import Joiner
from ._scope import Scope
from ._settle import ask_joiner, choose_error, combine, discard_values

R = TypeVar("R")

#: The open scopes by their nurseries, so that `dump()` can tell the two apart.
open_scopes: dict[trio.Nursery, Scope[Any]] = {}


@overload
def open_scope(
    joiner: None = None,
    *,
    timeout: float | None = None,
    token: CancelToken | None = None,
    limiter: Limiter | None = None,
    discard: Discard | None = None,
    discard_timeout: float = DISCARD_TIMEOUT,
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
    discard_timeout: float = DISCARD_TIMEOUT,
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
        discard_timeout: Seconds that an async `discard` may take over one value. A
            sync one runs on the Trio thread, and must not block.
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
        check_callable("discard", discard)
    if discard_timeout is not DISCARD_TIMEOUT:
        check_number("discard_timeout", discard_timeout)
    if name is not None:
        check_type("name", name, str)
    return _Block(
        Scope(joiner, timeout, token, limiter, discard, discard_timeout, name)
    )


class _Block(Generic[R]):
    __slots__ = ("_listener", "_manager", "_scope")

    def __init__(self, scope: Scope[R]) -> None:
        self._scope = scope
        self._listener: TrioListener | None = None

    @enable_ki_protection
    async def __aenter__(self) -> Scope[R]:
        require_trio("open_scope()")
        scope = self._scope
        if scope._joiner._used:
            raise RuntimeError("a Joiner serves one scope: make a new one for each")
        object.__setattr__(scope._joiner, "_used", True)  # it may be a frozen class
        self._manager = trio.open_nursery(strict_exception_groups=True)
        scope._nursery = nursery = await self._manager.__aenter__()
        open_scopes[nursery] = scope
        if scope._timeout is not None:
            nursery.cancel_scope.deadline = trio.current_time() + scope._timeout
        if scope._token is not None:
            self._listener = TrioListener(scope._token._state, scope._poll)
        return scope

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        scope = self._scope
        passing = None
        if exc is not None:
            failure, passing = scope._sort(exc)
            exc_type = None if passing is None else type(passing)
            if failure is not None:
                scope._break(failure, f"the body of the {scope._label}")
        scope._body_done = True

        # From here on, `error` is what the block will raise.
        error: BaseException | None = None
        try:
            await self._manager.__aexit__(exc_type, passing, tb)
        except BaseException as escaped:
            error = escaped
            if isinstance(exc, GeneratorExit) and _holds_only(error, exc):
                error = exc  # or closing an async generator would fail
        del open_scopes[scope._nursery]
        if self._listener is not None:
            self._listener.close()

        answer, unused = NOTHING, None
        try:
            if not scope._broken and (
                scope._stop_cause == "joiner"
                or (error is None and scope._stop_cause not in ("token", "error"))
            ):
                answer, unused = ask_joiner(scope)
            if error is None and not scope._broken and scope._misuse is None:
                await checkpoint_if_cancelled()
        except BaseException as escaped:
            error = combine(error, escaped)
        if (
            error is not None
            or scope._watched
            or scope._failures
            or scope._misuse is not None
        ):
            error = choose_error(scope, error, answer is not NOTHING)
        if scope._owned:
            kept = error is None and answer is not NOTHING
            error = await discard_values(scope, unused if kept else None, error)

        scope._exited = True
        if error is None:
            scope._answer = answer
            return True
        scope._no_answer = f"its block raised {type(error).__name__}"
        try:
            raise_as_is(error)
        finally:
            del error, passing, exc  # this frame is in the traceback: leave no cycle


def _holds_only(group: BaseException, exc: BaseException) -> bool:
    return isinstance(group, BaseExceptionGroup) and group.exceptions == (exc,)
