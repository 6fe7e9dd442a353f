"""When a worker's socket call is interrupted, and what becomes of the socket.

A worker makes each socket call through its `SocketWatch`, which notes the wait. Whoever
abandons the worker hangs up on that socket, and the call raises `Interrupted` on its
way out, whatever it got. Later calls raise on their way in. One watcher thread comes
back for what neither can settle at once: a send that blocks later, a cleanup that runs
out of time, and a wait in C.

The interrupt also cuts short whatever the worker was sending elsewhere, as when it
copies from one connection to another. So the connections that it ends as it unwinds
are reset.
"""

from __future__ import annotations

import logging
import math
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import trio
from trio.lowlevel import start_thread_soon

from ..._cancel._token import CancelToken, Interrupted, TokenCancelled
from ..._util._errors import log_error
from ..._util._fork import reset_in_child
from . import _connections
from ._linux import NativeThread
from ._wrappers import Kind, current, wrap_methods

T = TypeVar("T")

#: The seconds that an abandoned worker's cleanup has for its I/O, in all.
CLEANUP_TIME = 5.0
#: How often the watcher looks, and a worker that waits on a shared socket.
PAUSE = 0.01
#: With many stuck workers the watcher slows down, to keep to this share of a core.
WATCHER_SHARE = 0.01
MAX_PAUSE = 1.0

_STOP_REQUESTS = (Interrupted, TokenCancelled, trio.Cancelled, GeneratorExit)


@dataclass(slots=True)
class _Wait:
    """A socket call that the worker is in."""

    kind: Kind
    sock: socket.socket
    #: Whether it is on a listener, a datagram socket or an HTTP/2 connection.
    is_shared: bool
    #: The exception that the worker was handling when it began.
    handling: BaseException | None
    is_interrupted: bool = False


