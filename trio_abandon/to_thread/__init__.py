"""Blocking work that a cancelled task can walk away from, without losing data."""

from ._iterator import wrap_iterator
from ._limiter import AbandonLimiter, TooManyAbandoned, current_default_limiter
from ._reader import wrap_reader
from ._registry import abandoned_calls, statistics, wait_abandoned_done
from ._run_sync import run_sync
from ._stdin import input, stdin
from ._stdout import print, stderr, stdout
from ._submit import submit
from ._worker import current_token, sleep, time_remaining
from ._writer import wrap_writer

__all__ = [
    "AbandonLimiter",
    "TooManyAbandoned",
    "abandoned_calls",
    "current_default_limiter",
    "current_token",
    "input",
    "print",
    "run_sync",
    "sleep",
    "statistics",
    "stderr",
    "stdin",
    "stdout",
    "submit",
    "time_remaining",
    "wait_abandoned_done",
    "wrap_iterator",
    "wrap_reader",
    "wrap_writer",
]
