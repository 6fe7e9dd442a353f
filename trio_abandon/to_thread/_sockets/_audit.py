"""What audit events tell of a call: the sockets it opens and the threads it starts.

The same hook refuses an abandoned call's connects. It runs on every thread, perhaps
under a client's own lock, so it takes no lock: each change is one operation on a dict,
and readers work on a copy. Only weak references are kept, because a duplicate
descriptor would hold a connection open after the worker has closed it.
"""

from __future__ import annotations

import errno
import functools
import inspect
import itertools
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..._cancel._token import CancelToken, TokenCancelled
from ..._util._fork import reset_in_child
from ..._util._weak import WeakTable
from ._frames import is_log_connect, is_socket
from ._procfs import cpu_time

#: Python 3.11 has no audit event for the start of a thread.
SEES_THREAD_STARTS = sys.version_info >= (3, 12)


#: The watched call that each thread is the worker of.
workers: dict[int, Worker] = {}

#: Whose each descriptor is: the last to connect it, or to send on it with
#: `http.client`. The number outlasts the object, which TLS replaces.
_owners: dict[int, Worker] = {}

#: The sockets that were made while a watched call ran, by serial number.
_made: WeakTable[socket.socket] = WeakTable()
_serials = itertools.count()

_install_lock = threading.RLock()
_hook_installed = False


class _Opened:
    """What one call has opened."""

    def __init__(self) -> None:
        self.descriptors: set[int] = set()
        self.sockets: WeakTable[socket.socket] = WeakTable()
        self.threads: WeakTable[threading.Thread] = WeakTable()
        self.older_threads = set(
            map(id, () if SEES_THREAD_STARTS else threading.enumerate())
        )


class Worker:
    """The thread of one watched call, from `begin` until `end`."""

    # Defaults here cost nothing to the many calls that never change them.
    thread = 0
    native_thread = 0
    ended = False
    abandoned = False
    #: Set before a connect is refused or a socket is shut down.
    has_interrupted = False
    _opened: _Opened | None = None
    #: Its CPU time, and the first socket that was made since it has had that time.
    _asleep_since: tuple[int | None, int] = (None, 0)

    def __init__(self, name: str, token: CancelToken | None = None) -> None:
        self.name = name
        #: The call's. It may be set as late as the abandonment, which most never see.
        self.token = token

    def begin(self) -> None:
        if not _hook_installed:
            _install_hook()
        self.native_thread = threading.get_native_id()
        self.thread = threading.get_ident()
        workers[self.thread] = self

    def end(self) -> None:
        self.ended = True
        workers.pop(self.thread, None)
        if self._opened is not None:
            self._keep_only(set())
            self._opened = None

    def refuse_connects(self) -> None:
        self.abandoned = True

    def own_sockets(self) -> dict[int, socket.socket]:
        sockets = opened.sockets.values() if (opened := self._opened) else []
        return {
            fd: each for each in sockets if _owners.get(fd := each.fileno()) is self
        }

    def own_threads(self) -> set[int | None]:
        """The threads that the worker has started, and that still run."""
        threads = opened.threads.values() if (opened := self._opened) else []
        return {each.ident for each in threads if each.is_alive()}

    def adopt(self, thread: threading.Thread) -> None:
        """Count `thread` as the call's, unless it is older than the call's sockets."""
        if (opened := self._opened) and id(thread) not in opened.older_threads:
            opened.threads.add(id(thread), thread)

    def is_newer_than_wait(self, fd: int) -> bool:
        """Whether `fd` was given to a new socket since the worker last ran.

        The worker then waits on a socket that was closed under it, not on this one.
        """
        then, first = self._asleep_since
        return then == cpu_time(self.native_thread) and any(
            sock.fileno() == fd for sock in _made.values(first)
        )

    def _record(self) -> _Opened:
        if self._opened is None:
            self._opened = _Opened()
        return self._opened

    def _use(self, fd: int, sock: object) -> None:
        if self.abandoned:
            assert self.token is not None
            self.has_interrupted = True
            # An `OSError`, on which clients close their sockets.
            raise ConnectionAbortedError(
                errno.ECONNABORTED, f"the call {self.name!r} was abandoned"
            ) from TokenCancelled(self.token)
        _owners[fd] = self
        self._record().descriptors.add(fd)
        if is_socket(sock):
            self._record().sockets.add(id(sock), sock)

    def _start_tls(self, sock: socket.socket) -> None:
        """`sock` has no descriptor yet: it is about to take an open socket's."""
        # If that socket is not one of ours, its number may have been once.
        self._keep_only(set(self.own_sockets()))
        self._record().sockets.add(id(sock), sock)

    def _keep_only(self, descriptors: set[int]) -> None:
        opened = self._record()
        for fd in opened.descriptors - descriptors:
            if _owners.get(fd) is self:
                _owners.pop(fd, None)
        opened.descriptors &= descriptors


def _install_hook() -> None:
    global _hook_installed
    reset_in_child(_forget_workers, _install_lock)
    with _install_lock:
        if not _hook_installed:
            for hook in _HOOKS:
                sys.addaudithook(hook)
            _hook_installed = True


def _forget_workers() -> None:
    for worker in workers.copy().values():
        worker.end()


def _on_use(sock: Any) -> None:
    try:
        fd = int(sock.fileno())
    except Exception:  # a stand-in for a socket, which we must not break
        return
    worker = workers.get(threading.get_ident())
    # A log handler that was refused would back off, and drop every thread's records.
    if worker and not is_log_connect(inspect.currentframe()):
        worker._use(fd, sock)
    else:
        _owners.pop(fd, None)


def _on_http_send(connection: object) -> None:
    _on_use(getattr(connection, "sock", None))


def _on_new_socket(sock: object) -> None:
    if not is_socket(sock):
        return
    # The order matters, as other threads make sockets too. A serial number drawn
    # after a clock was read belongs to a socket that gets its descriptor later still.
    for each in workers.copy().values():
        if (now := cpu_time(each.native_thread)) != each._asleep_since[0]:
            each._asleep_since = now, next(_serials)
    _made.add(next(_serials), sock)
    worker = workers.get(threading.get_ident())
    tls = getattr(sys.modules.get("ssl"), "SSLSocket", ())
    if worker and issubclass(type(sock), tls):
        worker._start_tls(sock)


def _on_new_thread(function: object) -> None:
    if worker := workers.get(threading.get_ident()):
        thread = getattr(function, "__self__", None)
        if isinstance(thread, threading.Thread):
            worker._record()
            worker.adopt(thread)


_HANDLERS: dict[str, Callable[[Any], None]] = {
    "socket.connect": _on_use,
    "http.client.send": _on_http_send,
    "socket.__new__": _on_new_socket,
    "_thread.start_new_thread": _on_new_thread,
    "_thread.start_joinable_thread": _on_new_thread,
}


def _property_for(handler: Callable[[Any], None]) -> property:
    def on_event(_: object, args: tuple[Any, ...]) -> None:
        if workers:
            handler(args[0])

    return property(fset=on_event)


# A hook runs for every audit event in the process, and from Python 3.14 each `ctypes`
# call is one. A Python function as the hook would let the worker take the GIL in the
# middle of `Target.shut_down`. So the hooks are built-ins. The first sets the event as
# an attribute, which calls its handler if it has one; the second drops what was set.
_events = type("_Events", (), {k: _property_for(v) for k, v in _HANDLERS.items()})()
_HOOKS = (functools.partial(setattr, _events), vars(_events).pop)
