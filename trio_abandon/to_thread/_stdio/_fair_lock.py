"""A first-come, first-served lock for tasks of any number of Trio runs.

`trio.Lock` will not do: it belongs to one run, and only its holder may release it. A
`print` that is cancelled leaves its worker thread to release this one.
"""

from __future__ import annotations

from collections import OrderedDict

from trio.lowlevel import checkpoint_if_cancelled

from ..._cancel._latch import Latch
from .._calls._slots import lock


class FairLock:
    def __init__(self) -> None:
        # The first ticket is the holder's.
        self._tickets: OrderedDict[Latch[bool], None] = OrderedDict()

    def locked(self) -> bool:
        return bool(self._tickets)

    async def acquire(self) -> Latch[bool]:
        """Return the ticket for `release`. It does not yield if the lock is free."""
        ticket: Latch[bool] = Latch()
        with lock:
            free = not self._tickets
            self._tickets[ticket] = None
        try:
            if not free:
                await ticket.wait()
            await checkpoint_if_cancelled()
        except BaseException:
            self.release(ticket)
            raise
        return ticket

    def release(self, ticket: Latch[bool]) -> None:
        """Give up the lock, or a place in its queue. Any thread may call it."""
        with lock:
            del self._tickets[ticket]
            first = next(iter(self._tickets), None)
        if first is not None:
            first.set(True)
