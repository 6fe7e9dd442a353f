"""`BaseHedgedTransport`: all of `HedgedTransport` but the types of its library."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial
from types import TracebackType
from typing import Any, ClassVar, Generic, Self, TypeVar

import trio

from .._resilience._hedger import Hedger
from .._util._checks import check_count, check_type, require_trio
from .._util._errors import safe_repr
from .._util._log import logger
from ._exchange import Exchange, Library
from ._overload import MAY_ASK_FOR_PAUSE, CrowdingWatch, pause_asked_for
from ._pool import TracedRequest, mend_pool

TransportT = TypeVar("TransportT")
RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")


class BaseHedgedTransport(Generic[TransportT, RequestT, ResponseT]):
    """A subclass names its library, and also inherits that library's base transport."""

    _library: ClassVar[Library]

    def __init__(
        self,
        transport: TransportT | None = None,
        *,
        hedger: Hedger | None = None,
        max_attempts: int = 2,
        methods: Iterable[str] = ("GET", "HEAD", "OPTIONS"),
        timeout_header: str | None = None,
    ) -> None:
        httpx = self._library.module
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise TypeError(
                f"transport must be an {httpx.__name__}.AsyncBaseTransport,"
                f" not {safe_repr(transport)}"
            )
        if hedger is not None:
            check_type("hedger", hedger, Hedger)
        check_count("max_attempts", max_attempts)
        if isinstance(methods, str) or not isinstance(methods, Iterable):
            raise TypeError(
                f"methods must be a collection of str, not {safe_repr(methods)}"
            )
        self._methods: set[str] = set()
        for method in methods:
            check_type("each of methods", method, str)
            self._methods.add(method.upper())
        if timeout_header is not None:
            check_type("timeout_header", timeout_header, str)
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", timeout_header, re.ASCII):
                raise ValueError(
                    "timeout_header must be the name of a header,"
                    f" not {timeout_header!r}"
                )
        self._timeout_header: str | None = timeout_header
        self._transport: Any = (
            httpx.AsyncHTTPTransport() if transport is None else transport
        )
        self._hedger: Hedger = Hedger() if hedger is None else hedger
        self._max_attempts: int = max_attempts
        self._crowding: CrowdingWatch = CrowdingWatch(self._hedger)
        self._loses_streams: bool = False
        mend_pool(getattr(self._transport, "_pool", None))

    async def handle_async_request(self, request: RequestT) -> ResponseT:
        """Send `request`, hedged if that is safe."""
        require_trio("HedgedTransport()")
        given: Any = request
        new_request = partial(TracedRequest, given, self._stop_hedging)
        response: ResponseT
        if (
            given.method in self._methods
            # Only a body that is already in memory can be read twice.
            and type(given.stream) is self._library.module.ByteStream
            and not self._loses_streams
        ):
            exchange = Exchange(new_request, self._send, self._library)
            response = await exchange.run(self._hedger, self._max_attempts)
        else:
            response = await self._send(new_request())
        return response

    async def _send(self, traced: TracedRequest) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._timeout_header is not None:
            _tell_time_left(traced.request.headers, self._timeout_header)
        response = await traced.send(self._transport)
        status = response.status_code
        if status in MAY_ASK_FOR_PAUSE:
            seconds = pause_asked_for(response.headers)
            self._hedger.pause(seconds)
            # A bare 503 tells of a replica that is down, and not of too many requests.
            if seconds or status in (429, 529):
                self._crowding.note_refusal()
        return response

    def _stop_hedging(self) -> None:
        if not self._loses_streams:
            self._loses_streams = True
            logger.warning(
                "HedgedTransport cannot reset HTTP/2 streams with this version of"
                " httpcore, so it sends each request once from now on"
            )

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


def _tell_time_left(headers: Any, name: str) -> None:
    """Set a header to the milliseconds until the deadline, unless it asks for fewer."""
    left = (trio.current_effective_deadline() - trio.current_time()) * 1000
    given = headers.get(name, "")
    if re.fullmatch("[0-9]{1,12}", given) and int(given) <= left:
        return
    if left < 10**12 - 1:  # the most that `CancelMiddleware` reads
        headers[name] = str(round(max(left, 1)))
