"""`OverloadWatch`: pauses a hedger when its service turns requests away."""

from __future__ import annotations

from typing import Any

from .._resilience._hedger import Hedger
from .._util._log import logger
from ._retry_after import MAX_PAUSE, pause_asked_for

_STRIKES = 5

# A strike stands for one call that a hedge may have cost. Strikes add up only while
# that is more than one call in 250, just under the half a point that hedging may cost.
_FORGIVEN_PER_CALL = 1 / 250


class OverloadWatch:
    """Obeys ``Retry-After``, and stops hedges that crowd other calls out.

    At a service that limits concurrency, a hedge takes a place that another call's
    first attempt then lacks. That call fails, though without hedging it would not have.
    """

    def __init__(self, hedger: Hedger) -> None:
        self._hedger = hedger
        self._calls = self._hedges = 0  # the hedger's counts at the last strike
        self._strikes = 0.0

    def note_refusal(self, response: Any) -> None:
        """Take in a 429 or a 503."""
        seconds = pause_asked_for(response.headers.get_list("retry-after"))
        # A bare 503 tells of a replica that is down, and not of too many requests.
        if (seconds or response.status_code == 429) and self._hedges_do_harm():
            seconds = MAX_PAUSE
            logger.info(
                "HedgedTransport pauses its hedger for %g s: the service keeps"
                " refusing requests after hedges",
                seconds,
            )
        self._hedger.pause(seconds)

    def _hedges_do_harm(self) -> bool:
        """Count a strike if a hedge may have caused this refusal."""
        now = self._hedger.statistics()
        if now.hedges == self._hedges or now.running < 2:
            return False
        forgiven = _FORGIVEN_PER_CALL * (now.calls - self._calls)
        self._calls, self._hedges = now.calls, now.hedges
        self._strikes = min(max(self._strikes - forgiven, 0) + 1, _STRIKES)
        return self._strikes == _STRIKES
