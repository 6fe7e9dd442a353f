"""`Quantile`: the time that only a given share of recent samples outlast."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque

#: With fewer samples than this there is no estimate.
MIN_SAMPLES = 20


class Quantile:
    """It slides a window over durations, so any clock will do."""

    def __init__(self, share: float, window: int) -> None:
        self._share = share
        self._window = window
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
            self.seconds = by_size[-1 - int(self._share * (len(by_size) - 1))]
