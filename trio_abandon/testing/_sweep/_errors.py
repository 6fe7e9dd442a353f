"""Putting a scenario's error into words, whatever its methods do."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

import trio

from .._places import Stack, stack_of

_MAX_MESSAGE = 200


def _paths(error: BaseException) -> Iterator[list[BaseException]]:
    """For each error that is no group, the groups around it and then itself."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from ([error, *path] for path in _paths(member))
    else:
        yield [error]


def real_errors(error: BaseException) -> list[BaseException]:
    """The errors in `error`'s groups, but for cancellations that came with them."""
    errors = [path[-1] for path in _paths(error)]
    return [e for e in errors if type(e) is not trio.Cancelled] or errors


def error_stack(error: BaseException) -> Stack:
    """The way that the first real error came, through the nurseries that grouped it."""
    first = real_errors(error)[0]
    path = next(path for path in _paths(error) if path[-1] is first)
    return [
        place for e in path for place in stack_of(traceback.walk_tb(e.__traceback__))
    ]


def full_text(error: BaseException) -> str:
    try:
        message = str(error).strip()
    except Exception:
        message = "<its str() failed>"
    return type(error).__name__ + (f": {message}" if message else "")


def one_line(error: BaseException) -> str:
    first, *others = real_errors(error)
    line = full_text(first).splitlines()[0]
    if len(line) > _MAX_MESSAGE:
        line = line[:_MAX_MESSAGE] + "..."
    return line + (f", and {len(others)} more" if others else "")
