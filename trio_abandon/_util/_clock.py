"""Time for objects that outlive a Trio run. Each run's clock has its own offset."""

from __future__ import annotations

import math
import sys
import time

import trio
from trio.lowlevel import current_clock


class Moment:
    """A point in real time, and on the clock of the run in which it was taken."""

    __slots__ = ("clock", "clock_time", "real_time")

    def __init__(self) -> None:
        """Take the present one."""
        self.real_time = time.monotonic()
        try:
            clock = current_clock()
        except RuntimeError:  # no run is active on this thread
            self.clock, self.clock_time = None, 0.0
        else:
            self.clock, self.clock_time = clock, clock.current_time()

    def since(self, earlier: Moment) -> float:
        """The seconds between the two: on their run's clock, if they share one."""
        if self.clock is not None and self.clock is earlier.clock:
            return self.clock_time - earlier.clock_time
        return self.real_time - earlier.real_time

    def age(self) -> float:
        return Moment().since(self)


def runs_in_real_time(clock: trio.abc.Clock) -> bool:
    """Tell the system's clock from a test's, on which no timer is ever late."""
    testing = sys.modules.get("trio.testing")  # which is slow to import
    if testing is not None and isinstance(clock, testing.MockClock):
        return False  # even one that runs may jump
    an_hour = clock.deadline_to_sleep_time(clock.current_time() + 3600)
    return math.isclose(an_hour, 3600, rel_tol=0.1)
