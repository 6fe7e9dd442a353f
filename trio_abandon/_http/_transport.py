"""`HedgedTransport`: sends a slow or failed request again."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from types import TracebackType
from typing import Self, final

import trio

from .._resilience._hedger import Hedger
from .._scope._discard import discard_value
from .._scope._open_scope import DISCARD_TIMEOUT
from .._util._checks import check_count, check_type
from .._util._errors import raise_as_is
from .._util._log import exc_info, logger
from ._pool_guard import PoolGuard, Trace

try:
    import httpx
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(
        "trio_abandon.httpx needs httpx: pip install 'trio_abandon[httpx]'"
    ) from _missing


class _Unavailable(Exception):
    """The failure of an attempt that got a 502, 503 or 504."""


# What another attempt might not meet. A bad URL or header would fail again.
_TRANSIENT = (
    _Unavailable,
    httpx.TimeoutException,
    httpx.NetworkError,
    httpx.ProxyError,
    httpx.RemoteProtocolError,
)


@final
class HedgedTransport(httpx.AsyncBaseTransport):
    """An httpx transport that sends a slow or failed request again.

    The first attempt to bring response headers wins, unless its status is 502, 503 or
    504. The losers are cancelled and closed, as every attempt is when the caller is
    cancelled. If no attempt wins, the caller gets the response or the exception of
    the last one to end. httpx's timeouts apply to each attempt.

    Args:
        transport: Sends the attempts, and is closed with this one. By default a new
            ``httpx.AsyncHTTPTransport()``. Give ``verify``, ``limits`` and their like
            to it: a client with a ``transport`` does not pass its own on.
        hedger: Sets the delay and the budget. By default a new ``Hedger()``.
        max_attempts: The most attempts for one request, the first included.
        methods: The methods that are safe to send twice. Any other, and any request
            whose body is a stream, is sent once.
    """

    def __init__(
        self,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        hedger: Hedger | None = None,
        max_attempts: int = 2,
        methods: Iterable[str] = ("GET", "HEAD", "OPTIONS"),
    ) -> None:
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise TypeError(
                f"transport must be an httpx.AsyncBaseTransport, not {transport!r}"
            )
        if hedger is not None:
            check_type("hedger", hedger, Hedger)
        check_count("max_attempts", max_attempts)
        if isinstance(methods, str) or not isinstance(methods, Iterable):
            raise TypeError(f"methods must be a collection of str, not {methods!r}")
        self._methods: set[str] = set()
        for method in methods:
            check_type("each of methods", method, str)
            self._methods.add(method.upper())
        self._transport = httpx.AsyncHTTPTransport() if transport is None else transport
        self._hedger = Hedger() if hedger is None else hedger
        self._max_attempts = max_attempts
        self._guard = PoolGuard()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send `request`, hedged if that is safe."""
        send = partial(
            self._guard.send,
            partial(self._send_copy, request),
            request.extensions.get("trace"),
        )
        # Only a body that is already in memory can be read twice.
        if request.method in self._methods and type(request.stream) is httpx.ByteStream:
            return await _Exchange(send).run(self._hedger, self._max_attempts)
        return await send()

    async def _send_copy(self, request: httpx.Request, trace: Trace) -> httpx.Response:
        # The transport under us may change its request, as a signing one does.
        own = copy.copy(request)
        own.stream = request.stream
        own.headers = request.headers.copy()
        own.extensions = {**request.extensions, "trace": trace}
        return await self._transport.handle_async_request(own)

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None = None,
        exc_value: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        await self._transport.__aexit__(exc_type, exc_value, traceback)

    async def aclose(self) -> None:
        """Close the transport under this one."""
        await self._transport.aclose()


class _Exchange:
    """The attempts at one request."""

    def __init__(self, send: Callable[[], Awaitable[httpx.Response]]) -> None:
        self._send = send
        self._running = 0
        self._errors: list[Exception] = []
        # A 502, 503 or 504 that may turn out to be the answer. It holds a pool slot
        # that another attempt might be waiting for, so it is kept only while none runs.
        self._fallback: httpx.Response | None = None

    async def run(self, hedger: Hedger, max_attempts: int) -> httpx.Response:
        try:
            try:
                return await hedger.run(
                    *[self.attempt] * max_attempts, tolerate=_TRANSIENT, discard=_close
                )
            except BaseExceptionGroup as group:
                failed, interrupts = group.split(Exception)
            if failed is None:
                self._errors.clear()  # the scope has logged them
            outcome = self._settle(interrupts and _ungrouped(interrupts))
            if isinstance(outcome, BaseException):
                raise_as_is(outcome)
            return outcome
        finally:
            await self._drop_fallback()

    def _settle(
        self, interrupt: BaseException | None
    ) -> httpx.Response | BaseException:
        """Pick what a call with no winner gives, and log the errors that it omits."""
        errors, self._errors = self._errors, []
        fatal = (each for each in errors if not isinstance(each, _TRANSIENT))
        outcome: httpx.Response | BaseException | None = interrupt or next(fatal, None)
        if outcome is None:
            outcome, self._fallback = self._fallback or errors[-1], None
        for error in errors:
            if error is not outcome:
                logger.info(
                    "an attempt at a hedged request failed", exc_info=exc_info(error)
                )
        return outcome

    async def attempt(self) -> httpx.Response:
        self._running += 1
        try:
            await self._drop_fallback()
            response = await self._send()
        except Exception as exc:
            self._errors.append(exc)
            raise
        finally:
            self._running -= 1
        if response.status_code not in (502, 503, 504):
            return response
        self._fallback = response
        if self._running:
            await self._drop_fallback()
        raise _Unavailable(f"status {response.status_code}")

    async def _drop_fallback(self) -> None:
        response, self._fallback = self._fallback, None
        if response is not None:
            await discard_value(_close, response, DISCARD_TIMEOUT, "attempt")


def _ungrouped(interrupts: BaseExceptionGroup[BaseException]) -> BaseException:
    """The bare `trio.Cancelled` or Ctrl-C that plain httpx would have raised."""
    _, urgent = interrupts.split(trio.Cancelled)  # the next checkpoint raises it again
    error: BaseException = urgent or interrupts
    while isinstance(error, BaseExceptionGroup):
        if urgent and len(error.exceptions) > 1:
            break
        error = error.exceptions[0]
    return error


async def _close(response: httpx.Response) -> None:
    await response.aclose()
