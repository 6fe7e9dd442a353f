"""Blocking work that a cancelled task can walk away from, without losing data."""

from .._cancel._token import Interrupted
from ._calls._limiter import AbandonLimiter, current_default_limiter
from ._calls._registry import (
    AbandonedCall,
    CallStatistics,
    abandoned_calls,
    statistics,
    wait_abandoned_done,
)
from ._calls._run_sync import run_sync
from ._calls._slots import TooManyAbandoned
from ._calls._submit import submit
from ._calls._worker import current_token, on_abandon, sleep, time_remaining
from ._stdio._stdin import input, stdin
from ._stdio._stdout import print, stderr, stdout
from ._streams._iterator import IteratorChannel, wrap_iterator
from ._streams._reader import Reader, wrap_reader
from ._streams._writer import Writer, wrap_writer

__all__ = [
    "AbandonLimiter",
    "AbandonedCall",
    "CallStatistics",
    "Interrupted",
    "IteratorChannel",
    "Reader",
    "TooManyAbandoned",
    "Writer",
    "abandoned_calls",
    "current_default_limiter",
    "current_token",
    "input",
    "on_abandon",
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
