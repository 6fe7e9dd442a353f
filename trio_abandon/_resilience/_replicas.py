"""`Replicas`: which target each attempt of a hedged call goes to.

The hedger says when an attempt starts, and the `_Roster` says where. A `_ReplicaCall`
joins the two for one call, and tells the roster how each attempt went.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, final

import trio
from trio.lowlevel import enable_ki_protection

from .._cancel._token import CancelToken
from .._scope._joiners import Accept, Tolerate
from .._scope.shortcuts._functions import race_rules
from .._util._checks import check_callable, check_count, check_number, check_type
from .._util._clock import Moment
from .._util._errors import safe_repr
from ._hedge import NoMoreAttempts
from ._hedger import HedgedCall, Hedger
from ._hedger_state import lock
from ._stream import Source, StreamBlock

T = TypeVar("T")
TargetT = TypeVar("TargetT")
TargetT_co = TypeVar("TargetT_co", covariant=True)

# A target sits out after this many strikes, with no answer between them.
_STRIKES = 3

# A few bad requests can make every healthy target sit out. The good requests that
# follow should go to one of those, so a target with this many strikes comes after them.
_SURELY_DOWN = 2 * _STRIKES

# The first time is short, because the others carry its load meanwhile, and a busy
# fleet cannot do that for long. It doubles with each trial.
_LEAST_SECONDS_OUT = 0.1
_MOST_SECONDS_OUT = 30.0

# A hedge to a target that is about as busy as the first waits this many delays. If the
# call is late because of queues, it would join another and make them all longer. But
# they may all be busy with no queue, and then a stalled call still needs its hedge.
_DELAYS_IF_AS_BUSY = 4

# A call that has no delay yet looks for one after this many seconds, and then again.
_FIRST_LOOK = 1.0

# A caller who slept for exactly a pause must find it over, however the floats round.
_ROUNDING = 1e-8


@dataclass(frozen=True)
class ReplicaStatistics(Generic[TargetT_co]):
    """One target's row in `Replicas.statistics`."""

    #: The object that was given in ``targets``.
    target: TargetT_co
    #: False while it is paused, and from when it sits out until it has answered again.
    healthy: bool
    #: Its attempts that have not ended. A stream counts until its block exits.
    running: int
    #: The attempts that it was given.
    attempts: int
    #: Those that failed, lost to a hedge, or were overdue when their caller gave up.
    failures: int
    #: The seconds for which it still sits out, or 0.
    sits_out_for: float


