"""`HedgedTransport`, with httpx2's types."""

from __future__ import annotations

from typing import final

from ._exchange import Library
from ._transport import BaseHedgedTransport

try:
    import httpx2
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(
        "trio_abandon.httpx2 needs httpx2: pip install 'trio_abandon[httpx2]'"
    ) from _missing


@final
class HedgedTransport(
    BaseHedgedTransport[httpx2.AsyncBaseTransport, httpx2.Request, httpx2.Response],
    httpx2.AsyncBaseTransport,
):
    """An httpx2 transport that sends a slow or failed request again.

    Its arguments and behaviour are those of `trio_abandon.httpx.HedgedTransport`.
    A model SDK sends POST, which is hedged only with ``methods=["POST"]``.
    """

    _library = Library(httpx2)
