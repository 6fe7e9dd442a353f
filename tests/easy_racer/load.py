"""This process's CPU load, measured so that other processes do not change it."""

import contextlib
import sys
import time
from pathlib import Path

AVAILABLE = sys.platform == "linux" and Path("/proc/self/schedstat").exists()


class LoadMeter:
    """Counts time on a core and time waiting for one, as the load average does.

    CPU time alone would read 0.5 for a spinning thread that has to share its core.
    """

    def __init__(self):
        self._then, self._before = time.monotonic_ns(), _busy_by_thread()

    def read(self):
        """The mean number of busy threads since the last reading."""
        now, busy = time.monotonic_ns(), _busy_by_thread()
        spent = sum(ns - self._before.get(thread, 0) for thread, ns in busy.items())
        load = spent / (now - self._then)
        self._then, self._before = now, busy
        return load


def _busy_by_thread():
    busy = {}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has just ended
            running, waiting, _ = (thread / "schedstat").read_text().split()
            busy[thread.name] = int(running) + int(waiting)
    return busy