@final
class Replicas(Generic[TargetT]):
    """Sends each call to a healthy, idle target, and its hedge to another.

    ::

        replicas = Replicas([east, west, south])
        row = await replicas.run(lambda client: client.get(key))

    A target that fails or loses to a hedge three times in a row sits out, for a time
    that doubles up to 30 seconds. One call then tries it, and goes on to a healthy
    target if it is still down. If all sit out, all are used.

    Moving a call from a failing target to a healthy one needs no budget, and goes on
    during `Hedger.pause`. Other extra attempts are limited by the hedger. Like a
    hedger, this may serve several Trio runs, on any threads.

    A call that is cancelled starts no more attempts. It cancels those that are running
    and waits for them, and their targets then stop counting as busy. An attempt that
    had run for longer than the hedger's delay counts as a failure of its target, so
    that a silent target comes to sit out. Such attempts count once if they ran side by
    side, so cancelling a batch is one failure at most for each target.

    Args:
        targets: Any objects, such as clients, URLs or functions. At least one.
        hedger: Decides when an extra attempt starts. By default, a new ``Hedger()``.
        max_attempts: The most attempts for one call. Each goes to a different target.
        in_order: Prefer the first healthy target to the least busy one, as for a
            primary and its fallbacks.
    """

    def __init__(
        self,
        targets: Iterable[TargetT],
        *,
        hedger: Hedger | None = None,
        max_attempts: int = 2,
        in_order: bool = False,
    ) -> None:
        if hedger is not None:
            check_type("hedger", hedger, Hedger)
        check_count("max_attempts", max_attempts)
        check_type("in_order", in_order, bool)
        self._hedger = Hedger() if hedger is None else hedger
        self._max_attempts = max_attempts
        self._roster = _Roster(in_order)
        self.targets = targets

    def __repr__(self) -> str:
        return f"<Replicas at {id(self):#x}, {len(self.targets)} targets>"

    @property
    def targets(self) -> tuple[TargetT, ...]:
        """The targets. Assign to it to change them, also while calls are running.

        A target that stays, as the same object or an equal one, keeps its record.
        Attempts that are running on a removed one go on.
        """
        return self._roster.targets

    @targets.setter
    def targets(self, targets: Iterable[TargetT]) -> None:
        if isinstance(targets, str | bytes) or not isinstance(targets, Iterable):
            raise TypeError(f"targets must be a collection, not {safe_repr(targets)}")
        given = tuple(targets)
        if not given:
            raise ValueError("targets must not be empty")
        self._roster.set_targets(given)

    def statistics(self) -> list[ReplicaStatistics[TargetT]]:
        """Report a row for each target, in the order of `targets`.

        The fields are ``target``, ``healthy``, ``running``, ``attempts``, ``failures``
        and ``sits_out_for``.
        """
        return self._roster.statistics()

    def pause(self, target: TargetT, seconds: float) -> None:
        """Make ``target`` sit out for ``seconds``, as its ``Retry-After`` asks.

        Its running attempts go on. It gets no extra attempt, and a first attempt only
        if all targets sit out. A shorter pause never cuts a longer one short.

        Raises:
            ValueError: It is not one of `targets`, nor a removed one that still has
                an attempt running.
        """
        check_number("seconds", seconds)
        self._roster.pause(target, seconds)

    @enable_ki_protection
    async def run(
        self,
        async_fn: Callable[[TargetT], Awaitable[T]],
        *,
        accept: Callable[[T], object] | None = None,
        tolerate: Tolerate = Exception,
        timeout: float | None = None,
        token: CancelToken | None = None,
        discard: Callable[[T], object] | None = None,
    ) -> T:
        """Call ``async_fn(target)`` for each attempt, and return the first success.

        The options and errors are those of `Hedger.run`. An error in ``tolerate``, or
        a value that ``accept`` refuses, counts against the target. Any other error
        is taken for the caller's own, and fails the call.

        If this is cancelled, its attempts are cancelled and waited for.
        """
        check_callable("async_fn", async_fn)
        return await self._run(
            async_fn,
            accept=accept,
            tolerate=tolerate,
            timeout=timeout,
            token=token,
            discard=discard,
        )

    @enable_ki_protection
    async def _run(
        self,
        async_fn: Callable[[TargetT], Awaitable[T]],
        *,
        hedge: bool = True,
        accept: Accept | None = None,
        tolerate: Tolerate = Exception,
        **options: Any,
    ) -> T:
        """Without ``hedge``, only a failure starts another attempt, as for a POST."""
        async_fns = self._one_for_each_attempt(async_fn)
        accept, tolerate = race_rules(async_fns, accept, tolerate)
        call = _ReplicaCall(self._hedger, self._roster, accept, tolerate, hedge=hedge)
        try:
            winner: T = await call.race(*async_fns, **options)
        finally:
            call.release()
        return winner

    def stream(
        self,
        open_fn: Callable[[TargetT], Source[T]],
        *,
        ready: Callable[[T], object] | None = None,
        tolerate: Tolerate = Exception,
        timeout: float | None = None,
        token: CancelToken | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[T], None]:
        """Like `run`, but race the streams ``open_fn(target)`` for their first item.

        ::

            async with replicas.stream(lambda provider: provider(request)) as texts:
                async for text in texts:
                    print(text, end="")

        The options, errors and cancellation are those of `Hedger.stream`. The winner's
        target counts as busy until the block exits. Only what happens up to the win
        counts for or against a target.
        """
        check_callable("open_fn", open_fn)
        new_call = partial(_ReplicaCall, self._hedger, self._roster)
        open_fns = self._one_for_each_attempt(open_fn)
        return StreamBlock(
            "Replicas.stream", new_call, open_fns, ready, tolerate, timeout, token
        )

    def _one_for_each_attempt(self, fn: T) -> tuple[T, ...]:
        return (fn,) * min(self._max_attempts, len(self.targets))


