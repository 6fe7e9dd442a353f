"""Records how exceptions travel on this thread, beside any other trace function.

Nothing can trace a trace function, so this one only takes notes, which
`SwallowAnalysis` reads afterwards.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, TypeAlias

import trio
from trio.lowlevel import current_task, in_trio_task

from ..._places import is_plumbing, is_trusted
from ._bytecode import has_just_caught, is_catching, is_returning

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
        """Trace frames that are running already, and so will make no "call" event."""
        frame: FrameType | None = innermost
        while frame is not None:
            if is_plumbing(frame) == plumbing:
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
            if not self._traces_plumbing and is_plumbing(frame):
                return None
            self._note_exit(frame, caller)
        elif (
            not code.co_flags & _SUSPENDS
            or id(code) in _CONDUITS
            or (not self._traces_plumbing and is_plumbing(frame))
        ):
            return None
        frame.f_trace_lines = sys.exception() is not None and not is_plumbing(frame)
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
            if self._other is not None and is_plumbing(frame):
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
                if not is_plumbing(frame):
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
