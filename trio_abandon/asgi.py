"""Cancellation and load shedding for ASGI apps on Trio. It needs no framework."""

from ._asgi._load import MiddlewareStatistics
from ._asgi._middleware import CancelMiddleware
from ._asgi._request import current_token, set_timeout

__all__ = ["CancelMiddleware", "MiddlewareStatistics", "current_token", "set_timeout"]
