"""When the virtual clock may jump.

`trio.testing.MockClock` jumps as soon as every task is blocked, even if a thread or a
subprocess is about to wake one. So each time the loop is idle, `PatientClock` asks who
is still busy, and calls the jump off by making a task runnable. `Workers` answers for
threads, and `IOWaits` for sockets, pipes and subprocesses.
"""

from __future__ import annotations

import math
import os
import socket
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import trio
import trio.testing
from trio.lowlevel import (
    Task,
    spawn_system_task,
    wait_readable,
    wait_writable,
)

from ._trio_internals import has_call_from_thread, has_timer, io_statistics

#: Real seconds for something that is already on its way to arrive.
SETTLE = 0.002

# Real seconds between two looks. It is no round number, so that the loop's timeout
# tells our wait from the cushion of a user's `wait_all_tasks_blocked`.
_POLL = 0.00097

#: With nothing to jump to, a busy thread or peer gets this many times `thread_wait`.
LAST_CHANCE = 5

#: The name of the task that calls a jump off.
VETO = "hold the clock"


def exceeds(elapsed: float, limit: float) -> bool:
    """Compare times, with room for rounding: as floats, 3.3 + 5 - 3.3 is over 5."""
    return elapsed > limit + 1e-6


class PatientClock:
    def __init__(
        self,
        thread_wait: float,
        busy: Callable[[], Iterable[tuple[Hashable, float]]],
        mock: trio.testing.MockClock | None = None,
    ) -> None:
        self.mock = mock or trio.testing.MockClock()
        self.mock.rate = self.mock.autojump_threshold = 0
        self._thread_wait = thread_wait
        self._busy = busy
        self._first_seen: dict[Hashable, float] = {}
        self._idle_since: float | None = None

    def progressed(self) -> None:
        self._idle_since = None

    def forget_waits(self) -> None:
        """A wait is known by its frame, which keeps the scenario's objects alive."""
        self._first_seen.clear()

    def on_idle(self, timeout: float) -> bool:
        """The loop waited `timeout` and no task woke. Return whether none ever will."""
        if timeout != self.mock.autojump_threshold:
            return False
        now = time.monotonic()
        self._first_seen, before = {}, self._first_seen
        hold, patience = False, self._thread_wait
        for key, soon in self._busy():
            since = self._first_seen[key] = before.get(key, now)
            if now - since < min(soon, self._thread_wait):
                hold = True
            if soon == math.inf:
                patience = LAST_CHANCE * self._thread_wait

        # Asked last, since a thread that was not busy may have just called in.
        has_call = has_call_from_thread()
        if not has_timer():
            self.mock.autojump_threshold = _POLL
            if self._idle_since is None or has_call:
                self._idle_since = now
            return now - self._idle_since > patience
        if hold or has_call:
            self.mock.autojump_threshold = _POLL
            try:
                spawn_system_task(_nothing, name=VETO)
            except RuntimeError:  # the scenario is over; only finalizers are left
                pass
        else:
            self.mock.autojump_threshold = 0
        return False


async def _nothing() -> None:
    pass


################################################################
# Waits for I/O
################################################################

_COUNTS = [f"tasks_waiting{kind}" for kind in ("", "_read", "_write", "_overlapped")]
_SOCKETS = (socket.socket, trio.socket.SocketType)
_FD_WAITS = (wait_readable.__code__, wait_writable.__code__)
# What waits for a subprocess or a pipe on macOS and Windows, where they exist.
_OTHER_WAITS = [
    getattr(trio.lowlevel, name).__code__
    for name in ("wait_kevent", "wait_overlapped")
    if hasattr(trio.lowlevel, name)
]


class IOWaits(trio.abc.SocketFactory):
    """Which of a run's waits for I/O depend on the world outside it.

    A subprocess, or a server on another thread, answers in real time. A socket whose
    other end is in the same run never does while every task is blocked, and a clock
    that waited for it would make each sleep a real one.

    It learns the run's sockets as their factory, or else when a task waits for one.
    Hypercorn and anyio, for two, make their listeners with the standard library.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = tasks
        self._had_children = _may_have_children()
        #: Whether the run has been seen to wait for I/O.
        self.has_waited = False
        self._own: weakref.WeakSet[object] = weakref.WeakSet()

    def socket(
        self,
        family: Any = socket.AF_INET,
        type: Any = socket.SOCK_STREAM,
        proto: int = 0,
    ) -> trio.socket.SocketType:
        sock = socket.socket(family, type, proto)
        self._own.add(sock)
        return trio.socket.from_stdlib_socket(sock)

    def busy(self) -> Iterator[tuple[Hashable, float]]:
        """Identify each wait, and say how soon at most it can be answered."""
        io = io_statistics()
        if sum([getattr(io, name, 0) for name in _COUNTS]) <= 1:
            return  # that one is Trio's own wake-up socket
        self.has_waited = True
        waits = {}
        for task in self._tasks:
            for frame, _ in task.iter_await_frames():
                if frame.f_code in _FD_WAITS:
                    # Its one parameter is `fd`, but `sock` on Windows.
                    waits[frame] = frame.f_locals[frame.f_code.co_varnames[0]]
                elif frame.f_code in _OTHER_WAITS:  # pragma: no cover
                    yield frame, math.inf
        self._own |= {each for each in waits.values() if isinstance(each, _SOCKETS)}
        for frame, waited in waits.items():
            yield frame, SETTLE if self._is_inside(waited) else math.inf

    def _is_inside(self, waited: object) -> bool:
        if not isinstance(waited, _SOCKETS):
            return False
        here, peer = _ends(waited)
        if peer == "":  # half of a socketpair, whose other half only a child can have
            return not _may_have_children()
        if peer is None:
            # A listener's client is a task, a thread that the clock is waiting for
            # anyway, or the run's subprocess. A datagram can come from anywhere.
            return (
                waited.type == socket.SOCK_STREAM
                and _is_listening(waited)
                and (self._had_children or not _may_have_children())
            )
        own = [_ends(sock) for sock in self._own]
        if (peer, here) in own:  # accepted from one of the run's clients
            return True
        return any(to is None and _covers(bound, peer) for bound, to in own)


def _ends(sock: Any) -> tuple[Any, Any]:
    """The socket's own address and its peer's, each None if there is none."""
    here = peer = None
    try:
        here = sock.getsockname()
        peer = sock.getpeername()
    except OSError:
        pass
    return here, peer


def _is_listening(sock: Any) -> bool:
    try:
        return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # pragma: no cover - macOS cannot tell
        return True


def _covers(bound: Any, address: Any) -> bool:
    if isinstance(bound, tuple) and bound[0] in ("0.0.0.0", "::"):
        return isinstance(address, tuple) and bound[1] == address[1]
    return bool(bound == address)


def _may_have_children() -> bool:
    if sys.platform == "win32" or not hasattr(os, "waitid"):  # pragma: no cover
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
