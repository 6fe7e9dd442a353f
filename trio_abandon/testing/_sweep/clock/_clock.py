"""When the virtual clock may jump.

`trio.testing.MockClock` jumps as soon as every task is blocked, even if a thread or a
subprocess is about to wake one. So each time the loop is idle we ask who is still
busy, and call the jump off by making a task runnable.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterable

import trio
import trio.testing
from trio.lowlevel import current_statistics, spawn_system_task

# Real seconds between two looks. It is no round number, so that the loop's timeout
# tells our wait from the cushion of a user's `wait_all_tasks_blocked`.
_POLL = 0.00097

#: With nothing to jump to, a busy thread or peer gets this many times `thread_wait`.
LAST_CHANCE = 5

#: The name of the task that calls a jump off.
VETO = "hold the clock"


def exceeds(elapsed: float, limit: float) -> bool:
    """Compare times, with room for rounding: as floats, 3.3 + 5 - 3.3 is over 5."""
    return elapsed > limit + 1e-6


class PatientClock:
    def __init__(
        self,
        thread_wait: float,
        busy: Callable[[], Iterable[tuple[Hashable, float]]],
        mock: trio.testing.MockClock | None = None,
    ) -> None:
        self.mock = mock or trio.testing.MockClock()
        self.mock.rate = self.mock.autojump_threshold = 0
        self._thread_wait = thread_wait
        self._busy = busy
        self._first_seen: dict[Hashable, float] = {}
        self._idle_since: float | None = None

    def progressed(self) -> None:
        self._idle_since = None

    def forget_waits(self) -> None:
        """A wait is known by its frame, which keeps the scenario's objects alive."""
        self._first_seen.clear()

    def on_idle(self, timeout: float) -> bool:
        """The loop waited `timeout` and no task woke. Return whether none ever will."""
        if timeout != self.mock.autojump_threshold:
            return False
        now = time.monotonic()
        self._first_seen, before = {}, self._first_seen
        hold, patience = False, self._thread_wait
        for key, soon in self._busy():
            since = self._first_seen[key] = before.get(key, now)
            hold |= now - since < min(soon, self._thread_wait)
            if soon == math.inf:
                patience = LAST_CHANCE * self._thread_wait

        # Asked last, since a thread that was not busy may have just called in.
        statistics = current_statistics()
        if statistics.seconds_to_next_deadline == math.inf:
            self.mock.autojump_threshold = _POLL
            if self._idle_since is None or statistics.run_sync_soon_queue_size:
                self._idle_since = now
            return now - self._idle_since > patience
        if hold or statistics.run_sync_soon_queue_size:
            self.mock.autojump_threshold = _POLL
            try:
                spawn_system_task(_nothing, name=VETO)
            except RuntimeError:  # the scenario is over; only finalizers are left
                pass
        else:
            self.mock.autojump_threshold = 0
        return False


async def _nothing() -> None:
    pass
