"""Names that the parts of a scope share."""

from __future__ import annotations

from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeAlias

Coro: TypeAlias = Coroutine[Any, Any, Any]
Limiter: TypeAlias = AbstractAsyncContextManager[object, Any]

#: No value, where `None` would be one. A subtask that returns it ends ``CANCELLED``.
NOTHING: Any = object()
