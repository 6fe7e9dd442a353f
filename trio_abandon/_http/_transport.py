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
from ._exchange import Exchange
from ._library import Library
from ._overload import OverloadWatch
from ._pool_guard import GuardedRequest, PoolGuard, Trace, guard_of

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
        library = self._library
        if not isinstance(transport, library.base_transport | None):
            raise TypeError(
                f"transport must be an {library.name}.AsyncBaseTransport,"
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
            library.default_transport() if transport is None else transport
        )
        self._hedger: Hedger = Hedger() if hedger is None else hedger
        self._max_attempts: int = max_attempts
        self._overload: OverloadWatch = OverloadWatch(self._hedger)
        self._guard: PoolGuard = guard_of(self._transport)

    async def handle_async_request(self, request: RequestT) -> ResponseT:
        """Send `request`, hedged if that is safe."""
        given: Any = request
        require_trio("HedgedTransport()")
        send = partial(self._send_copy, given, trio.current_effective_deadline())
        new_request = partial(
            GuardedRequest, self._guard, send, given.extensions.get("trace")
        )
        response: ResponseT
        if (
            given.method in self._methods
            # Only a body that is already in memory can be read twice.
            and type(given.stream) is self._library.in_memory_body
            and not self._guard.loses_streams
        ):
            exchange = Exchange(new_request, self._library)
            response = await exchange.run(self._hedger, self._max_attempts)
        else:
            response = await new_request().send()
        return response

    async def _send_copy(self, request: Any, deadline: float, trace: Trace) -> Any:
        # The transport under us may change its request, as a signing one does.
        # Not `copy.copy`, which goes through pickling's hooks and drops the body.
        own = object.__new__(type(request))
        vars(own).update(vars(request))
        own.headers = request.headers.copy()
        own.extensions = {**request.extensions, "trace": trace}
        if self._timeout_header is not None:
            _tell_time_left(own.headers, self._timeout_header, deadline)
        response = await self._transport.handle_async_request(own)
        if response.status_code in (429, 503):
            self._overload.note_refusal(response)
        return response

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


def _tell_time_left(headers: Any, name: str, deadline: float) -> None:
    """Set a header to the milliseconds until `deadline`, unless it asks for fewer."""
    left = (deadline - trio.current_time()) * 1000
    given = headers.get(name, "")
    if re.fullmatch("[0-9]{1,12}", given) and int(given) <= left:
        return
    if left < 10**12 - 1:  # the most that `CancelMiddleware` reads
        headers[name] = str(round(max(left, 1)))
