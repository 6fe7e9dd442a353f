"""`Exchange`: the attempts at one request, and which one's outcome the caller gets.

An attempt ends in one of four ways:

- It brings an *answer*, which wins.
- The server is *unavailable*, so the next attempt starts at once.
- It is *refused*. Another attempt would add to the trouble, and one of ours may even
  have caused it: a second request can pass a limit on concurrency, or repeat a nonce
  or an idempotency key. So nothing more starts, but a running attempt may still win.
- It raises an error that any attempt would, such as for a bad URL. The call fails.

The hedger sees only successes and exceptions. So the response of a failed attempt is
kept here, and is returned if nothing better comes, as it would be without hedging.
"""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from functools import cache
from types import ModuleType
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from .._resilience._hedge import NoMoreAttempts
from .._scope._discard import DISCARD_TIMEOUT, discard_value
from .._util._ctrl_c import await_interruptibly
from .._util._errors import log_error, raise_as_is
from ._httpcore import TracedRequest
from ._overload import forbids_retry

#: The most bytes of a body that are read before the caller asks for them.
READ_AHEAD_LIMIT = 1024 * 1024


class Unavailable(Exception):
    """The failure of an attempt that another may replace."""


class _RefusedRequest(NoMoreAttempts):
    """A refusal that is about the request, and says nothing of the server's health."""

    blames_target = False


class Exchange:
    """Serves one call. Each attempt is ``send(new_request())``.

    ``httpx`` is the module of either library, since each accepts only its own classes.
    """

    def __init__(
        self,
        httpx: ModuleType,
        new_request: Callable[[], TracedRequest],
        send: Callable[[TracedRequest], Awaitable[Any]],
    ) -> None:
        self._httpx = httpx
        self._new_request = new_request
        self._send = send
        # What another attempt might not meet. A bad URL or header would fail again.
        self._transient: tuple[type[Exception], ...] = (
            httpx.TimeoutException,
            httpx.NetworkError,
            httpx.ProxyError,
            httpx.RemoteProtocolError,
        )
        self._started = 0
        self._running: dict[int, TracedRequest] = {}  # by the attempt's number
        self._errors: dict[int, Exception] = {}  # in the order of their ends
        # Once an attempt is refused: the one whose outcome stands if none wins. It is
        # the earliest that was running then, which a later one cannot have provoked.
        self._standing: int | None = None
        # A response that did not win, but may turn out to be the answer.
        self._kept: Any = None

    async def _send_to(self, target: object, request: TracedRequest) -> Any:
        """Send one attempt. Only replicas have a ``target``."""
        return await self._send(request)

    def _failure_of(self, response: Any, is_extra: bool) -> type[Exception] | None:
        """What the hedger is to hear of a response. None if it is an answer."""
        status = response.status_code
        if status in (502, 503, 504) and not forbids_retry(response.headers):
            return Unavailable
        if status == 429 or 500 <= status < 600:
            return NoMoreAttempts
        if status in (408, 409) or (is_extra and 400 <= status < 500):
            return _RefusedRequest
        # A hedge can overtake a first attempt that was held up on its way. The server
        # then takes the first for the replay, and answers it with one of these.
        if status in (400, 401, 403) and len(self._running) > 1:
            return _RefusedRequest
        return None

    def _may_repeat(self, request: TracedRequest, error: Exception) -> bool:
        """Whether another attempt may follow one that met a transient error."""
        return True

    @enable_ki_protection
    async def run(self, race: Callable[..., Awaitable[Any]]) -> Any:
        """Return one response or raise one error, as plain httpx does.

        ``race(attempt, **options)`` is the hedged call. It takes the options of
        `Hedger.run`, and calls ``attempt`` for each attempt.
        """
        tolerate = (Unavailable, NoMoreAttempts, *self._transient)
        try:
            try:
                return await race(self._attempt, tolerate=tolerate, discard=_close)
            except BaseExceptionGroup as group:
                failed, interrupts = group.split(Exception)
            if failed is None:
                self._errors.clear()  # the scope has logged them
            error = self._pick_error() if interrupts is None else _ungrouped(interrupts)
            self._log_errors_but(error)
            if error is not None:
                raise_as_is(error)
            response, self._kept = self._kept, None
            return response
        finally:
            self._errors.clear()  # their tracebacks refer to this object
            if self._kept is not None:
                await self._drop_kept()

    def _pick_error(self) -> Exception | None:
        """What a call with no winner raises, or None if it gives the kept response."""
        for error in self._errors.values():
            if not isinstance(error, self._transient):
                return error
        if self._standing in self._errors:
            return self._errors[self._standing]
        if self._kept is not None:
            return None
        return list(self._errors.values())[-1]

    def _log_errors_but(self, raised: BaseException | None) -> None:
        for error in self._errors.values():
            if error is not raised:
                log_error(logging.INFO, error, "an attempt at a hedged request failed")

    @enable_ki_protection
    async def _attempt(self, target: object = None) -> Any:
        """Return a response that wins, or raise what the hedger is to act on.

        A response that does not win is closed, unless the caller may yet get it.
        """
        if self._standing is not None:
            raise _RefusedRequest  # forked before the hedger had heard of the refusal
        number = self._started
        self._started += 1
        request = self._running[number] = self._new_request()
        try:
            if self._kept is not None:
                await self._drop_kept()  # this attempt may need its pool slot
            response = await await_interruptibly(self._send_to, target, request)
            failure = self._failure_of(response, is_extra=number > 0)
            if failure is None:
                return response
            if failure is not Unavailable and self._standing is None:
                self._standing = min(self._running)
            if number == self._standing and self._any_queued():
                self._kept = response
                if not await self._free_slot(response):
                    self._kept = None
                    return response  # it cannot wait for the others, so it wins
        except Exception as error:
            self._errors[number] = error
            transient = isinstance(error, self._transient)
            if transient and not self._may_repeat(request, error):
                raise NoMoreAttempts("the request may have been sent") from None
            raise
        finally:
            del self._running[number]
        # With no refusal, the caller gets the outcome of the attempt that ends last.
        is_last = self._standing is None and not self._running
        if is_last or number == self._standing:
            self._kept = response
        else:
            await discard(response)
        raise failure(f"status {response.status_code}")

    def _any_queued(self) -> bool:
        return any(request.queued for request in self._running.values())

    async def _free_slot(self, response: Any) -> bool:
        """Move the body to memory while an attempt may be queued for its connection.

        Otherwise each would wait for the other, until the pool's timeout. False if the
        body is too long for that.
        """
        if not response.is_closed:
            body = as_stream(self._httpx, _ReadAhead)(response.stream)
            response.stream = body
            try:
                if not await await_interruptibly(body.fill, self._any_queued):
                    return not self._any_queued()
            except BaseException:
                await self._drop_kept()
                raise
            await discard(body)
        return True

    async def _drop_kept(self) -> None:
        response, self._kept = self._kept, None
        await discard(response)


