"""`race`: the first of these to succeed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from trio.lowlevel import enable_ki_protection

from ..._cancel._token import CancelToken
from ..._util._checks import call_hook, check_callables, check_hook
from .._accept import Accept
from .._errors import Rejected
from .._joiners import AnySuccessful
from .._open_scope import open_scope
from .._tolerance import Tolerate, as_tuple, check_tolerate
from ._fork_all import fork_all

T = TypeVar("T")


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

    The losers are cancelled and waited for. Two can succeed in the same tick, so give
    `discard` if a value needs closing. If all fail, or one fails with an error outside
    `tolerate`, this raises `ScopeFailed`.

    A value that `accept` refuses is discarded at once, and counts as the failure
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
    """Check a race's arguments, and return `accept` and `tolerate` as it uses them."""
    check_callables("each of async_fns", async_fns)
    if accept is None:
        return None, tolerate
    check_hook("accept", accept)
    check_tolerate(tolerate)
    return partial(call_hook, "accept", accept), (Rejected, *as_tuple(tolerate))
