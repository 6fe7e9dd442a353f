"""The caller's side of a stream: Trio's rules for busy and closed resources."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType

import trio

from .._cancel._latch import Latch, TrioListener
from .._checks import check_sync_fn, require_trio
from ._lane import Lane


def closes_on_abandon(
    close_on_abandon: bool, on_abandon: Callable[[], object] | None
) -> bool:
    if on_abandon is None:
        return bool(close_on_abandon)
    check_sync_fn("on_abandon", on_abandon)
    return True


class Guard:
    """Goes around each call of a stream, under Ctrl-C protection.

    It lets one task in, and wakes it with `trio.ClosedResourceError` on a close.
    """

    def __init__(self, lane: Lane, close_on_abandon: bool = False) -> None:
        self._lane = lane
        self._close_on_abandon = close_on_abandon
        self._closed: Latch[object] = Latch()
        # A dict, since tasks of runs on two threads can meet in a standard stream.
        self._inside: dict[None, trio.CancelScope] = {}

    @property
    def closed(self) -> bool:
        return self._closed.get() is not None

    def check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError(f"{self._lane.name} is closed")

    def __enter__(self) -> None:
        require_trio(self._lane.name)
        self.check_open()
        scope = trio.CancelScope()
        if self._inside.setdefault(None, scope) is not scope:
            raise trio.BusyResourceError(f"another task is using {self._lane.name}")
        scope.__enter__()
        self._listener = TrioListener(self._closed, lambda: scope.cancel("closed"))

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        self._listener.close()
        scope = self._inside.pop(None)
        scope.__exit__(exc_type, exc, tb)
        if scope.cancelled_caught:
            raise trio.ClosedResourceError(
                f"another task closed {self._lane.name}"
            ) from None
        if (
            isinstance(exc, (trio.Cancelled, KeyboardInterrupt))
            and self._close_on_abandon
            and self._closed.claim(object())
        ):
            self._lane.abort(exc)

    async def aclose(self) -> None:
        require_trio(self._lane.name)
        if self._closed.claim(object()):
            self._closed.notify(True)
            await self._lane.aclose()
        else:
            await trio.lowlevel.checkpoint()
