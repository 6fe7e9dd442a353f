"""`CancelMiddleware`: its arguments, and the deadline of each request."""

from __future__ import annotations

import math
import re
from typing import Any, final

from .._cancel._token import CancelToken
from .._util._checks import check_callable, check_number, check_type, require_trio
from ._request import Request
from ._types import App, Message, Receive, Send

# Enough for 30 years. `int` is slow on thousands of digits, or refuses them.
_MAX_DIGITS = 12


@final
class CancelMiddleware:
    """Run each HTTP request of the ASGI `app` under a token of its own.

    The handler is cancelled with ``"client-disconnected"`` when the client hangs up,
    with ``"deadline"`` after `timeout` seconds, and with the reason of `token`,
    `grace` seconds after that was cancelled. The request header `timeout_header` can
    shorten `timeout`, in whole milliseconds.

    The client gets 504 for a deadline and 503 for a token, without waiting for the
    handler to unwind. A response that had begun is broken off. Once `token` is
    cancelled, new requests get 503 at once. After a complete response, only `token`
    cancels the app. The app's errors come out ungrouped, and other kinds of
    connection pass through.

    To see a disconnect, it reads up to 1 MiB of the request body ahead of the app.
    """

    def __init__(
        self,
        app: App,
        *,
        token: CancelToken | None = None,
        grace: float = 0,
        timeout: float | None = None,
        timeout_header: str | None = None,
    ) -> None:
        check_callable("app", app)
        if token is not None:
            check_type("token", token, CancelToken)
        check_number("grace", grace)
        if timeout is not None:
            check_number("timeout", timeout)
        self._app = app
        self._shutdown = token
        self._grace = grace
        self._timeout = math.inf if timeout is None else timeout
        self._header = None if timeout_header is None else _header_name(timeout_header)

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        require_trio("CancelMiddleware")
        timeout = self._timeout_of(scope)
        request = Request(scope, receive, send, timeout, self._shutdown, self._grace)
        await request.run(self._app)

    def _timeout_of(self, scope: Message) -> float:
        header = self._header
        if header is not None:
            found = [text for name, text in scope["headers"] if name.lower() == header]
            if len(found) == 1 and len(found[0]) <= _MAX_DIGITS and found[0].isdigit():
                return min(self._timeout, int(found[0]) / 1000)
        return self._timeout


def _header_name(name: str) -> bytes:
    check_type("timeout_header", name, str)
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError(f"timeout_header must be the name of a header, not {name!r}")
    return name.lower().encode()
