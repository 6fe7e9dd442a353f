"""The failures of one scope, kept until each is raised or logged."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import NamedTuple

from .._util._log import exc_info, logger
from ._errors import ScopeFailed


class Failure(NamedTuple):
    error: Exception
    where: str
    #: It came after the scope had stopped, so the joiner never saw it.
    late: bool = False
    #: The joiner carried on after it, or would have.
    routine: bool = False


def group_failures(label: str, failures: Iterable[Failure]) -> ScopeFailed:
    # A body that calls `result()` on a failed subtask raises that error again.
    errors: dict[int, Exception] = {}
    for failure in failures:
        error = failure.error
        if id(error) in errors and not failure.where.startswith("subtask"):
            continue
        errors[id(error)] = error
        note = f"raised in {failure.where}"
        notes = getattr(error, "__notes__", [])
        if note not in notes:
            # Not `add_note`, which a frozen dataclass refuses.
            object.__setattr__(error, "__notes__", [*notes, note])
    return ScopeFailed(f"{label} failed", list(errors.values()))


def log_failures(label: str, failures: Iterable[Failure]) -> None:
    for failure in failures:
        logger.log(
            logging.INFO if failure.routine else logging.WARNING,
            "%s of %s failed%s",
            failure.where,
            label,
            " after the scope had stopped" if failure.late else "",
            exc_info=exc_info(failure.error),
        )
