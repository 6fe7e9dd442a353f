"""Hedged requests for httpx2, which the OpenAI and Anthropic SDKs use.

Needs the extra: ``pip install 'trio_abandon[httpx2]'``.
"""

from ._http._for_httpx2 import HedgedTransport

__all__ = ["HedgedTransport"]
