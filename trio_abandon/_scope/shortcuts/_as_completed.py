"""`as_completed`: one call for each item, with the subtasks in finish order."""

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
from .._errors import NoResult
from .._guard import NOTHING
from .._joiners import Joiner
from .._open_scope import open_scope
from .._scope import Scope
from .._subtask import Subtask
from ._item_forker import Feed, ItemSubtask

ItemT = TypeVar("ItemT")
T = TypeVar("T")


def as_completed(
    async_fn: Callable[[ItemT], Awaitable[T]],
    items: Iterable[ItemT] | AsyncIterable[ItemT],
    *,
    limit: int,
    timeout: float | None = None,
    token: CancelToken | None = None,
    discard: Callable[[T], object] | None = None,
) -> AbstractAsyncContextManager[AsyncIterator[ItemSubtask[ItemT, T]]]:
    """Call `async_fn` on each item, and iterate over the subtasks as they finish.

    Failed subtasks are yielded too, and ``subtask.item`` is the input. At most `limit`
    are running or waiting to be read, so the input may be endless. A value that has
    been yielded is the caller's. Leaving the block cancels the rest, gives unread
    values to `discard`, and closes an async generator of items. The other options
    are those of `open_scope`.
    """
    done = _Completions(Feed(async_fn, items, limit))
    return _Block(done, open_scope(done, timeout=timeout, token=token, discard=discard))


class _Completions(Joiner[Any, None]):
    """The scope's joiner, and the iterator over what it has seen."""

    _scope: Scope[None]

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._ready: deque[Any] = deque()
        self._readers = ParkingLot()
        self._input_ended = False
        self._input_failed = False
        self._closed = False

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        if isinstance(subtask, ItemSubtask):
            self._ready.append(subtask)
        else:
            self._input_failed = True
        self._readers.unpark_all()
        return self._input_failed

    async def _pull(self, scope: Scope[None]) -> object:
        await self._feed.run(scope)
        self._input_ended = True
        self._readers.unpark_all()
        return NOTHING  # or `discard` would get this subtask's value

    def result(self) -> None:
        if self._input_failed:
            raise NoResult("the input failed")

    def _tolerates(self, error: Exception) -> bool:
        return True

    def _exhausted(self) -> bool:
        return self._input_ended and not self._feed.slots_taken

    def __aiter__(self) -> _Completions:
        return self

    @enable_ki_protection
    async def __anext__(self) -> ItemSubtask[Any, Any]:
        # Every checkpoint comes before the subtask is taken, so none is lost.
        await cancel_shielded_checkpoint()
        while True:
            await checkpoint_if_cancelled()
            if self._closed:
                raise trio.ClosedResourceError("the as_completed block has exited")
            if self._ready:
                break
            if self._exhausted():
                raise StopAsyncIteration
            await self._readers.park()
        subtask: ItemSubtask[Any, Any] = self._ready.popleft()
        self._scope._hand_over(subtask)
        self._feed.free_slot()
        return subtask


class _Block:
    def __init__(
        self, done: _Completions, inner: AbstractAsyncContextManager[Scope[None]]
    ) -> None:
        self._done = done
        self._inner = inner

    @enable_ki_protection
    async def __aenter__(self) -> _Completions:
        self._done._scope = scope = await self._inner.__aenter__()
        scope.fork(self._done._pull, scope, name="items")
        return self._done

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool | None:
        done = self._done
        done._closed = True
        done._readers.unpark_all()
        if exc is None and not done._exhausted():
            done._scope.cancel("the as_completed block exited")
        del done._scope  # the scope refers to its joiner: leave no cycle
        return await self._inner.__aexit__(exc_type, exc, tb)