class SocketWatch:
    """The socket calls of one worker, from `begin` until `end`."""

    def __init__(self, name: str) -> None:
        #: Whether the worker has been given an `Interrupted`, or has lost a connection.
        self.has_interrupted = False
        self.has_ended = False
        self._name = name
        self._has_raised = False
        #: The call's token, once it is abandoned.
        self._token: CancelToken | None = None
        #: False until the ``on_abandon`` blocks have had their turn.
        self._is_due = False
        #: Whether a driver's own error may be the sign of the abandonment.
        self._expects_errors = False
        self._cleanup_deadline = math.inf
        self._wait: _Wait | None = None
        self._thread: NativeThread | None = None
        #: The connections that we hung up on: in Python, and under a wait in C.
        self._lost: tuple[weakref.ref[socket.socket], ...] = ()
        self._lost_inodes: tuple[int, ...] = ()
        #: The descriptors of the connections opened since the last interrupt.
        self._opened_since: set[int] = set()
        # We hang up only under this lock, and the worker takes it to leave a wait or
        # the call. So it cannot have lent the connection to another thread, or closed
        # it and freed its number, nor can its thread have gone on to another call. It
        # is reentrant, since a finalizer may use a socket or abandon a call.
        self._lock = threading.RLock()

    # The worker's side.

    def begin(self) -> None:
        wrap_methods()
        self._ident = threading.get_ident()
        self._thread = NativeThread()
        current.run = self._run

    def end(self) -> None:
        current.run = None
        with self._lock:
            self._thread = None
            self.has_ended = True
        if self._lost or self._lost_inodes:
            _retire_this_thread()

    def forget(self) -> None:
        """In a forked child: the sockets are the parent's, and the lock may be held."""
        self._lock = threading.RLock()
        self._token = self._thread = self._wait = None
        self._is_due = False
        self.has_ended, self.has_interrupted = True, False
        self._lost = self._lost_inodes = ()

    def _run(
        self, kind: Kind, sock: socket.socket, may_block: bool, call: Callable[[], Any]
    ) -> Any:
        """Make one of the worker's socket calls."""
        # A reset wakes the worker from a wait in C before `look` has noted the loss.
        # The lock makes the worker's next call wait for that note.
        with self._lock:
            is_lost = self._has_lost(sock)
        if kind is Kind.CLOSE or kind is Kind.SHUTDOWN:
            is_older = self.has_interrupted and sock.fileno() not in self._opened_since
            if is_older and not is_lost:
                if kind is Kind.CLOSE:
                    _connections.reset_on_close(sock)
                elif _connections.break_off(sock):
                    return None  # the real call would fail now
            return call()
        if is_lost:
            # Or it would get an end of file, or an error that it may retry.
            raise self._interrupted()
        if kind is Kind.CONNECT and self.has_interrupted:
            self._opened_since.add(sock.fileno())
        # What cannot block is a pool's check of a connection, or an event loop's call.
        result = self._wait_in(kind, sock, call) if may_block else call()
        if kind is Kind.ACCEPT and self.has_interrupted:
            self._opened_since.add(result[0].fileno())
        return result

    def _wait_in(self, kind: Kind, sock: socket.socket, call: Callable[[], T]) -> T:
        is_stream = sock.type == socket.SOCK_STREAM
        is_http2 = is_stream and _connections.is_http2(sock)
        is_shared = kind is Kind.ACCEPT or is_http2 or not is_stream
        wait = _Wait(kind, sock, is_shared, sys.exception())
        try:
            with self._lock:
                # We race with `interrupt`. It finds this wait, or we find that it came.
                self._wait = wait
                if not is_shared and kind is not Kind.SEND and self._must_stop(wait):
                    self._hang_up(wait)
                    raise InterruptedError  # replaced below, like a woken call's error
            if not is_shared or kind is Kind.CONNECT:
                result = call()
            elif is_http2 and kind is Kind.SEND:
                # The data may be other requests' frames, and without it the two ends'
                # header tables no longer match. So this is never interrupted.
                result = call()
            else:
                result = self._run_when_ready(wait, call)
        except Exception:
            if is_http2 and wait.is_interrupted:
                _connections.reset_http2_stream()
            if not self._leave(wait):
                raise
        finally:
            self._leave(wait)
        if not wait.is_interrupted:
            return result
        # Even if its whole reply came: the worker would pool the dead connection.
        if kind is Kind.CONNECT:
            # It is useless now, and `socket` and `ssl` close it only for an `OSError`.
            sock.close()
        raise self._interrupted()

    def _leave(self, wait: _Wait) -> bool:
        """End `wait`, and tell whether it was interrupted, which is then settled."""
        with self._lock:
            self._wait = wait.handling = None
        return wait.is_interrupted

    def _run_when_ready(self, wait: _Wait, call: Callable[[], T]) -> T:
        """Wait in short steps, on a socket that nobody may hang up on."""
        sock, to_send = wait.sock, wait.kind is Kind.SEND
        if not to_send and _connections.has_kernel_timeout(sock):
            return call()  # which ends by itself
        timeout = sock.gettimeout()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        reset_in_child(_readers.clear)
        while True:
            if to_send and _connections.is_ready(sock, to_send=True):
                return call()
            if self._must_stop(wait):
                wait.is_interrupted = True
                raise InterruptedError
            step = max(0, min(PAUSE, deadline - time.monotonic()))
            is_ready = _connections.is_ready(sock, to_send=to_send, timeout=step)
            if is_ready and not to_send:
                # Of the workers that one client or datagram wakes, only one may go on.
                # The others would block in the real call, where nothing can free them.
                if _readers.setdefault(id(sock), wait) is wait:
                    try:
                        if _connections.is_ready(sock, to_send=False):
                            return call()
                    finally:
                        _readers.pop(id(sock), None)
                else:
                    time.sleep(step / 10)
            if step == 0:
                raise TimeoutError("timed out")

    def _has_lost(self, sock: socket.socket) -> bool:
        if any(lost() is sock for lost in self._lost):
            return True
        if self._lost_inodes and sock.fileno() != -1:
            return os.fstat(sock.fileno()).st_ino in self._lost_inodes
        return False

    def _interrupted(self) -> Interrupted:
        assert self._token is not None
        if self._has_raised and not self._is_cleaning_up(sys.exception()):
            # A loop that catches everything and tries again cannot be made to end, but
            # it need not take a whole core.
            time.sleep(PAUSE)
        self.has_interrupted = self._has_raised = True
        self._opened_since.clear()
        return Interrupted(self._token.reason)

    # The abandoning side.

    def abandon(self, token: CancelToken, *, has_blocks: bool) -> None:
        """Have new waits interrupted. Call this before the worker can see `token`.

        If it `has_blocks` from ``on_abandon``, that holds only for connects until
        `interrupt`: a database must get its cancel request before the hang-up.
        """
        self._token = token
        self._is_due = not has_blocks
        self._expects_errors = has_blocks

    def interrupt(self) -> None:
        """Free the worker, now and whenever it waits again. This does not block."""
        self._is_due = True
        # The first look cannot be left to the watcher. The caller may close its client
        # next, which leaves the worker waiting on a socket that has no number any more.
        self.look()
        try:
            _watch(self)
        except RuntimeError as exc:
            log_error(logging.ERROR, exc, "no thread for the sockets of %r", self._name)

    def look(self) -> None:
        """Hang up on the connection that the worker waits on, if it is time to."""
        with self._lock:
            wait = self._wait
            if wait is None:
                self._look_for_wait_in_c()
            elif not wait.is_shared and self._must_stop(wait):
                # Even if we did before: a connect that had not begun then is not ended.
                if wait.kind is not Kind.SEND:
                    self._hang_up(wait)
                elif not _connections.is_ready(wait.sock, to_send=True):
                    self._hang_up(wait)  # a send is cut only if it blocks

    def _hang_up(self, wait: _Wait) -> None:
        if not wait.is_interrupted:
            wait.is_interrupted = self.has_interrupted = True
            alive = [lost for lost in self._lost if lost() is not None]
            self._lost = (*alive, weakref.ref(wait.sock))
        # Where the reset must wait for the close, the shutdown's clean end is stuck
        # behind the data that the peer has not taken, and is dropped with it.
        if not (wait.kind is Kind.SEND and _connections.break_off(wait.sock)):
            _connections.hang_up(wait.sock)

    def _look_for_wait_in_c(self) -> None:
        def is_spared() -> bool:
            handling: Any = sys._current_exceptions().get(self._ident)
            if isinstance(handling, tuple):  # Python 3.11
                handling = handling[1]
            return not self._is_due or self._is_cleaning_up(handling)

        if self._thread is not None:
            inode = self._thread.reset_connection(is_spared)
            if inode is not None:
                self._lost_inodes = (*self._lost_inodes, inode)
                self.has_interrupted = self._expects_errors = True
                self._opened_since.clear()

    # The rule.

    def _must_stop(self, wait: _Wait) -> bool:
        if self._token is None:
            return False
        if not self._is_due and wait.kind is not Kind.CONNECT:
            return False
        return not self._is_cleaning_up(wait.handling)

    def _is_cleaning_up(self, handling: BaseException | None) -> bool:
        """Whether I/O under `handling` is cleanup, which still has time left.

        Being in an ``except`` block is not enough, as that is where some clients retry.
        """
        if handling is None:
            return False
        if not (self._expects_errors or _follows_stop_request(handling)):
            return False
        now = time.monotonic()
        self._cleanup_deadline = min(self._cleanup_deadline, now + CLEANUP_TIME)
        return now < self._cleanup_deadline


