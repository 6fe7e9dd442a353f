"""`gather`: all of these, or none."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

from trio.lowlevel import enable_ki_protection

from ..._cancel._token import CancelToken
from ..._util._checks import check_callables
from .._discard import Discard
from .._joiners import Joiner
from .._open_scope import open_scope
from ._fork_all import fork_all

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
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

    The first failure cancels the others and raises `ScopeFailed`. If the call raises
    for any reason, the values so far go to `discard`. The options are those of
    `open_scope`. Up to six positions keep their own types.
    """
    check_callables("each of async_fns", async_fns)
    async with open_scope(
        Joiner.all_successful(), timeout=timeout, token=token, discard=discard
    ) as scope:
        fork_all(scope, async_fns)
    return tuple(scope.result())
