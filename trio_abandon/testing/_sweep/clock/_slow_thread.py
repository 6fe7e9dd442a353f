"""Keeping one thread call from returning until the next timer has fired."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from types import FrameType

import trio

from ...._util._checks import call_sync
from ....to_thread._calls._call import Call, current
from ....to_thread._calls._worker import sleep
from ..._stuck import StuckCall


class SlowThread:
    """Stops the call in a `StuckCall`, which the clock does not wait for.

    It stops at its first sleep, which is how a fake says "this is the slow part", or
    else when its function is about to return.
    """

    def __init__(self, thread_wait: float) -> None:
        self._call: Call | None = None
        self._give_up_at = time.monotonic() + thread_wait
        self._gate = StuckCall()
        self._started_at = trio.current_time()
        self.release = self._gate.release

    def run(self, job: Callable[[], object]) -> object:
        """On the worker thread."""
        profiler = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            return job()
        finally:
            sys.setprofile(profiler)
            self._gate()

    def _on_event(self, frame: FrameType, event: str, arg: object) -> None:
        # The end of the job would be too late for a call of this package's. By then
        # it counts as finished, and its `on_abandon` would not run.
        if (
            (event == "c_call" and arg is time.sleep)
            or (event == "call" and frame.f_code is sleep.__code__)
            or (
                event == "return"
                and frame.f_code is call_sync.__code__
                and current.call
            )
        ):
            self._call = current.call
            self._gate()

    def on_idle(self) -> None:
        """Let the call go once the tasks have answered a timer, or if there is none."""
        call = self._call
        if call and call.owes_interrupt() and time.monotonic() < self._give_up_at:
            return  # a hook that loses the race with its worker never runs
        left = trio.lowlevel.current_statistics().seconds_to_next_deadline
        if left == math.inf or (left > 0 and trio.current_time() > self._started_at):
            self.release()
