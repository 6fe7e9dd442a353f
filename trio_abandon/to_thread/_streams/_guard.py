"""The caller's side of a stream: Trio's rules for busy and closed resources."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import TypeVar, TypeVarTuple

import trio

from ..._cancel._latch import TrioListener
from ..._util._checks import check_sync_fn, require_trio
from ._serial_worker import Lane

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


def closes_on_abandon(
    close_on_abandon: bool, on_abandon: Callable[[], object] | None
) -> bool:
    if on_abandon is None:
        return bool(close_on_abandon)
    check_sync_fn("on_abandon", on_abandon)
    return True


class Guard:
    """Goes around each call of a stream, under Ctrl-C protection."""

    def __init__(self, lane: Lane, close_on_abandon: bool = False) -> None:
        self.lane = lane
        self._close_on_abandon = close_on_abandon
        # Taken with one atomic `pop`: runs on two threads can share a standard stream.
        self._free = [True]
        # Only the stream holds its guard, so no call can come after this.
        weakref.finalize(self, lane.unseen.log_from_now_on)

    def __enter__(self) -> None:
        require_trio(self.lane.name)
        self.lane.check_open()
        try:
            self._free.pop()
        except IndexError:
            raise trio.BusyResourceError(
                f"another task is using {self.lane.name}"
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
            self.lane.abort(exc)


async def unless_closed(
    lane: Lane, async_fn: Callable[[*Ts], Awaitable[T]], *args: *Ts
) -> T:
    """Let a close interrupt a wait that is not the lane's own."""
    with trio.CancelScope() as scope:
        listener = TrioListener(lane.closed, lambda: scope.cancel("closed"))
        try:
            return await async_fn(*args)
        finally:
            listener.close()
    raise trio.ClosedResourceError(f"another task closed {lane.name}")
