"""`wrap_iterator`: a receive channel over a blocking iterator."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar, cast, final

import trio
from trio.lowlevel import enable_ki_protection

from ._files import describe
from ._guard import Guard
from ._serial_worker import Lane

T = TypeVar("T")

_END = object()


class _Source(Generic[T]):
    """The steps that run in the worker. Even ``iter()`` may block."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable = iterable
        self._iterator: Iterator[T] | None = None

    def next(self) -> tuple[object] | object:
        if self._iterator is None:
            self._iterator = iter(self._iterable)
        item = next(self._iterator, _END)
        return _END if item is _END else (item,)  # boxed: it may be a coroutine

    def close(self) -> None:
        # An SDK's stream has a generator for its items, and a connection of its own.
        try:
            if self._iterator is not self._iterable:
                _close(self._iterator)
        finally:
            _close(self._iterable)


def _close(thing: object) -> None:
    close = getattr(thing, "close", None)
    if callable(close):
        close()


@final
class IteratorChannel(trio.abc.ReceiveChannel[T]):
    """What `wrap_iterator` returns."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._source = _Source(iterable)
        self._lane = Lane(
            f"wrap_iterator({describe(iterable)})",
            iterable,
            close=self._source.close,
        )
        self._guard = Guard(self._lane)

    @enable_ki_protection
    async def receive(self) -> T:
        """Return the next item, or raise `trio.EndOfChannel`.

        If cancelled, the item that it was waiting for goes to the next call.
        """
        lane = self._lane
        with self._guard:
            await lane.resume_or_run(self._source.next)
            if lane.value is _END:  # left in place, so that the end repeats
                raise trio.EndOfChannel
            return cast("T", lane.take()[0])

    @enable_ki_protection
    async def aclose(self) -> None:
        """Close the channel, and the iterator off the Trio thread, even if cancelled.

        It never waits for a stuck step: the worker closes the iterator once it is free.
        """
        await self._lane.aclose()


def wrap_iterator(iterable: Iterable[T]) -> IteratorChannel[T]:
    """Wrap a blocking iterable in a `trio.abc.ReceiveChannel` that loses no item.

    A cancelled ``receive`` leaves at once, and its item goes to the next one. Nothing
    is fetched ahead. The iterator's error repeats, as a `trio.BrokenResourceError`
    from it. ``aclose`` calls ``close()`` on the iterator and on `iterable`, where they
    have one.

    Steps run one at a time, though not all on one thread. In them, `current_token` is
    cancelled when the channel is closed, and not when one ``receive`` is cancelled.
    """
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise TypeError(f"iterable must be a sync iterable, not {iterable!r}")
    return IteratorChannel(iterable)
