"""Cancellation for ASGI apps that run on Trio. It needs no framework."""

from ._asgi._middleware import CancelMiddleware
from ._asgi._request import current_token

__all__ = ["CancelMiddleware", "current_token"]
