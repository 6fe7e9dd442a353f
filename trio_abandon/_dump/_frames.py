"""A frame of a stack, and the choice of those that a person wants to see."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from .._cancel._cancellation import reason_text

_PLUMBING = {"trio", "trio_abandon", "outcome", "contextlib", "threading"}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    module: str

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def copy_frames(pairs: Iterable[tuple[FrameType, int | None]]) -> list[Frame]:
    return [
        Frame(
            frame.f_code.co_filename,
            line or frame.f_code.co_firstlineno,
            frame.f_code.co_name,
            reason_text(frame.f_globals.get("__name__")),
        )
        for frame, line in pairs
    ]


def worth_showing(stack: list[Frame]) -> list[Frame]:
    return _without_plumbing(stack) or stack[-1:]


def users_line(stack: list[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or else of a library that it uses."""
    frames = _without_plumbing(stack)
    own = [
        each
        for each in frames
        if _package(each) not in sys.stdlib_module_names
        and not _INSTALLED.search(each.file)
    ]
    return (own or frames)[-1] if frames else None


def describe(frame: Frame) -> str:
    where = f"at {frame.file}:{frame.line} in {frame.function}"
    text = f"{where}: {source}" if (source := frame.source()) else where
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _without_plumbing(stack: list[Frame]) -> list[Frame]:
    return [each for each in stack if _package(each) not in _PLUMBING]


def _package(frame: Frame) -> str:
    return frame.module.partition(".")[0]
