"""`hedge`: a race whose attempts start one after another."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from trio.lowlevel import enable_ki_protection

from .._cancel._token import CancelToken
from .._scope._tolerance import Tolerate
from .._scope.shortcuts._race import race_rules
from .._util._checks import check_number
from ._pacer import Pacer

T = TypeVar("T")


@enable_ki_protection
async def hedge(
    *async_fns: Callable[[], Awaitable[T]],
    delay: float,
    accept: Callable[[T], object] | None = None,
    tolerate: Tolerate = Exception,
    timeout: float | None = None,
    token: CancelToken | None = None,
    discard: Callable[[T], object] | None = None,
) -> T:
    """Start the functions one at a time, and return the first success.

    ::

        row = await hedge(ask_east, ask_west, delay=0.5)

    The next starts ``delay`` seconds after the last, or at once when one fails. A
    function is not called before its turn, and none is once the call has been
    cancelled. One that raises when it is called is a failed attempt. The losers are
    cancelled and waited for. The options and errors are those of `race`.

    Nothing limits the extra load, so a slow server gets every attempt of every
    call. `Hedger` has a budget.
    """
    accept, tolerate = race_rules(async_fns, accept, tolerate)
    check_number("delay", delay)
    winner: T = await Pacer(delay, accept, tolerate).race(
        *async_fns, timeout=timeout, token=token, discard=discard
    )
    return winner
