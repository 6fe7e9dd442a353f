"""Who holds a limiter's slots, who waits for one, and who gets the next.

A worker that waits for a call of its own would deadlock a full limiter: the call needs
a slot, and every slot's holder may be waiting likewise. There are too many ways to wait
for us to tell whether a worker does. So the rule does not ask: **a call lends its slot
to one call of its own at a time.** The borrower may lend it on, so the holders of one
slot form a chain, and the call at its end always has a way forward.

A call is another's own if it is made in that worker's context, or in any copy of it.
That is how it is recognised across `trio.from_thread.run`, in an event loop that the
worker runs, and through the workers of other limiters.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ..._util._weak import WeakTable

#: Guards every limiter's slots, the registry, and each call's state. It is never held
#: around user code. It is reentrant because a finalizer can run at any allocation.
lock = threading.RLock()


class TooManyAbandoned(RuntimeError):
    """A call was refused, because its limiter has ``max_abandoned`` stuck calls.

    The refused function has not run, so it is safe to try again later. The message
    names the oldest stuck call, and `abandoned_calls` shows where each one is.
    """

    __module__ = "trio_abandon.to_thread"


#: Tells a waiting call's owner that it has a slot (None), or why it is refused.
OnTurn: TypeAlias = Callable[[TooManyAbandoned | None], object]


class LimitedCall(Protocol):
    """Whoever asks for a slot: a `Call`, or a task that wants a turn at a file."""

    name: str
    created: float
    slots: Slots | None

    def admit(self) -> None: ...


@dataclass(slots=True)
class Totals:
    started: int = 0
    abandoned: int = 0
    refused: int = 0

    def clear(self) -> None:
        self.started = self.abandoned = self.refused = 0


process_totals = Totals()

#: The calls on whose behalf the current code runs, innermost first.
enclosing_calls: ContextVar[tuple[LimitedCall, ...]] = ContextVar(
    "trio_abandon.enclosing_calls", default=()
)

_every_limiter: WeakTable[Slots] = WeakTable()


class Slots:
    """The inside of an `AbandonLimiter`. Hold `lock`, except for `serve`."""

    def __init__(self, max_running: float, max_abandoned: float) -> None:
        self.max_running = max_running
        self.max_abandoned = max_abandoned
        self.holders: set[LimitedCall] = set()
        self.queue: OrderedDict[LimitedCall, OnTurn] = OrderedDict()
        self.abandoned: set[LimitedCall] = set()
        self.totals: Totals = Totals()
        # A lender and its borrower are both holders, of one slot.
        self._borrower_of: dict[LimitedCall, LimitedCall] = {}
        self._lender_of: dict[LimitedCall, LimitedCall] = {}
        # A nested call that has to wait is in `queue` like any other, and also in a
        # queue of each holder that encloses it. It takes whichever turn comes first.
        self._own_queues: dict[LimitedCall, OrderedDict[LimitedCall, None]] = {}
        self._possible_lenders: dict[LimitedCall, list[LimitedCall]] = {}
        _every_limiter.add(id(self), self)

    def in_use(self) -> int:
        return len(self.holders) - len(self._lender_of)

    def request(self, call: LimitedCall, on_turn: OnTurn) -> bool:
        """Give `call` a slot and return true, or queue it for `serve`, or refuse it.

        Call this in the context of whoever makes the call.
        """
        if len(self.abandoned) >= self.max_abandoned:
            raise self._refuse(self._describe_stuck())
        if not self.queue and self.in_use() < self.max_running:
            self.holders.add(call)
            return True
        lenders = [each for each in enclosing_calls.get() if each in self.holders]
        for lender in lenders:
            if lender not in self._borrower_of and lender not in self._own_queues:
                self._lend(lender, call)
                self.holders.add(call)
                return True
        self.queue[call] = on_turn
        if lenders:
            self._possible_lenders[call] = lenders
            for lender in lenders:
                self._own_queues.setdefault(lender, OrderedDict())[call] = None
        return False

    def release(self, call: LimitedCall) -> None:
        """Take back `call`'s slot, or its place in the queue. Follow with `serve`."""
        self.holders.discard(call)
        self._own_queues.pop(call, None)
        if call in self.queue:
            self._dequeue(call)
        borrower = self._borrower_of.pop(call, None)
        lender = self._lender_of.pop(call, None)
        if borrower is not None and lender is not None:
            self._lend(lender, borrower)  # close the gap in the chain
        elif borrower is not None:
            del self._lender_of[borrower]  # the slot is now the borrower's
        elif lender is not None:
            del self._borrower_of[lender]

    def serve(self) -> None:
        """Admit or refuse the waiting calls whose turn has come.

        Any thread may call this, without `lock`: a call that is admitted starts its
        thread, and one that is refused runs its future's done-callbacks.
        """
        why = None  # worked out once, since a long queue may be refused whole
        interrupt = None
        while self.queue:
            with lock:
                refusal = None
                if not self.queue:
                    break
                if len(self.abandoned) >= self.max_abandoned:
                    why = why or self._describe_stuck()
                    refusal = self._refuse(why)
                    on_turn = self._dequeue(next(iter(self.queue)))
                elif (call := self._choose_next()) is not None:
                    on_turn = self._dequeue(call)
                    self.holders.add(call)
                    call.admit()
                else:
                    break
            try:
                on_turn(refusal)
            except BaseException as exc:
                # `sys.exit()` in a future's done-callback must not strand the others.
                if interrupt is None:
                    interrupt = exc
        if interrupt is not None:
            raise interrupt

    def _choose_next(self) -> LimitedCall | None:
        if self.in_use() < self.max_running:
            return next(iter(self.queue))
        for lender, own_queue in list(self._own_queues.items()):
            if lender not in self._borrower_of:
                call = next(iter(own_queue))
                self._lend(lender, call)
                return call
        return None

    def _lend(self, lender: LimitedCall, borrower: LimitedCall) -> None:
        self._borrower_of[lender] = borrower
        self._lender_of[borrower] = lender

    def _dequeue(self, call: LimitedCall) -> OnTurn:
        for lender in self._possible_lenders.pop(call, ()):
            own_queue = self._own_queues.get(lender)
            if own_queue is not None:  # or else the lender has ended
                del own_queue[call]
                if not own_queue:
                    del self._own_queues[lender]
        return self.queue.pop(call)

    def _refuse(self, why: str) -> TooManyAbandoned:
        self.totals.refused += 1
        process_totals.refused += 1
        return TooManyAbandoned(why)

    def _describe_stuck(self) -> str:
        oldest = min(list(self.abandoned), key=lambda call: call.created)
        return (
            f"{len(self.abandoned)} abandoned calls have not ended (max_abandoned is"
            f" {self.max_abandoned}); the oldest is {oldest.name!r}, made"
            f" {time.monotonic() - oldest.created:.1f} s ago."
            " See to_thread.abandoned_calls()"
        )


def mark_context(call: LimitedCall) -> None:
    """From now on, the calls that are made in this context are `call`'s own."""
    # Leave out those that have ended. A call that submits its own successor would
    # otherwise keep all its predecessors alive.
    outer = [
        each
        for each in enclosing_calls.get()
        if each.slots is not None and each in each.slots.holders
    ]
    enclosing_calls.set((call, *outer))


def forget_parent() -> None:
    """In a forked child, whose parent's threads hold no slot and count for nothing."""
    process_totals.clear()
    for slots in _every_limiter.values():
        slots.totals.clear()
        for call in list(slots.holders):
            slots.release(call)
