"""`map_concurrently`: one call for each item, with the results in input order."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from trio.lowlevel import enable_ki_protection

from ..._cancel._token import CancelToken
from .._joiners import AllSuccessful
from .._open_scope import open_scope
from .._subtask import Subtask
from ._item_forker import ItemForker

ItemT = TypeVar("ItemT")
T = TypeVar("T")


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
    """Call `async_fn` on each item, `limit` at a time; return a list in input order.

    An item is pulled only when a slot is free. The first failure cancels the rest and
    raises `ScopeFailed`; an async generator of items is then closed. The other options
    are those of `open_scope`.
    """
    forker = ItemForker(async_fn, items, limit)
    async with open_scope(
        _Mapped(forker), timeout=timeout, token=token, discard=discard
    ) as scope:
        await forker.run(scope)
    return scope.result()