class _ReplicaCall(HedgedCall):
    """A hedged call that leases a target for each attempt.

    The call is *stranded* when it has no attempt running on a healthy target: they
    have all failed, or their targets are known to be in trouble. Its next attempt is
    then a rescue and not a gamble, so it is free of the budget.
    """

    # A call that the budget has refused gets its hedge for nothing once its target
    # sits out. Nothing wakes it then, so it has to ask more often.
    patience = 0.25

    def __init__(
        self,
        hedger: Hedger,
        roster: _Roster,
        accept: Accept | None,
        tolerate: Tolerate,
        *,
        hedge: bool = True,
    ) -> None:
        super().__init__(hedger, accept, tolerate)
        self._roster = roster
        self._may_hedge = hedge
        self._overdue_after = math.inf  # stands in for the delay, without ``hedge``
        self._delay_if_as_busy = min(
            _DELAYS_IF_AS_BUSY * self.delay, self.state.max_delay
        )
        self._leases: list[_Lease] = []  # by the attempt's index
        self._undecided: dict[int, _Lease] = {}  # those that may still win
        self._winner: _Lease | None = None

    def bind(self, index: int, async_fn: Callable[..., object]) -> Callable[[], object]:
        if index == 0:
            self._add(self._roster.lease_first(can_move=self._may_hedge))
            if not self._may_hedge:
                # The hedger times only calls that may be hedged, so its delay cannot
                # say when this one is overdue.
                self.delay = math.inf
                self._overdue_after = _half_of_the_time_left()
            elif self.delay == math.inf and self.state.learns_delay:
                # With no delay learned yet, a silent target would cost the call.
                # Leave another target half of the time that the caller has.
                self.delay = max(_half_of_the_time_left(), self.state.min_delay)
                self._delay_if_as_busy = self.delay
        return partial(async_fn, self._leases[index].target)

    def _add(self, lease: _Lease) -> None:
        self._undecided[len(self._leases)] = lease
        self._leases.append(lease)

    def first_wait(self) -> float:
        if self.delay == math.inf and self._may_hedge and self.state.learns_delay:
            return _FIRST_LOOK
        return self.delay

    def _has_delay(self) -> bool:
        """Take up a delay that was learned since the call began, once it is overdue.

        Without this, the first calls to a silent target would wait for ever. But the
        first samples of a batch are its quickest, so the call must be well past it.
        """
        if self.delay == math.inf:
            learned = self.state.delay()
            if self.age() >= _DELAYS_IF_AS_BUSY * learned:
                self.delay = self._delay_if_as_busy = learned
        return self.delay < math.inf

    def paused_for(self) -> float:
        return 0  # a free attempt may become possible in the middle of a pause

    def is_timed(self) -> bool:
        if not self._may_hedge:
            return False
        # A delay that was learned from a quick fallback, during an outage, would make
        # the primary lose every trial afterwards.
        if self._roster.in_order:
            return self._leases[0].replica.position == 0
        return True

    def claim_extra(self, *, free: bool = False) -> bool:
        if self._undecided and not self._has_delay():
            return False
        roster = self._roster
        with lock:
            roster.read_clock()
            stranded = not any(
                roster.is_healthy(lease.replica) for lease in self._undecided.values()
            )
            tried = [lease.replica for lease in self._leases]
            replica = roster.find_other(tried, last_resort=stranded)
            if replica is None:
                return False
            if not stranded and self._is_too_soon_for(replica):
                return False
            # Free attempts cannot snowball. If the targets that they go to fail as
            # well, those soon sit out, and attempts on them need the budget.
            free = stranded and not roster.sits_out(replica)
            if not super().claim_extra(free=free):
                return False
            self._add(roster.lease(replica))
            return True

    def _is_too_soon_for(self, replica: _Replica) -> bool:
        """Whether a hedge to ``replica`` should wait: see `_DELAYS_IF_AS_BUSY`."""
        if self._roster.in_order or self._delay_if_as_busy == self.delay:
            return False
        busiest = max(lease.replica.running for lease in self._undecided.values())
        is_as_busy = 2 * replica.running >= busiest
        return is_as_busy and self.age() < self._delay_if_as_busy

    def ended(self, index: int, error: Exception | None) -> None:
        super().ended(index, error)
        lease = self._undecided.pop(index, None)
        if lease is None:
            return  # it ended just after the winner
        if error is None:
            lease.answered()
            self._winner = lease
            for other_index, loser in self._undecided.items():
                if other_index < index:  # a hedge that loses has done nothing wrong
                    loser.failed()
            self._undecided.clear()
        else:
            blameless = isinstance(error, NoMoreAttempts) and not error.blames_target
            if self._tolerates(error) and not blameless:
                lease.failed()
            lease.release()

    def close(self) -> None:
        super().close()
        # If any are undecided, the caller gave up. Without this, a silent target would
        # sit out only by losing to a hedge, which may not be sent, or be silent too.
        # But a deadline that a batch shares cuts all its calls short, however well the
        # target is. So of the attempts that ran side by side, only one counts.
        overdue_after = min(self.delay, self._overdue_after)
        for lease in self._undecided.values():
            if lease.age() > overdue_after and not lease.saw_a_failure():
                lease.failed()
        for lease in self._leases:
            if lease is not self._winner:
                lease.release()

    def release(self) -> None:
        if self._winner is not None:
            self._winner.release()


