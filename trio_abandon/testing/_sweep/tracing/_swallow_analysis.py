"""Which code ended up with each `trio.Cancelled` that the sweep caused.

An exception ends in the last frame that it arrived in, or in the ``__exit__`` that it
was handed to. Trio's and this package's code may keep it: that is how a cancel scope
ends. Any other code has swallowed it, unless another error went on in its place. An
error that is raised ``from`` it stands for it from then on.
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

# These only say "not yet", so code waits while it handles them and loses nothing. They
# go by name, since Trio, anyio, `queue` and asyncio each have their own.
_NOT_YET = {
    *("WouldBlock", "BlockingIOError", "SSLWantReadError", "SSLWantWriteError"),
    *("Empty", "Full", "QueueEmpty", "QueueFull"),
}


def _ours(error: BaseException, seen: tuple[int, ...] = ()) -> Iterator[trio.Cancelled]:
    """The sweep's cancellations that `error` is, holds, or was raised from."""
    if type(error) is trio.Cancelled:  # much faster than `isinstance`, for this one
        if error.reason == REASON:
            yield error
    elif isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _ours(member, seen)
    elif error.__cause__ is not None and id(error) not in seen:
        yield from _ours(error.__cause__, (*seen, id(error)))


class _Trail:
    """Where one `trio.Cancelled` has been, up to the latest event."""

    #: The task that it was last raised in.
    task: object = None
    #: Whether an ``__exit__`` of Trio's or ours has it, and has not passed it on.
    in_trusted_exit = False
    #: Whether it last arrived in Trio or the standard library. Those may keep it: an
    #: `ExitStack`, for one, drops an error when a later callback raises another. One
    #: that was never seen to arrive anywhere has stayed in such code.
    in_plumbing = True
    #: Whether another error was raised while it was being handled, and went on.
    replaced = False
    #: Whether the error that it had interrupted the handling of went on instead.
    gave_way = False
    #: The ``except``, ``finally`` or ``with`` that last ran with it, and its frame.
    last_handler: int | None = None
    last_handler_frame: FrameType | None = None
    #: Whether the error that replaced it has yet to get out of that handler. If it
    #: never does, the handler caught that error itself and nothing was replaced.
    replacement_is_inside = False
    #: The handler that raised another error ``from`` it.
    wrapped_at: Stack | None = None

    def __init__(self, cancelled: trio.Cancelled) -> None:
        self.cancelled = cancelled
        #: Itself, or the group or the error that it now travels in.
        self.carrier: BaseException = cancelled
        #: The frames that it came to, and the lines that each ran while handling it.
        self.lines: dict[FrameType, list[int]] = {}

    def follow(self, event: Event, plumbing: bool) -> None:
        kind, frame, error, detail = event
        if kind == "raised":
            if error.__cause__ is self.carrier and self.lines.get(frame):
                self.wrapped_at = self.wrapped_at or self._clause_in(frame, 0)
            self.carrier, self.task = error, detail[0]
            self.lines.setdefault(frame, [])
            self.in_plumbing, self.gave_way = plumbing, False
            self.in_trusted_exit = self.replaced = self.replacement_is_inside = False
        elif kind != "handling":
            self.in_trusted_exit = kind == "offered"
        elif frame in self.lines and not plumbing:
            # An error that came in between has been dealt with, unless it shows again.
            self.replaced = self.replacement_is_inside = self.in_plumbing = False
            self.lines[frame].append(detail[0])
            if around := handlers_around(frame.f_code, detail[1]):
                self.last_handler, self.last_handler_frame = around[0], frame

    def follow_replacement(self, event: Event) -> None:
        kind, frame, _, detail = event
        self.replaced = True
        if kind == "handling" and frame is self.last_handler_frame:
            around = handlers_around(frame.f_code, detail[1])
            if around:
                self.replacement_is_inside = self.last_handler in around

    def went_on(self, frame: FrameType) -> None:
        """An error that was raised and caught within the handler replaced nothing."""
        if frame is self.last_handler_frame:
            self.replaced &= not self.replacement_is_inside

    def is_swallowed(self) -> bool:
        return not (
            self.in_trusted_exit or self.in_plumbing or self.replaced or self.gave_way
        )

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
        follower = _Follower()
        for event in events:
            follower.follow(event)
        trails = follower.trails.values()
        #: Whether any await raised the sweep's `trio.Cancelled`.
        self.delivered: bool = bool(trails)
        #: Each await that did, without repeats.
        self.raised_at: list[Stack] = []
        #: The type of each error that was being handled when one came, and where.
        self.erased: list[tuple[str, Stack]] = []
        for trail in trails:
            cancelled = trail.cancelled
            stack = stack_of(traceback.walk_tb(cancelled.__traceback__))
            if stack and stack not in self.raised_at:
                self.raised_at.append(stack)
            context = cancelled.__context__
            if context is not None and not trail.gave_way and _is_a_loss(context):
                self.erased.append((type(context).__name__, stack))
        swallowed = [each for each in trails if each.is_swallowed()]
        if not finished:
            # A handler that is still at its cleanup may yet raise. It cannot once its
            # task has swallowed a later one.
            latest = {each.task: each for each in swallowed}
            swallowed = [each for each in swallowed if latest[each.task] is not each]
        #: The handlers that swallowed one, the earliest first.
        self.swallowed_at: list[Stack] = [each.handler() for each in swallowed]


