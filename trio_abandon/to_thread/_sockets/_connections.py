"""Which of the descriptors in a wait, none opened by the call, is its connection."""

from __future__ import annotations

import contextlib
import os
import socket
import sys

from ._procfs import Kind, Wait, socket_inode


def sole_connection(wait: Wait) -> int | None:
    """The one socket that `wait` is for, if it has no other but to be woken by."""
    several = len(wait.descriptors) > 1
    if sys.platform != "linux" or (several and wait.kind is Kind.EPOLL):
        return None  # an event loop, which may be working for other threads
    # Without this flag, a default timeout would make the original non-blocking too.
    flags = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    found = []
    for fd, inode in wait.descriptors.items():
        if inode is None or socket_inode(fd) != inode:
            continue
        with contextlib.closing(socket.SocketType(-1, flags, 0, os.dup(fd))) as sock:
            is_pair = sock.family == socket.AF_UNIX and not (
                sock.getsockname() or sock.getpeername()
            )
            if is_pair and (several or not os.get_blocking(fd)):
                continue  # how an event loop is woken
            found.append(fd if _shutdown_ends(wait, sock) else None)
    return found[0] if len(found) == 1 else None


def _shutdown_ends(wait: Wait, sock: socket.SocketType) -> bool:
    """A loop that polls a listener or a datagram socket would spin after a shutdown."""
    is_stream = sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
    listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    return wait.kind is Kind.DIRECT or (is_stream and not listens)