def _half_of_the_time_left() -> float:
    return (trio.current_effective_deadline() - trio.current_time()) / 2


class _Lease:
    """One attempt's hold on a target, which counts as busy until `release`."""

    def __init__(self, roster: _Roster, replica: _Replica) -> None:
        self.replica = replica
        self.target: Any = replica.target
        self._roster = roster
        self._since = roster.now
        self._failures_before = replica.failures
        self._released = False

    def saw_a_failure(self) -> bool:
        """Whether the target has failed another attempt since this one began."""
        return self.replica.failures > self._failures_before

    def age(self) -> float:
        with lock:
            return self._roster.read_clock() - self._since

    def answered(self) -> None:
        self._roster.count_answer(self.replica)

    def failed(self) -> None:
        self._roster.count_strike(self.replica, self.age())

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._roster.release(self.replica)


class _Replica:
    """The record of one target."""

    def __init__(self, target: object, turn: int) -> None:
        self.target = target
        self.position: int | None = None  # in `targets`, unless it was removed
        self.turn = turn  # when it was last picked, so that equals take turns
        self.running = self.attempts = self.failures = self.strikes = 0
        self.seconds_out = 0.0  # how long it last sat out; 0 once it has answered
        self.out_until = self.paused_until = -math.inf
        self.places: list[tuple[_Ranking, _Entry]] = []

    @property
    def back_at(self) -> float:
        return max(self.out_until, self.paused_until) - _ROUNDING


class _Entry(NamedTuple):
    """A replica's place in a ranking. The lowest comes first."""

    score: float
    tiebreak: int  # unique in its ranking, so two replicas are never compared
    replica: _Replica


_Ranking: TypeAlias = list[_Entry]


