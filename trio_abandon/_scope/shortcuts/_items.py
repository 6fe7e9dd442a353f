"""`map_concurrently` and `as_completed`: a scope with one subtask for each item.

Both pull the input lazily through an `ItemForker`. They differ in when a subtask gives
its slot back: when it ends, or when it has been read.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from types import AsyncGeneratorType, TracebackType
from typing import Any, Generic, TypeVar, final

import trio
from trio.lowlevel import (
    ParkingLot,
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    disable_ki_protection,
    enable_ki_protection,
)

from ..._cancel._token import CancelToken
from ..._util._checks import check_callable, check_count, check_type
from ..._util._errors import log_error
from .._joiners import AllSuccessful, Joiner
from .._open_scope import open_scope
from .._scope import Scope
from .._subtask import FAILED, NOTHING, SUCCEEDED, NoResult, Subtask
from ._functions import call_or_fail

ItemT_co = TypeVar("ItemT_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)
ItemT = TypeVar("ItemT")
T = TypeVar("T")

#: How long a drain waits for a step of a blocking iterator, in seconds.
_LAST_PULL_WAIT = 2


@final
class ItemSubtask(Subtask[T_co], Generic[ItemT_co, T_co]):
    """A `Subtask` that knows its input, as `as_completed` yields."""

    __slots__ = ("_item",)

    def __init__(self, name: str, item: ItemT_co) -> None:
        super().__init__(name)
        self._item = item

    @property
    def item(self) -> ItemT_co:
        """The item that the function was called with."""
        return self._item


class ItemForker:
    """Forks a subtask for each item, while fewer than ``limit`` slots are taken.

    A subtask takes a slot when it is forked, and keeps it until `free_slot`.
    """

    def __init__(
        self,
        async_fn: Callable[[Any], object],
        items: Iterable[Any] | AsyncIterable[Any],
        limit: int,
    ) -> None:
        check_callable("async_fn", async_fn)
        check_count("limit", limit)
        self._async_fn = async_fn
        self._items: Any
        self._is_async = isinstance(items, AsyncIterable)
        try:
            self._items = aiter(items) if self._is_async else iter(items)  # type: ignore[arg-type]
        except TypeError as exc:
            raise TypeError(
                f"items must be an iterable or an async iterable, not {items!r}"
            ) from exc
        self._limit = limit
        self._lot = ParkingLot()
        self.slots_taken = 0

    @enable_ki_protection
    def free_slot(self) -> None:
        self.slots_taken -= 1
        self._lot.unpark()

    @disable_ki_protection  # the input is the user's code, and may block
    async def run(self, scope: Scope[Any], drain: CancelToken | None = None) -> None:
        """Fork until the input ends or ``drain`` is cancelled."""
        index = 0
        try:
            # The drain ends a wait for an idle input. It does not reach the subtasks,
            # and no checkpoint lies between getting an item and forking it.
            with nullcontext() if drain is None else drain.move_on_cancel():
                while True:
                    if self.slots_taken == self._limit:
                        await self._lot.park()
                    # Never pull an item that could only be thrown away.
                    await checkpoint_if_cancelled()
                    # A signal or a thread reaches the cancel scope a moment later.
                    if drain is not None and drain.cancelled:
                        return
                    try:
                        if self._is_async:
                            item = await anext(self._items)
                        else:
                            item = next(self._items)
                    except (StopIteration, StopAsyncIteration):
                        return
                    self._fork(scope, item, index)
                    del item
                    index += 1
            await self._fork_item_under_way(scope, index)
        finally:
            # A cancellation that arrives while we wait for the generator ends it. One
            # that arrives between two items would leave it to the collector, which
            # warns, so end it here.
            if isinstance(self._items, AsyncGeneratorType):
                await self._items.aclose()

    async def _fork_item_under_way(self, scope: Scope[Any], index: int) -> None:
        """After a drain, take the item that `wrap_iterator`'s thread is pulling.

        The drain has ended our wait, but not that step, which takes an item from its
        source all the same. The wait has a limit because the source may be idle.
        """
        has_step = getattr(type(self._items), "_has_step_under_way", None)
        if has_step is None or not has_step(self._items):
            return
        with trio.move_on_after(_LAST_PULL_WAIT):
            try:
                item = await anext(self._items)
            except StopAsyncIteration:
                pass
            except Exception as error:  # it must not cancel the items being drained
                log_error(logging.INFO, error, "the input failed during a drain")
            else:
                self._fork(scope, item, index)

    @enable_ki_protection
    def _fork(self, scope: Scope[Any], item: object, index: int) -> None:
        if scope._is_open():
            call = call_or_fail(
                scope, "async_fn", self._async_fn, (item,), index, known_good=index > 0
            )
            if call is not None:
                coro, name = call
                self.slots_taken += 1
                scope._start(ItemSubtask(name, item), coro)


################################################################
# map_concurrently
################################################################


class _Mapped(AllSuccessful):
    def __init__(self, forker: ItemForker) -> None:
        super().__init__()
        self._forker = forker

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        self._forker.free_slot()
        return super().on_complete(subtask)


@enable_ki_protection
async def map_concurrently(
    async_fn: Callable[[ItemT], Awaitable[T]],
    items: Iterable[ItemT] | AsyncIterable[ItemT],
    *,
    limit: int,
    timeout: float | None = None,
    token: CancelToken | None = None,
    discard: Callable[[T], object] | None = None,
) -> list[T]:
    """Call a function on each item, ``limit`` at a time; return the values in order.

    ::

        pages = await map_concurrently(fetch, urls, limit=10)

    An item is pulled only when a slot is free. The first failure cancels the rest and
    raises `ScopeFailed`. On a failure or a cancellation, the values so far go to
    ``discard``, and an async generator of items is closed. To keep them, or to go on
    after a failure, use `as_completed`. The other options are those of `open_scope`.
    """
    forker = ItemForker(async_fn, items, limit)
    async with open_scope(
        _Mapped(forker), timeout=timeout, token=token, discard=discard
    ) as scope:
        await forker.run(scope)
    return scope.result()


################################################################
# as_completed
################################################################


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
            yielded, and the loop then ends normally. ``token`` is the hard stop. A
            step of `~to_thread.wrap_iterator` cannot be cancelled, so one that has
            begun gets two seconds to give its item.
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
