"""A frame of a stack, and the choice of those that a person wants to see.

A dump and a sweep's report both have to point at the user's code. So they sort frames
in the same way: *plumbing* only carries other code, and is never shown; a library's
frame is shown, but is seldom the one to look at; and the rest are the user's *own*.
"""

from __future__ import annotations

import linecache
import os
import re
import sys
from functools import lru_cache
from itertools import chain, filterfalse
from types import FrameType
from typing import NamedTuple

_PLUMBING = {
    *("trio", "trio_abandon", "outcome", "contextlib", "threading"),
    *("pytest_trio", "_pytest", "pluggy"),
}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


class Frame(NamedTuple):
    """A place in the source. Unlike a live frame, it keeps no variables alive."""

    file: str
    line: int
    function: str
    module: str

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else "None"  # code from `exec` may have none


def copy_frame(frame: FrameType, line: int | None) -> Frame:
    code = frame.f_code
    line = line or code.co_firstlineno
    return Frame(code.co_filename, line, code.co_name, module_of(frame))


def is_plumbing(module: str) -> bool:
    return module.partition(".")[0] in _PLUMBING


def is_stdlib(module: str, file: str) -> bool:
    # The name is not enough, since a user's module may be called `queue` or `code`.
    return module.partition(".")[0] in sys.stdlib_module_names and file.startswith(
        (os.path.dirname(linecache.__file__), "<frozen ")
    )


def is_backend(frame: Frame) -> bool:
    """anyio's backend only passes calls on to Trio, wherever anyio is installed."""
    return frame.module.startswith(("anyio._backends.", "anyio._core._eventloop"))


def is_own(frame: Frame) -> bool:
    """Whether it is in the user's code, and not in any library."""
    return not (_is_library(frame.module, frame.file) or is_backend(frame))


@lru_cache(maxsize=1024)
def _is_library(module: str, file: str) -> bool:
    if is_plumbing(module) or is_stdlib(module, file):
        return True
    return _INSTALLED.search(file) is not None


def without_plumbing(stack: list[Frame]) -> list[Frame]:
    return [frame for frame in stack if not is_plumbing(frame.module)]


def most_telling(*stacks: list[Frame]) -> Frame | None:
    """The line to look at: the user's innermost, in the first stack that has one.

    If there is none, it is the innermost of a library that the user's code calls.
    """
    frames = [frame for stack in stacks for frame in without_plumbing(stack)[::-1]]
    own = filter(is_own, frames)
    return next(chain(own, filterfalse(is_backend, frames), frames), None)
