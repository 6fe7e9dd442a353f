"""`Pause`: a span of time that may outlast the Trio run in which it began."""

from __future__ import annotations

import time
from typing import NamedTuple

import trio
from trio.lowlevel import current_clock, in_trio_run


class Pause(NamedTuple):
    """Trio's time means nothing outside its run, so the end is kept on two clocks."""

    clock: trio.abc.Clock | None
    trio_end: float
    real_end: float

    @classmethod
    def lasting(cls, seconds: float) -> Pause:
        clock = current_clock() if in_trio_run() else None
        now = 0 if clock is None else clock.current_time()
        return cls(clock, now + seconds, time.monotonic() + seconds)

    def remaining(self) -> float:
        if in_trio_run() and current_clock() is self.clock:
            return max(self.trio_end - trio.current_time(), 0)
        return max(self.real_end - time.monotonic(), 0)
