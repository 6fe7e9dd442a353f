"""Cancelling a `concurrent.futures.Future` when a token is cancelled.

``future.cancel()`` takes a lock and runs the user's done-callbacks. Mostly it is called
in place. Where that is unsafe, it is queued for one of a few helper threads.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from trio.lowlevel import start_thread_soon

from .._util._ctrl_c import in_signal_handler
from .._util._errors import log_error
from .._util._fork import reset_in_child
from ._latch import Latch

#: The most threads that cancel futures on behalf of others. There are several, so that
#: one done-callback that blocks does not hold up every other future.
MAX_HELPERS = 4

#: Cancelling a future can cancel its worker's token, and that the next future, each
#: seven frames deeper. After this many links, a helper goes on with a stack of its own.
_MAX_DEPTH = 16


class _Chain(threading.local):
    depth = 0


_chain = _Chain()

# Signal handlers use these, so there is no lock: each `append` and `pop` is atomic.
_cancels: deque[Callable[[], None]] = deque()
_free_slots = [True] * MAX_HELPERS


def cancel_when_set(
    latch: Latch[Any], future: Future[Any], cancel: Callable[[], object]
) -> None:
    """Call `cancel` when `latch` is set, unless `future` is done by then."""

    def cancel_and_log() -> None:
        depth = _chain.depth
        try:
            _chain.depth = depth + 1
            cancel()
        except Exception as error:
            log_error(
                logging.ERROR, error, "could not cancel %s", object.__repr__(future)
            )
        finally:
            _chain.depth = depth

    def listener(direct: bool) -> None:
        # A handler may have interrupted `future.result()` between its look at the
        # state and its wait. The future's lock is reentrant, so a cancel from here
        # would get in and notify nobody. Another thread has to wait its turn.
        if _chain.depth >= _MAX_DEPTH or in_signal_handler():
            reset_in_child(_forget_parent)
            _cancels.append(cancel_and_log)
            _start_helper()
        else:
            cancel_and_log()

    key = object()
    latch.add(key, listener)
    future.add_done_callback(lambda _: latch.remove(key))


def _start_helper() -> None:
    try:
        _free_slots.pop()
    except IndexError:
        return  # each helper looks at the queue once more after it has freed its slot
    try:
        start_thread_soon(_run_cancels, _helper_ended, "cancel futures")
    except RuntimeError:
        # The OS has no thread for us. A wake-up that is lost in a rare case is better
        # than a future that is never cancelled.
        _free_slots.append(True)
        _run_cancels()


def _run_cancels() -> None:
    while True:
        try:
            cancel = _cancels.popleft()
        except IndexError:
            return
        cancel()


def _helper_ended(_: object) -> None:
    _free_slots.append(True)
    if _cancels:
        _start_helper()


def _forget_parent() -> None:
    _cancels.clear()
    _free_slots[:] = [True] * MAX_HELPERS
