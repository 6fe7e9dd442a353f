"""Work that must be done before the interpreter exits and kills the daemon threads."""

from __future__ import annotations

import atexit
import time
from collections.abc import Callable

#: How long the interpreter's exit waits, in all, for cleanups that are under way.
EXIT_WAIT = 1.0

_waits: dict[Callable[[float], object], None] = {}


def wait_at_exit(wait: Callable[[float], object]) -> None:
    """Call ``wait(deadline)`` at exit. Calling this again does nothing.

    All such functions share the one deadline, which is on `time.monotonic`.
    """
    if not _waits:
        atexit.register(_run_waits)
    _waits[wait] = None


def _run_waits() -> None:
    deadline = time.monotonic() + EXIT_WAIT
    for wait in list(_waits):
        wait(deadline)
