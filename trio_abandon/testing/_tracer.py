"""Records how exceptions travel on this thread, beside any other trace function.

Nothing can trace a trace function, so this one only takes notes. `_custody` reads them.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, NamedTuple, TypeAlias

import trio
from trio.lowlevel import current_task, in_trio_task

from ._places import is_trusted, thread_frames

TraceFunction: TypeAlias = Callable[[FrameType, Any, Any], Any]

_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR
_EXITS = ("__exit__", "__aexit__")
_RETURNS = {dis.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST")}
# Nearly every cancellation comes through these, and none stops in them.
_CONDUITS = {
    id(fn.__code__)
    for fn in (
        trio.sleep,
        trio.sleep_forever,
        trio.lowlevel.cancel_shielded_checkpoint,
        trio.lowlevel.checkpoint_if_cancelled,
        trio.lowlevel.wait_task_rescheduled,
    )
}


class Event(NamedTuple):
    #: "raised": `error` arrived in `frame`. "handling": `frame` ran the line `lineno`
    #: while handling it. "offered": a trusted ``__exit__`` got it. "declined": that
    #: ``__exit__`` has let it go on.
    kind: Literal["raised", "handling", "offered", "declined"]
    frame: FrameType
    error: BaseException
    lineno: int = 0
    task: object = None


class Tracer:
    """Traces from its creation until `stop`."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._other: TraceFunction | None = sys.gettrace()
        self._hook = self._on_call
        for frame, _ in thread_frames(sys._getframe(1)):
            frame.f_trace = _FrameTracer(self.events, frame, frame.f_trace)
        sys.settrace(self._hook)

    def stop(self) -> list[Event]:
        """Return the events; none if a debugger took over, as they have gaps."""
        intact = sys.gettrace() is self._hook
        if intact:
            sys.settrace(self._other)
        events = self.events[:] if intact else []
        self.events.clear()
        return events

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        other = None
        if self._other is not None:
            other = self._other(frame, event, arg)
            sys.settrace(self._hook)  # coverage's C tracer puts itself back each time
        code = frame.f_code
        if code.co_name in _EXITS and sys.exception() is not None:
            tracer = _FrameTracer(self.events, frame, other)
            tracer.note_exit(frame)
            return tracer
        if code.co_flags & _SUSPENDS and id(code) not in _CONDUITS:
            return _FrameTracer(self.events, frame, other)
        return other


class _FrameTracer:
    __slots__ = ("_events", "_offered", "_other")

    def __init__(
        self, events: list[Event], frame: FrameType, other: TraceFunction | None
    ) -> None:
        self._events = events
        self._other = other
        self._offered: BaseException | None = None
        if other is None:
            frame.f_trace_lines = sys.exception() is not None

    def note_exit(self, frame: FrameType) -> None:
        code, values = frame.f_code, frame.f_locals
        # (self, type, error, traceback)
        error = values.get(code.co_varnames[2]) if code.co_argcount == 4 else None
        if not isinstance(error, BaseException) or (caller := frame.f_back) is None:
            return
        # The line event of a `with` comes before Python counts the error as handled.
        self._events.append(Event("handling", caller, error, caller.f_lineno))
        if is_trusted(frame):
            self._offered = error
            self._events.append(Event("offered", frame, error))

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _FrameTracer:
        if self._other is not None:
            self._other = self._other(frame, event, arg) or self._other
        if event == "line":
            if (error := sys.exception()) is not None:
                self._events.append(Event("handling", frame, error, frame.f_lineno))
        elif event == "exception":
            # Under a tracer, an await that completes shows as StopIteration.
            if arg[0] is not StopIteration and arg[0] is not StopAsyncIteration:
                task = current_task() if in_trio_task() else None
                self._events.append(Event("raised", frame, arg[1], 0, task))
                frame.f_trace_lines = True
        elif (
            self._offered is not None
            and (arg is None or arg is False)
            and frame.f_code.co_code[frame.f_lasti] in _RETURNS
        ):
            self._events.append(Event("declined", frame, self._offered))
        return self
