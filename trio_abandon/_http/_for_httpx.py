"""`HedgedTransport`, with httpx's types."""

from __future__ import annotations

from typing import final

from ._exchange import Library
from ._transport import BaseHedgedTransport

try:
    import httpx
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(
        "trio_abandon.httpx needs httpx: pip install 'trio_abandon[httpx]'"
    ) from _missing


@final
class HedgedTransport(
    BaseHedgedTransport[httpx.AsyncBaseTransport, httpx.Request, httpx.Response],
    httpx.AsyncBaseTransport,
):
    """An httpx transport that sends a slow or failed request again.

    The first attempt to bring response headers wins, unless its status is 408, 409,
    429 or 5xx. The losers are cancelled and closed, as every attempt is when the
    caller is cancelled. httpx's timeouts apply to each attempt.

    After a 502, 503, 504 or a network error, the next attempt starts at once, and if
    none wins the caller gets what the last one to end got. After any other of those
    statuses nothing more starts, and if none wins the caller gets what the earliest
    one still running got. ``Retry-After`` on a 429 or 503 pauses the hedger, for 60
    seconds at most.

    Args:
        transport: Sends the attempts, and is closed with this one. By default a new
            ``AsyncHTTPTransport()``. Give ``verify``, ``limits`` and their like to
            it: a client with a ``transport`` does not pass its own on.
        hedger: Sets the delay and the budget. By default a new ``Hedger()``.
        max_attempts: The most attempts for one request, the first included.
        methods: The methods that are safe to send twice. Any other, and any request
            whose body is a stream, is sent once.
        timeout_header: A header in which every attempt tells the server how many
            milliseconds are left until the caller's Trio deadline.
    """

    _library = Library(httpx)
