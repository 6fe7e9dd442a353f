"""What a forked child must drop of its parent's state.

Importing the package has no side effect, so a module registers its hook when it first
has state to drop.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Protocol


class _Lock(Protocol):
    def acquire(self) -> object: ...
    def release(self) -> None: ...


_registered: dict[object, object] = {}
_process_id = 0


def process_id() -> int:
    """For state that is too widespread to reset: it records whose it is, and compares.

    It is `os.getpid` without the system call, a tenth of an idle `RateLimiter`'s cost.
    """
    if not _process_id:
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=_look_up_process_id)
        _look_up_process_id()
    return _process_id


def _look_up_process_id() -> None:
    global _process_id
    _process_id = os.getpid()


def reset_in_child(reset: Callable[[], object], lock: _Lock | None = None) -> None:
    """Call `reset` in each forked child. Calling this again does nothing.

    `lock` is held from before the fork until after `reset`. Otherwise another thread
    could be halfway through the state that it guards, and never finish in the child.
    """
    if reset in _registered or sys.platform == "win32":
        return
    mine = object()
    if _registered.setdefault(reset, mine) is not mine:  # another thread came first
        return
    process_id()  # hooks run in order, and `reset` must get the child's
    os.register_at_fork(after_in_child=reset)
    if lock is not None:
        os.register_at_fork(
            before=lock.acquire,
            after_in_parent=lock.release,
            after_in_child=lock.release,
        )


class SignalsHeld(threading.local):
    """A lock for `reset_in_child` that holds off the forking thread's signals.

    Python forgets a signal that reaches a child before the fork hooks have run. So
    ``Process.terminate()`` right after ``start()`` would be lost, if the parent has a
    handler for it. A blocked signal waits in the kernel instead.
    """

    def __init__(self, signals: Callable[[], set[int]]) -> None:
        self._signals = signals
        self._blocked: set[int] = set()

    def acquire(self) -> None:
        if sys.platform != "win32":
            signals = self._signals()
            self._blocked = signals - signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def release(self) -> None:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self._blocked)
