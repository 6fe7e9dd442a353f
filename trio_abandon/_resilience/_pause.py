"""`Pause`: a span of time that may outlast the Trio run in which it began."""

from __future__ import annotations

from typing import NamedTuple

from .._util._clock import Moment


class Pause(NamedTuple):
    start: Moment
    seconds: float

    @classmethod
    def lasting(cls, seconds: float) -> Pause:
        return cls(Moment(), seconds)

    def remaining(self) -> float:
        return max(self.seconds - self.start.age(), 0)
