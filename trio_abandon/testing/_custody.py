"""Who ended up with each `trio.Cancelled` that the sweep caused.

An exception is in the custody of the last frame that it arrived in, or of the
``__exit__`` that it was handed to. Trio's and this package's may keep it: that is how
a cancel scope ends. Any other code has swallowed it, unless it raised something else.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from types import FrameType

import trio

from .._cancel._errors import is_cancellation
from ._places import Place, Stack, is_plumbing, is_trusted, stack_of
from ._tracer import Event

#: The reason of the sweep's cancellation, which tells it from any other.
REASON = "cancellation sweep"


def _ours(error: BaseException) -> Iterator[trio.Cancelled]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _ours(member)
    elif isinstance(error, trio.Cancelled) and error.reason == REASON:
        yield error


class _Journey:
    def __init__(self, cancelled: trio.Cancelled) -> None:
        self.cancelled = cancelled
        #: Itself, or the group that it now travels in.
        self.carrier: BaseException = cancelled
        #: The frames that it came to, and the lines that each ran while handling it.
        self.lines: dict[FrameType, list[int]] = {}
        self.task: object = None
        self.in_trusted_frame = False
        self.in_trusted_exit = False
        #: An `ExitStack` drops one error for the next, and is not to blame.
        self.in_plumbing = False
        self.replaced = False

    def follow(self, event: Event) -> None:
        kind, frame, error, detail = event
        if kind == "raised":
            self.carrier, self.task = error, detail[0]
            self.lines.setdefault(frame, [])
            self.in_trusted_frame = is_trusted(frame)
            self.in_plumbing = self.in_trusted_frame or is_plumbing(frame)
            self.in_trusted_exit = self.replaced = False
        elif kind != "handling":
            self.in_trusted_exit = kind == "offered"
        elif frame in self.lines and not is_plumbing(frame):
            # An error that came in between has been dealt with, unless it shows again.
            self.replaced = self.in_plumbing = False
            self.lines[frame].append(detail)

    def is_swallowed(self) -> bool:
        return not (
            self.in_trusted_frame
            or self.in_trusted_exit
            or self.in_plumbing
            or self.replaced
        )

    def handler(self) -> Stack:
        """The ``except`` or ``with`` line at which it stopped."""
        for frame, lineno in traceback.walk_tb(self.carrier.__traceback__):
            if not is_plumbing(frame):
                lines = self.lines.get(frame) or [lineno]
                return [_clause(stack_of((frame, line) for line in lines))]
        return []


def _clause(ran: Stack) -> Place:
    """Find the ``except`` around the last of these lines, or else give that line."""

    def depth(place: Place) -> int:
        return len(place.source()) - len(place.source().lstrip())

    for place in reversed(ran):
        if place.source().lstrip().startswith("except") and depth(place) < depth(
            ran[-1]
        ):
            return place
    return ran[-1]


class Custody:
    """What the tracer's events add up to. It keeps no frame or exception alive."""

    def __init__(self, events: list[Event], *, finished: bool) -> None:
        journeys = _follow_all(events)
        #: Whether any await raised the sweep's `trio.Cancelled`.
        self.delivered = bool(journeys)
        #: Each await that did, without repeats.
        self.raised_at: list[Stack] = []
        #: The first handler that swallowed one.
        self.swallowed_at: Stack | None = None
        #: The type of each error that was being handled when one came, and where.
        self.erased: list[tuple[str, Stack]] = []
        for journey in journeys:
            cancelled = journey.cancelled
            stack = stack_of(traceback.walk_tb(cancelled.__traceback__))
            if stack and stack not in self.raised_at:
                self.raised_at.append(stack)
            context = cancelled.__context__
            if isinstance(context, Exception) and _is_users(context):
                self.erased.append((type(context).__name__, stack))
        swallowed = [each for each in journeys if each.is_swallowed()]
        if not finished:
            # A handler that is still at its cleanup may yet raise. It cannot once its
            # task has swallowed a later one.
            latest = {each.task: each for each in swallowed}
            swallowed = [each for each in swallowed if latest[each.task] is not each]
        if swallowed:
            self.swallowed_at = swallowed[0].handler()


def _is_users(error: Exception) -> bool:
    """Trio's own code waits while it handles `trio.WouldBlock`, and loses nothing."""
    tb = error.__traceback__
    return not (tb is None or is_trusted(tb.tb_frame) or is_cancellation(error))


def _follow_all(events: list[Event]) -> list[_Journey]:
    journeys: dict[int, _Journey] = {}
    # For each error, those that it was raised on top of. `__context__` cannot tell:
    # neither a nursery nor `athrow` sets it.
    replaces: dict[int, set[_Journey]] = {}
    for kind, frame, error, detail in events:
        if kind == "raised" and (handled := detail[1]) not in (None, error):
            under = {journeys.get(id(each)) for each in _ours(handled)}
            replaces.setdefault(id(error), set()).update(
                (each for each in under if each is not None and frame in each.lines),
                replaces.get(id(handled), ()),
            )
        for journey in replaces.get(id(error), ()):
            journey.replaced = True
        for cancelled in _ours(error):
            if id(cancelled) not in journeys:
                journeys[id(cancelled)] = _Journey(cancelled)
            journeys[id(cancelled)].follow((kind, frame, error, detail))
    return list(journeys.values())
