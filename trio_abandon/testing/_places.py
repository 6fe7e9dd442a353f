"""Places in the source, and which of them a reader will care about."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple, TypeAlias

from trio.lowlevel import Task


class Place(NamedTuple):
    filename: str
    lineno: int
    function: str

    def source(self) -> str:
        return linecache.getline(self.filename, self.lineno).rstrip()


#: Outermost first, and without the frames of Trio, this package and the stdlib.
Stack: TypeAlias = list[Place]


_TRUSTED = ("trio.", "trio_abandon.")


def is_trusted(frame: FrameType) -> bool:
    """Whether this is code whose job includes catching `trio.Cancelled`."""
    return str(frame.f_globals.get("__name__")).startswith(_TRUSTED)


def is_plumbing(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names:
        # A user's module may be called `queue` or `code` too.
        stdlib = os.path.dirname(traceback.__file__)
        return frame.f_code.co_filename.startswith((stdlib, "<frozen "))
    return package in ("trio", "trio_abandon", "outcome")


def stack_of(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    return [
        Place(frame.f_code.co_filename, lineno, frame.f_code.co_name)
        for frame, lineno in frames
        if not is_plumbing(frame)
    ]


def thread_frames(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return [] if frame is None else list(traceback.walk_stack(frame))[::-1]


def thread_stack(ident: int | None) -> Stack:
    return stack_of(thread_frames(sys._current_frames().get(ident or 0)))


def task_stack(task: Task) -> Stack:
    """Where `task` waits; if that is all library code, where its parent does."""
    stack = stack_of(task.iter_await_frames())
    if stack or task.parent_nursery is None:
        return stack
    return task_stack(task.parent_nursery.parent_task)


def error_stack(error: BaseException) -> Stack:
    """The way that `error` came. A group stands for its first member."""
    stack = stack_of(traceback.walk_tb(error.__traceback__))
    if isinstance(error, BaseExceptionGroup):
        return stack + error_stack(error.exceptions[0])
    return stack


def most_telling(stack: Stack) -> Place | None:
    """The innermost place, in the user's own code rather than an installed package."""
    own = [
        place
        for place in stack
        if {"site-packages", "dist-packages"}.isdisjoint(Path(place.filename).parts)
    ]
    return (own or stack)[-1] if stack else None


def render(stack: Stack) -> list[str]:
    """Lay `stack` out as a traceback, which editors and terminals turn into links."""
    lines = []
    for place in stack:
        filename, lineno, function = place
        lines.append(f'  File "{filename}", line {lineno}, in {function}')
        if source := place.source().strip():
            lines.append(f"    {source}")
    return lines
