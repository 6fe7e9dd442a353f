"""What ``tolerate=`` covers."""

from __future__ import annotations

from typing import TypeAlias

import trio

from .._cancel._errors import find_cancellation
from .._cancel._token import TokenCancelled
from .._util._errors import safe_repr

Tolerate: TypeAlias = type[Exception] | tuple[type[Exception], ...]


def as_tuple(tolerate: Tolerate) -> tuple[type[Exception], ...]:
    return tolerate if isinstance(tolerate, tuple) else (tolerate,)


def check_tolerate(tolerate: Tolerate) -> None:
    for kind in as_tuple(tolerate):
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(
                "tolerate must be a subclass of Exception or a tuple of them,"
                f" not {safe_repr(tolerate)}"
            )


def is_tolerated(error: Exception, tolerate: Tolerate) -> bool:
    """A group, such as a nested scope's, is tolerated when all its members are."""
    if isinstance(error, ExceptionGroup):
        if isinstance(error, tolerate):
            tolerate = (Exception, *as_tuple(tolerate))
        return all(is_tolerated(each, tolerate) for each in error.exceptions)
    if isinstance(stop := find_cancellation(error), TokenCancelled):
        # A user's stop must not start the next attempt, however it is dressed up.
        return any(
            issubclass(kind, TokenCancelled) and isinstance(stop, kind)
            for kind in as_tuple(tolerate)
        )
    if isinstance(error, tolerate):
        return True
    # A stream wrapper must raise `BrokenResourceError`, and marks those that only stand
    # for the error of what it wraps.
    return (
        type(error) is trio.BrokenResourceError
        and "_stands_for_cause" in vars(error)
        and isinstance(error.__cause__, Exception)
        and is_tolerated(error.__cause__, tolerate)
    )
