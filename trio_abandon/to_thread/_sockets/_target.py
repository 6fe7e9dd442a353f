"""Sockets that are about to be shut down, provided that their worker has not moved."""

from __future__ import annotations

import ctypes
import errno
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, compress, repeat, starmap, takewhile
from typing import Any

from ._libc import checked, libc
from ._procfs import socket_inode

#: Gives answers to "is the worker still where it was seen?" that run no Python code.
Witness = Callable[[], AbstractContextManager[Iterator[bool]]]

_DRAIN_CHUNK = 65536
#: Linux's ``IP_MINTTL`` and ``IPV6_MINHOPCOUNT``, which `socket` does not name.
_MIN_HOP_OPTIONS = ((0, 21), (41, 73))
_MAX_HOPS = 255
#: The socket is not connected, yet or any more, or there was nothing to drain.
_HARMLESS = (errno.ENOTCONN, errno.ECONNRESET, errno.EAGAIN)


class Target:
    """Holds duplicates, so closing a socket or reusing its number changes nothing."""

    def __init__(self) -> None:
        #: Each duplicate, with the socket's object if we know it, and its inode.
        self.sockets: dict[int, tuple[socket.socket | None, int | None]] = {}
        #: The threads that use them on the worker's behalf, and so are no bystanders.
        self.helpers: set[int] = set()
        self._witness: Witness | None = None
        self._drain = False
        self.due = 0.0

    def provided(
        self, witness: Witness, *, after: float = 0, drain: bool = False
    ) -> None:
        """Set the condition, and how many seconds from now it must still hold.

        `drain` is for a worker that is still waiting. If its reply arrives between the
        check and the shutdown, it would succeed and put a dead connection back in its
        pool. With the reply dropped, it fails and closes the connection.
        """
        self._witness, self._drain = witness, drain
        self.due = time.monotonic() + after

    def add_socket(self, sock: socket.socket) -> None:
        fd = sock.fileno()
        if (duplicate := _duplicate(fd)) is not None:
            self.sockets[duplicate] = sock, socket_inode(duplicate)
            # A socket forgets its number before it closes, so a second look tells
            # whether the duplicate is of another file.
            if sock.fileno() != fd:
                self.spare(duplicate)

    def add_descriptor(self, fd: int, inode: int | None) -> None:
        if (duplicate := _duplicate(fd)) is not None:
            self.sockets[duplicate] = None, inode
            if socket_inode(duplicate) != inode:
                self.spare(duplicate)

    def spare(self, duplicate: int) -> None:
        del self.sockets[duplicate]
        socket.close(duplicate)

    def clear(self) -> None:
        for duplicate in list(self.sockets):
            self.spare(duplicate)
        self._witness, self.helpers = None, set()

    def shut_down(self) -> bool:
        """Return false, and do nothing, if the worker has moved."""
        assert self._witness is not None
        steps = chain.from_iterable([self._steps(fd) for fd in self.sockets])
        options = [x for fd in self.sockets if self._drain for x in _hop_limits(fd)]
        mute = _set_options([(*option[:3], _MAX_HOPS) for option in options])
        unmute = _set_options(options)
        # If the worker could run between the check and the shutdown, it could finish
        # and give the connection to another thread. So both happen inside one `list`
        # call, which runs no bytecode and therefore keeps the GIL throughout.
        with self._witness() as unmoved:
            checked_steps = chain.from_iterable(compress([steps], unmoved))
            if options:
                # The first check keeps us from dropping the packets of a next borrower.
                muted = chain(mute, checked_steps, unmute)
                checked_steps = chain.from_iterable(compress([muted], unmoved))
            results = list(checked_steps)
        if sys.platform != "win32" and ctypes.get_errno() not in _HARMLESS:
            checked(min(results, default=0))
        return bool(results)

    def _steps(self, fd: int) -> Iterator[int]:
        """Calls below the socket object, whose `shutdown` would drop TLS."""
        how = int(socket.SHUT_RDWR)
        if sys.platform == "win32":
            # There, a read that has begun outlasts a shutdown until the peer answers.
            handle = ctypes.c_size_t(fd)
            return chain(
                starmap(_windows("ws2_32").shutdown, [(handle, how)]),
                starmap(_windows("kernel32").CancelIoEx, [(handle, None)]),
            )
        shutdown = starmap(libc().shutdown, [(fd, how)])
        if not self._drain:
            return shutdown
        room = ctypes.create_string_buffer(_DRAIN_CHUNK), ctypes.c_size_t(_DRAIN_CHUNK)
        sizes = starmap(libc().recv, repeat((fd, *room, int(socket.MSG_DONTWAIT))))
        return chain(shutdown, takewhile((0).__lt__, sizes))


def _hop_limits(fd: int) -> Iterator[tuple[int, int, int, int]]:
    """The options that set the lowest hop limit that `fd` accepts, and their values.

    A ``recv`` takes its data without the GIL, so draining comes too late for a reply
    that arrives between the check and the shutdown. While these options are at their
    highest, TCP drops what arrives, and the peer sends it again.
    """
    for level, name in _MIN_HOP_OPTIONS if sys.platform == "linux" else ():
        value, size = ctypes.c_int(), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
        if not libc().getsockopt(fd, level, name, *map(ctypes.byref, (value, size))):
            yield fd, level, name, value.value


def _set_options(options: list[tuple[int, int, int, int]]) -> Iterator[int]:
    """Sets them as it is iterated over, and yields nothing."""
    calls = [
        (*option, ctypes.byref(ctypes.c_int(value)), ctypes.sizeof(ctypes.c_int))
        for *option, value in options
    ]
    return (
        compress(starmap(libc().setsockopt, calls), repeat(False))
        if calls
        else iter(())
    )


def _windows(library: str) -> Any:
    return ctypes.PyDLL(library)


def _duplicate(fd: int) -> int | None:
    try:
        return None if fd == -1 else socket.dup(fd)
    except OSError as exc:
        if exc.errno in (errno.EBADF, errno.ENOTSOCK):  # it was closed just now
            return None
        raise
