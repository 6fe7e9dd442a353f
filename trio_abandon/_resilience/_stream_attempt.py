"""`StreamAttempt`: the task that opens, reads and closes one of the racing streams."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar, cast

import trio
from trio.lowlevel import (
    Abort,
    Task,
    checkpoint,
    checkpoint_if_cancelled,
    current_task,
    disable_ki_protection,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)

from .._cancel._token import CancelToken
from .._util._checks import call_hook
from .._util._errors import raise_as_is
from ._stream_source import OpenFn, read_stream
from ._waiters import Waiters

T = TypeVar("T")

#: An attempt that holds this many items back wins, whatever ``ready`` says.
MAX_HELD_ITEMS = 1000


class StreamAttempt(Generic[T]):
    """Reads until it could win. From then on it reads one item for each `receive`.

    `on_misuse` gets an error of `ready`, or the `TypeError` for a bad open function.
    """

    def __init__(
        self,
        open_fn: OpenFn[T],
        ready: Callable[[T], object] | None,
        token: CancelToken | None,
        on_misuse: Callable[[Exception], object],
    ) -> None:
        self._open_fn = open_fn
        self._ready = ready
        self._token = token
        self._on_misuse = on_misuse
        self._items: deque[T] = deque()
        self._cancel_scope = trio.CancelScope()
        self._decided = trio.Event()  # it could win, or it has failed
        self._receivers = Waiters()
        self._idle_task: Task | None = None  # the attempt's own, between two reads
        self._stopped = False
        self._ended = False
        self._complete = False  # it ended because the stream did
        self._error: Exception | None = None

    async def wait_ready(self) -> None:
        """Return when this attempt could win, or raise its failure."""
        await self._decided.wait()
        if (error := self.take_error()) is not None:
            raise_as_is(error)

    @enable_ki_protection
    async def receive(self) -> T:
        """Return the next item. Taking it is the last step, so none is lost."""
        if self._items or self._ended:
            await checkpoint()
        else:
            await checkpoint_if_cancelled()
        while not self._stopped:
            if self._items:
                return self._items.popleft()
            if self._complete:
                raise StopAsyncIteration
            if self._ended:
                if (error := self.take_error()) is not None:
                    raise_as_is(error)
                # If Ctrl-C or the token ended it, that has just stopped the block too.
                await checkpoint_if_cancelled()
                raise trio.BrokenResourceError("the stream failed or was cancelled")
            self._resume()
            await self._receivers.wait()
        raise trio.ClosedResourceError("the block of Hedger.stream() has exited")

    def take_error(self) -> Exception | None:
        """Hand over the failure, if there is one that nobody has had."""
        error, self._error = self._error, None
        return error

    @enable_ki_protection
    def stop(self, reason: str) -> None:
        """Cancel the attempt. Its task then closes the stream."""
        self._stopped = True
        self._items.clear()
        self._cancel_scope.cancel(reason)
        self._resume()
        self._receivers.wake_all()

    @enable_ki_protection
    async def run(self) -> None:
        """Be the attempt's task. A failure is kept for `take_error`."""
        try:
            with self._cancel_scope:
                await checkpoint_if_cancelled()
                await read_stream(self._open_fn, self._read, self._refuse)
                # While it is shielded to close, a nursery in the stream takes any
                # `Cancelled` for its own. That must not look like the stream's end.
                await checkpoint_if_cancelled()
                self._complete = True
        except Exception as error:
            self._error = error
        except BaseExceptionGroup as group:
            self._error, interrupts = group.split(Exception)
            assert interrupts is not None
            raise_as_is(interrupts)
        finally:
            self._end()

    def _end(self) -> None:
        self._ended = True
        if self._error is not None and self._token is not None:
            # A stream that sees the block's token before the block does has not failed.
            # The block's scope looks at the token as this task ends, and stops.
            rest = self._token._without_own(self._error, ancestors=True)
            self._error = cast("Exception | None", rest)
        if self._complete or self._error is not None:
            self._decided.set()
        self._receivers.wake_all()

    @disable_ki_protection
    async def _read(self, iterator: AsyncIterator[T]) -> None:
        could_win = False
        while not self._stopped:
            try:
                item = await anext(iterator)
            except StopAsyncIteration:
                return
            if self._stopped:
                break
            self._items.append(item)
            if not could_win and self._is_ready(item):
                could_win = True
                self._decided.set()
            if could_win:
                await self._wait_until_asked()
        # Without a `Cancelled`, a context manager's nursery would wait for its tasks.
        await checkpoint_if_cancelled()

    def _is_ready(self, item: T) -> bool:
        try:
            return (
                self._ready is None
                or bool(call_hook("ready", self._ready, item))
                or len(self._items) >= MAX_HELD_ITEMS
            )
        except Exception as error:
            self._refuse(error)
            return False

    def _refuse(self, error: Exception) -> None:
        self._on_misuse(error)
        self.stop(f"{type(error).__name__} in Hedger.stream()")

    @enable_ki_protection
    async def _wait_until_asked(self) -> None:
        # Only `receive` and `stop` end this wait. A generator's own cancel scopes stay
        # open around it, and their `Cancelled` belongs in the generator's next step.
        self._receivers.wake_all()
        self._idle_task = current_task()
        await wait_task_rescheduled(_keep_waiting)

    def _resume(self) -> None:
        if self._idle_task is not None:
            reschedule(self._idle_task)
            self._idle_task = None


def _keep_waiting(raise_cancel: object) -> Abort:
    return Abort.FAILED
