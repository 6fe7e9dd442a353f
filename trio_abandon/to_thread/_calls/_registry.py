"""Looking at the calls that have not ended, in the process or on one limiter."""

from __future__ import annotations

import sys
import traceback
from dataclasses import dataclass

import trio

from ..._util._checks import require_trio
from ._call import Call, open_calls
from ._slots import Slots, lock, process_totals


@dataclass(frozen=True)
class CallStatistics:
    """How many calls are in each state, and how many there have been.

    The totals only grow. A call that is cancelled before its worker begins counts in
    none of them.
    """

    #: Calls that have a slot and a caller.
    running: int
    #: Calls that wait for a slot.
    waiting: int
    #: Calls whose caller has left, and whose worker or hooks have not ended.
    abandoned: int
    #: Calls whose worker has begun.
    total_started: int
    #: Times that a caller left a call that had begun.
    total_abandoned: int
    #: Calls that got `TooManyAbandoned`.
    total_refused: int


@dataclass(frozen=True)
class AbandonedCall:
    """A snapshot of one abandoned call."""

    #: The ``thread_name``, or else the function's name.
    name: str
    #: Real seconds since the call was made.
    age: float
    #: Why its caller left.
    reason: object
    #: Where the worker is now; if it has ended, where the hook is.
    stack: traceback.StackSummary


#: Empty when no call is open. To look at the calls themselves, take a `snapshot`.
calls = open_calls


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
        described = []
        for call in abandoned:
            thread = call.thread_id()
            if thread in frames:
                stack = traceback.extract_stack(frames[thread])
            else:  # it has ended since, or its hook's thread has yet to begin
                stack = traceback.StackSummary()
            described.append(AbandonedCall(call.name, call.age(), call.reason, stack))
        return described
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
    """Count the process's calls in each state, and give its totals.

    Any thread may call this. `AbandonLimiter.statistics` counts one limiter's calls.
    """
    return count(None)


def abandoned_calls() -> list[AbandonedCall]:
    """List the process's abandoned calls, oldest first.

    Use it to find out where stuck workers are stuck::

        for call in to_thread.abandoned_calls():
            print(f"{call.name}, {call.age:.0f} s old, left for {call.reason!r}")
            print("".join(call.stack.format()))

    Any thread may call this, and it disturbs no worker.
    """
    return describe_abandoned(None)


async def wait_abandoned_done() -> None:
    """Wait until no abandoned call is left in the process, hooks included.

    A stuck call may never end, so put a timeout around this::

        with trio.move_on_after(5):
            await to_thread.wait_abandoned_done()

    It is a checkpoint. Cancelling it ends the wait, and leaves the calls as they are.
    """
    await wait_abandoned(None)