class _Roster:
    """The targets, ranked so that a pick looks only at the first few.

    Each is in one of three sorted lists, best first::

                  three strikes           time is up
        healthy ----------------> out <---------------> due
           ^                       |  a trial, a strike  |
           +------- an answer -----+---------------------+

    A trial puts its target out again as it begins, for twice as long. So only one call
    tries it, and a trial that is cancelled or never ends leaves nothing to undo.

    A method that does not take `lock` needs its caller to hold it.
    """

    def __init__(self, in_order: bool) -> None:
        self.in_order = in_order
        self.targets: tuple[Any, ...] = ()
        self.now = 0.0
        self._moment = Moment()
        self._turns = itertools.count()
        self._replicas: list[_Replica] = []
        self._leaving: dict[_Replica, None] = {}  # removed, with attempts running
        self._healthy: _Ranking = []
        self._due: _Ranking = []
        self._out: _Ranking = []
        self._returns: _Ranking = []  # those that are out, by when their time is up

    def read_clock(self) -> float:
        """Advance `now`, and bring back the targets whose time is up."""
        # The roster keeps its own time, since each Trio run's clock has its own offset.
        moment = Moment()
        self.now += moment.since(self._moment)
        self._moment = moment
        while self._returns and self._returns[0].score <= self.now:
            self._rank(self._returns[0].replica)
        return self.now

    def sits_out(self, replica: _Replica) -> bool:
        return replica.back_at > self.now

    def is_healthy(self, replica: _Replica) -> bool:
        return not replica.seconds_out and not self.sits_out(replica)

    def _rank(self, replica: _Replica) -> None:
        """Move ``replica`` to where it now belongs."""
        for ranking, entry in replica.places:
            del ranking[bisect_left(ranking, entry)]
        entry = _Entry(replica.running, replica.turn, replica)
        if replica.position is None:
            replica.places = []
        elif self.sits_out(replica):
            # These take turns even with ``in_order``, so that when all sit out, the
            # first to recover is found at once.
            if replica.strikes >= _SURELY_DOWN:
                entry = _Entry(math.inf, replica.turn, replica)
            comeback = _Entry(replica.back_at, replica.turn, replica)
            replica.places = [(self._out, entry), (self._returns, comeback)]
        else:
            if self.in_order:
                entry = _Entry(0, replica.position, replica)
            ranking = self._due if replica.seconds_out else self._healthy
            replica.places = [(ranking, entry)]
        for ranking, entry in replica.places:
            insort(ranking, entry)

    def lease_first(self, *, can_move: bool) -> _Lease:
        """Pick for a first attempt. A call that ``can_move`` may be hedged later."""
        with lock:
            self.read_clock()
            if self._due and self._is_time_for_a_trial(can_move):
                replica = self._due[0].replica
                self._sit_out(replica, 2 * replica.seconds_out)
                return self.lease(replica)
            if self._healthy:
                return self.lease(self._healthy[0].replica)
            return self.lease(self._out[0].replica)

    def _is_time_for_a_trial(self, can_move: bool) -> bool:
        if not self._healthy:
            return True
        if self.in_order and self._healthy[0] < self._due[0]:
            return False  # a fallback is not tried while a better target is well
        # A call that cannot move is lost if the target is still down, so it leaves the
        # trial to others. But there may be no others, so it does not for ever.
        if can_move:
            return True
        replica = self._due[0].replica
        return self.now >= replica.out_until + replica.seconds_out

    def find_other(
        self, tried: list[_Replica], *, last_resort: bool
    ) -> _Replica | None:
        """The best target for an extra attempt. Only a ``last_resort`` may be out."""
        candidates = itertools.chain(self._healthy, self._due)
        if last_resort:
            candidates = itertools.chain(candidates, self._out)
        for _, _, replica in candidates:
            if replica not in tried and replica.paused_until - _ROUNDING <= self.now:
                return replica
        return None

    def lease(self, replica: _Replica) -> _Lease:
        replica.running += 1
        replica.attempts += 1
        replica.turn = next(self._turns)
        self._rank(replica)
        return _Lease(self, replica)

    def release(self, replica: _Replica) -> None:
        with lock:
            replica.running -= 1
            self._rank(replica)
            if not replica.running:
                self._leaving.pop(replica, None)

    def count_answer(self, replica: _Replica) -> None:
        with lock:
            replica.strikes = 0
            if replica.seconds_out:
                replica.seconds_out = 0
                replica.out_until = -math.inf
                self._rank(replica)

    def count_strike(self, replica: _Replica, attempt_seconds: float) -> None:
        with lock:
            replica.failures += 1
            replica.strikes += 1
            # A target that dies fails all its running attempts. That is one event, so
            # those that end while it is out already add nothing to its time.
            if replica.strikes >= _STRIKES and replica.out_until <= self.now:
                # It stays away for at least as long as it has just held a call up.
                self._sit_out(replica, max(2 * replica.seconds_out, attempt_seconds))

    def _sit_out(self, replica: _Replica, seconds: float) -> None:
        replica.seconds_out = min(max(seconds, _LEAST_SECONDS_OUT), _MOST_SECONDS_OUT)
        replica.out_until = self.now + replica.seconds_out
        self._rank(replica)

    @enable_ki_protection
    def pause(self, target: object, seconds: float) -> None:
        with lock:
            known = [*self._replicas, *self._leaving]
            found = [each for each in known if each.target is target]
            if not found:
                found = [each for each in known if each.target == target]
            if not found:
                raise ValueError(f"{safe_repr(target)} is not one of the targets")
            until = self.read_clock() + seconds
            for replica in found:
                replica.paused_until = max(replica.paused_until, until)
                self._rank(replica)

    @enable_ki_protection
    def set_targets(self, targets: tuple[object, ...]) -> None:
        with lock:
            known = [*self._replicas, *self._leaving]
            # A target's `==` may raise, so nothing changes until all are matched.
            matches = _match(targets, known)
            for replica in known:
                replica.position = None
                self._rank(replica)
            self.targets = targets
            self._replicas = []
            for target, match in zip(targets, matches, strict=True):
                replica = match or _Replica(target, next(self._turns))
                replica.target = target
                replica.position = len(self._replicas)
                self._replicas.append(replica)
                self._rank(replica)
            self._leaving = {
                each: None for each in known if each.position is None and each.running
            }

    @enable_ki_protection
    def statistics(self) -> list[ReplicaStatistics[Any]]:
        with lock:
            now = self.read_clock()
            return [
                ReplicaStatistics(
                    target=replica.target,
                    healthy=self.is_healthy(replica),
                    running=replica.running,
                    attempts=replica.attempts,
                    failures=replica.failures,
                    sits_out_for=max(replica.back_at - now, 0),
                )
                for replica in self._replicas
            ]


def _match(targets: tuple[object, ...], known: list[_Replica]) -> list[_Replica | None]:
    """Find each target's record: that of the same object, or else of an equal one.

    Targets need not be hashable. Each record is used once.
    """
    by_id = {id(replica.target): replica for replica in known}
    matches = [by_id.pop(id(target), None) for target in targets]
    taken = set(matches)
    left = [replica for replica in known if replica not in taken]
    for position, target in enumerate(targets):
        if matches[position] is None:
            equal = next((each for each in left if each.target == target), None)
            if equal is not None:
                left.remove(equal)
                matches[position] = equal
    return matches
