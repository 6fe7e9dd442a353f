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


def _contexts(error: BaseException) -> Iterator[BaseException]:
    seen = {id(error)}
    while (context := error.__context__) is not None and id(context) not in seen:
        seen.add(id(context))
        yield (error := context)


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
        #: The errors that were raised in those frames while they handled it.
        self.replacements: set[int] = set()
        self.replaced = False

    def is_swallowed(self) -> bool:
        return not (self.in_trusted_frame or self.in_trusted_exit or self.replaced)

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
        journeys: dict[int, _Journey] = {}
        for event in events:
            if event.error.__context__ is not None:
                _note_replacement(journeys, event)
            for cancelled in _ours(event.error):
                if id(cancelled) not in journeys:
                    journeys[id(cancelled)] = _Journey(cancelled)
                _follow(journeys[id(cancelled)], event)

        #: Whether any await raised the sweep's `trio.Cancelled`.
        self.delivered = bool(journeys)
        #: Each await that did, without repeats.
        self.raised_at: list[Stack] = []
        #: The first handler that swallowed one.
        self.swallowed_at: Stack | None = None
        #: The type of each error that was being handled when one came, and where.
        self.erased: list[tuple[str, Stack]] = []
        for journey in journeys.values():
            cancelled = journey.cancelled
            stack = stack_of(traceback.walk_tb(cancelled.__traceback__))
            if stack and stack not in self.raised_at:
                self.raised_at.append(stack)
            error = cancelled.__context__
            if isinstance(error, Exception) and _is_users(error):
                self.erased.append((type(error).__name__, stack))
        swallowed = [each for each in journeys.values() if each.is_swallowed()]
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


def _note_replacement(journeys: dict[int, _Journey], event: Event) -> None:
    for context in _contexts(event.error):
        for cancelled in _ours(context):
            journey = journeys.get(id(cancelled))
            if journey is None:
                continue
            if event.kind == "raised" and event.frame in journey.lines:
                journey.replacements.add(id(event.error))
            journey.replaced |= id(event.error) in journey.replacements


def _follow(journey: _Journey, event: Event) -> None:
    if event.kind == "raised":
        journey.carrier, journey.task = event.error, event.task
        journey.lines.setdefault(event.frame, [])
        journey.in_trusted_frame = is_trusted(event.frame)
        journey.in_trusted_exit = journey.replaced = False
    elif event.kind != "handling":
        journey.in_trusted_exit = event.kind == "offered"
    elif event.frame in journey.lines:
        # An error that came in between has been dealt with, unless it shows up again.
        journey.replaced = False
        journey.lines[event.frame].append(event.lineno)
