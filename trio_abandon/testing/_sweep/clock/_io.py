"""Which of a run's waits for I/O depend on the world outside it.

A subprocess, or a server on another thread, answers in real time. A socket whose other
end is in the same run never does while every task is blocked, and a clock that waited
for it would make each sleep a real one.
"""

from __future__ import annotations

import math
import os
import socket
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import trio
from trio.lowlevel import Task, current_statistics, wait_readable, wait_writable

from ._workers import SETTLE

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
    """Learns the run's sockets as their factory, or else when a task waits for one.

    Hypercorn and anyio, for two, make their listeners with the standard library.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = tasks
        self._had_children = _may_have_children()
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
        io = current_statistics().io_statistics
        if sum(getattr(io, name, 0) for name in _COUNTS) <= 1:
            return  # that one is Trio's own wake-up socket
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
