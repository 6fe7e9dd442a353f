"""Hedged requests for httpx. Needs the extra: ``pip install 'trio_abandon[httpx]'``."""

from ._http._for_httpx import HedgedTransport

__all__ = ["HedgedTransport"]
