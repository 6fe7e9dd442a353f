"""Hedged streams: the block of `Hedger.stream` and `Replicas.stream`.

The winner outlives the race, so the streams are read by subtasks of a scope that spans
the block. The race is an ordinary hedged call, whose attempts each fork one of those
subtasks and wait until it is ready. From the outside in:

- `StreamBlock` runs the race, and chooses the error that the block raises.
- `_StreamAttempt` is one stream's task, and holds its items for the reader.
- `_read_stream` opens and closes a user's stream, in whichever form it comes.
"""

from __future__ import annotations

import inspect
import logging
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
)
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypeAlias, TypeVar, cast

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

from .._cancel._token import CancelToken, cancel_reason, is_cancellation
from .._scope._joiners import Tolerate, check_tolerate, is_tolerated
from .._scope._open_scope import open_scope
from .._util._checks import (
    call_hook,
    check_callables,
    check_hook,
    check_number,
    name_of,
    require_trio,
)
from .._util._ctrl_c import await_interruptibly
from .._util._errors import log_error, logger, raise_as_is
from ._hedge import Pacer

T = TypeVar("T")

Source: TypeAlias = (
    AsyncIterable[T]
    | Awaitable[AsyncIterable[T]]
    | AbstractAsyncContextManager[AsyncIterable[T], Any]
)
OpenFn: TypeAlias = Callable[[], Source[T]]

#: An attempt that holds this many items back wins, whatever ``ready`` says.
MAX_HELD_ITEMS = 1000

#: The seconds that a stream may take to close.
CLOSE_TIMEOUT = 5.0


class StreamBlock(Generic[T]):
    """The context manager that ``stream()`` returns.

    ``new_call(accept, tolerate)`` makes the pacer of the race, and ``name`` is the
    method that errors speak of. Only these differ between a `Hedger` and `Replicas`.

    A *misuse* is an error of the caller's own: ``ready`` raised, or an open function
    is no such thing. Another attempt would meet it too, so it ends the whole block.
    """

    def __init__(
        self,
        name: str,
        new_call: Callable[[None, Tolerate], Pacer],
        open_fns: tuple[Callable[..., Source[T]], ...],
        ready: Callable[[T], object] | None,
        tolerate: Tolerate,
        timeout: float | None,
        token: CancelToken | None,
    ) -> None:
        check_callables("each of open_fns", open_fns)
        if ready is not None:
            check_hook("ready", ready)
        check_tolerate(tolerate)
        if timeout is not None:
            check_number("timeout", timeout)
        self._manager = open_scope(token=token, name=name)
        self._name = name
        self._new_call = new_call
        self._timeout = timeout
        self._open_fns = open_fns
        self._ready = ready
        self._tolerate = tolerate
        self._token = token
        self._entered = False
        self._attempts: list[_StreamAttempt[T]] = []
        self._winner: _StreamAttempt[T] | None = None
        self._misuses: list[Exception] = []

    @enable_ki_protection
    async def __aenter__(self) -> AsyncIterator[T]:
        require_trio(f"{self._name}()")
        if self._entered:
            raise RuntimeError(f"a {self._name}() serves one block: call it again")
        self._entered = True
        self._call = self._new_call(None, self._tolerate)
        self._scope = await self._manager.__aenter__()
        try:
            self._winner = await self._call.race(
                *[partial(self._start, open_fn) for open_fn in self._open_fns],
                timeout=self._timeout,
                discard=lambda loser: loser.stop("another stream was ready first"),
            )
        except BaseException as exc:
            await self.__aexit__(type(exc), exc, exc.__traceback__)
            raise
        return _Items(self._winner)

    def _start(
        self, open_fn: Callable[..., Source[T]], *args: object
    ) -> Coroutine[Any, Any, _StreamAttempt[T]]:
        coro = self._attempt(partial(open_fn, *args))
        # Errors and cancellation reasons show the name of the coroutine.
        coro.__qualname__ = name_of(open_fn)  # type: ignore[attr-defined]
        return coro

    @enable_ki_protection
    async def _attempt(self, open_fn: OpenFn[T]) -> _StreamAttempt[T]:
        """Stand in for one stream in the race, while the block's scope reads it."""
        attempt = _StreamAttempt(open_fn, self._ready, self._token, self._fail)
        self._attempts.append(attempt)
        self._scope.fork(attempt.run, name=name_of(open_fn))
        try:
            await attempt.wait_ready()
        except trio.Cancelled as exc:
            attempt.stop(str(cancel_reason(exc)))
            raise
        return attempt

    @enable_ki_protection
    def _fail(self, misuse: Exception) -> None:
        self._misuses.append(misuse)
        self._scope.cancel(f"{type(misuse).__name__} in {self._name}()")

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        reason = f"the block of {self._name}() exited"
        if isinstance(exc, trio.Cancelled):
            reason = str(cancel_reason(exc))
        for attempt in self._attempts:
            attempt.stop(reason)
        escaped = None
        try:
            # The scope is not shown ``exc``, which it would put in a group.
            await self._manager.__aexit__(None, None, None)
        except BaseException as raised:
            escaped = raised
        self._call.release()
        del self._call  # it holds the attempts' errors: leave no cycle
        error = self._choose_error(exc, escaped)
        if error is not None and error is not exc:
            try:
                raise_as_is(error)
            finally:
                # This frame is in the traceback: leave no cycle.
                del error, escaped, exc

    def _choose_error(
        self, exc: BaseException | None, escaped: BaseException | None
    ) -> BaseException | None:
        """Pick what the block raises, and log the errors that it leaves out.

        ``exc`` is the body's. ``escaped`` is the scope's: a cancellation, or a
        Ctrl-C and its like from an attempt.
        """
        error = exc
        if escaped is not None or self._misuses:
            # These cancelled the body, so its `Cancelled` is only their echo.
            error = _without_cancelled(exc)
        if error is None and self._misuses:
            error = self._misuses.pop(0)
        if error is None:
            error = escaped
        elif escaped is not None and not is_cancellation(escaped):
            error = BaseExceptionGroup("Exceptions from a stream", [error, escaped])
        if error is None and self._winner is not None:
            error = self._winner.take_error()

        while self._misuses:
            log_error(
                logging.ERROR, self._misuses.pop(0), "%s() was misused", self._name
            )
        for index, attempt in enumerate(self._attempts):
            if (unseen := attempt.take_error()) is not None:
                if attempt is not self._winner and is_tolerated(unseen, self._tolerate):
                    level = logging.INFO  # it is routine for a loser to fail
                else:
                    level = logging.WARNING
                log_error(level, unseen, "attempt %d of a hedged stream failed", index)
        self._attempts.clear()  # they refer to this block: leave no cycle
        self._winner = None
        return error


