"""Raising and logging errors that are not ours, and the one logger.

Users' text goes into a log line with ``%r``, so it cannot forge another line.

Logging is the last place that an error can go. So here, and only where an error is
logged or noted, we allow for one whose own methods raise.
"""

from __future__ import annotations

import logging
import traceback
from typing import NoReturn

logger = logging.getLogger("trio_abandon")


def raise_as_is(exc: BaseException) -> NoReturn:
    """Raise from an ``__exit__`` without chaining to the error that is replaced."""
    context = exc.__context__
    try:
        raise exc
    finally:
        object.__setattr__(exc, "__context__", context)  # it may be a frozen dataclass
        del exc, context  # this frame is in the traceback: leave no cycle


def safe_repr(value: object) -> str:
    """The `repr`, or the default one if that raises."""
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def log_error(level: int, error: BaseException, message: str, *args: object) -> None:
    """Log `error` with its traceback, even one that `traceback` cannot print."""
    if not logger.isEnabledFor(level):
        return
    # Spelt out, because `logging` drops an error that is false.
    info = type(error), error, error.__traceback__
    file, line, function, _ = logger.findCaller(stacklevel=2)
    record = logger.makeRecord(
        logger.name, level, file, line, message, args, info, function
    )
    try:
        list(traceback.TracebackException(*info, limit=0).format())
    except Exception:
        # A formatter uses this text, where there is one, and leaves the error alone.
        frames = "".join(traceback.format_tb(error.__traceback__))
        record.exc_text = (
            f"Traceback (most recent call last):\n{frames}{safe_repr(error)}"
        )
    logger.handle(record)
