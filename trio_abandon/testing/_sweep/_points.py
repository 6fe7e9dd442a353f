"""The points of a scenario: the places at which a run can be disturbed."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Literal, NamedTuple, TypeAlias

from .._places import Stack

#: What a run does at a point of each kind.
#:
#: - "inside": it cancels just before or after a step of a task in the block.
#: - "outside": it cancels just before a step of another task of the scenario's.
#: - "system": it cancels just before a step of a system task, such as the one that
#:   brings a thread's result.
#: - "failure": `Trial.maybe_fail` raises.
#: - "slow thread": a thread call does not return until the next timer has fired.
Kind: TypeAlias = Literal["inside", "outside", "system", "failure", "slow thread"]


class Point(NamedTuple):
    """Each task counts its own steps, so a thread that is late for one task does not
    move the points of another. The kinds that have no task count through the run.
    """

    kind: Kind
    step: int
    task: int = -1
    after: bool = False


ENTRY = Point("inside", 0)


class Points:
    """Watches for the `target` of one run. With none, it lists the points passed."""

    def __init__(self, target: Point | None) -> None:
        self.target = target
        self.passed: defaultdict[Kind, list[Point]] = defaultdict(list)
        #: What was done at the target, in words, and where.
        self.moment: tuple[str, Stack] | None = None
        self._counts = {
            kind: itertools.count() for kind in ("system", "failure", "slow thread")
        }

    def reaches(self, point: Point) -> bool:
        """Pass `point`, and return whether it is the target."""
        if self.target is None:
            self.passed[point.kind].append(point)
        return point == self.target

    def reaches_next(self, kind: Kind) -> bool:
        return self.reaches(Point(kind, next(self._counts[kind])))

    def describe(self, moment: str, stack: Stack) -> None:
        self.moment = moment, stack
