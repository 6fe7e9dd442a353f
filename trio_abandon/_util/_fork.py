"""What a forked child must drop of its parent's state.

Importing the package has no side effect, so a module registers its hook when it first
has state to drop.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Protocol


class _Lock(Protocol):
    def acquire(self) -> object: ...
    def release(self) -> None: ...


_registered: dict[object, object] = {}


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
    os.register_at_fork(after_in_child=reset)
    if lock is not None:
        os.register_at_fork(
            before=lock.acquire,
            after_in_parent=lock.release,
            after_in_child=lock.release,
        )
