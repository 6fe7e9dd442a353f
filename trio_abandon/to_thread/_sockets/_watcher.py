"""The one thread that visits abandoned workers, for as long as there are any.

A worker that was just abandoned is likely to block soon, so it is visited often. The
rest share a slow round, whose pause grows with what the round costs. One that may have
to lose a socket for lingering also gets the visits which decide that, on time.
"""

from __future__ import annotations

import logging
import threading
import time
from typing import Protocol

from trio.lowlevel import start_thread_soon

from ..._util._fork import reset_in_child
from ..._util._log import log_error
from ._audit import Worker
from ._bystanders import Survey

#: A worker is visited every `QUICK_PAUSE` seconds, for `QUICK_PERIOD` seconds.
QUICK_PAUSE = 0.002
QUICK_PERIOD = 0.05
#: The pause between slow rounds, and the share of a core that they aim to stay under.
MIN_SLOW_PAUSE = 0.05
MAX_SLOW_PAUSE = 2.0
SLOW_SHARE = 0.01


class Watched(Protocol):
    worker: Worker

    def visit(self, survey: Survey) -> None: ...

    def appointments(self) -> list[float]:
        """When it needs a visit, however slow the rounds are."""


class _Watcher:
    def __init__(self) -> None:
        #: Those that are visited often, and until when.
        self._quick: dict[Watched, float] = {}
        self._slow: list[Watched] = []
        self._appointments: list[tuple[float, Watched]] = []
        self.arrivals: list[Watched] = []
        self.arrived = threading.Event()

    def run(self) -> None:
        slow_round_at = 0.0
        while self._take_arrivals():
            if self._quick:
                # New arrivals wait too, so that a burst of them shares one survey.
                time.sleep(min(2 * self._quick_round(), QUICK_PERIOD))
            if self._slow and time.monotonic() >= slow_round_at:
                pause = min(self._slow_round() / SLOW_SHARE, MAX_SLOW_PAUSE)
                slow_round_at = time.monotonic() + max(pause, MIN_SLOW_PAUSE)
            self._keep_appointments()
            if self._quick:
                self.arrived.wait(QUICK_PAUSE)
            elif self._slow:
                due = min([slow_round_at, *(when for when, _ in self._appointments)])
                self.arrived.wait(due - time.monotonic())

    def _take_arrivals(self) -> bool:
        """Return false, and retire, if no worker is left."""
        global _watcher
        with _lock:
            self.arrived.clear()
            arrivals, self.arrivals = self.arrivals, []
            self._quick |= dict.fromkeys(arrivals, time.monotonic() + QUICK_PERIOD)
            if _watcher is self and not (self._quick or self._slow or self.arrivals):
                _watcher = None
            return _watcher is self

    def _quick_round(self) -> float:
        start, survey = time.thread_time(), Survey()
        for each, until in list(self._quick.items()):
            if each.worker.ended:
                del self._quick[each]
                continue
            each.visit(survey)
            if time.monotonic() > until:
                del self._quick[each]
                self._slow.append(each)
                self._appointments += [(when, each) for when in each.appointments()]
        return time.thread_time() - start

    def _keep_appointments(self) -> None:
        now, survey = time.monotonic(), Survey()
        due = {each for when, each in self._appointments if when <= now}
        self._appointments = [each for each in self._appointments if each[0] > now]
        for each in due:
            each.visit(survey)

    def _slow_round(self) -> float:
        start, survey = time.thread_time(), Survey()
        self._slow = [each for each in self._slow if not each.worker.ended]
        for each in self._slow:
            each.visit(survey)
        return time.thread_time() - start


# Re-entrant, because a finalizer that abandons a call can run at any time.
_lock = threading.RLock()
_watcher: _Watcher | None = None


def watch(new: Watched) -> None:
    """Have `new` visited until its worker has ended."""
    global _watcher
    reset_in_child(_forget_watcher, _lock)
    try:
        with _lock:
            if _watcher is None:
                watcher = _Watcher()
                start_thread_soon(watcher.run, lambda end: end.unwrap(), "sockets")
                _watcher = watcher
            _watcher.arrivals.append(new)
            _watcher.arrived.set()
    except RuntimeError as exc:
        new.visit(Survey())
        name = new.worker.name
        log_error(logging.ERROR, exc, "no thread for the sockets of %r", name)


def _forget_watcher() -> None:
    global _watcher
    _watcher = None
