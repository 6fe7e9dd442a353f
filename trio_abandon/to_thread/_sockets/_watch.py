"""``interrupt_sockets``: finding a worker's sockets, and shutting them down.

An audit hook sees every connect and every `http.client` send. A socket belongs to the
last thread that did either on it. Only weak references are kept, because a duplicate
descriptor would hold the connection open after the worker has closed it.
"""

from __future__ import annotations

import errno
import socket
import sys
import threading
import time
from typing import Any
from weakref import WeakKeyDictionary

from trio.lowlevel import start_thread_soon

from ..._cancel._token import CancelToken, TokenCancelled
from ..._util._fork import reset_in_child
from ..._util._log import logger

lock = threading.RLock()


class _Current(threading.local):
    watch: SocketWatch | None = None


_current = _Current()

#: Whose each descriptor is. The number outlasts the object, which TLS replaces, and
#: shows through wrappers. Changed under `lock`.
_owners: dict[int, SocketWatch] = {}

_hook_installed = False


class SocketWatch:
    """The sockets of one call, from `begin` on its worker until `end`."""

    def __init__(self, name: str, token: CancelToken) -> None:
        self._name = name
        self._token = token
        self._descriptors: set[int] = set()
        self._sockets: WeakKeyDictionary[socket.socket, None] = WeakKeyDictionary()
        self._interrupted = False
        self._ended = False

    def begin(self) -> None:
        global _hook_installed
        with lock:
            if not _hook_installed:
                sys.addaudithook(_audit)
                reset_in_child(_owners_clear, lock)
                _hook_installed = True
        _current.watch = self

    def end(self) -> None:
        if _current.watch is self:
            _current.watch = None
        with lock:
            self._ended = True
            self._sockets.clear()
            self._keep_only(set())

    def interrupt(self) -> None:
        """Shut the sockets down and refuse further ones, without blocking."""
        with lock:
            self._interrupted = True
        if not self._shut_down_all():
            try:
                start_thread_soon(
                    self._insist, lambda _: None, f"sockets of {self._name}"
                )
            except RuntimeError:
                logger.exception("no thread for the sockets of %r", self._name)

    def _insist(self) -> None:
        """The worker was past the audit event, but its connect had not taken hold."""
        delay = 0.001
        while not self._shut_down_all():
            time.sleep(delay)
            delay = min(2 * delay, 0.5)

    def _shut_down_all(self) -> bool:
        """Return false if a socket is not connected, and so may yet be."""
        # The lock makes another thread's send wait until we are done, or win. Oldest
        # first, a TLS socket has its descriptor by the time the plain one has none.
        with lock:
            errors = [self._shut_down(sock) for sock in list(self._sockets)]
        settled = True
        for error in filter(None, errors):
            if error.errno == errno.ENOTCONN:
                settled = False
            else:  # not under the lock: a log handler may connect
                logger.error(
                    "could not shut down a socket of %r: %s", self._name, error
                )
        return settled

    def _shut_down(self, sock: socket.socket) -> OSError | None:
        fd = sock.fileno()
        if fd == -1 or _owners.get(fd) is not self:
            return None
        try:
            # The worker may close `sock` now, and the number be reused. A socket
            # forgets its number before it closes, so a second look tells.
            duplicate = socket.dup(fd)
            if sock.fileno() != fd:
                socket.close(duplicate)
                return None
            # A plain socket: `SSLSocket.shutdown` would drop to sending cleartext.
            with socket.socket(sock.family, sock.type, sock.proto, duplicate) as plain:
                plain.shutdown(socket.SHUT_RDWR)
        except OSError as exc:
            if sock.fileno() == fd:
                return exc.with_traceback(None)  # which would keep `sock` open
        return None

    def _use(self, fd: int, sock: object) -> None:
        with lock:
            if self._interrupted:
                # An `OSError`, on which clients close their sockets.
                raise ConnectionAbortedError(
                    errno.ECONNABORTED, f"the call {self._name!r} was abandoned"
                ) from TokenCancelled(self._token)
            _owners[fd] = self
            self._descriptors.add(fd)
            if isinstance(sock, socket.socket):
                self._sockets[sock] = None

    def _start_tls(self, sock: socket.socket) -> None:
        """`sock` has no descriptor yet: it is about to take an open socket's."""
        with lock:
            # If that socket is not one of ours, its number may have been once.
            self._keep_only({each.fileno() for each in list(self._sockets)})
            self._sockets[sock] = None

    def _keep_only(self, descriptors: set[int]) -> None:
        for fd in self._descriptors - descriptors:
            if _owners.get(fd) is self:
                del _owners[fd]
        self._descriptors &= descriptors


def _owners_clear() -> None:
    _owners.clear()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Runs for every audit event in the process, and can never be removed."""
    if event not in {"socket.connect", "http.client.send", "socket.__new__"}:
        return
    watch = _current.watch
    if watch is not None and watch._ended:  # in a child that the worker forked
        watch = None
    if event == "socket.__new__":
        tls: type[socket.socket] | None
        tls = getattr(sys.modules.get("ssl"), "SSLSocket", None)
        if watch is not None and tls is not None and isinstance(args[0], tls):
            watch._start_tls(args[0])
        return
    try:
        sock = args[0] if event == "socket.connect" else args[0].sock
        fd = int(sock.fileno())
    except Exception:  # a stand-in for a socket, which we must not break
        return
    if watch is not None:
        watch._use(fd, sock)
    elif fd in _owners:
        with lock:
            _owners.pop(fd, None)
