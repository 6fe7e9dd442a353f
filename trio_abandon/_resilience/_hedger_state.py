"""`HedgerState`: all that the calls of one `Hedger` share."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from .._util._fork import reset_in_child
from ._budget import Budget
from ._estimate import DelayEstimate
from ._pause import Pause

# A delay that spends the whole budget on average runs dry just as a straggler comes.
_AIM = 0.8

# Samples arrive in finish order, so a batch larger than the window would leave only
# its slowest calls there. For each this many running calls, fewer are timed.
_CALLS_PER_SAMPLE = 250

# Trio runs on several threads may share a hedger. One lock serves all hedgers, so that
# a fork can wait for it. It is reentrant because a signal handler may call `pause`.
lock = threading.RLock()


@dataclass(frozen=True)
class HedgerStatistics:
    """What a `Hedger` has done so far."""

    #: Calls that started their first attempt.
    calls: int
    #: Those that have not ended.
    running: int
    #: Extra attempts started because the delay passed.
    hedges: int
    #: Extra attempts started because one failed.
    failovers: int
    #: Calls in which an extra attempt was the first to succeed.
    wins: int
    #: Calls that the budget or a pause refused an extra attempt at least once.
    denied: int
    #: The delay that the next call will use.
    delay: float


class HedgerState:
    """Any thread may use it, under Ctrl-C protection."""

    def __init__(
        self, budget: float, burst: float, min_delay: float, max_delay: float
    ) -> None:
        reset_in_child(_keep_all, lock)
        self._budget = Budget(budget, burst)
        self._estimate = DelayEstimate(_AIM * budget)
        self.min_delay = min_delay
        self._max_delay = max_delay
        self.learns_delay = min_delay < max_delay
        self._pause = Pause.lasting(0)
        self._calls = self._hedges = self._failovers = self._wins = self._denied = 0

    def delay(self) -> float:
        return min(max(self._estimate.seconds, self.min_delay), self._max_delay)

    def statistics(self) -> HedgerStatistics:
        with lock:
            return HedgerStatistics(
                self._calls,
                self._budget.running,
                self._hedges,
                self._failovers,
                self._wins,
                self._denied,
                self.delay(),
            )

    def pause(self, seconds: float) -> None:
        with lock:
            if seconds > self._pause.remaining():
                self._pause = Pause.lasting(seconds)

    def paused_for(self) -> float:
        return self._pause.remaining()

    def begin_call(self) -> bool:
        """Count a call, and say whether to time it."""
        with lock:
            self._calls += 1
            self._budget.begin_call()
            return self._calls % (1 + self._budget.running // _CALLS_PER_SAMPLE) == 0

    def claim_extra(self, denied_before: bool, free: bool) -> bool:
        with lock:
            if not self.paused_for() and (free or self._budget.try_spend()):
                return True
            self._denied += not denied_before
            return False

    def count_extra(self, is_failover: bool) -> None:
        with lock:
            self._failovers += is_failover
            self._hedges += not is_failover

    def count_success(self, index: int, first_attempt_ran: float | None) -> None:
        with lock:
            self._wins += index > 0
            if first_attempt_ran is not None:
                self._estimate.add(first_attempt_ran, answered=index == 0)

    def end_call(self, delay: float, hedged: bool, succeeded: bool) -> None:
        with lock:
            self._budget.end_call()
            self._estimate.end_call(delay, hedged=hedged, succeeded=succeeded)


def _keep_all() -> None:
    """A forked child calls the same dependency, so what was learned of it holds."""
