"""Sockets that a worker may wait on, and that are still not its to lose."""

from __future__ import annotations

import functools
import socket
import threading
from types import FrameType

from . import _procfs
from ._audit import workers
from ._frames import innermost_frames, is_logging, socket_call
from ._procfs import Wait

#: Each thread's CPU time at the last survey, and its wait, which holds as long.
_last_waits: dict[int, tuple[int | None, Wait | None]] = {}


class Survey:
    """What every thread is doing. One survey serves all the workers of a round."""

    @functools.cached_property
    def frames(self) -> dict[int, FrameType]:
        return innermost_frames()

    @functools.cached_property
    def _waiters(self) -> dict[object, set[int | None]]:
        """The threads that wait on each socket, by its inode and its object's id."""
        global _last_waits
        waiters: dict[object, set[int | None]] = {}
        waits = {}
        for thread in threading.enumerate():
            native = thread.native_id or 0
            now = _procfs.cpu_time(native)
            then, wait = _last_waits.get(native, (None, None))
            if wait is None or now != then:
                wait = _procfs.wait_of(native)
            waits[native] = now, wait
            if wait is not None and not wait.descriptors:
                continue
            keys: list[object] = list(wait.descriptors.values()) if wait else []
            if call := socket_call(self.frames.get(thread.ident or 0)):
                # If that socket was closed, its number tells of another one.
                keys = (
                    [] if call.sock.fileno() == -1 else [*keys, ("id", id(call.sock))]
                )
            for key in filter(None, keys):
                waiters.setdefault(key, set()).add(thread.ident)
        _last_waits = waits
        return waiters

    def waiters(self, sock: socket.socket | None, inode: int | None) -> set[int | None]:
        """The threads that wait on this socket, but for abandoned workers."""
        found = self._waiters.get(inode, set())
        found = found | self._waiters.get(("id", id(sock)), set())
        return {
            thread
            for thread in found
            if not ((worker := workers.get(thread or 0)) and worker.abandoned)
        }


def serves_the_process(fd: int, frame: FrameType | None) -> bool:
    """Whether it is a log handler's socket, or stdio, as under a service manager."""
    inode = _procfs.socket_inode(fd)
    is_copy = inode is not None and inode in map(_procfs.socket_inode, range(3))
    return fd <= 2 or is_copy or is_logging(frame)
