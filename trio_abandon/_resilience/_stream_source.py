"""Opening and closing a user's stream, in whichever form it comes."""

from __future__ import annotations

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
)
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeAlias, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._util._checks import name_of
from .._util._ctrl_c import await_interruptibly
from .._util._errors import raise_as_is
from .._util._log import logger

T = TypeVar("T")

OpenFn: TypeAlias = Callable[
    [],
    AsyncIterable[T]
    | Awaitable[AsyncIterable[T]]
    | AbstractAsyncContextManager[AsyncIterable[T], Any],
]

#: The seconds that a stream may take to close.
CLOSE_TIMEOUT = 5.0


async def read_stream(
    open_fn: OpenFn[T],
    read: Callable[[AsyncIterator[T]], Awaitable[None]],
    refuse: Callable[[Exception], object],
) -> None:
    """Open a stream, give its iterator to `read`, and close it even if cancelled.

    If `open_fn` needs arguments, or gives something that is no stream, `refuse` gets
    the `TypeError`, and must cancel this call.

    Call it under Ctrl-C protection, or an interrupt could skip the closing.
    """
    read_error = None
    cut_short = False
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
                    read_error, cut_short = without_cancelled(error), True
                    raise
                finally:
                    closing.shield = True
                    closing.deadline = trio.current_time() + CLOSE_TIMEOUT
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


def without_cancelled(exc: BaseException | None) -> BaseException | None:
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
    if inspect.isawaitable(source) and not isinstance(
        source, AbstractAsyncContextManager
    ):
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
        except* GeneratorExit:
            pass  # a nursery in a generator wraps the exception that closes it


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
        "each of open_fns must give an async iterable, an awaitable of one or an async"
        f" context manager of one, but {name_of(open_fn)!r} gave"
        f" {type(value).__name__!r}. For an HTTP response, write an async generator"
        " that yields its lines or bytes"
    )
