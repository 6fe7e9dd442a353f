"""`wrap_iterator`: a receive channel over a blocking iterator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar, cast, final

import trio
from trio.lowlevel import enable_ki_protection

from ..._util._errors import safe_getattr, safe_repr
from ._files import describe
from ._serial_worker import SerialWorker
from ._usage_guard import UsageGuard

T = TypeVar("T")

_END = object()


class _BlockingIterator(Generic[T]):
    """The steps that run in the worker. Even ``iter()`` may block."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable = iterable
        self._iterator: Iterator[T] | None = None
        #: Whether it has run out or raised.
        self.ended = False

    def next(self) -> tuple[object] | object:
        try:
            if self._iterator is None:
                self._iterator = iter(self._iterable)
            # In a tuple, or an item that is a coroutine would be taken for a mistake.
            return (next(self._iterator),)
        except BaseException as exc:
            self.ended = True
            if isinstance(exc, StopIteration) and self._iterator is not None:
                return _END
            raise

    def close(self) -> None:
        # An SDK's stream has a generator for its items, and a connection of its own.
        try:
            if self._iterator is not self._iterable:
                _close(self._iterator)
        finally:
            _close(self._iterable)


def _close(thing: object) -> None:
    close = safe_getattr(thing, "close")
    if callable(close):
        close()


@final
class IteratorChannel(trio.abc.ReceiveChannel[T]):
    """What `wrap_iterator` returns."""

    def __init__(
        self,
        iterable: Iterable[T],
        close_on_abandon: bool = False,
        on_abandon: Callable[[], object] | None = None,
        interrupt_sockets: bool = False,
    ) -> None:
        self._source = source = _BlockingIterator(iterable)
        self._worker = SerialWorker(
            f"wrap_iterator({describe(iterable)})",
            iterable,
            close=source.close,
            on_abandon=on_abandon,
            interrupt_sockets=interrupt_sockets,
            has_ended=lambda: source.ended,
        )
        self._guard = UsageGuard(self._worker, close_on_abandon)

    @enable_ki_protection
    async def receive(self) -> T:
        """Return the next item, or raise `trio.EndOfChannel`.

        If cancelled, the item that it was waiting for goes to the next call.
        """
        worker = self._worker
        with self._guard:
            await worker.resume_or_run(self._source.next)
            if worker.value is _END:  # left in place, so that the end repeats
                raise trio.EndOfChannel
            return cast("T", worker.take()[0])

    @enable_ki_protection
    async def __anext__(self) -> T:
        # Trio's own is open to Ctrl-C, which could land there with the item taken.
        try:
            return await self.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    @enable_ki_protection
    async def aclose(self) -> None:
        """Close the channel, and the iterator off the Trio thread, even if cancelled.

        It never waits for a stuck step: the worker closes the iterator once it is free.
        """
        await self._worker.aclose()


def wrap_iterator(
    iterable: Iterable[T],
    *,
    close_on_abandon: bool = False,
    on_abandon: Callable[[], object] | None = None,
    interrupt_sockets: bool = False,
) -> IteratorChannel[T]:
    """Wrap a blocking iterable in a `trio.abc.ReceiveChannel` that loses no item.

    A cancelled ``receive`` leaves at once, and its item goes to the next one. Nothing
    is fetched ahead. The iterator's error repeats, as a `trio.BrokenResourceError`
    from it. ``aclose`` calls ``close()`` on the iterator and on `iterable`, where they
    have one.

    Steps run one at a time, though not all on one thread. In them, `current_token` is
    cancelled when the channel is closed, and not when one ``receive`` is cancelled.

    Args:
        close_on_abandon: A cancelled ``receive`` closes the channel for good, and the
            iterator once its worker is free.
        on_abandon: Frees a stalled step, or stops the work behind it. It runs once, on
            another thread, when a ``receive`` is cancelled or the channel is closed,
            even between steps. It does not run once the iterator has run out or
            raised. It implies `close_on_abandon`.
        interrupt_sockets: Frees a step that is blocked on a socket, as in `run_sync`.
            It implies `close_on_abandon`.
    """
    if not (isinstance(iterable, Iterable) or hasattr(type(iterable), "__getitem__")):
        raise TypeError(f"iterable must be a sync iterable, not {safe_repr(iterable)}")
    return IteratorChannel(iterable, close_on_abandon, on_abandon, interrupt_sockets)
