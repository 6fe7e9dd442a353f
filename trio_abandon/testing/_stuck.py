"""`StuckCall`: a blocking call that never returns, until the test says so."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from typing import NamedTuple, final

from trio.lowlevel import in_trio_run

from .._cancel._latch import Latch
from .._util._checks import require_trio
from ..to_thread._calls._call import Call, current


class Waiter(NamedTuple):
    stuck: StuckCall
    thread: int
    #: What the thread is the worker of, if `to_thread` started it.
    call: Call | None


_waiters: dict[object, Waiter] = {}

#: When it is set, it releases the calls made in this context, and lists them.
overdue: ContextVar[Latch[list[StuckCall]]] = ContextVar("overdue")


def waiters() -> dict[object, Waiter]:
    """The threads that a `StuckCall` holds now, in the whole process."""
    return {
        key: waiter
        for key, waiter in _waiters.copy().items()
        if not waiter.stuck._released.get()
    }


@final
class StuckCall:
    """A stand-in for a blocking function that hangs, such as a dead server's ``recv``.

    Call it on any threads, with any arguments. Every call blocks until `release`, and
    then returns ``None``. A sweep's virtual clock never waits for it.
    """

    def __init__(self) -> None:
        self._started: Latch[bool] = Latch()
        self._released: Latch[bool] = Latch()

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        if in_trio_run():
            raise RuntimeError(
                "a StuckCall on the Trio thread would stop every task:"
                " call it in a worker thread"
            )
        # First, or a sweep's clock could jump while this wake-up is still to come.
        self._started.set(True)
        key = object()
        _waiters[key] = Waiter(self, threading.get_ident(), current.call)
        latch = overdue.get(None) or Latch()
        try:
            if not self._released.get():
                latch.add(key, lambda _: self._give_up(latch))
            self._released.wait_sync()
        finally:
            latch.remove(key)
            del _waiters[key]

    def _give_up(self, latch: Latch[list[StuckCall]]) -> None:
        held = latch.get()
        assert held is not None
        held.append(self)
        self.release()

    def release(self) -> None:
        """Let every call return, now and later. Safe from any thread, and to repeat."""
        self._released.set(True)

    async def wait_started(self) -> None:
        """Wait until a thread has called it. Cancelling this releases nothing."""
        require_trio("StuckCall.wait_started()")
        await self._started.wait()
