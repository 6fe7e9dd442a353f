"""A fair lock that serves any Trio runs, and that a worker thread can give back."""

from __future__ import annotations

from collections import OrderedDict

from trio.lowlevel import checkpoint_if_cancelled

from ..._cancel._latch import Latch
from .._calls._registry import lock


class Turns:
    def __init__(self) -> None:
        self._queue: OrderedDict[Latch[bool], None] = OrderedDict()

    def busy(self) -> bool:
        return bool(self._queue)

    async def take(self) -> Latch[bool]:
        """Wait for a turn, and return its ticket. It does not yield if it is free."""
        ticket: Latch[bool] = Latch()
        with lock:
            free = not self._queue
            self._queue[ticket] = None
        try:
            if not free:
                await ticket.wait()
            await checkpoint_if_cancelled()
        except BaseException:
            self.give_back(ticket)
            raise
        return ticket

    def give_back(self, ticket: Latch[bool]) -> None:
        with lock:
            del self._queue[ticket]
            first = next(iter(self._queue), None)
        if first is not None:
            first.set(True)
