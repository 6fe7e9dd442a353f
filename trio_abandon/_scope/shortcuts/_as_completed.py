"""`as_completed`: one call for each item, with the subtasks as they finish."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, TypeVar

import trio
from trio.lowlevel import (
    ParkingLot,
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    enable_ki_protection,
)

from ..._cancel._token import CancelToken
from ..._util._checks import check_type
from .._errors import NoResult
from .._joiners import Joiner
from .._open_scope import open_scope
from .._scope import Scope
from .._subtask import FAILED, SUCCEEDED, Subtask
from .._types import NOTHING
from ._item_forker import ItemForker, ItemSubtask

ItemT = TypeVar("ItemT")
T = TypeVar("T")


def as_completed(
    async_fn: Callable[[ItemT], Awaitable[T]],
    items: Iterable[ItemT] | AsyncIterable[ItemT],
    *,
    limit: int,
    in_order: bool = False,
    drain: CancelToken | None = None,
    timeout: float | None = None,
    token: CancelToken | None = None,
    discard: Callable[[T], object] | None = None,
) -> AbstractAsyncContextManager[AsyncIterator[ItemSubtask[ItemT, T]]]:
    """Call ``async_fn`` on each item, and iterate over the subtasks as they finish.

    Failed subtasks are yielded too, and ``subtask.item`` is the input::

        async with as_completed(fetch, urls, limit=10) as done:
            async for subtask in done:
                print(subtask.item, subtask.result())

    A value that has been yielded is the caller's. Leaving the block, or cancelling
    it, cancels the rest, gives unread values to ``discard``, and closes an async
    generator of items. The options not listed here are those of `open_scope`.

    Args:
        limit: At most this many subtasks are running or waiting to be read, so the
            input may be endless.
        in_order: Yield in the order of the input. The trade-off is that a slow item
            holds up the input once the others have filled the ``limit``.
        drain: Once this token is cancelled, no more items are pulled, and a wait for
            the next one is cancelled. Every item that was pulled is still run and
            yielded, and the loop then ends normally. ``token`` is the hard stop.
    """
    check_type("in_order", in_order, bool)
    if drain is not None:
        check_type("drain", drain, CancelToken)
    finished = _FinishedSubtasks(ItemForker(async_fn, items, limit), in_order, drain)
    manager = open_scope(finished, timeout=timeout, token=token, discard=discard)
    return _AsCompletedManager(finished, manager)


class _FinishedSubtasks(Joiner[Any, None]):
    """The scope's joiner: it queues the subtasks until they are read.

    With ``in_order`` a subtask joins the queue when it is forked, and otherwise when
    it finishes. Either way the reader waits for the first in the queue to finish.
    """

    def __init__(
        self, forker: ItemForker, in_order: bool, drain: CancelToken | None
    ) -> None:
        self._forker = forker
        self._in_order = in_order
        self._drain = drain
        self._unread: deque[ItemSubtask[Any, Any]] = deque()
        self._readers = ParkingLot()
        self._input_ended = False
        self._input_failed = False
        self._closed = False

    async def fork_items(self, scope: Scope[None]) -> object:
        """Runs as a subtask of its own, since the block's body is the reader."""
        await self._forker.run(scope, self._drain)
        self._input_ended = True
        self._readers.unpark_all()
        return NOTHING  # or `discard` would get this subtask's value

    def on_fork(self, subtask: Subtask[Any]) -> bool:
        if self._in_order and isinstance(subtask, ItemSubtask):
            self._unread.append(subtask)
        return False

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        if not isinstance(subtask, ItemSubtask):
            self._input_failed = True
        elif not self._in_order:
            self._unread.append(subtask)
        self._readers.unpark_all()
        return self._input_failed

    def result(self) -> None:
        if self._input_failed:
            raise NoResult("the input failed")

    def _tolerates(self, error: Exception) -> bool:
        return True

    def all_read(self) -> bool:
        return self._input_ended and not self._forker.slots_taken

    async def take(self) -> ItemSubtask[Any, Any]:
        # Every checkpoint comes before the subtask is taken, so none is lost.
        await cancel_shielded_checkpoint()
        while True:
            await checkpoint_if_cancelled()
            if self._closed:
                raise trio.ClosedResourceError("the as_completed block has exited")
            if self._unread and self._unread[0]._state in (SUCCEEDED, FAILED):
                self._forker.free_slot()
                return self._unread.popleft()
            if self.all_read():
                raise StopAsyncIteration
            await self._readers.park()

    def close(self) -> None:
        self._closed = True
        self._readers.unpark_all()


class _SubtaskIterator:
    """What the user gets."""

    def __init__(self, finished: _FinishedSubtasks, scope: Scope[None]) -> None:
        self._finished = finished
        self._scope = scope

    def __aiter__(self) -> _SubtaskIterator:
        return self

    @enable_ki_protection
    async def __anext__(self) -> ItemSubtask[Any, Any]:
        subtask = await self._finished.take()
        self._scope._hand_over(subtask)
        return subtask


class _AsCompletedManager:
    def __init__(
        self,
        finished: _FinishedSubtasks,
        manager: AbstractAsyncContextManager[Scope[None]],
    ) -> None:
        self._finished = finished
        self._manager = manager

    @enable_ki_protection
    async def __aenter__(self) -> _SubtaskIterator:
        self._scope = scope = await self._manager.__aenter__()
        scope.fork(self._finished.fork_items, scope, name="items")
        return _SubtaskIterator(self._finished, scope)

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool | None:
        self._finished.close()
        if exc is None and not self._finished.all_read():
            self._scope.cancel("the as_completed block exited")
        return await self._manager.__aexit__(exc_type, exc, tb)
