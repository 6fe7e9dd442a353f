"""The caller's side of a stream: Trio's rules for busy and closed resources."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import TypeVar, TypeVarTuple

import trio

from ..._cancel._latch import TrioListener
from ..._util._checks import require_trio
from ._serial_worker import SerialWorker

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class UsageGuard:
    """Refuses a call on a busy or closed stream, and applies ``close_on_abandon``.

    Enter it around each call, under Ctrl-C protection.
    """

    def __init__(self, worker: SerialWorker, close_on_abandon: bool = False) -> None:
        self.worker = worker
        self._close_on_abandon = bool(close_on_abandon) or worker.interrupts
        # A list, because `pop` is atomic. Trio runs on two threads can share a standard
        # stream, and both could find a plain flag free.
        self._free = [True]
        # Only the stream holds its guard. Once that is collected, no call can come
        # that would report the worker's error.
        weakref.finalize(self, worker.unseen.log_from_now_on)

    def __enter__(self) -> None:
        require_trio(self.worker.name)
        self.worker.check_open()
        try:
            self._free.pop()
        except IndexError:
            raise trio.BusyResourceError(
                f"another task is using {self.worker.name}"
            ) from None

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        self._free.append(True)
        if self._close_on_abandon and isinstance(
            exc, (trio.Cancelled, KeyboardInterrupt)
        ):
            self.worker.abort(exc)


async def unless_closed(
    worker: SerialWorker, async_fn: Callable[[*Ts], Awaitable[T]], *args: *Ts
) -> T:
    """Await `async_fn`, but raise `trio.ClosedResourceError` if the stream closes."""
    with trio.CancelScope() as scope:
        listener = TrioListener(worker.closed, lambda: scope.cancel("closed"))
        try:
            return await async_fn(*args)
        finally:
            listener.close()
    raise trio.ClosedResourceError(f"another task closed {worker.name}")
