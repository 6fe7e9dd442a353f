"""The record of one cancellation: why, from where and when."""

from __future__ import annotations

import enum
import threading
import time
from types import FrameType
from typing import NamedTuple

import trio
from trio.lowlevel import current_clock, current_task, in_trio_run, in_trio_task


class Cancellation(NamedTuple):
    reason: object
    text: str
    origin: str
    real_time: float
    trio_time: tuple[trio.abc.Clock, float] | None
    inherited_from: Cancellation | None = None

    @classmethod
    def now(cls, reason: object, origin: str) -> Cancellation:
        trio_time = (current_clock(), trio.current_time()) if in_trio_run() else None
        return cls(reason, reason_text(reason), origin, time.monotonic(), trio_time)

    def age(self) -> float:
        """Seconds since, on this run's clock if it happened in this run."""
        if self.trio_time is not None and self.trio_time[0] is current_clock():
            return trio.current_time() - self.trio_time[1]
        return time.monotonic() - self.real_time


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
        return str(reason)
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