def _is_a_loss(error: BaseException) -> bool:
    """Whether it would matter if `trio.Cancelled` took the place of `error`."""
    tb = error.__traceback__
    return (
        isinstance(error, Exception)
        and type(error).__name__ not in _NOT_YET
        and not (tb is None or is_trusted(tb.tb_frame) or is_cancellation(error))
    )


def _members(error: BaseException) -> Iterator[BaseException]:
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield member
        yield from _members(member)


class _Follower:
    """Builds the trails from the events.

    Errors go by `id`, since a user's may be unhashable. The events keep them alive.
    """

    def __init__(self) -> None:
        self.trails: dict[int, _Trail] = {}
        # For each error, the trails that it is, holds, or was raised from.
        self._carried: dict[int, list[_Trail]] = {}
        # For each error, the trails that it was raised on top of. `__context__` cannot
        # tell: neither a nursery nor `athrow` sets it.
        self._replaces: dict[int, set[_Trail]] = {}
        # For each error, the trails that came while it was being handled.
        self._interrupted: dict[int, set[_Trail]] = {}
        # For each member of a group, that group.
        self._groups: dict[int, BaseException] = {}

    def follow(self, event: Event) -> None:
        kind, frame, error, detail = event
        key = id(error)
        if kind == "went on":
            for trail in self._replaces.get(key, ()):
                trail.went_on(frame)
            return
        if kind == "caught":
            self._note_going_on(error)
            return
        handled = detail[1] if kind == "raised" and detail[1] is not error else None
        if handled is not None:
            self._note_replacement(error, handled, frame)
        for trail in self._replaces.get(key, ()):
            if trail.carrier is not error:
                trail.follow_replacement(event)
        if kind == "raised":
            self._note_groups(error)
        carried = self._carried_by(error)
        if handled is not None:
            self._note_interruption(handled, carried)
        if kind != "handling" and self._interrupted:
            self._note_going_on(error)
        plumbing = is_plumbing(frame)
        for trail in carried:
            trail.follow(event, plumbing)

    def _carried_by(self, error: BaseException) -> list[_Trail]:
        if (carried := self._carried.get(id(error))) is None:
            carried = self._carried[id(error)] = []
            for cancelled in _ours(error):
                if (trail := self.trails.get(id(cancelled))) is None:
                    trail = self.trails[id(cancelled)] = _Trail(cancelled)
                    if cancelled.__context__ is not None:
                        self._note_interruption(cancelled.__context__, [trail])
                carried.append(trail)
        return carried

    def _note_replacement(
        self, error: BaseException, handled: BaseException, frame: FrameType
    ) -> None:
        under = {self.trails.get(id(each)) for each in _ours(handled)}
        self._replaces.setdefault(id(error), set()).update(
            (each for each in under if each is not None and frame in each.lines),
            self._replaces.get(id(handled), ()),
        )

    def _note_groups(self, error: BaseException) -> None:
        """An error that is taken out of a group and raised stands for the group."""
        if (group := self._groups.pop(id(error), None)) is not None:
            for trail in self._carried[id(group)]:
                trail.replaced |= trail.carrier is group
        if isinstance(error, BaseExceptionGroup):
            self._groups |= dict.fromkeys(map(id, _members(error)), error)

    def _note_interruption(self, handled: BaseException, trails: list[_Trail]) -> None:
        # A group's members too, as `except*` puts them in a new group to raise them.
        for each in (handled, *_members(handled)):
            self._interrupted.setdefault(id(each), set()).update(trails)

    def _note_going_on(self, error: BaseException) -> None:
        """Cleanup may drop a cancellation, so that the error it ran for goes on."""
        for each in (error, *_members(error)):
            for trail in self._interrupted.get(id(each), ()):
                if trail.carrier is not error and trail.is_swallowed():
                    trail.gave_way = True
