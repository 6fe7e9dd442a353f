"""Looking at every call that has not ended, in the whole process or on one limiter."""

from __future__ import annotations

import sys
import traceback

import trio

from ..._util._checks import require_trio
from ._call import Call, open_calls
from ._slots import Slots, lock, process_totals
from ._snapshots import AbandonedCall, CallStatistics

#: Empty when no call is open, which is cheaper to ask than `snapshot`.
calls = open_calls.calls


def snapshot(slots: Slots | None = None) -> list[Call]:
    """The calls of one limiter, or else all of them, oldest first."""
    with lock:
        return [call for call in list(calls) if slots is None or call.slots is slots]


def count(slots: Slots | None) -> CallStatistics:
    totals = process_totals if slots is None else slots.totals
    with lock:
        states = [call.status() for call in snapshot(slots)]
        return CallStatistics(
            running=states.count("running"),
            waiting=states.count("waiting"),
            abandoned=states.count("abandoned"),
            total_started=totals.started,
            total_abandoned=totals.abandoned,
            total_refused=totals.refused,
        )


def describe_abandoned(slots: Slots | None) -> list[AbandonedCall]:
    abandoned = [call for call in snapshot(slots) if call.abandoned]
    frames = sys._current_frames()  # once, since it visits every thread
    try:
        return [
            AbandonedCall(
                call.name,
                call.age(),
                call.reason,
                traceback.extract_stack(frames[thread])
                if (thread := call.thread_id()) in frames
                else traceback.StackSummary(),
            )
            for call in abandoned
        ]
    finally:
        frames.clear()  # it holds this frame: leave no cycle


async def wait_abandoned(slots: Slots | None) -> None:
    require_trio("wait_abandoned_done()")
    await trio.lowlevel.checkpoint()
    while left := [call for call in snapshot(slots) if call.abandoned]:
        for call in left:
            if call.abandoned:  # a stream's may have been resumed since
                await call.done.wait()


def statistics() -> CallStatistics:
    """Count the process's calls in each state, and give its totals."""
    return count(None)


def abandoned_calls() -> list[AbandonedCall]:
    """List the process's abandoned calls, oldest first.

    Each has a ``name``, an ``age``, a ``reason`` and a live ``stack``.
    """
    return describe_abandoned(None)


async def wait_abandoned_done() -> None:
    """Wait until no abandoned call is left in the process, hooks included.

    A stuck call may never end, so put a timeout around this.
    """
    await wait_abandoned(None)
