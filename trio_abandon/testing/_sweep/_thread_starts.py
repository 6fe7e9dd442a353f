"""Seeing the jobs that a run gives to threads, for which Trio has no public way.

`trio.to_thread.run_sync` and this package's calls both go through
`trio.lowlevel.start_thread_soon`. Its callers have imported it by name, so it cannot
be replaced, but the private thread cache that it asks can be.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import trio

Job: TypeAlias = Callable[[], object]


@contextmanager
def wrapped_jobs(
    thread: threading.Thread, wrap: Callable[[Job, bool], Job]
) -> Iterator[None]:
    """Run ``wrap(job, is_trios)`` in place of each job that `thread` starts.

    `is_trios` says whether it comes from `trio.to_thread.run_sync`.
    """
    cache: Any = trio._core._thread_cache.ThreadCache
    start = cache.start_thread_soon

    def start_wrapped(self: object, job: Job, *args: object) -> None:
        if threading.get_ident() == thread.ident:
            caller = sys._getframe(2).f_code
            job = wrap(job, caller is trio.to_thread.run_sync.__code__)
        start(self, job, *args)

    try:
        cache.start_thread_soon = start_wrapped
        yield
    finally:
        cache.start_thread_soon = start