class _Items(Generic[T]):
    """What the caller iterates over: the winner's items, and none of its methods."""

    def __init__(self, winner: _StreamAttempt[T]) -> None:
        self._winner = winner

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, T]:
        return self._winner.receive()


class _StreamAttempt(Generic[T]):
    """Reads until it could win. From then on it reads one item for each `receive`.

    ``on_misuse`` gets an error of ``ready``, or a bad open function's `TypeError`.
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
        self._readers = _Readers()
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
            await self._readers.wait()
        raise trio.ClosedResourceError("the stream's block has exited")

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
        self._readers.wake_all()

    @enable_ki_protection
    async def run(self) -> None:
        """Be the attempt's task. A failure is kept for `take_error`."""
        try:
            with self._cancel_scope:
                await checkpoint_if_cancelled()
                await _read_stream(self._open_fn, self._read, self._refuse)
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
        self._readers.wake_all()

    @disable_ki_protection
    async def _read(self, iterator: AsyncIterator[T]) -> None:
        """Run the user's iterator. Ctrl-C may interrupt this, as it may their code."""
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
        self.stop(f"{type(error).__name__} in a hedged stream")

    @enable_ki_protection
    async def _wait_until_asked(self) -> None:
        # Only `receive` and `stop` end this wait. A generator's own cancel scopes stay
        # open around it, and their `Cancelled` belongs in the generator's next step.
        self._readers.wake_all()
        self._idle_task = current_task()
        await wait_task_rescheduled(_keep_waiting)

    def _resume(self) -> None:
        if self._idle_task is not None:
            reschedule(self._idle_task)
            self._idle_task = None


def _keep_waiting(raise_cancel: object) -> Abort:
    return Abort.FAILED


class _Readers:
    """The tasks that are waiting for a stream's next item.

    This does the job of a `trio.lowlevel.ParkingLot`, with which each item costs 12%
    more. Use it under Ctrl-C protection, and await what `wait` returns at once.
    """

    __slots__ = ("_tasks",)

    def __init__(self) -> None:
        self._tasks: dict[Task, None] = {}

    def wait(self) -> Awaitable[object]:
        task = current_task()
        self._tasks[task] = None

        def abort(raise_cancel: object) -> Abort:
            del self._tasks[task]
            return Abort.SUCCEEDED

        return wait_task_rescheduled(abort)

    def wake_all(self) -> None:
        for task in self._tasks:
            reschedule(task)
        self._tasks.clear()


