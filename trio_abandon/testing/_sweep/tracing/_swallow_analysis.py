"""Who ended up with each `trio.Cancelled` that the sweep caused.

An exception is in the custody of the last frame that it arrived in, or of the
``__exit__`` that it was handed to. Trio's and this package's may keep it: that is how
a cancel scope ends. Any other code has swallowed it, unless it raised something else
out of its handler. An error raised ``from`` it stands for it from then on.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from types import FrameType

import trio

from ...._cancel._errors import is_cancellation
from ..._places import Place, Stack, is_plumbing, is_trusted, stack_of
from ._bytecode import handlers_around
from ._tracer import Event

#: The reason of the sweep's cancellation, which tells it from any other.
REASON = "cancellation sweep"


def _ours(error: BaseException, seen: tuple[int, ...] = ()) -> Iterator[trio.Cancelled]:
    """The sweep's cancellations that `error` is, holds, or was raised from."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _ours(member, seen)
    elif type(error) is trio.Cancelled:  # much faster than `isinstance`, for this one
        if error.reason == REASON:
            yield error
    elif error.__cause__ is not None and id(error) not in seen:
        yield from _ours(error.__cause__, (*seen, id(error)))


class _Journey:
    def __init__(self, cancelled: trio.Cancelled) -> None:
        self.cancelled = cancelled
        #: Itself, or the group or the error that it now travels in.
        self.carrier: BaseException = cancelled
        #: The frames that it came to, and the lines that each ran while handling it.
        self.lines: dict[FrameType, list[int]] = {}
        self.task: object = None
        self.in_trusted_exit = False
        #: Trio may keep it, and an `ExitStack` that drops one error for the next.
        self.in_plumbing = False
        self.replaced = False
        #: The last handler that had it, and that handler's frame.
        self.held_by: int | None = None
        self.held_in: FrameType | None = None
        #: Whether the error that replaced it has yet to get out of that handler.
        self.replacement_is_inside = False
        #: The handler that raised another error from it.
        self.wrapped_at: Stack = []

    def follow(self, event: Event, plumbing: bool) -> None:
        kind, frame, error, detail = event
        if kind == "raised":
            if error.__cause__ is self.carrier and self.lines.get(frame):
                self.wrapped_at = self.wrapped_at or self._clause_in(frame, 0)
            self.carrier, self.task = error, detail[0]
            self.lines.setdefault(frame, [])
            self.in_plumbing = plumbing
            self.in_trusted_exit = self.replaced = self.replacement_is_inside = False
        elif kind != "handling":
            self.in_trusted_exit = kind == "offered"
        elif frame in self.lines and not plumbing:
            # An error that came in between has been dealt with, unless it shows again.
            self.replaced = self.replacement_is_inside = self.in_plumbing = False
            self.lines[frame].append(detail[0])
            if around := handlers_around(frame.f_code, detail[1]):
                self.held_by, self.held_in = around[0], frame

    def follow_replacement(self, event: Event) -> None:
        kind, frame, _, detail = event
        self.replaced = True
        if kind == "handling" and frame is self.held_in:
            around = handlers_around(frame.f_code, detail[1])
            if around:
                self.replacement_is_inside = self.held_by in around

    def went_on(self, frame: FrameType) -> None:
        """An error that was raised and caught within the handler replaced nothing."""
        if frame is self.held_in:
            self.replaced &= not self.replacement_is_inside

    def is_swallowed(self) -> bool:
        return not (self.in_trusted_exit or self.in_plumbing or self.replaced)

    def handler(self) -> Stack:
        """The ``except`` or ``with`` line at which it stopped."""
        if self.wrapped_at:
            return self.wrapped_at
        for frame, lineno in traceback.walk_tb(self.carrier.__traceback__):
            if not is_plumbing(frame):
                return self._clause_in(frame, lineno)
        return []

    def _clause_in(self, frame: FrameType, lineno: int) -> Stack:
        lines = self.lines.get(frame) or [lineno]
        return [_clause(stack_of((frame, line) for line in lines))]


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


class SwallowAnalysis:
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


def _members(error: BaseException) -> Iterator[BaseException]:
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield member
        yield from _members(member)


def _follow_all(events: list[Event]) -> list[_Journey]:
    journeys: dict[int, _Journey] = {}
    # For each error, those that it was raised on top of. `__context__` cannot tell:
    # neither a nursery nor `athrow` sets it.
    replaces: dict[int, set[_Journey]] = {}
    carried: dict[int, list[_Journey]] = {}
    groups: dict[int, BaseException] = {}
    for event in events:
        kind, frame, error, detail = event
        if kind == "went on":
            for journey in replaces.get(id(error), ()):
                journey.went_on(frame)
            continue
        if kind == "raised" and (handled := detail[1]) not in (None, error):
            under = {journeys.get(id(each)) for each in _ours(handled)}
            replaces.setdefault(id(error), set()).update(
                (each for each in under if each is not None and frame in each.lines),
                replaces.get(id(handled), ()),
            )
        for journey in replaces.get(id(error), ()):
            if journey.carrier is not error:
                journey.follow_replacement(event)
        if kind == "raised":
            # An error that is taken out of a group and raised stands for the group.
            if (group := groups.pop(id(error), None)) is not None:
                for journey in carried[id(group)]:
                    journey.replaced |= journey.carrier is group
            if isinstance(error, BaseExceptionGroup):
                groups |= dict.fromkeys(map(id, _members(error)), error)
        if id(error) not in carried:
            for cancelled in (ours := list(_ours(error))):
                if id(cancelled) not in journeys:
                    journeys[id(cancelled)] = _Journey(cancelled)
            carried[id(error)] = [journeys[id(cancelled)] for cancelled in ours]
        plumbing = is_plumbing(frame)
        for journey in carried[id(error)]:
            journey.follow(event, plumbing)
    return list(journeys.values())
