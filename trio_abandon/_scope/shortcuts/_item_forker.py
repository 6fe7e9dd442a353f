"""Forking one subtask for each item of a lazy input, a limited number at a time."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import nullcontext
from types import AsyncGeneratorType
from typing import Any, Generic, TypeVar, final

from trio.lowlevel import (
    ParkingLot,
    checkpoint_if_cancelled,
    disable_ki_protection,
    enable_ki_protection,
)

from ..._cancel._token import CancelToken
from ..._util._checks import check_callable, check_count
from ..._util._errors import safe_repr
from .._scope import Scope
from .._subtask import Subtask
from ._fork_all import call_or_fail

ItemT_co = TypeVar("ItemT_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)


@final
class ItemSubtask(Subtask[T_co], Generic[ItemT_co, T_co]):
    """A `Subtask` that knows its input."""

    __slots__ = ("_item",)

    def __init__(self, name: str, item: ItemT_co) -> None:
        super().__init__(name)
        self._item = item

    @property
    def item(self) -> ItemT_co:
        """The item that the function was called with."""
        return self._item


class ItemForker:
    """Forks a subtask for each item, while fewer than `limit` slots are taken.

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
                f"items must be an iterable or an async iterable, not "
                f"{safe_repr(items)}"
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
        finally:
            # A cancellation that arrives while we wait for the generator ends it. One
            # that arrives between two items would leave it to the collector, which
            # warns, so end it here.
            if isinstance(self._items, AsyncGeneratorType):
                await self._items.aclose()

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
