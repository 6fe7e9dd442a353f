"""`CancelMiddleware`: its arguments, and the kinds of connection that it serves."""

from __future__ import annotations

import math
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, final

from trio.lowlevel import in_trio_task

from .._cancel._token import CancelToken
from .._util._checks import (
    check_callable,
    check_count,
    check_number,
    check_sync_fn,
    check_type,
)
from ._load import Load, MiddlewareStatistics
from ._messages import Message, plain_error
from ._request import Request, Settings

# Enough for 30 years. `int` is slow on thousands of digits, or refuses them.
_MAX_DIGITS = 12

_NEEDS_TRIO = (
    "CancelMiddleware needs Trio, and this server does not run on it. Use"
    " `hypercorn --worker-class trio`, or give a TestClient backend='trio'."
)


@final
class CancelMiddleware:
    """Give each request of the ASGI ``app`` a token, and cancel work that nobody wants.

    ::

        app = CancelMiddleware(app, token=shutdown, grace=10, timeout=30)

    What you set cancels any handler: ``timeout`` with the reason ``"deadline"``, and
    ``token`` with its own reason, ``grace`` seconds after it was cancelled. Once
    ``token`` is cancelled, new requests get 503 at once.

    What the client does cancels the request's `current_token`: a hang-up with
    ``"client-disconnected"``, and the request header ``timeout_header``, in whole
    milliseconds, with ``"deadline"``. It cancels the handler only if the request's
    method is in ``methods`` and no response has begun. So a client cannot cut a write
    in half, or make a response's cleanup be skipped.

    The client gets 504 for a deadline and 503 for a token, without waiting for the
    handler to unwind. ``error_app(status)`` returns the ASGI app that sends these. A
    response that had begun is broken off, so that the client sees an error. Where that
    cannot be done, it is left to finish. After a complete response, only a token
    cancels the app.

    The app works on at most ``max_requests`` responses at once. Another request waits
    up to ``max_wait`` seconds for its turn, and then gets 503 with ``Retry-After``.

    A WebSocket has a token too, which a hang-up cancels. After ``token`` and ``grace``,
    it is closed with 1012 and its handler is cancelled. No other option applies to it.

    The app's errors come out ungrouped. To see a disconnect, the middleware reads up to
    1 MiB ahead of the app.
    """

    def __init__(
        self,
        app: Callable[[Any, Any, Any], Awaitable[None]],
        *,
        token: CancelToken | None = None,
        grace: float = 0,
        timeout: float | None = None,
        timeout_header: str | None = None,
        methods: Iterable[str] = ("GET", "HEAD", "OPTIONS"),
        max_requests: int | None = None,
        max_wait: float = 0,
        error_app: Callable[[int], Callable[..., Awaitable[None]]] | None = None,
    ) -> None:
        check_callable("app", app)
        if token is not None:
            check_type("token", token, CancelToken)
        check_number("grace", grace)
        if timeout is not None:
            check_number("timeout", timeout)
        if max_requests is not None:
            check_count("max_requests", max_requests)
        check_number("max_wait", max_wait)
        if error_app is not None:
            check_sync_fn("error_app", error_app)
        self._app = app
        self._header = None if timeout_header is None else _header_name(timeout_header)
        self._http = Settings(
            app=app,
            shutdown=token,
            grace=grace,
            timeout=math.inf if timeout is None else timeout,
            methods=_method_names(methods),
            error_app=plain_error if error_app is None else error_app,
            load=Load(math.inf if max_requests is None else max_requests, max_wait),
        )
        self._websocket = Settings(
            app=app,
            shutdown=token,
            grace=grace,
            timeout=math.inf,
            methods=frozenset(),
            error_app=plain_error,
            load=Load(math.inf, 0),
        )

    async def __call__(
        self,
        scope: Any,
        receive: Callable[[], Awaitable[Any]],
        send: Callable[[Any], Awaitable[None]],
    ) -> None:
        if not in_trio_task():
            # An error alone would tell the server that we know nothing of lifespans,
            # and it would start, to fail every request.
            if scope["type"] == "lifespan":
                await receive()
                await send({"type": "lifespan.startup.failed", "message": _NEEDS_TRIO})
            raise RuntimeError(_NEEDS_TRIO)
        if scope["type"] == "http":
            client_timeout = self._client_timeout(scope)
            await Request(self._http, scope, receive, send, client_timeout).run()
        elif scope["type"] == "websocket":
            await Request(self._websocket, scope, receive, send, math.inf).run()
        else:
            await self._app(scope, receive, send)

    def statistics(self) -> MiddlewareStatistics:
        """Count this middleware's HTTP requests. Any thread may call this."""
        return self._http.load.statistics()

    def _client_timeout(self, scope: Message) -> float:
        header = self._header
        if header is not None:
            found = [text for name, text in scope["headers"] if name.lower() == header]
            if len(found) == 1 and len(found[0]) <= _MAX_DIGITS and found[0].isdigit():
                return int(found[0]) / 1000
        return math.inf


def _header_name(name: str) -> bytes:
    check_type("timeout_header", name, str)
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError(f"timeout_header must be the name of a header, not {name!r}")
    return name.lower().encode()


def _method_names(methods: Iterable[str]) -> frozenset[str]:
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        raise TypeError(f"methods must be a collection of names, not {methods!r}")
    names = list(methods)
    for name in names:
        check_type("each of methods", name, str)
    return frozenset(name.upper() for name in names)
