"""`wrap_iterator`: a receive channel over a blocking iterator."""

from __future__ import annotations

import functools
import queue
import sys
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType
from typing import Generic, TypeAlias, TypeVar, cast, final

import outcome
import trio
from trio.lowlevel import enable_ki_protection, start_thread_soon

from ..._util._fork import process_id
from ._files import describe
from ._worker import SerialWorker, UsageGuard

T = TypeVar("T")

_END = object()

_Job: TypeAlias = Callable[[], None]
_Deliver: TypeAlias = Callable[[outcome.Outcome[None]], None]
_Jobs: TypeAlias = "queue.SimpleQueue[tuple[_Job, _Deliver] | None]"


class OwnThread:
    """One of Trio's cached threads, kept for one iterator from its first job on.

    Between two items, a generator may hold what belongs to its thread: an ``RLock``, a
    SQLite connection, or a value in a `threading.local`. So its next step must not get
    another thread, and no other call may get this one.
    """

    def __init__(self) -> None:
        self._jobs: _Jobs | None = None
        self._pid = 0

    def is_held(self) -> bool:
        return self._jobs is not None and self._pid == process_id()

    def start_soon(self, job: _Job, deliver: _Deliver) -> None:
        """Like ``start_thread_soon``, which also raises if the OS refuses a thread."""
        jobs = self._jobs
        if jobs is None or self._pid != process_id():  # no thread survives a fork
            jobs = queue.SimpleQueue()
            start_thread_soon(functools.partial(_serve, jobs), lambda it: it.unwrap())
            self._jobs, self._pid = jobs, process_id()
        jobs.put((job, deliver))

    def release(self) -> None:
        """From a job: give the thread back to the cache once that job has ended."""
        jobs, self._jobs = self._jobs, None
        if jobs is not None:
            jobs.put(None)


def _serve(jobs: _Jobs) -> None:
    while (entry := jobs.get()) is not None:
        job, deliver = entry
        deliver(outcome.capture(job))
        # An idle thread must not keep its iterator alive. A generator that refers to
        # its own channel would then never be collected, and would hold the thread for
        # good. The price is that the collector finalizes it, on whichever thread.
        del entry, job, deliver


class _BlockingIterator(Generic[T]):
    """The steps that run in the worker. Even ``iter()`` may block."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self.thread = OwnThread()
        #: Whether it has run out or raised.
        self.ended = False
        self._iterable = iterable
        self._iterator: Iterator[T] | None = None

    def next(self) -> tuple[object] | object:
        try:
            if self._iterator is None:
                self._iterator = iter(self._iterable)
            # In a tuple, or an item that is a coroutine would be taken for a mistake.
            return (next(self._iterator),)
        except BaseException as exc:
            self.ended = True
            # A generator that has ended has nothing left to close on this thread.
            if isinstance(self._iterable, GeneratorType):
                self.thread.release()
            if isinstance(exc, StopIteration) and self._iterator is not None:
                return _END
            raise

    def close(self) -> None:
        self.thread.release()
        # An SDK's stream has a generator for its items, and a connection of its own.
        try:
            if self._iterator is not self._iterable:
                _close(self._iterator)
        finally:
            _close(self._iterable)

    def forget(self) -> None:
        """If ours is the last reference to a generator, Python finalizes it here."""
        self.thread.release()
        self._iterator, self._iterable = None, ()


def _close(thing: object) -> None:
    close = getattr(thing, "close", None)
    if callable(close):
        close()


@final
class IteratorChannel(trio.abc.ReceiveChannel[T]):
    """The `trio.abc.ReceiveChannel` that `wrap_iterator` returns.

    A cancelled `receive` leaves at once, and the item that it was waiting for goes to
    the next one. If `wrap_iterator` was given ``close_on_abandon``, ``on_abandon`` or
    ``interrupt_sockets``, a cancelled `receive` closes the channel instead.

    One task receives at a time. A second gets `trio.BusyResourceError`.
    """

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
            start_job=source.thread.start_soon,
        )
        self._guard = UsageGuard(self._worker, close_on_abandon)

    @enable_ki_protection
    def __del__(self) -> None:
        # Someone has left an `async for` and closed nothing. The thread must go back,
        # and the generator's `finally` blocks should run on it first. The iterable is
        # not closed, since its owner may want to go on with it.
        if self._source.thread.is_held() and not sys.is_finalizing():
            self._worker.let_go(self._source.forget)

    def _has_step_under_way(self) -> bool:
        """Whether a cancelled ``receive`` has left a step, which the next one takes."""
        return self._worker.operation is not None and self._worker.closed.get() is None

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

    Use it for an SDK's stream, a database cursor or the lines of a text file::

        async with to_thread.wrap_iterator(client.stream(prompt)) as chunks:
            async for chunk in chunks:
                ...

    A cancelled ``receive`` leaves at once. The step goes on in its thread, and its item
    goes to the next ``receive``. Nothing is fetched ahead. If the iterator raises, this
    and every later ``receive`` raise `trio.BrokenResourceError` from that error.

    The iterator has one thread to itself, from its first step until it is closed, so a
    generator may hold a lock or a SQLite connection across its ``yield``. ``aclose``
    calls ``close()`` there, on the iterator and on ``iterable``, where they have one.
    In a step, `current_token` is cancelled when the channel is closed, and not when one
    ``receive`` is cancelled.

    Args:
        close_on_abandon: A cancelled ``receive`` closes the channel for good, and the
            iterator once its worker is free.
        on_abandon: Frees a stalled step, or stops the work behind it. It runs once, on
            another thread, when a ``receive`` is cancelled or the channel is closed,
            even between steps. It does not run once the iterator has run out or
            raised. It implies ``close_on_abandon``.
        interrupt_sockets: When a call is cancelled, hang up on the socket that the
            step is blocked on, and raise `Interrupted` there, as `run_sync` does. The
            close that follows counts as cleanup. It implies ``close_on_abandon``.
    """
    if not (isinstance(iterable, Iterable) or hasattr(type(iterable), "__getitem__")):
        raise TypeError(f"iterable must be a sync iterable, not {iterable!r}")
    return IteratorChannel(iterable, close_on_abandon, on_abandon, interrupt_sockets)
