"""The block of `Hedger.stream`.

The winner outlives the race, so the streams are read by subtasks of a scope that spans
the block. The race is an ordinary hedged call, whose attempts each fork one of those
subtasks and wait until it is ready.
"""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from .._cancel._errors import cancel_reason, is_cancellation
from .._cancel._token import CancelToken
from .._scope._open_scope import open_scope
from .._scope._tolerance import Tolerate, check_tolerate, is_tolerated
from .._util._checks import (
    check_callables,
    check_hook,
    check_number,
    name_of,
    require_trio,
)
from .._util._errors import raise_as_is
from .._util._log import log_error
from ._stream_attempt import StreamAttempt
from ._stream_source import OpenFn, without_cancelled

T = TypeVar("T")

_EXITED = "the block of Hedger.stream() exited"


class StreamBlock(Generic[T]):
    """`race` is the hedger's ``run``."""

    def __init__(
        self,
        race: Callable[..., Awaitable[StreamAttempt[T]]],
        open_fns: tuple[OpenFn[T], ...],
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
        self._manager = open_scope(token=token, name="Hedger.stream")
        self._race = partial(race, tolerate=tolerate, timeout=timeout)
        self._open_fns = open_fns
        self._ready = ready
        self._tolerate = tolerate
        self._token = token
        self._entered = False
        self._attempts: list[StreamAttempt[T]] = []
        self._winner: StreamAttempt[T] | None = None
        self._misuses: list[Exception] = []

    @enable_ki_protection
    async def __aenter__(self) -> AsyncIterator[T]:
        require_trio("Hedger.stream()")
        if self._entered:
            raise RuntimeError("a Hedger.stream() serves one block: call it again")
        self._entered = True
        self._scope = await self._manager.__aenter__()
        try:
            self._winner = await self._race(
                *[partial(self._start, open_fn) for open_fn in self._open_fns],
                discard=lambda loser: loser.stop("another stream was ready first"),
            )
        except BaseException as exc:
            await self.__aexit__(type(exc), exc, exc.__traceback__)
            raise
        return _Items(self._winner)

    def _start(self, open_fn: OpenFn[T]) -> Coroutine[Any, Any, StreamAttempt[T]]:
        coro = self._attempt(open_fn)
        # Errors and cancellation reasons show the name of the coroutine.
        coro.__qualname__ = name_of(open_fn)  # type: ignore[attr-defined]
        return coro

    @enable_ki_protection
    async def _attempt(self, open_fn: OpenFn[T]) -> StreamAttempt[T]:
        attempt = StreamAttempt(open_fn, self._ready, self._token, self._fail)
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
        self._scope.cancel(f"{type(misuse).__name__} in Hedger.stream()")

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        reason = _EXITED
        if isinstance(exc, trio.Cancelled):
            reason = str(cancel_reason(exc))
        for attempt in self._attempts:
            attempt.stop(reason)
        escaped = None
        try:
            # The scope is not shown `exc`, which it would put in a group.
            await self._manager.__aexit__(None, None, None)
        except BaseException as raised:
            escaped = raised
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

        `exc` is the body's. `escaped` is the scope's: a cancellation, or a Ctrl-C and
        its like from an attempt.
        """
        error = exc
        if escaped is not None or self._misuses:
            error = without_cancelled(exc)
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
                logging.ERROR, self._misuses.pop(0), "Hedger.stream() was misused"
            )
        for index, attempt in enumerate(self._attempts):
            if (unseen := attempt.take_error()) is not None:
                lost = attempt is not self._winner
                routine = lost and is_tolerated(unseen, self._tolerate)
                level = logging.INFO if routine else logging.WARNING
                log_error(level, unseen, "attempt %d of a hedged stream failed", index)
        self._attempts.clear()  # they refer to this block: leave no cycle
        self._winner = None
        return error


class _Items(Generic[T]):
    """What the caller iterates over: the winner's items, and none of its methods."""

    def __init__(self, winner: StreamAttempt[T]) -> None:
        self._winner = winner

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, T]:
        return self._winner.receive()
