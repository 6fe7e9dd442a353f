"""Every call that has not ended, in the whole process.

A worker takes its own call off the books, so they stay right when the Trio run that
made the call is long gone.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import trio

from ..._util._checks import require_trio
from ..._util._exit import wait_at_exit
from ..._util._fork import reset_in_child

if TYPE_CHECKING:
    from ._call import Call

#: Guards the books below, every limiter's, and each call's state. It is never held
#: around user code, and never taken in a signal handler. It is reentrant because
#: a finalizer can run at any allocation.
lock = threading.RLock()

#: Waiting, running and abandoned calls, oldest first.
calls: dict[Call, None] = {}


@dataclass(frozen=True)
class CallStatistics:
    """How many calls are in each state."""

    #: Calls that have a slot and a caller.
    running: int
    #: Calls that wait for a slot.
    waiting: int
    #: Calls whose caller has left, and whose worker or hooks have not ended.
    abandoned: int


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


def add(call: Call) -> None:
    """Enter `call` in the books. Hold `lock`."""
    wait_at_exit(_wait_for_cleanups)
    reset_in_child(_forget_parent, lock)
    calls[call] = None


def snapshot() -> list[Call]:
    with lock:
        return list(calls)


def _forget_parent() -> None:
    """The parent's threads do not exist in a forked child."""
    for call in list(calls):
        call.forget()


def _wait_for_cleanups(deadline: float) -> None:
    """Workers are daemon threads, which would die with their cleanup half done."""
    for call in snapshot():
        call.wait_for_cleanup(deadline)


def count(include: Callable[[Call], bool]) -> CallStatistics:
    with lock:
        states = [call.status() for call in list(calls) if include(call)]
    return CallStatistics(
        states.count("running"), states.count("waiting"), states.count("abandoned")
    )


def describe_abandoned(include: Callable[[Call], bool]) -> list[AbandonedCall]:
    return [
        AbandonedCall(call.name, call.age(), call.reason, call.stack())
        for call in snapshot()
        if call.abandoned and include(call)
    ]


async def wait_abandoned(include: Callable[[Call], bool]) -> None:
    require_trio("wait_abandoned_done()")
    await trio.lowlevel.checkpoint()
    while left := [call for call in snapshot() if call.abandoned and include(call)]:
        for call in left:
            if call.abandoned:  # a stream's may have been resumed since
                await call.done.wait()


def statistics() -> CallStatistics:
    """Count the process's ``running``, ``waiting`` and ``abandoned`` calls."""
    return count(lambda call: True)


def abandoned_calls() -> list[AbandonedCall]:
    """List the process's abandoned calls, oldest first.

    Each has a ``name``, an ``age``, a ``reason`` and a live ``stack``.
    """
    return describe_abandoned(lambda call: True)


async def wait_abandoned_done() -> None:
    """Wait until no abandoned call is left in the process, hooks included.

    A stuck call may never end, so put a timeout around this.
    """
    await wait_abandoned(lambda call: True)
