"""Telling the error that caused a scope's failure from those that followed from it.

The usual case is a producer that fails inside ``async with send_channel:``. The channel
closes while the error is still on its way out, so the consumer's `trio.EndOfChannel`
can reach the scope first. The scope then cancels the producer. If that is still at an
``await`` of its cleanup, `trio.Cancelled` takes the place of the real error, which
survives only as its ``__context__``.
"""

from __future__ import annotations

from collections.abc import Iterator
from traceback import walk_tb
from typing import NamedTuple

import trio

from .._cancel._errors import is_stop

_OTHER_END_HAS_GONE = (
    trio.EndOfChannel,
    trio.BrokenResourceError,
    trio.ClosedResourceError,
)


def is_consequence(error: BaseException) -> bool:
    """Whether ``error`` only reports that another task has gone, or has stopped us.

    So does an error that began as such a report, and a group of nothing else.
    """
    seen = set()  # a chain can form a loop, and groups can nest very deep
    waiting = [error]
    while waiting:
        error = waiting.pop()
        if isinstance(error, BaseExceptionGroup):
            waiting += error.exceptions
        elif not _says_only_that_it_ended(error):
            earlier = error.__cause__
            if earlier is None:
                earlier = error.__context__
            if earlier is None or id(error) in seen:
                return False
            seen.add(id(error))
            waiting.append(earlier)
    return True


def _says_only_that_it_ended(error: BaseException) -> bool:
    if isinstance(error, _OTHER_END_HAS_GONE):
        # A stream wrapper marks those that stand for the error of what it wraps.
        return "_stands_for_cause" not in vars(error)
    return is_stop(error)


class Displaced(NamedTuple):
    """An error that a task was dealing with when a cancellation took its place."""

    error: Exception
    #: The task was closing something, so the error was on its way out. Otherwise it
    #: may have been caught for good, as it is during a retry's backoff.
    while_closing: bool


def find_displaced(exc: BaseException) -> Iterator[Displaced]:
    """Search what a cancelled task raised for errors that it would have raised."""
    seen = set()
    waiting = [exc]
    while waiting:
        exc = waiting.pop()
        if id(exc) in seen:
            continue
        seen.add(id(exc))
        if isinstance(exc, BaseExceptionGroup):
            waiting += reversed(exc.exceptions)
        elif isinstance(exc, trio.Cancelled) and exc.__context__ is not None:
            context = exc.__context__
            if not isinstance(context, Exception):
                waiting.append(context)  # each further cleanup was cancelled in turn
            elif not is_consequence(context):
                yield Displaced(context, _was_closing(exc, context))


def _was_closing(cancelled: trio.Cancelled, error: Exception) -> bool:
    """Whether the frame that ``error`` had reached was waiting for a close."""
    if error.__traceback__ is None:
        return False
    caller = None
    for frame, _ in walk_tb(cancelled.__traceback__):
        if caller is error.__traceback__.tb_frame:
            return frame.f_code.co_name in ("__aexit__", "aclose")
        caller = frame
    return False
