"""Keeps a stuck worker from aborting the interpreter's exit.

A worker that is stuck in a buffered file holds its lock. Once Python is finalizing,
it gives such a lock one second, and then aborts. So it must not need one by then.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import sys
import time
import weakref
from typing import Any

from ..._cancel._latch import Latch
from ..._util._exit import EXIT_WAIT


def text_files_to_keep(file: object) -> list[object]:
    """The text files whose collection could close a buffer under `file`'s worker.

    A generator or a `gzip` file hides which buffer that is, so the standard streams
    are always among them.
    """
    kept: list[object] = [sys.stdin, sys.stdout, sys.stderr]
    kept += [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    if isinstance(file, io.BufferedIOBase):
        kept.append(_text_wrappers().get(id(file)))
    return kept


@functools.cache
def _text_wrappers() -> weakref.WeakValueDictionary[int, Any]:
    # Asking for `buffer` raises on one that is detached or half built.
    return weakref.WeakValueDictionary(
        (id(part), each)
        for each in gc.get_objects()
        if type(each) is io.TextIOWrapper
        for part in gc.get_referents(each)
    )


def flush_standard_streams(worker_ended: Latch[bool]) -> None:
    """Do what the interpreter is about to, while a lock can still be waited for."""
    start = time.monotonic()
    for file in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # its own flush reports those that matter
            file.flush()
    # If that took a while, the worker was in the way and is now moving again. It may
    # take the lock once more, so give it as long again to finish.
    worker_ended.wait_sync(min(time.monotonic() - start, EXIT_WAIT))