def _follows_stop_request(error: BaseException) -> bool:
    """Whether `error` asks the worker to stop, or was raised while handling one."""
    return any(isinstance(each, _STOP_REQUESTS) for each in _linked_errors(error))


def drop_tracebacks(error: BaseException) -> None:
    for each in _linked_errors(error):
        each.__traceback__ = None


def _linked_errors(error: BaseException) -> Iterator[BaseException]:
    errors: list[BaseException | None] = [error]
    seen = set()  # the links can form a loop
    while errors:
        each = errors.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        errors += each.__context__, each.__cause__
        if isinstance(each, BaseExceptionGroup):
            errors += each.exceptions


#: The wait whose turn it is to read each shared socket, by the socket's id.
_readers: dict[int, _Wait] = {}


def _retire_this_thread() -> None:
    """Have this thread exit after its job, and not go back to Trio's cache.

    A dead connection in a `threading.local`, as Django keeps them, would fail every
    later call that the thread ran. Trio has no public way. So the thread gets a cache
    of its own, and a lock that tells it at once that it has waited for a job in vain.
    """
    target = getattr(threading.current_thread(), "_target", None)
    worker: Any = getattr(target, "__self__", None)
    if hasattr(worker, "_thread_cache") and hasattr(worker, "_worker_lock"):
        worker._thread_cache = type(worker._thread_cache)()
        worker._worker_lock = SimpleNamespace(acquire=lambda timeout: False)


# The watcher. It runs for as long as there are abandoned workers with the option.

_watched: set[SocketWatch] = set()
_has_watcher = False
_watcher_lock = threading.RLock()


def _watch(new: SocketWatch) -> None:
    """Raises `RuntimeError` if the OS refuses a thread. The next call tries again."""
    global _has_watcher
    reset_in_child(_forget_watcher, _watcher_lock)
    with _watcher_lock:
        _watched.add(new)
        if not _has_watcher:
            start_thread_soon(_run_watcher, lambda end: end.unwrap(), "sockets")
            _has_watcher = True


def _run_watcher() -> None:
    global _has_watcher
    pause = PAUSE
    while True:
        time.sleep(pause)
        start = time.thread_time()
        with _watcher_lock:
            _watched.difference_update([x for x in list(_watched) if x.has_ended])
            watches = list(_watched)
            if not watches:
                _has_watcher = False
                return
        for watch in watches:
            watch.look()
        cost = time.thread_time() - start
        pause = min(max(cost / WATCHER_SHARE, PAUSE), MAX_PAUSE)


def _forget_watcher() -> None:
    global _has_watcher
    _watched.clear()
    _has_watcher = False
