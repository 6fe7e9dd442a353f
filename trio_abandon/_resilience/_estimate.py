"""`DelayEstimate`: how long to wait for a first attempt before hedging it."""

from __future__ import annotations

from ._quantile import Quantile

# The window holds about this many samples above the estimate. That many slow calls
# move it, and the share that it picks is steady to about a sixth.
_TAIL_SAMPLES = 40
_MIN_WINDOW, _MAX_WINDOW = 200, 10_000

# A call that takes exactly the usual time is not late, even if that is no time at
# all, as on a virtual clock.
_MARGIN = 1.01
_LEAST_SECONDS = 1e-6

# The delay is at most `_CAP` times what `_CAP_SHARE` of the answers outlasted.
_CAP = 2
_CAP_SHARE = 0.05

# A back-off must end by itself: if it stops all hedging, no call may succeed to end it.
_BACKOFF_CALLS = 20


class DelayEstimate:
    """The time that `share` of recent first attempts outlasted.

    An attempt that lost to a hedge counts with the time that it had run, or the
    estimate would drift low. But attempts that would never have answered lose at any
    delay. If they are more than `share`, they would raise it until nothing is hedged,
    so the attempts that did answer set a cap.
    """

    def __init__(self, share: float) -> None:
        size = _TAIL_SAMPLES / max(share, _TAIL_SAMPLES / _MAX_WINDOW)
        window = max(round(size), _MIN_WINDOW)
        self._attempts = Quantile(min(share, 1), window)
        self._answers = Quantile(min(share, _CAP_SHARE), window)
        self._backoff = 0.0
        self._backoff_calls_left = 0
        self._update()

    def add(self, seconds: float, answered: bool = True) -> None:
        """A first attempt answered after `seconds`, or lost to a hedge then."""
        self._attempts.add(seconds)
        if answered:
            self._answers.add(seconds)
        self._update()

    def end_call(self, delay: float, *, hedged: bool, succeeded: bool) -> None:
        """Wait twice as long after a call whose hedge was in vain, until one succeeds.

        A call that nothing answered gives no sample: it lasted as long as its caller
        cared to wait, which says nothing of the server.
        """
        if hedged and not succeeded:
            self._backoff = max(self._backoff, 2 * delay)
            self._backoff_calls_left = _BACKOFF_CALLS
            self._update()
        elif self._backoff:
            self._backoff_calls_left -= 1
            if succeeded or not self._backoff_calls_left:
                self._backoff = 0
                self._update()

    def _update(self) -> None:
        learned = min(self._attempts.seconds, _CAP * self._answers.seconds)
        self.seconds: float = max(learned * _MARGIN, _LEAST_SECONDS, self._backoff)
