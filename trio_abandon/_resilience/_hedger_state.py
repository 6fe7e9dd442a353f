"""What the calls of one `Hedger` share: when to hedge, and whether it is affordable.

`DelayEstimate` says when a call is late. Three accounts then say whether it may have an
extra attempt, and each guards against its own kind of harm:

- `_AttemptBudget` counts attempts, so that an outage cannot double the load.
- `_TimeBudget` counts their seconds, since the late calls are often the heavy ones.
- `_WinRecord` notices hedges that do no good, as when every server has a queue.

`HedgerState` holds them all behind one lock.
"""

from __future__ import annotations

import math
import threading
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass

from .._util._clock import Moment
from .._util._fork import reset_in_child
from ._rate_limiter import RateLimiter

# Trio runs on several threads may share a hedger. One lock serves all hedgers, so that
# a fork can wait for it. It is reentrant because a signal handler may call `pause`.
lock = threading.RLock()

# A delay that spends the whole budget on average runs dry just as a straggler comes.
_AIM = 0.8

# Samples arrive in finish order, so a batch larger than the window would leave only
# its slowest calls there. For each this many running calls, fewer are timed.
_CALLS_PER_SAMPLE = 250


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
    #: Calls that were refused an extra attempt at least once.
    denied: int
    #: The delay that the next call will use.
    delay: float


@dataclass(slots=True)
class CallRecord:
    """What one call has done, for the books. Only that call's tasks use it."""

    #: The delay that it used.
    delay: float
    #: How long it ran, until it had a winner or else until it ended.
    seconds: float = 0
    succeeded: bool = False
    #: It started an extra attempt because the delay passed.
    hedged: bool = False
    #: It was refused an extra attempt, for any reason.
    denied: bool = False
    #: It was late, and the accounts refused it a hedge.
    over_budget: bool = False
    #: The record of wins held its hedge back.
    held_back: bool = False
    #: When it last asked for a hedge, it was far later than any recent answer.
    stuck: bool = False
    #: The attempts that the budget paid for and that ran beside another: how many, for
    #: how long in all, and whether one of them won.
    duplicates: int = 0
    duplicate_seconds: float = 0
    duplicate_won: bool = False


class HedgerState:
    """The books of one hedger. Any thread may use it, under Ctrl-C protection.

    A call reports to it in this order: `begin_call`, then `claim_extra` and
    `count_extra` for each extra attempt, `count_success` if it has a winner, and
    always `end_call`.
    """

    def __init__(
        self,
        budget: float,
        burst: float,
        min_delay: float,
        max_delay: float,
        limiter: RateLimiter | None,
    ) -> None:
        reset_in_child(_keep_all, lock)
        self.min_delay = min_delay
        self.max_delay = max_delay
        self.learns_delay = min_delay < max_delay
        self._estimate = DelayEstimate(_AIM * budget)
        self._attempts = _AttemptBudget(budget, burst)
        self._time = _TimeBudget(budget, burst)
        self._win_record = _WinRecord(budget)
        self._limiter = limiter
        self._pause = (Moment(), 0.0)  # when it began, and its seconds
        self._calls = self._running = 0
        self._hedges = self._failovers = self._wins = self._denied = 0

    def delay(self) -> float:
        return min(max(self._estimate.seconds, self.min_delay), self.max_delay)

    def statistics(self) -> HedgerStatistics:
        with lock:
            return HedgerStatistics(
                self._calls,
                self._running,
                self._hedges,
                self._failovers,
                self._wins,
                self._denied,
                self.delay(),
            )

    def pause(self, seconds: float) -> None:
        with lock:
            if seconds > self.paused_for():
                self._pause = (Moment(), seconds)

    def paused_for(self) -> float:
        start, seconds = self._pause
        return max(seconds - start.age(), 0)

    def begin_call(self) -> bool:
        """Count a call, and say whether to time it."""
        with lock:
            self._calls += 1
            self._running += 1
            self._attempts.earn()
            one_in = 1 + self._running // _CALLS_PER_SAMPLE
            return self._calls % one_in == 0

    def claim_extra(self, call: CallRecord, *, duplicate: bool, free: bool) -> bool:
        """Pay for an extra attempt, or take nothing and return False.

        A ``duplicate`` would run beside another attempt of the call. One that is
        ``free`` moves a call off a failing replica. It needs no budget, and ignores a
        pause, which that very replica may have asked for. It does need the limiter.
        """
        with lock:
            if not free and self.paused_for() > 0:
                return self._deny(call)
            if not free and not self._can_afford(call, duplicate):
                if duplicate:
                    call.over_budget = True
                return self._deny(call)
            # The limiter comes last, since asking it takes the token.
            if self._limiter is not None and not self._limiter._try_acquire():
                return self._deny(call)
            if not free:
                self._attempts.spend()
                if duplicate:
                    self._win_record.note_hedge(self._calls)
            return True

    def _can_afford(self, call: CallRecord, duplicate: bool) -> bool:
        if not self._attempts.has_credit():
            return False
        if not duplicate:
            return True  # it takes a failed attempt's place, and doubles no work
        if not self._time.has_credit(max(self._estimate.seconds, call.delay)):
            return False
        # Whatever the record says, a call that is far later than any answer has been
        # is likely to be stuck, and may have no other way out.
        call.stuck = call.seconds > 2 * self._estimate.slowest_answer()
        if call.stuck or self._win_record.allows_hedge(self._calls):
            return True
        call.held_back = True
        return False

    def _deny(self, call: CallRecord) -> bool:
        if not call.denied:
            call.denied = True
            self._denied += 1
        return False

    def count_extra(self, is_failover: bool) -> None:
        with lock:
            if is_failover:
                self._failovers += 1
            else:
                self._hedges += 1

    def count_success(self, index: int, first_attempt_ran: float | None) -> None:
        """Attempt ``index`` won. The seconds are ``None`` if they are no sample."""
        with lock:
            if index > 0:
                self._wins += 1
            if first_attempt_ran is not None:
                self._estimate.add(first_attempt_ran, answered=index == 0)

    def end_call(self, call: CallRecord) -> None:
        with lock:
            self._running -= 1
            self._attempts.cap_savings(self._running)
            self._time.settle(call.seconds, call.duplicate_seconds)
            if call.duplicate_won and call.held_back and call.stuck:
                self._win_record.note_stall()
            elif call.duplicate_won:
                self._win_record.add(_WIN)
            elif call.duplicates:
                self._win_record.add(_LOSS)
            elif call.over_budget and self.learns_delay:
                self._win_record.add(_REFUSAL)
            self._estimate.end_call(
                call.delay, hedged=call.hedged, succeeded=call.succeeded
            )


