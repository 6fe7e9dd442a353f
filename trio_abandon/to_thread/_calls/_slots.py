"""Who holds a limiter's slots, who waits for one, and who gets the next.

A worker that waits for a call of its own would deadlock a full limiter: the call needs
a slot, and every slot's holder may be waiting likewise. So a worker *lends* its slot to
one call that it is waiting for, directly or through other workers. Only a worker that
waits does so, which keeps the number of calls at work within the limit.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ..._util._weak import WeakTable

#: Guards every limiter's slots, the registry, and each call's state. It is never held
#: around user code. It is reentrant because a finalizer can run at any allocation.
lock = threading.RLock()


class TooManyAbandoned(RuntimeError):
    """A call was refused, because its limiter has ``max_abandoned`` stuck calls."""

    __module__ = "trio_abandon.to_thread"


#: Tells a waiting call's owner that it has a slot (None), or why it is refused.
OnTurn: TypeAlias = Callable[[TooManyAbandoned | None], object]


class LimitedCall(Protocol):
    """A call, as far as its limiter knows it."""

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

#: For each worker that is waiting, the calls that it waits for, by the wait's key.
_awaited: dict[LimitedCall, OrderedDict[object, LimitedCall]] = {}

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
        _every_limiter.add(id(self), self)

    def in_use(self) -> int:
        return len(self.holders) - len(self._lender_of)

    def request(self, call: LimitedCall, on_turn: OnTurn) -> bool:
        """Give `call` a slot and return true, or queue it for `serve`, or refuse it."""
        if len(self.abandoned) >= self.max_abandoned:
            raise self._refuse(self._describe_stuck())
        if self.queue or len(self.holders) - len(self._lender_of) >= self.max_running:
            self.queue[call] = on_turn
            return False
        self.holders.add(call)
        return True

    def release(self, call: LimitedCall) -> None:
        """Take back `call`'s slot, if it has one. Follow this with `serve`."""
        self.holders.discard(call)
        if self._lender_of:
            if (borrower := self._borrower_of.pop(call, None)) is not None:
                del self._lender_of[borrower]
            if (lender := self._lender_of.pop(call, None)) is not None:
                del self._borrower_of[lender]

    def serve(self) -> None:
        """Admit or refuse the waiting calls whose turn has come."""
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
                    _, on_turn = self.queue.popitem(last=False)
                elif (call := self._choose_next()) is not None:
                    on_turn = self.queue.pop(call)
                    self.holders.add(call)
                    call.admit()
                else:
                    break
            try:
                on_turn(refusal)
            except BaseException as exc:
                # `sys.exit()` in a future's done-callback must not strand the others.
                interrupt = exc if interrupt is None else interrupt
        if interrupt is not None:
            raise interrupt

    def _choose_next(self) -> LimitedCall | None:
        if self.in_use() < self.max_running:
            return next(iter(self.queue))
        for lender in list(_awaited):
            if lender in self.holders and lender not in self._borrower_of:
                for call in _queued_behind(lender):
                    if call.slots is self:
                        self._borrower_of[lender], self._lender_of[call] = call, lender
                        return call
        return None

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


def begin_wait(worker: LimitedCall, key: object, call: LimitedCall) -> None:
    """Note that `worker`'s thread waits for `call`, and lend a slot if that helps."""
    with lock:
        _awaited.setdefault(worker, OrderedDict())[key] = call
        limiters = {each.slots for each in (call, *_queued_behind(call))}
    for slots in limiters:
        if slots is not None:
            slots.serve()


def end_wait(worker: LimitedCall, key: object) -> None:
    with lock:
        if (calls := _awaited.get(worker)) is not None:
            calls.pop(key, None)
            if not calls:
                del _awaited[worker]


def _queued_behind(worker: LimitedCall) -> Iterator[LimitedCall]:
    """The queued calls that `worker` waits for, directly or through other workers."""
    todo, seen = [worker], {worker}
    while todo:
        calls = _awaited.get(todo.pop(), OrderedDict())
        for _ in range(len(calls)):
            key, call = next(iter(calls.items()))
            slots = call.slots
            if slots is not None and call in slots.queue:
                yield call
            elif slots is not None and call not in slots.holders:
                del calls[key]  # it has ended: one wait for many would be quadratic
                continue
            elif call in _awaited and call not in seen:
                seen.add(call)
                todo.append(call)
            calls.move_to_end(key)


def forget_parent() -> None:
    """In a forked child, whose parent's threads hold no slot and count for nothing."""
    _awaited.clear()
    process_totals.clear()
    for slots in _every_limiter.values():
        slots.totals.clear()
        for call in list(slots.holders):
            slots.release(call)
