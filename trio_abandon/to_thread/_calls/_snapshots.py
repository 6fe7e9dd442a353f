"""The frozen records that `statistics` and `abandoned_calls` return."""

from __future__ import annotations

import traceback
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from ..._util._errors import safe_repr

_TOTALS = ("total_started", "total_abandoned", "total_refused")


class _Totals:
    # Slots of a base class, so that they are no dataclass fields and not in `vars()`.
    # Programs unpack, compare and print the three counts, and must find three.
    __slots__ = _TOTALS

    if TYPE_CHECKING:
        total_started: int
        total_abandoned: int
        total_refused: int


@dataclass(frozen=True, init=False)
class CallStatistics(_Totals):
    """How many calls are in each state, and how many there have been.

    The totals only grow. They are attributes but not dataclass fields, so they stay
    out of the ``repr``, of comparisons and of `dataclasses.asdict`.

    Attributes:
        total_started: Calls whose worker has begun.
        total_abandoned: Times that a caller left a call that had begun.
        total_refused: Calls that got `TooManyAbandoned`.
    """

    #: Calls that have a slot and a caller.
    running: int
    #: Calls that wait for a slot.
    waiting: int
    #: Calls whose caller has left, and whose worker or hooks have not ended.
    abandoned: int

    def __init__(
        self,
        running: int,
        waiting: int,
        abandoned: int,
        total_started: int = 0,
        total_abandoned: int = 0,
        total_refused: int = 0,
    ) -> None:
        vars(self).update(running=running, waiting=waiting, abandoned=abandoned)
        totals = total_started, total_abandoned, total_refused
        for name, total in zip(_TOTALS, totals, strict=True):
            object.__setattr__(self, name, total)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*astuple(self), *(getattr(self, name) for name in _TOTALS))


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
