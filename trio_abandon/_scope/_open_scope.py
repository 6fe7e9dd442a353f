"""`open_scope`: a scope's options, and their checks."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, overload

from .._cancel._token import CancelToken
from .._util._checks import check_hook, check_number, check_type
from .._util._errors import safe_repr
from ._discard import DISCARD_TIMEOUT, Discard
from ._joiners import Joiner
from ._manager import ScopeManager
from ._owned_values import OwnedValues
from ._scope import Scope
from ._types import Limiter

R = TypeVar("R")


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
            "joiner must be a Joiner, such as Joiner.all_successful(),"
            f" not {safe_repr(joiner)}"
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
            f" not {safe_repr(limiter)}"
        )
    if discard is not None:
        check_hook("discard", discard, allow_async=True)
    if discard_timeout is not DISCARD_TIMEOUT:
        check_number("discard_timeout", discard_timeout)
    if name is not None:
        check_type("name", name, str)
    values = None if discard is None else OwnedValues(discard, discard_timeout)
    return ScopeManager(joiner, timeout, token, limiter, values, name)
