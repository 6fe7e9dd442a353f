"""Forking for a shortcut, whose caller should get a bad function's error ungrouped."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any, NoReturn

from trio.lowlevel import enable_ki_protection

from ..._util._checks import call_async, name_of
from .._accept import Accept
from .._scope import Scope
from .._subtask import Subtask
from .._types import Coro


@enable_ki_protection
def fork_all(
    scope: Scope[Any],
    async_fns: Sequence[Callable[[], object]],
    accept: Accept | None = None,
) -> None:
    """Fork every function, or none of them if calling one raises."""
    if not scope._is_open():
        return
    coros: list[Coro] = []
    try:
        for async_fn in async_fns:
            coros.append(call_async("each of async_fns", async_fn, ()))
    except Exception as exc:
        for coro in coros:
            coro.close()
        scope._abort(exc)
        return
    for index, coro in enumerate(coros):
        scope._start(Subtask(indexed_name(coro, index)), coro, None, accept)


@enable_ki_protection
def fork_one(
    scope: Scope[Any],
    async_fn: Callable[[], object],
    index: int,
    accept: Accept | None = None,
) -> None:
    """Fork the function at `index` of ``async_fns``. See `call_or_fail`."""
    if scope._is_open():
        call = call_or_fail(scope, "each of async_fns", async_fn, (), index)
        if call is not None:
            coro, name = call
            scope._start(Subtask(name), coro, None, accept)


def call_or_fail(
    scope: Scope[Any],
    argument: str,
    async_fn: Callable[..., object],
    args: tuple[object, ...],
    index: int,
    known_good: bool = False,
) -> tuple[Coro, str] | None:
    """Make the coroutine and the name of one subtask in a series.

    Earlier subtasks may be running, so an error from the call is this subtask's own
    failure. But if `async_fn` is not async, or does not take `args`, and is not
    `known_good` from earlier calls, that is a bad argument: it aborts the scope, and
    the result is None.
    """
    try:
        coro = call_async(argument, async_fn, args)
    except Exception as exc:
        if not known_good and _is_wrong_call(exc):
            scope._abort(exc)
            return None
        return _fail(exc), f"{name_of(async_fn)}[{index}]"
    return coro, indexed_name(coro, index)


def _is_wrong_call(exc: Exception) -> bool:
    """Whether the call itself was wrong, as opposed to code that ran in it."""
    *_, (frame, _) = traceback.walk_tb(exc.__traceback__)
    return isinstance(exc, TypeError) and frame.f_code is call_async.__code__


async def _fail(exc: Exception) -> NoReturn:
    raise exc


def indexed_name(coro: Coro, index: int) -> str:
    name = coro.__qualname__ if type(coro) is CoroutineType else name_of(coro)
    return f"{name}[{index}]"
