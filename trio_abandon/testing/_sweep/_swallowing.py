"""Finding the code that swallowed a `trio.Cancelled` of the sweep's.

An exception ends in the last frame that it arrived in, or in the ``__exit__`` that it
was handed to. Trio's and this package's code may keep it: that is how a cancel scope
ends. Any other code has swallowed it, unless another error went on in its place. An
error that is raised ``from`` it stands for it from then on.

`Tracer` records how exceptions travel on the run's thread, beside any other trace
function. Nothing can trace a trace function, so it only takes notes, which
`SwallowAnalysis` reads afterwards.
"""

from __future__ import annotations

import dis
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Literal, TypeAlias

import trio
from trio.lowlevel import current_task, in_trio_task

from ..._cancel._token import is_cancellation
from ..._util._frames import Frame, copy_frame, is_own
from .._stacks import Stack, is_hidden, is_trusted, stack_of

################################################################
# What a frame's position says about its handlers
################################################################

_RETURNS = {dis.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST")}
# PyPy has other instructions. No sweep runs there, but this module is imported.
_CATCH = dis.opmap.get("PUSH_EXC_INFO", 0)
_END_OF_HANDLER = bytes([dis.opmap.get("COPY", 0), 3, dis.opmap["POP_EXCEPT"]])


def is_returning(frame: FrameType) -> bool:
    """A "return" event also comes for an await, and for an error on its way out."""
    return frame.f_code.co_code[frame.f_lasti] in _RETURNS


def is_catching(frame: FrameType) -> bool:
    """Whether an error is arriving that `sys.exception` does not show yet."""
    return frame.f_code.co_code[frame.f_lasti] == _CATCH


def has_just_caught(frame: FrameType) -> bool:
    """Whether this is the first line of an ``except`` or a ``finally`` for an error."""
    return frame.f_code.co_code[frame.f_lasti - 2] == _CATCH


@lru_cache(maxsize=256)
def handlers_around(code: CodeType, offset: int) -> tuple[int, ...]:
    """Identify the handlers that are at work at `offset`, innermost first.

    A handler is an ``except``, a ``finally`` or the exit of a ``with``, with an error
    in hand. Each is guarded by a few instructions that put the previous error back.
    An instruction that cannot fail, such as a ``try:``, may seem to have none.
    """
    entries = getattr(dis.Bytecode(code), "exception_entries", ())
    seen: set[int] = set()
    handlers: list[int] = []
    only_ready = False  # a `try` that has caught nothing leads to such a guard too
    while True:
        target = next((e.target for e in entries if e.start <= offset < e.end), None)
        if target is None or target in seen:
            return tuple(handlers)
        seen.add(offset := target)
        if code.co_code[target] == _CATCH:
            only_ready = True
        elif code.co_code.startswith(_END_OF_HANDLER, target):
            if not only_ready:
                handlers.append(target)
            only_ready = False


################################################################
# Taking notes
################################################################

TraceFunction: TypeAlias = Callable[[FrameType, Any, Any], Any]

_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR
_EXITS = ("__exit__", "__aexit__")
# Nearly every cancellation comes through these, and they call no user's code.
_CONDUITS = {
    id(fn.__code__)
    for fn in (
        trio.sleep,
        trio.sleep_forever,
        trio.sleep_until,
        trio.lowlevel.checkpoint,
        trio.lowlevel.cancel_shielded_checkpoint,
        trio.lowlevel.checkpoint_if_cancelled,
        trio.lowlevel.wait_task_rescheduled,
    )
}


#: What happened, in which frame, to which error, and a detail.
#:
#: - "raised": it arrived in the frame; the task, and the error being handled.
#: - "caught": a handler starts on it. Nothing else shows that an error has gone on
#:   from one handler to another in the same frame.
#: - "handling": the frame ran a line while handling it; the line's number, and
#:   the instruction's offset.
#: - "went on": the frame that handled it is done with it, and has not raised.
#: - "offered": a trusted ``__exit__`` got it. "declined": that has let it go on.
Event: TypeAlias = tuple[
    Literal["raised", "caught", "handling", "went on", "offered", "declined"],
    FrameType,
    BaseException,
    Any,
]


class Tracer:
    """Traces from its creation until `stop`."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._offers: dict[FrameType, BaseException] = {}
        self._handling: dict[FrameType, BaseException] = {}
        #: The frame whose ``with`` is about to hand an error to its exit method.
        self._catching: FrameType | None = None
        self._other: TraceFunction | None = sys.gettrace()
        self._hook = self._on_call if self._other is None else self._on_shared_call
        # What Trio and this package do with errors matters only once the user's code
        # has seen one. Until then their frames, which are most, go untraced.
        self._traces_plumbing = False
        self._attach(sys._getframe(1), plumbing=False)
        sys.settrace(self._hook)

    def _attach(self, innermost: FrameType, *, plumbing: bool) -> None:
        """Trace frames that are running already, and so will make no "call" event.

        Those around `trio.run` serve every run, and would keep each one's tracer alive.
        """
        frame: FrameType | None = innermost
        while frame is not None and frame.f_code is not trio.run.__code__:
            if is_hidden(frame) == plumbing:
                if frame.f_trace is None:
                    frame.f_trace_lines = False
                frame.f_trace = _both(self._on_event, frame.f_trace)
            frame = frame.f_back

    def stop(self) -> list[Event]:
        """Return the events; none if a debugger took over, as they have gaps."""
        intact = sys.gettrace() is self._hook
        if intact:
            sys.settrace(self._other)
        events = self._events[:] if intact else []
        self._events.clear()
        self._offers.clear()
        self._handling.clear()
        self._catching = None
        return events

    def _on_shared_call(self, frame: FrameType, event: str, arg: object) -> Any:
        assert self._other is not None
        other = self._other(frame, event, arg)
        sys.settrace(self._hook)  # coverage's C tracer puts itself back each time
        wants_lines = frame.f_trace_lines
        if self._on_call(frame, event, arg) is None:
            return other
        frame.f_trace_lines |= wants_lines
        return _both(self._on_event, other)

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        if code.co_name in _EXITS and sys.exception() is not None:
            caller = frame.f_back
            if caller is None or id(caller.f_code) in _CONDUITS:
                return None
            if not self._traces_plumbing and is_hidden(frame):
                return None
            self._note_exit(frame, caller)
        elif (
            not code.co_flags & _SUSPENDS
            or id(code) in _CONDUITS
            or (not self._traces_plumbing and is_hidden(frame))
        ):
            return None
        frame.f_trace_lines = sys.exception() is not None and not is_hidden(frame)
        return self._on_event

    def _note_exit(self, frame: FrameType, caller: FrameType) -> None:
        arguments = _arguments(frame)  # self, type, error, traceback
        error = len(arguments) == 4 and arguments[2]
        if isinstance(error, BaseException):
            # The line event of a `with` comes before the error counts as handled.
            self._note_handling(caller, error)
            if is_trusted(frame):
                self._offers[frame] = error
                self._events.append(("offered", frame, error, None))

    def _note_handling(self, frame: FrameType, error: BaseException) -> None:
        if frame is self._catching or has_just_caught(frame):
            self._catching = None
            self._events.append(("caught", frame, error, None))
        self._handling[frame] = error
        self._events.append(("handling", frame, error, (frame.f_lineno, frame.f_lasti)))

    def _note_going_on(self, frame: FrameType) -> None:
        if frame in self._handling:
            self._events.append(("went on", frame, self._handling.pop(frame), None))

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "line":
            if self._other is not None and is_hidden(frame):
                return  # only the other tracer asked for these lines
            if is_catching(frame):
                self._catching = frame
                return
            self._catching = None
            error = sys.exception()
            # `except*` puts a new group in place of the old, and goes nowhere.
            if error is not self._handling.get(frame) and not _is_group(error):
                self._note_going_on(frame)
            if error is not None:
                self._note_handling(frame, error)
        elif event == "exception":
            # Under a tracer, an await that completes shows as StopIteration.
            if arg[0] is not StopIteration and arg[0] is not StopAsyncIteration:
                self._handling.pop(frame, None)
                task = current_task() if in_trio_task() else None
                self._events.append(("raised", frame, arg[1], (task, sys.exception())))
                if not is_hidden(frame):
                    frame.f_trace_lines = True
                    if not self._traces_plumbing:
                        self._traces_plumbing = True
                        self._attach(frame, plumbing=True)
        elif (frame in self._offers or frame in self._handling) and is_returning(frame):
            self._note_going_on(frame)
            if frame in self._offers and (arg is None or arg is False):
                self._events.append(("declined", frame, self._offers[frame], None))


def _is_group(error: BaseException | None) -> bool:
    return isinstance(error, BaseExceptionGroup)


def _arguments(frame: FrameType) -> list[object]:
    """The positional arguments of a call that has just begun."""
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if isinstance(rest, tuple) else ()
    return arguments


def _both(ours: TraceFunction, other: TraceFunction | None) -> TraceFunction:
    """Returning None leaves a frame's trace function in place."""

    def trace(frame: FrameType, event: str, arg: object) -> None:
        nonlocal other
        if other is not None:
            other = other(frame, event, arg) or other
        ours(frame, event, arg)

    return trace


################################################################
# Reading the notes
################################################################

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

    #: The tasks that it was first and last raised in.
    first_task: object = None
    task: object = None
    #: Whether it has itself come to the user's code, and not only inside a group.
    met_user = False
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
            self.first_task = self.first_task or self.task
            if error is self.cancelled and not plumbing:
                self.met_user = True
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
        if frame is self.last_handler_frame and self.replacement_is_inside:
            self.replaced = False

    def is_swallowed(self) -> bool:
        return not (
            self.in_trusted_exit or self.in_plumbing or self.replaced or self.gave_way
        )

    def handler(self) -> Stack:
        """The ``except`` or ``with`` line at which it stopped."""
        if self.wrapped_at:
            return self.wrapped_at
        for frame, lineno in traceback.walk_tb(self.carrier.__traceback__):
            if not is_hidden(frame):
                return self._clause_in(frame, lineno)
        return []

    def _clause_in(self, frame: FrameType, lineno: int) -> Stack:
        lines = self.lines.get(frame) or [lineno]
        return [_clause(stack_of((frame, line) for line in lines))]


def _clause(ran: Stack) -> Frame:
    """Find the ``except`` around the last of these lines, or else give that line."""

    def depth(place: Frame) -> int:
        line = linecache.getline(place.file, place.line)
        return len(line) - len(line.lstrip())

    for place in reversed(ran):
        if place.source().startswith("except") and depth(place) < depth(ran[-1]):
            return place
    return ran[-1]


def _cut_cleanup_short(cancelled: trio.Cancelled) -> bool:
    """Whether it came at an await of the user's, in the cleanup after an earlier one.

    A close does not count, since by Trio's rules that does its work even if cancelled.
    """
    if cancelled.__context__ is None or not any(_ours(cancelled.__context__)):
        return False
    callee = None
    for frame, line in reversed(list(traceback.walk_tb(cancelled.__traceback__))):
        if is_own(copy_frame(frame, line)):
            return callee not in ("aclose", "aclose_forcefully", "__aexit__")
        callee = frame.f_code.co_name
    return False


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
        #: The one to blame in each task, by the task's `id`: the first that cut some
        #: cleanup short, or else the first of all.
        self.raised_in: dict[int, Stack] = {}
        #: The type of each error that was being handled when one came, and where.
        self.erased: list[tuple[str, Stack]] = []
        in_cleanup: dict[int, Stack] = {}
        for trail in trails:
            cancelled = trail.cancelled
            stack = []
            if trail.met_user:
                stack = stack_of(traceback.walk_tb(cancelled.__traceback__))
            if stack:
                self.raised_in.setdefault(id(trail.first_task), stack)
                if _cut_cleanup_short(cancelled):
                    in_cleanup.setdefault(id(trail.first_task), stack)
                if stack not in self.raised_at:
                    self.raised_at.append(stack)
            context = cancelled.__context__
            if context is not None and not trail.gave_way and _is_a_loss(context):
                self.erased.append((type(context).__name__, stack))
        self.raised_in |= in_cleanup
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
        plumbing = is_hidden(frame)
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
                if trail.carrier is group:
                    trail.replaced = True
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