def _keep_all() -> None:
    """A forked child calls the same dependency, so what was learned of it holds."""


class _AttemptBudget:
    """Each call earns a share of an extra attempt. It needs no clock."""

    def __init__(self, per_call: float, burst: float) -> None:
        self._per_call = per_call
        self._most_saved = max(burst, 1)  # below 1, no attempt could be saved up for
        self._credit = burst

    def earn(self) -> None:
        self._credit += self._per_call

    def cap_savings(self, running: int) -> None:
        # Or a long quiet spell would pay for doubling the load in an outage. What the
        # running calls earned is exempt, or a big batch would get only the burst.
        self._credit = min(self._credit, self._most_saved + self._per_call * running)

    def has_credit(self) -> bool:
        return self._credit >= 1

    def spend(self) -> None:
        self._credit -= 1


# Over this many calls, a debt of time fades to about a third. Without that, ten hedges
# that each hung for 5 s in an outage would stop all hedging for 100,000 calls of 10 ms.
_DEBT_MEMORY = 5000


class _TimeBudget:
    """Each call earns a share of its own seconds, and its hedges spend theirs.

    What a hedge costs is known only afterwards, so this keeps a debt and limits that.
    """

    def __init__(self, share: float, burst: float) -> None:
        self._share = share
        self._burst = max(burst, 1)
        self._debt = 0.0
        self._longest = 0.0  # the most that one call has added to this debt

    def has_credit(self, usual_seconds: float) -> bool:
        # Now and then a hedge stalls just as its first attempt did, and costs as much
        # as a hundred others. That is bad luck, and the next stall still needs its
        # hedge. So the limit has room for two such, and only a run of them reaches it.
        return self._debt <= self._burst * usual_seconds + 2 * self._longest

    def settle(self, call_seconds: float, hedge_seconds: float) -> None:
        if self._debt or hedge_seconds:
            self._debt -= self._debt / _DEBT_MEMORY
            self._debt += hedge_seconds - self._share * call_seconds
            self._longest = max(self._longest, hedge_seconds)
            if self._debt <= 0:
                self._debt = self._longest = 0.0


# One win makes up for 30 losses. The bar is low because hedging is at its best where
# stalls are rare: with one in 500 calls, 19 of 20 hedges lose, and lose quickly.
_WIN, _LOSS = 30, -1

# A learned delay leaves a reserve in the budget. If that runs dry, calls are getting
# slower all round, which is how overload begins.
_REFUSAL = -5

_FIRST_SCORE, _BEST_SCORE = 40, 100