def _ungrouped(interrupts: BaseExceptionGroup[BaseException]) -> BaseException:
    """The bare `trio.Cancelled` or Ctrl-C that plain httpx would have raised."""
    _, urgent = interrupts.split(trio.Cancelled)  # the next checkpoint raises it again
    error: BaseException = interrupts if urgent is None else urgent
    while isinstance(error, BaseExceptionGroup):
        if urgent is not None and len(error.exceptions) > 1:
            break  # one `Cancelled` is as good as several, but these may differ
        error = error.exceptions[0]
    return error


async def _close(response: Any) -> None:
    await response.aclose()


async def discard(response: Any) -> None:
    """Close a response or a body, even if cancelled, and log what goes wrong."""
    await discard_value(_close, response, DISCARD_TIMEOUT, "attempt")


@cache
def as_stream(httpx: ModuleType, cls: type) -> type:
    """Make ``cls`` a subclass of the library's class for bodies, as it demands."""
    return type(cls.__name__, (cls, httpx.AsyncByteStream), {})


class _ReadAhead:
    """Stands in for a response's ``stream``, and gives the same bytes and error."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._chunks: list[bytes] = []
        self._rest: AsyncIterator[bytes] = aiter(stream)
        self._error: Exception | None = None
        self._closed = False

    async def fill(self, wanted: Callable[[], bool]) -> bool:
        """Read to the end. False if it stops at the limit, or once not ``wanted``."""
        size = 0
        try:
            async for chunk in self._rest:
                self._chunks.append(chunk)
                size += len(chunk)
                if size > READ_AHEAD_LIMIT or not wanted():
                    return False
        except Exception as error:
            self._error = error
        return True

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk
        if self._error is not None:
            raise_as_is(self._error)
        if not self._closed:
            async for chunk in self._rest:
                yield chunk

    async def aclose(self) -> None:
        """Close the stream underneath. What has been read ahead can still be read."""
        if not self._closed:
            self._closed = True
            # httpcore's generators are nested, and closing the outer one leaves the
            # others to the garbage collector, which warns. `Cancelled` ends them all.
            with trio.CancelScope() as scope:
                scope.cancel()
                await self.fill(lambda: True)
            await self._stream.aclose()
            if isinstance(self._rest, AsyncGenerator):
                await self._rest.aclose()
