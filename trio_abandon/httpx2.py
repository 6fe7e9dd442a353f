"""Hedged requests for httpx2, which the OpenAI and Anthropic SDKs use.

Needs the extra: ``pip install 'trio_abandon[httpx2]'``.
"""

import typing as _typing

from ._http import _transport

try:
    import httpx2 as _httpx2
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(
        "trio_abandon.httpx2 needs httpx2: pip install 'trio_abandon[httpx2]'"
    ) from _missing

__all__ = ["HedgedTransport"]


@_typing.final
class HedgedTransport(
    _transport.BaseHedgedTransport[
        _httpx2.AsyncBaseTransport, _httpx2.Request, _httpx2.Response
    ],
    _httpx2.AsyncBaseTransport,
):
    """An httpx2 transport that sends a slow or failed request again.

    Its arguments, behaviour and cancellation are those of
    `trio_abandon.httpx.HedgedTransport`. A model SDK sends POST, which is hedged only
    with ``methods=["POST"]``.
    """

    _httpx = _httpx2
