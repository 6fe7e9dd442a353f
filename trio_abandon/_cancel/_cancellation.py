"""The record of one cancellation: why, from where and when."""

from __future__ import annotations

import enum
import threading
from types import FrameType
from typing import NamedTuple

from trio.lowlevel import current_task, in_trio_task

from .._util._clock import Moment


class Cancellation(NamedTuple):
    reason: object
    text: str
    origin: str
    when: Moment
    #: The parent's record, if a parent cancelled this token.
    inherited_from: Cancellation | None = None

    @classmethod
    def now(cls, reason: object, origin: str) -> Cancellation:
        return cls(reason, reason_text(reason), origin, Moment())


def check_reason(reason: object) -> None:
    if reason is None:
        raise ValueError("reason must not be None, which means 'not cancelled'")


def reason_text(reason: object) -> str:
    """The reason as Trio gets it. A broken ``__str__`` must not stop a cancel."""
    if type(reason) is str:
        return reason
    if isinstance(reason, enum.Enum) and reason.name is not None:
        return reason.name
    try:
        return str.__str__(str(reason))  # a subclass could have any `repr`
    except Exception:
        return object.__repr__(reason)


def describe_origin(frame: FrameType | None) -> str:
    if in_trio_task():
        who = f"task {current_task().name!r}"
    else:
        who = f"thread {threading.current_thread().name!r}"
    if frame is None:
        return who
    return f"{who} at {frame.f_code.co_filename}:{frame.f_lineno}"
