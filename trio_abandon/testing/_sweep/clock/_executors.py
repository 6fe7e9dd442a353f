"""Whether a `ThreadPoolExecutor`'s thread has work. It has no public way to say."""

from __future__ import annotations

import sys
import threading
from typing import Any

EXECUTOR = "concurrent.futures.thread"


def _belongs_to_executor(thread: threading.Thread) -> bool:
    return getattr(getattr(thread, "_target", None), "__module__", None) == EXECUTOR


def is_idle_executor(thread: threading.Thread) -> bool:
    if not _belongs_to_executor(thread):
        return False
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and frame.f_code is getattr(
        getattr(thread, "_target", None), "__code__", None
    )


def has_work_coming(thread: threading.Thread) -> bool:
    """A thread that has been handed a job looks idle until the system runs it."""
    if not _belongs_to_executor(thread):
        return False
    private: Any = thread
    try:
        executor = private._args[0]()
        if not executor._work_queue.empty():
            return True
        # Python 3.13's queue hands a job straight to a waiting thread.
        idle = sum(map(is_idle_executor, list(executor._threads)))
        return bool(executor._idle_semaphore._value < idle)
    except AttributeError:  # the thread or its executor is gone
        return False
