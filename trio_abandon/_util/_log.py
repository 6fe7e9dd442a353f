"""The one logger. Users' text goes in with ``%r``, so it cannot forge a line."""

import logging
from types import TracebackType

logger = logging.getLogger("trio_abandon")


def exc_info(
    error: BaseException,
) -> tuple[type[BaseException], BaseException, TracebackType | None]:
    """Spell it out, because `logging` drops an error that is false."""
    return type(error), error, error.__traceback__
