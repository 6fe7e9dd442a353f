"""Dependable cancellation for Trio."""

from . import to_thread
from ._cancel._signals import cancel_on_signals
from ._cancel._token import (
    CancelToken,
    Registration,
    TokenCancelled,
    cancel_reason,
    is_cancellation,
    open_token,
)
from ._cancel._watchdog import Watchdog, stall_watchdog
from ._dump._node import DumpNode
from ._dump._walk import dump
from ._process._run_process import run_process
from ._resilience._hedge import hedge
from ._resilience._hedger import Hedger, HedgerStatistics
from ._resilience._rate_limiter import RateLimited, RateLimiter, RateLimiterStatistics
from ._resilience._replicas import Replicas, ReplicaStatistics
from ._scope._failures import ScopeFailed, unwrap_failure
from ._scope._joiners import Joiner, Rejected
from ._scope._open_scope import open_scope
from ._scope._scope import Scope, ScopeStatistics
from ._scope._scoped_value import ScopedValue
from ._scope._subtask import NoResult, Subtask, SubtaskState
from ._scope.shortcuts._functions import gather, race
from ._scope.shortcuts._items import ItemSubtask, as_completed, map_concurrently

__all__ = [
    "CancelToken",
    "DumpNode",
    "Hedger",
    "HedgerStatistics",
    "ItemSubtask",
    "Joiner",
    "NoResult",
    "RateLimited",
    "RateLimiter",
    "RateLimiterStatistics",
    "Registration",
    "Rejected",
    "ReplicaStatistics",
    "Replicas",
    "Scope",
    "ScopeFailed",
    "ScopeStatistics",
    "ScopedValue",
    "Subtask",
    "SubtaskState",
    "TokenCancelled",
    "Watchdog",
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
    "run_process",
    "stall_watchdog",
    "to_thread",
    "unwrap_failure",
]
