"""Hearing that a service has had enough: ``Retry-After``, and refusals after hedges."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from .._resilience._hedger import Hedger
from .._util._errors import logger

#: The most seconds for which one response can stop hedging.
MAX_PAUSE = 60.0

# The statuses whose ``Retry-After`` is obeyed: those that tell of overload, and those
# that we would otherwise follow with another attempt at once.
_MAY_ASK_FOR_PAUSE = frozenset({429, 502, 503, 504, 529})

# Not `float`'s own syntax, which also takes "inf", "1_0" and the digits of any script.
_NUMBER = re.compile(r"[ \t]*[0-9]+(\.[0-9]+)?[ \t]*")


def forbids_retry(headers: Any) -> bool:
    """Whether a response has the header that keeps the model SDKs from retrying."""
    return bool(headers.get("x-should-retry") == "false")


def pause_asked_for(response: Any) -> float:
    """The seconds that a response asks us to wait, capped. 0 for none.

    ``retry-after-ms`` goes first, as in the OpenAI and Anthropic SDKs: a server that
    sends both has rounded the other. Of repeated headers, the longest counts.
    """
    if response.status_code not in _MAY_ASK_FOR_PAUSE:
        return 0
    headers = response.headers
    waits = [
        float(value) / 1000
        for value in headers.get_list("retry-after-ms")
        if _NUMBER.fullmatch(value)
    ]
    if not waits:
        waits = [_retry_after(value) for value in headers.get_list("retry-after")]
    return min(max([0, *waits]), MAX_PAUSE)


def _retry_after(value: str) -> float:
    """Read seconds or a date (RFC 9110, section 10.2.3). 0 if it is neither."""
    if _NUMBER.fullmatch(value):
        return float(value)
    try:
        date = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return 0
    # One of HTTP's three date formats names no zone. All of them mean UTC.
    if date.tzinfo is None:
        date = date.replace(tzinfo=UTC)
    return (date - datetime.now(UTC)).total_seconds()


# Hedges stop at this many strikes. One alone may be chance.
_STRIKES = 5

# A strike stands for one call that a hedge may have cost. Strikes add up only while
# that is more than one call in 250, just under the half a point that hedging may cost.
_FORGIVEN_PER_CALL = 1 / 250


class CrowdingWatch:
    """Notices when hedges crowd other calls out.

    At a service that limits concurrency, a hedge takes a place that another call's
    first attempt then lacks. That call fails, though without hedging it would not have.
    The hedger cannot see this, since the hedge itself may well win. So we count a
    strike for each refusal that follows a new hedge while another call is running.
    """

    def __init__(self, hedger: Hedger) -> None:
        self._hedger = hedger
        self._calls = self._hedges = 0  # the hedger's counts at the last strike
        self._strikes = 0.0

    def blames_hedges(self, response: Any) -> bool:
        """Take in a response. True if hedges are to stop for `MAX_PAUSE`."""
        # A bare 503 tells of a replica that is down, and not of too many requests.
        if response.status_code not in (429, 529) and not pause_asked_for(response):
            return False
        now = self._hedger.statistics()
        if now.hedges == self._hedges or now.running < 2:
            return False  # no new hedge, or no other call whose hedge could be to blame
        forgiven = _FORGIVEN_PER_CALL * (now.calls - self._calls)
        self._calls, self._hedges = now.calls, now.hedges
        self._strikes = min(max(self._strikes - forgiven, 0) + 1, _STRIKES)
        if self._strikes < _STRIKES:
            return False
        logger.info(
            "HedgedTransport sends no hedges for %g s: the service keeps refusing"
            " requests after them",
            MAX_PAUSE,
        )
        return True
