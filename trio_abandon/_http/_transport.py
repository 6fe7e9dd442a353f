"""`BaseHedgedTransport`: all of ``HedgedTransport`` but the types of its library.

It decides how each request travels: once, as a hedged `Exchange`, or over replicas.
Either way, every attempt goes out through `_send`.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from types import ModuleType, TracebackType
from typing import Any, Generic, Self, TypeVar

import trio

from .._resilience._hedger import Hedger
from .._resilience._replicas import Replicas
from .._util._checks import check_count, check_type, require_trio
from .._util._errors import logger, safe_repr
from ._exchange import Exchange
from ._httpcore import TracedRequest, mend_pool
from ._origins import Origins, ReplicaExchange
from ._overload import MAX_PAUSE, CrowdingWatch, pause_asked_for

TransportT = TypeVar("TransportT")
RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")


class BaseHedgedTransport(Generic[TransportT, RequestT, ResponseT]):
    """A subclass names its library, and also inherits that library's base transport."""

    _httpx: ModuleType

    def __init__(
        self,
        transport: TransportT | None = None,
        *,
        hedger: Hedger | None = None,
        max_attempts: int = 2,
        methods: Iterable[str] = ("GET", "HEAD", "OPTIONS"),
        timeout_header: str | None = None,
        replicas: Replicas[Any] | None = None,
    ) -> None:
        httpx = self._httpx
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise TypeError(
                f"transport must be an {httpx.__name__}.AsyncBaseTransport,"
                f" not {safe_repr(transport)}"
            )
        if hedger is not None:
            check_type("hedger", hedger, Hedger)
        check_count("max_attempts", max_attempts)
        if timeout_header is not None:
            _check_header_name(timeout_header)
        self._origins: Origins | None = None
        if replicas is not None:
            check_type("replicas", replicas, Replicas)
            if hedger is not None or max_attempts != 2:
                raise ValueError(
                    "with replicas, give hedger and max_attempts to Replicas(), not to"
                    " HedgedTransport()"
                )
            self._origins = Origins(httpx, replicas)
            hedger = replicas._hedger
        self._methods: frozenset[str] = _method_names(methods)
        self._timeout_header: str | None = timeout_header
        self._hedger: Hedger = Hedger() if hedger is None else hedger
        self._max_attempts: int = max_attempts
        self._crowding: CrowdingWatch = CrowdingWatch(self._hedger)
        # Whether a cancelled HTTP/2 request was found to be beyond our mending.
        self._loses_streams: bool = False
        self._transport: Any = (
            httpx.AsyncHTTPTransport() if transport is None else transport
        )
        mend_pool(getattr(self._transport, "_pool", None))

    async def handle_async_request(self, request: RequestT) -> ResponseT:
        """Send ``request``, hedged if that is safe.

        If this is cancelled, every attempt is cancelled and closed first.
        """
        require_trio("HedgedTransport()")
        httpx, origins = self._httpx, self._origins
        given: Any = request
        new_request = partial(TracedRequest, given, self._stop_hedging)
        repeatable = (
            given.method in self._methods
            # Only a body that is already in memory can be read twice.
            and type(given.stream) is httpx.ByteStream
            and not self._loses_streams
        )
        response: ResponseT
        if origins is None:
            if repeatable:
                exchange = Exchange(httpx, new_request, self._send_and_listen)
                response = await exchange.run(self._race)
            else:
                response = await self._send_and_listen(new_request())
        elif origins.serve(given.url):
            spread = ReplicaExchange(
                httpx, new_request, self._send, origins, repeatable
            )
            race = partial(origins.replicas._run, hedge=repeatable)
            response = await spread.run(race)
            # Only the outcome counts. A refusal that another replica made up for is
            # that one replica's trouble, and must not stop the hedges to the others.
            if self._crowding.blames_hedges(response):
                self._hedger.pause(MAX_PAUSE)
        else:
            # Another service's latency and refusals say nothing about the replicas.
            response = await self._send(new_request())
        return response

    def _race(
        self, attempt: Callable[[], Awaitable[Any]], **options: Any
    ) -> Awaitable[Any]:
        return self._hedger.run(*[attempt] * self._max_attempts, **options)

    async def _send(self, request: TracedRequest) -> Any:
        """Hand one attempt to the transport under this one."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._timeout_header is not None:
            _tell_time_left(request.copy.headers, self._timeout_header)
        return await request.send(self._transport)

    async def _send_and_listen(self, request: TracedRequest) -> Any:
        """Send, and pause the hedger if the service has had enough."""
        response = await self._send(request)
        if self._crowding.blames_hedges(response):
            self._hedger.pause(MAX_PAUSE)
        elif seconds := pause_asked_for(response):
            self._hedger.pause(seconds)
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
        """Close the transport under this one.

        It neither cancels nor waits for requests that are running, so end those first.
        If this is cancelled, the inner transport decides what happens. The default one
        shields its closing, so every connection is closed all the same.
        """
        await self._transport.aclose()


def _method_names(methods: Iterable[str]) -> frozenset[str]:
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        raise TypeError(
            f"methods must be a collection of str, not {safe_repr(methods)}"
        )
    names = list(methods)
    for name in names:
        check_type("each of methods", name, str)
    return frozenset(name.upper() for name in names)


def _check_header_name(name: str) -> None:
    check_type("timeout_header", name, str)
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError(f"timeout_header must be the name of a header, not {name!r}")


def _tell_time_left(headers: Any, name: str) -> None:
    """Set a header to the milliseconds until the deadline, unless it asks for fewer."""
    left = (trio.current_effective_deadline() - trio.current_time()) * 1000
    given = headers.get(name, "")
    if re.fullmatch("[0-9]{1,12}", given) and int(given) <= left:
        return
    if left < 10**12 - 1:  # the most that `CancelMiddleware` reads
        headers[name] = str(round(max(left, 1)))
