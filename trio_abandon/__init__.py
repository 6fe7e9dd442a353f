"""Dependable cancellation for Trio."""

from . import to_thread
from ._cancel._errors import TokenCancelled, cancel_reason, is_cancellation
from ._cancel._open_token import open_token
from ._cancel._signals import cancel_on_signals
from ._cancel._token import CancelToken, Registration
from ._cancel._watchdog import stall_watchdog
from ._dump._walk import dump
from ._hedge._hedge import hedge
from ._hedge._hedger import Hedger
from ._hedge._rate_limiter import RateLimited, RateLimiter
from ._scope._as_completed import as_completed
from ._scope._errors import NoResult, Rejected, ScopeFailed
from ._scope._gather import gather
from ._scope._joiners import Joiner
from ._scope._map import map_concurrently
from ._scope._open_scope import open_scope
from ._scope._race import race
from ._scope._scope import Scope
from ._scope._scoped_value import ScopedValue
from ._scope._subtask import Subtask, SubtaskState

__all__ = [
    "CancelToken",
    "Hedger",
    "Joiner",
    "NoResult",
    "RateLimited",
    "RateLimiter",
    "Registration",
    "Rejected",
    "Scope",
    "ScopeFailed",
    "ScopedValue",
    "Subtask",
    "SubtaskState",
    "TokenCancelled",
    "as_completed",
    "cancel_on_signals",
    "cancel_reason",
    "dump",
    "gather",
    "hedge",
    "is_cancellation",
    "map_concurrently",
    "open_scope",
    "open_token",
    "race",
    "stall_watchdog",
    "to_thread",
]
