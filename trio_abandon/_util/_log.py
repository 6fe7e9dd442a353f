"""The one logger. Users' text goes in with ``%r``, so it cannot forge a line."""

from __future__ import annotations

import logging
import traceback

from ._errors import safe_repr

logger = logging.getLogger("trio_abandon")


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