async def _read_stream(
    open_fn: OpenFn[T],
    read: Callable[[AsyncIterator[T]], Awaitable[None]],
    refuse: Callable[[Exception], object],
) -> None:
    """Open a stream, give its iterator to ``read``, and close it even if cancelled.

    If ``open_fn`` needs arguments, or gives something that is no stream, ``refuse``
    gets the `TypeError`, and must cancel this call.

    Call it under Ctrl-C protection, or an interrupt could skip the closing.
    """
    read_error = None
    cut_short = False  # the read ended with an error or a `Cancelled`
    # The stream may hold a nursery, and cancel scopes must nest. So the scope that
    # will shield the closing has to be entered before the stream is opened.
    with trio.CancelScope() as closing:
        try:
            async with _Opened(await _open(open_fn, refuse)) as iterable:
                iterator = None
                try:
                    if isinstance(iterable, AsyncIterable):
                        iterator = aiter(iterable)
                        await read(iterator)
                    else:
                        refuse(_not_a_stream(open_fn, iterable))
                except BaseException as error:
                    read_error = _without_cancelled(error)
                    cut_short = True
                    raise
                finally:
                    closing.shield = True
                    closing.deadline = trio.current_time() + CLOSE_TIMEOUT
                    # `_Opened` sees to the source. That leaves an iterator that the
                    # source made, or a generator that a context manager gave us.
                    if iterator is not iterable or isinstance(iterator, AsyncGenerator):
                        await _close(iterator)
        except ExceptionGroup as group:
            if len(group.exceptions) > 1 or group.exceptions[0] is not read_error:
                raise
            # A nursery in the context manager wrapped the error of the read.
        else:
            return
    if closing.cancelled_caught:
        logger.error(
            "closing the stream of %r timed out after %g s",
            name_of(open_fn),
            CLOSE_TIMEOUT,
        )
    if read_error is not None:
        raise_as_is(read_error)
    if cut_short:
        # The timeout's `Cancelled` replaced the one that ended the read. If that one
        # was the stream's own, it is gone, and returning would pass for a clean end.
        await checkpoint_if_cancelled()
        raise trio.BrokenResourceError(
            "the stream cancelled its own read, and then closing it timed out"
        )


def _without_cancelled(exc: BaseException | None) -> BaseException | None:
    if isinstance(exc, BaseExceptionGroup):
        cancelled, rest = exc.split(trio.Cancelled)
        return exc if cancelled is None else rest
    return None if isinstance(exc, trio.Cancelled) else exc


async def _open(
    open_fn: Callable[[], object], refuse: Callable[[Exception], object]
) -> object:
    try:
        source = open_fn()
    except TypeError as error:
        assert error.__traceback__ is not None
        if error.__traceback__.tb_next is None:  # the call was wrong, and no code ran
            refuse(error)
            await checkpoint_if_cancelled()
        raise
    if isinstance(source, AbstractAsyncContextManager):
        return source  # even if it is awaitable too: only its exit is sure to close it
    if inspect.isawaitable(source):
        return await await_interruptibly(lambda: source)
    return source


class _Opened:
    """Enters and exits a source that is a context manager, and closes any other."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._is_manager = isinstance(source, AbstractAsyncContextManager)

    async def __aenter__(self) -> object:
        if self._is_manager:
            return await await_interruptibly(self._source.__aenter__)
        return self._source

    async def __aexit__(self, *exc_info: object) -> Any:
        if self._is_manager:
            return await self._source.__aexit__(*exc_info)
        await _close(self._source)
        return None


async def _close(source: object) -> None:
    """Call its ``aclose`` or ``close``, sync or async, if it has either."""
    if (close := _close_method(source)) is not None:
        try:
            result = close()
            if inspect.isawaitable(result):
                await result
        except GeneratorExit:
            pass
        except BaseExceptionGroup as group:
            # A nursery in a generator wraps the exception that closes it. `except*`
            # would do, but PyPy 7.3 fails in it on a group of `BaseException`.
            _, rest = group.split(GeneratorExit)
            if rest is not None:
                raise_as_is(rest)


def _close_method(source: object) -> Callable[[], object] | None:
    # The class comes first, because a proxy may answer any name that it lacks.
    for holder in (type(source), source):
        for name in ("aclose", "close"):
            try:
                if callable(getattr(holder, name)):
                    method: Callable[[], object] = getattr(source, name)
                    return method
            except Exception:
                continue
    return None


def _not_a_stream(open_fn: object, value: object) -> TypeError:
    return TypeError(
        "an open function must give an async iterable, an awaitable of one or an async"
        f" context manager of one, but {name_of(open_fn)!r} gave"
        f" {type(value).__name__!r}. For an HTTP response, write an async generator"
        " that yields its lines or bytes"
    )
