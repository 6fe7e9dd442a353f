"""The frozen records that `statistics` and `abandoned_calls` return."""

from __future__ import annotations

import traceback
from dataclasses import dataclass

from ..._util._errors import safe_repr


@dataclass(frozen=True)
class CallStatistics:
    """How many calls are in each state, and how many there have been.

    The totals only grow. A call that is cancelled before its worker begins counts in
    none of them.
    """

    #: Calls that have a slot and a caller.
    running: int
    #: Calls that wait for a slot.
    waiting: int
    #: Calls whose caller has left, and whose worker or hooks have not ended.
    abandoned: int
    #: Calls whose worker has begun.
    total_started: int
    #: Times that a caller left a call that had begun.
    total_abandoned: int
    #: Calls that got `TooManyAbandoned`.
    total_refused: int


@dataclass(frozen=True)
class AbandonedCall:
    """A snapshot of one abandoned call."""

    #: The ``thread_name``, or else the function's name.
    name: str
    #: Real seconds since the call was made.
    age: float
    #: Why its caller left.
    reason: object
    #: Where the worker is now; if it has ended, where the hook is.
    stack: traceback.StackSummary

    def __repr__(self) -> str:
        return (
            f"AbandonedCall(name={self.name!r}, age={self.age!r},"
            f" reason={safe_repr(self.reason)}, stack={self.stack!r})"
        )
