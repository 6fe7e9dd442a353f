"""The stacks of tasks and threads, as a failure's report shows them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable
from functools import lru_cache
from itertools import filterfalse, groupby
from types import FrameType
from typing import TypeAlias

from trio.lowlevel import Task, current_task, in_trio_task

from .._util._frames import (
    Frame,
    copy_frame,
    is_backend,
    is_own,
    is_plumbing,
    is_stdlib,
    module_of,
)

#: Outermost first, and without the frames of Trio, this package and the stdlib.
Stack: TypeAlias = list[Frame]


def is_trusted(frame: FrameType) -> bool:
    """Whether this is code whose job includes catching `trio.Cancelled`."""
    return module_of(frame).startswith(("trio.", "trio_abandon."))


def is_hidden(frame: FrameType) -> bool:
    """Whether it is plumbing or the stdlib, in which a test looks for no bug."""
    return _is_hidden(module_of(frame), frame.f_code.co_filename)


@lru_cache(maxsize=1024)  # the tracer asks at every call
def _is_hidden(module: str, file: str) -> bool:
    return is_plumbing(module) or is_stdlib(module, file)


def stack_of(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    return [copy_frame(frame, line) for frame, line in frames if not is_hidden(frame)]


def thread_frames(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return [] if frame is None else list(traceback.walk_stack(frame))[::-1]


def thread_stack(ident: int | None) -> Stack:
    return stack_of(thread_frames(sys._current_frames().get(ident or 0)))


def frames_of(task: Task) -> Stack:
    if task.coro.cr_frame is None:  # Trio 0.31 cannot walk a task that has ended
        return []
    return stack_of(task.iter_await_frames())


def task_stack(task: Task) -> Stack:
    """Where `task` waits; if none of that is the user's code, after its parent."""
    stack = frames_of(task)
    if any(map(is_own, stack)) or task.parent_nursery is None:
        return stack
    return task_stack(task.parent_nursery.parent_task) + stack


def current_stack() -> Stack:
    """Where this thread is; if none of that is the user's code, after its parent."""
    stack = stack_of(thread_frames(sys._getframe()))
    nursery = current_task().parent_nursery if in_trio_task() else None
    if nursery is None or any(map(is_own, stack)):
        return stack
    return task_stack(nursery.parent_task) + stack


def render(stack: Stack) -> list[str]:
    """Lay `stack` out as a traceback, which editors and terminals turn into links."""
    lines = []
    # anyio's backend would take the place of the library's line that called it.
    shown = list(filterfalse(is_backend, stack)) or stack
    for own, group in groupby(shown, is_own):
        places = list(group)
        if not own and len(places) > 3:
            lines.append(f"  [{len(places) - 2} more frames in installed packages]")
            del places[:-2]
        for place in places:
            filename, lineno, function, _ = place
            lines.append(f'  File "{filename}", line {lineno}, in {function}')
            if source := place.source():
                lines.append(f"    {source}")
    return lines
