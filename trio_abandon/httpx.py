"""Hedged requests for httpx. Needs the extra: ``pip install 'trio_abandon[httpx]'``."""

import typing as _typing

from ._http import _transport

try:
    import httpx as _httpx
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(
        "trio_abandon.httpx needs httpx: pip install 'trio_abandon[httpx]'"
    ) from _missing

__all__ = ["HedgedTransport"]


@_typing.final
class HedgedTransport(
    _transport.BaseHedgedTransport[
        _httpx.AsyncBaseTransport, _httpx.Request, _httpx.Response
    ],
    _httpx.AsyncBaseTransport,
):
    """An httpx transport that sends a slow or failed request again.

    ::

        async with httpx.AsyncClient(transport=HedgedTransport()) as client:
            response = await client.get("https://search.example/?q=trio")

    The first attempt to bring the headers of an answer wins, and the others are
    cancelled and closed. After a network error, a 502, a 503 or a 504, the next attempt
    starts at once. A refusal, such as a 429, starts nothing more and does not beat an
    attempt that is still running. If no attempt wins, the caller gets one response or
    one of httpx's errors, as it would without hedging.

    If the caller is cancelled, every attempt is cancelled and closed, and the pool
    loses no connection slot. httpx's timeouts apply to each attempt, so use
    `trio.fail_after` to bound the whole call.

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
        replicas: Its targets are origins, such as ``"https://east.example"``. A
            request for any of them goes to a healthy, idle one, and its hedge to
            another. It also moves to another after a 429 or any 5xx. An attempt then
            includes reading a body whose ``Content-Length`` is at most 1 MiB. A
            request for another origin is sent once, as it is. Give ``hedger`` and
            ``max_attempts`` to the `~trio_abandon.Replicas` then.
    """

    _httpx = _httpx
