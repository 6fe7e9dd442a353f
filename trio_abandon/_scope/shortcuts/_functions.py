"""`gather` and `race`: a scope over a few functions, with one subtask for each.

A shortcut's caller should get the error of a bad argument as it is, and not in a group.
So the shortcuts fork through the helpers at the end, which the hedges use too.
"""

from __future__ import annotations

import traceback
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import CoroutineType
from typing import Any, NoReturn, TypeAlias, TypedDict, TypeVar, Unpack, overload

from trio.lowlevel import enable_ki_protection

from ..._cancel._token import CancelToken
from ..._util._checks import call_async, call_hook, check_callables, check_hook, name_of
from .._discard import Discard
from .._joiners import (
    Accept,
    AnySuccessful,
    Joiner,
    Rejected,
    Tolerate,
    as_tuple,
    check_tolerate,
)
from .._open_scope import open_scope
from .._scope import Scope
from .._subtask import Coro, Subtask

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
T = TypeVar("T")


Fn: TypeAlias = Callable[[], Awaitable[A]]


class _Options(TypedDict, total=False):
    timeout: float | None
    token: CancelToken | None
    discard: Discard | None


@overload
async def gather(a: Fn[A], /, **options: Unpack[_Options]) -> tuple[A]: ...
@overload
async def gather(a: Fn[A], b: Fn[B], /, **options: Unpack[_Options]) -> tuple[A, B]: ...
@overload
async def gather(
    a: Fn[A], b: Fn[B], c: Fn[C], /, **options: Unpack[_Options]
) -> tuple[A, B, C]: ...
@overload
async def gather(
    a: Fn[A], b: Fn[B], c: Fn[C], d: Fn[D], /, **options: Unpack[_Options]
) -> tuple[A, B, C, D]: ...
@overload
async def gather(
    a: Fn[A], b: Fn[B], c: Fn[C], d: Fn[D], e: Fn[E], /, **options: Unpack[_Options]
) -> tuple[A, B, C, D, E]: ...
@overload
async def gather(
    a: Fn[A],
    b: Fn[B],
    c: Fn[C],
    d: Fn[D],
    e: Fn[E],
    f: Fn[F],
    /,
    **options: Unpack[_Options],
) -> tuple[A, B, C, D, E, F]: ...
@overload
async def gather(*async_fns: Fn[A], **options: Unpack[_Options]) -> tuple[A, ...]: ...
@enable_ki_protection
async def gather(
    *async_fns: Fn[Any],
    timeout: float | None = None,
    token: CancelToken | None = None,
    discard: Discard | None = None,
) -> tuple[Any, ...]:
    """Run the functions concurrently, and return their values as a tuple.

    ::

        user, orders = await gather(partial(load_user, 7), partial(load_orders, 7))

    The first failure cancels the others and raises `ScopeFailed`. Cancelling the call
    cancels them all, and waits for them. If it raises for any reason, the values so far
    go to ``discard``. The options ``timeout``, ``token`` and ``discard`` are those of
    `open_scope`. Up to six positions keep their own types.
    """
    check_callables("each of async_fns", async_fns)
    async with open_scope(
        Joiner.all_successful(), timeout=timeout, token=token, discard=discard
    ) as scope:
        fork_all(scope, async_fns)
    return tuple(scope.result())


@enable_ki_protection
async def race(
    *async_fns: Callable[[], Awaitable[T]],
    accept: Callable[[T], object] | None = None,
    tolerate: Tolerate = Exception,
    timeout: float | None = None,
    token: CancelToken | None = None,
    discard: Callable[[T], object] | None = None,
) -> T:
    """Run the functions concurrently, and return the first success.

    ::

        stream = await race(connect_v6, connect_v4, discard=trio.aclose_forcefully)

    The losers are cancelled and waited for, so one that is slow to stop delays the
    answer. Two can succeed in the same tick, so give ``discard`` if a value needs
    closing. It also gets the winner if the call itself is cancelled. If all fail, or
    one fails with an error outside ``tolerate``, this raises `ScopeFailed`.

    A value that ``accept`` refuses is discarded at once, and counts as the failure
    `Rejected`, which is always tolerated. The other options are those of `open_scope`.
    """
    accept, tolerate = race_rules(async_fns, accept, tolerate)
    async with open_scope(
        AnySuccessful(tolerate), timeout=timeout, token=token, discard=discard
    ) as scope:
        fork_all(scope, async_fns, accept)
    winner: T = scope.result()
    return winner


def race_rules(
    async_fns: tuple[object, ...], accept: Accept | None, tolerate: Tolerate
) -> tuple[Accept | None, Tolerate]:
    """Check a race's arguments, and return the last two as the race uses them."""
    check_callables("each of async_fns", async_fns)
    if accept is None:
        return None, tolerate
    check_hook("accept", accept)
    check_tolerate(tolerate)
    return partial(call_hook, "accept", accept), (Rejected, *as_tuple(tolerate))


################################################################
# Forking for a shortcut
################################################################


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
    """Fork the function at ``index`` of ``async_fns``. See `call_or_fail`."""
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
    failure. But a function that is not async, or does not take the arguments, is a bad
    argument: it aborts the scope, and the result is None. With ``known_good``, earlier
    calls have shown that the function is fine.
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
