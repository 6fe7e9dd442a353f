"""Spreading requests over the origins of a `Replicas`.

All of this happens below the client, which goes on believing that it talks to the
origin in the request's URL. So its cookies, its credentials, ``response.url`` and
relative redirects all belong to that origin, whichever replica has answered. Each
attempt is addressed to its replica in full: the connection, the TLS name and ``Host``.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from types import ModuleType
from typing import Any, NamedTuple

from .._resilience._hedge import NoMoreAttempts
from .._resilience._replicas import Replicas
from .._util._errors import safe_repr
from ._exchange import READ_AHEAD_LIMIT, Exchange, Unavailable, as_stream, discard
from ._httpcore import TracedRequest
from ._overload import forbids_retry, pause_asked_for

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    """What makes two URLs the same server (RFC 6454)."""

    scheme: str
    host: bytes
    port: int | None

    @classmethod
    def of(cls, url: Any) -> Origin:
        port = url.port
        if port is None:
            port = _DEFAULT_PORTS.get(url.scheme)
        return cls(url.scheme, url.raw_host, port)

    def put_in(self, url: Any) -> Any:
        """``url``, with this origin in place of its own."""
        host = self.host.decode("ascii")
        return url.copy_with(scheme=self.scheme, host=host, port=self.port)


class Origins:
    """The targets of a `Replicas`, read as origins. It follows their changes."""

    def __init__(self, httpx: ModuleType, replicas: Replicas[Any]) -> None:
        self.replicas = replicas
        self._httpx = httpx
        self._read_targets()

    def _read_targets(self) -> None:
        targets = self.replicas.targets
        origins = [self._parse(target) for target in targets]
        self._by_target = dict(zip(targets, origins, strict=True))
        self._all = frozenset(origins)
        self._targets = targets

    def _parse(self, target: object) -> Origin:
        problem = (
            "each target of replicas must be an origin, such as"
            f" 'https://east.example:8443', not {safe_repr(target)}"
        )
        if not isinstance(target, str | self._httpx.URL):
            raise TypeError(problem)
        try:
            url = self._httpx.URL(target)
        except self._httpx.InvalidURL as error:
            raise ValueError(problem) from error
        if url.scheme not in _DEFAULT_PORTS or not url.raw_host:
            raise ValueError(problem)
        if url.raw_path != b"/" or url.userinfo or url.fragment:
            raise ValueError(problem)  # we would drop these without a word
        return Origin.of(url)

    def serve(self, url: Any) -> bool:
        """Whether ``url`` is for one of the origins."""
        if self.replicas.targets is not self._targets:
            self._read_targets()
        return Origin.of(url) in self._all

    def of_target(self, target: object) -> Origin:
        # The targets may have changed since this attempt's call began.
        return self._by_target.get(target) or self._parse(target)


class ReplicaExchange(Exchange):
    """An exchange whose attempts each go to another replica.

    A request that is not ``repeatable`` is spread too. It moves on to another replica
    only if it could not connect, so that no server can have seen it.
    """

    def __init__(
        self,
        httpx: ModuleType,
        new_request: Callable[[], TracedRequest],
        send: Callable[[TracedRequest], Awaitable[Any]],
        origins: Origins,
        repeatable: bool,
    ) -> None:
        super().__init__(httpx, new_request, send)
        self._origins = origins
        self._repeatable = repeatable

    async def _send_to(self, target: object, request: TracedRequest) -> Any:
        copy = request.copy
        if type(copy.stream) is not self._httpx.ByteStream:
            copy.stream = as_stream(self._httpx, _OneUseBody)(copy.stream, request)
        asked, replica = Origin.of(copy.url), self._origins.of_target(target)
        if replica != asked:
            # A `Host` of the user's own names the service, whichever server has it.
            has_own_host = copy.headers.get("host") != copy.url.netloc.decode("ascii")
            copy.url = replica.put_in(copy.url)
            if not has_own_host:
                copy.headers["Host"] = copy.url.netloc.decode("ascii")
        response = await self._send(request)
        if seconds := pause_asked_for(response):
            self._origins.replicas.pause(target, seconds)
        if replica != asked and response.has_redirect_location:
            self._redirect_home(response, replica, asked)
        if self._repeatable and _has_short_body(response):
            is_answer = self._failure_of(response, is_extra=False) is None
            if is_answer:
                await self._read_body(response)
        return response

    async def _read_body(self, response: Any) -> None:
        """Move the body to memory, as a part of the attempt.

        Servers write the headers and the body apart, so one that dies under load has
        usually begun some responses. Had such a response won with its headers, its
        call would fail, though another replica could have answered.
        """
        stream = response.stream
        try:
            chunks = [chunk async for chunk in stream]
        finally:
            await discard(stream)
        response.stream = self._httpx.ByteStream(b"".join(chunks))

    def _redirect_home(self, response: Any, replica: Origin, asked: Origin) -> None:
        """Rewrite a replica's redirect to itself, as a reverse proxy does.

        Many frameworks build it from ``Host``, say to add a slash. The client would
        take it for another site's, and drop its credentials and cookies.
        """
        try:
            location = self._httpx.URL(response.headers["location"])
            if not location.scheme:  # as in "//host/path"
                location = location.copy_with(scheme=replica.scheme)
        except self._httpx.InvalidURL:
            return  # the client reports it
        if Origin.of(location) == replica:
            response.headers["location"] = str(asked.put_in(location))

    def _failure_of(self, response: Any, is_extra: bool) -> type[Exception] | None:
        # Before an extra attempt that is not repeatable, nothing was sent.
        failure = super()._failure_of(response, is_extra and self._repeatable)
        if failure not in (Unavailable, NoMoreAttempts):
            return failure
        # A 429 or a 5xx is this replica's trouble. The next attempt goes to another
        # one, so it adds nothing to that trouble.
        if self._repeatable and not forbids_retry(response.headers):
            return Unavailable
        return NoMoreAttempts

    def _may_repeat(self, request: TracedRequest, error: Exception) -> bool:
        if self._repeatable:
            return True
        # The error alone is no proof. A transport under us may have sent the request,
        # lost the connection, and failed to connect for its own second try.
        httpx = self._httpx
        no_connection = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
        return isinstance(error, no_connection) and not request.sent


def _has_short_body(response: Any) -> bool:
    """Whether a body is still to come, and is known to fit in memory.

    One of unknown length may be a stream of events, which must not be held back.
    """
    if response.is_closed or response.status_code == 101:
        return False
    if "transfer-encoding" in response.headers:
        return False  # it overrides the length (RFC 9112, section 6.3)
    length = response.headers.get("content-length", "")
    return bool(re.fullmatch("[0-9]{1,12}", length)) and int(length) <= READ_AHEAD_LIMIT


class _OneUseBody:
    """A streamed body, which counts as sent as soon as anyone reads it.

    A transport under us may read it before connecting, to sign it. Another attempt
    would then send what is left of it, which is nothing.
    """

    def __init__(self, stream: AsyncIterable[bytes], request: TracedRequest) -> None:
        self._stream = stream
        self._request = request

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._request.sent = True
        return aiter(self._stream)
