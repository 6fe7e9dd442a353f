"""Places in the source, and which of them a reader will care about."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, filterfalse, groupby
from pathlib import Path
from types import FrameType
from typing import NamedTuple, TypeAlias

from trio.lowlevel import Task, current_task, in_trio_task


class Place(NamedTuple):
    filename: str
    lineno: int
    function: str
    module: str

    def source(self) -> str:
        return linecache.getline(self.filename, self.lineno).rstrip()


#: Outermost first, and without the frames of Trio, this package and the stdlib.
Stack: TypeAlias = list[Place]


_TRUSTED = ("trio.", "trio_abandon.")
_PLUMBING = ("trio", "trio_abandon", "outcome", "pytest_trio", "_pytest", "pluggy")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_trusted(frame: FrameType) -> bool:
    """Whether this is code whose job includes catching `trio.Cancelled`."""
    return module_of(frame).startswith(_TRUSTED)


def is_plumbing(frame: FrameType) -> bool:
    """Whether it is code that only carries the user's: Trio, pytest, the stdlib."""
    return _is_plumbing(frame.f_globals.get("__name__"), frame.f_code.co_filename)


@lru_cache(maxsize=1024)
def _is_plumbing(module: object, filename: str) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:
        # A user's module may be called `queue` or `code` too.
        stdlib = os.path.dirname(traceback.__file__)
        return filename.startswith((stdlib, "<frozen "))
    return package in _PLUMBING


def place_of(frame: FrameType, lineno: int) -> Place:
    code = frame.f_code
    return Place(code.co_filename, lineno, code.co_name, module_of(frame))


def stack_of(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    return [place_of(frame, line) for frame, line in frames if not is_plumbing(frame)]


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


def is_own(place: Place) -> bool:
    """Whether it is in the user's code, and not in an installed package."""
    return not (_is_installed(place.filename) or is_backend(place))


def is_backend(place: Place) -> bool:
    """anyio's backend only passes calls on to Trio, wherever anyio is installed."""
    return place.module.startswith(("anyio._backends.", "anyio._core._eventloop"))


@lru_cache(maxsize=1024)
def _is_installed(filename: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)


def most_telling(*stacks: Stack) -> Place | None:
    """The innermost place of the first stack that has one, the user's if possible."""
    places = [place for stack in stacks for place in reversed(stack)]
    own = filter(is_own, places)
    return next(chain(own, filterfalse(is_backend, places), places), None)


def render(stack: Stack) -> list[str]:
    """Lay `stack` out as a traceback, which editors and terminals turn into links."""
    lines = []
    for own, group in groupby(stack, is_own):
        places = list(group)
        if not own and len(places) > 3:
            lines.append(f"  [{len(places) - 2} more frames in installed packages]")
            del places[:-2]
        for place in places:
            filename, lineno, function, _ = place
            lines.append(f'  File "{filename}", line {lineno}, in {function}')
            if source := place.source().strip():
                lines.append(f"    {source}")
    return lines