# Stalls may be too rare to keep the score up, and still be the whole tail of a request
# that waits for a hundred calls. A stuck call that its hedge rescues shows that holding
# back was wrong, so the score then gets enough to last from one such stall to the next.
_STALL_SCORE = 3000

# With no score left, hedges get this share of the budget, to see if they win again.
_TRICKLE = 0.1


class _WinRecord:
    """A score that rises when a hedge wins, and falls when a late call goes unhelped.

    In an overloaded fleet a hedge joins a queue as long as the first, and loses. If the
    server works on after the client has left, it has made every queue longer.
    """

    def __init__(self, budget: float) -> None:
        self._trickle = _TRICKLE * budget
        self._score = _FIRST_SCORE
        self._calls_at_last_hedge = 0

    def allows_hedge(self, calls: int) -> bool:
        earned = (calls - self._calls_at_last_hedge) * self._trickle
        return self._score > 0 or earned >= 1

    def note_hedge(self, calls: int) -> None:
        self._calls_at_last_hedge = calls

    def add(self, points: int) -> None:
        most = _STALL_SCORE if self._score > _BEST_SCORE else _BEST_SCORE
        self._score = min(max(self._score + points, 0), most)

    def note_stall(self) -> None:
        self._score = _STALL_SCORE


# The window holds about this many samples above the estimate. That many slow calls
# move it, and the share that it picks is steady to about a sixth.
_TAIL_SAMPLES = 40
_MIN_WINDOW, _MAX_WINDOW = 200, 10_000

# A call that takes exactly the usual time is not late, even if that is no time at
# all, as on a virtual clock.
_MARGIN = 1.01
_LEAST_SECONDS = 1e-6

# The delay is at most `_CAP` times what `_CAP_SHARE` of the answers outlasted.
_CAP = 2
_CAP_SHARE = 0.05

# A back-off must end by itself: if it stops all hedging, no call may succeed to end it.
_BACKOFF_CALLS = 20

# With fewer samples than this there is no estimate.
_MIN_SAMPLES = 20


class DelayEstimate:
    """The time that ``share`` of recent first attempts outlasted.

    An attempt that lost to a hedge counts with the time that it had run, or the
    estimate would drift low. But attempts that would never have answered lose at any
    delay. If they are more than ``share``, they would raise it until nothing is hedged,
    so the attempts that did answer set a cap.
    """

    def __init__(self, share: float) -> None:
        if share * _MAX_WINDOW <= _TAIL_SAMPLES:
            window = _MAX_WINDOW
        else:
            window = max(round(_TAIL_SAMPLES / share), _MIN_WINDOW)
        self._attempts = _Quantile(min(share, 1), window)
        self._answers = _Quantile(min(share, _CAP_SHARE), window)
        self._backoff = 0.0
        self._backoff_calls_left = 0
        self._update()

    def add(self, seconds: float, answered: bool = True) -> None:
        """A first attempt answered after ``seconds``, or lost to a hedge then."""
        self._attempts.add(seconds)
        if answered:
            self._answers.add(seconds)
        self._update()

    def end_call(self, delay: float, *, hedged: bool, succeeded: bool) -> None:
        """Wait twice as long after a call whose hedge was in vain, until one succeeds.

        A call that nothing answered gives no sample: it lasted as long as its caller
        cared to wait, which says nothing of the server.
        """
        if hedged and not succeeded:
            self._backoff = max(self._backoff, 2 * delay)
            self._backoff_calls_left = _BACKOFF_CALLS
            self._update()
        elif self._backoff:
            self._backoff_calls_left -= 1
            if succeeded or not self._backoff_calls_left:
                self._backoff = 0
                self._update()

    def slowest_answer(self) -> float:
        """The longest that a recent first attempt took to answer."""
        return self._answers.largest()

    def _update(self) -> None:
        learned = min(self._attempts.seconds, _CAP * self._answers.seconds)
        self.seconds: float = max(learned * _MARGIN, _LEAST_SECONDS, self._backoff)


class _Quantile:
    """The time that only ``share`` of the last ``window`` samples outlast.

    The window slides by samples and not by time, so any clock will do.
    """

    def __init__(self, share: float, window: int) -> None:
        self._share = share
        self._window = window
        self._by_age: deque[float] = deque()
        self._by_size: list[float] = []
        self.seconds = math.inf

    def add(self, seconds: float) -> None:
        by_size = self._by_size
        if len(by_size) == self._window:
            del by_size[bisect_left(by_size, self._by_age.popleft())]
        self._by_age.append(seconds)
        insort(by_size, seconds)
        if len(by_size) >= _MIN_SAMPLES:
            slower = int(self._share * (len(by_size) - 1))
            self.seconds = by_size[-1 - slower]

    def largest(self) -> float:
        return self._by_size[-1] if self._by_size else 0
