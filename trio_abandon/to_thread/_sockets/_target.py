"""Sockets that are about to be shut down, provided that their worker has not moved."""

from __future__ import annotations

import ctypes
import errno
import socket
import sys
from collections.abc import Iterator
from itertools import chain, compress, repeat
from typing import Any

from ._frames import collector_paused
from ._libc import checked, libc
from ._procfs import socket_inode


class Target:
    """Holds duplicates, so closing a socket or reusing its number changes nothing."""

    def __init__(self) -> None:
        #: Each duplicate, with the socket's object if we know it, and its inode.
        self.sockets: dict[int, tuple[socket.socket | None, int | None]] = {}
        self.provided(repeat(False))

    def provided(self, unmoved: Iterator[bool], evidence: object = None) -> None:
        """`unmoved` says whether the worker is still where it was seen.

        It must not run Python code. `evidence` is whatever it needs kept alive.
        """
        self._unmoved = unmoved
        self._evidence = evidence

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
        self.provided(repeat(False))

    def shut_down(self) -> bool:
        """Return false, and do nothing, if the worker has moved."""
        # If the worker could run between the check and the shutdown, it could finish
        # and give the connection to another thread. So both happen inside this one
        # `list` call, which runs no bytecode and therefore keeps the GIL throughout.
        # Going below the socket object also keeps TLS from dropping to cleartext.
        windows = sys.platform == "win32"
        handles = [ctypes.c_size_t(fd) if windows else fd for fd in self.sockets]
        shutdown = _windows("ws2_32").shutdown if windows else libc().shutdown
        if_unmoved = chain.from_iterable(compress([handles], self._unmoved))
        with collector_paused():
            try:
                results = list(map(shutdown, if_unmoved, repeat(int(socket.SHUT_RDWR))))
            except OSError:  # the thread has exited, and its clock with it
                return False
        for handle, result in zip(handles, results, strict=False):
            if windows:
                # There, a read that has begun goes on until the peer answers.
                _windows("kernel32").CancelIoEx(handle, None)
            elif ctypes.get_errno() != errno.ENOTCONN:  # not yet, or no longer
                checked(result)
        return bool(results)


def _windows(library: str) -> Any:
    return ctypes.PyDLL(library)


def _duplicate(fd: int) -> int | None:
    try:
        return None if fd == -1 else socket.dup(fd)
    except OSError as exc:
        if exc.errno in (errno.EBADF, errno.ENOTSOCK):  # it was closed just now
            return None
        raise
