"""`DelayEstimate`: the time that only a given share of recent calls outlast."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque

#: With fewer samples than this there is no estimate.
MIN_SAMPLES = 20

# The window holds about this many samples above the estimate. That many slow calls
# move it, and the share that it picks is steady to about a sixth.
_TAIL_SAMPLES = 40
_MIN_WINDOW, _MAX_WINDOW = 200, 10_000

# A call that takes exactly the usual time is not late, even if that is no time at
# all, as on a virtual clock.
_MARGIN = 1.01
_LEAST_SECONDS = 1e-6


class DelayEstimate:
    """A quantile over a sliding window. It holds durations, so any clock will do."""

    def __init__(self, share: float) -> None:
        self._share = min(share, 1)
        window = _TAIL_SAMPLES / max(share, _TAIL_SAMPLES / _MAX_WINDOW)
        self._window = max(round(window), _MIN_WINDOW)
        self._by_age: deque[float] = deque()
        self._by_size: list[float] = []
        self.seconds = math.inf

    def add(self, seconds: float) -> None:
        by_size = self._by_size
        if len(by_size) == self._window:
            del by_size[bisect_left(by_size, self._by_age.popleft())]
        self._by_age.append(seconds)
        insort(by_size, seconds)
        if len(by_size) >= MIN_SAMPLES:
            above = int(self._share * (len(by_size) - 1))
            self.seconds = max(by_size[-1 - above] * _MARGIN, _LEAST_SECONDS)
