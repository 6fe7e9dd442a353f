"""Blocking work that a cancelled task can walk away from, without losing data."""

from ._limiter import AbandonLimiter, TooManyAbandoned, current_default_limiter
from ._registry import abandoned_calls, statistics, wait_abandoned_done
from ._run_sync import run_sync
from ._submit import submit
from ._worker import current_token, sleep, time_remaining

__all__ = [
    "AbandonLimiter",
    "TooManyAbandoned",
    "abandoned_calls",
    "current_default_limiter",
    "current_token",
    "run_sync",
    "sleep",
    "statistics",
    "submit",
    "time_remaining",
    "wait_abandoned_done",
]
