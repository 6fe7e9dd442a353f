"""Reading the ``Retry-After`` header (RFC 9110, section 10.2.3)."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

#: The most seconds for which one response can stop hedging.
MAX_PAUSE = 60.0

# Not `float`'s own syntax, which also takes "inf", "1_0" and the digits of any script.
_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")


def pause_asked_for(values: Iterable[str]) -> float:
    """The longest wait that the headers ask for, capped. 0 if none is valid."""
    return min(max([0, *map(_seconds, values)]), MAX_PAUSE)


def _seconds(value: str) -> float:
    if _SECONDS.fullmatch(value.strip(" \t")):
        return float(value)
    try:
        date = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return 0
    # One of HTTP's three date formats names no zone. All of them mean UTC.
    return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
