"""`submit`: an abandonable call for code with no Trio running."""

from __future__ import annotations

import contextvars
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import TypeVar, TypeVarTuple, final

from trio.lowlevel import enable_ki_protection

from ..._cancel._cancellation import describe_origin
from ..._cancel._futures import cancel_when_set
from ..._cancel._token import CancelToken, TokenCancelled
from ..._util._checks import check_number, check_sync_fn, check_type, name_of
from ..._util._ctrl_c import HoldCtrlC
from ._call import Call
from ._hooks import Hooks, dispose, make_hooks
from ._limiter import AbandonLimiter, current_default_limiter

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

#: Python runs no handler for a signal that comes just before a lock wait, or that
#: lands on another thread, until the wait ends. So the main thread's end this often.
_SIGNAL_CHECK = 0.1


@enable_ki_protection
def submit(
    sync_fn: Callable[[*Ts], T],
    *args: *Ts,
    token: CancelToken | None = None,
    on_abandon: Callable[[], object] | None = None,
    repeat_every: float | None = None,
    discard: Callable[[T], object] | None = None,
    wait_on_abandon: float = 0,
    interrupt_sockets: bool = False,
    limiter: AbandonLimiter | None = None,
    thread_name: str | None = None,
) -> Future[T]:
    """Start ``sync_fn(*args)`` in a worker thread, and return a future. Never blocks.

    The future's ``cancel()`` succeeds even while the call runs. On that or on `token`,
    the worker is abandoned, whoever waits on the future wakes at once, and
    ``result()`` raises `~concurrent.futures.CancelledError` from `TokenCancelled`.
    From a signal handler, cancel the token and not the future.

    The other options are those of `run_sync`. With `wait_on_abandon`, it is
    ``result()`` and ``exception()`` that wait before they raise, within their own
    timeout.

    Raises:
        TooManyAbandoned: The limiter is at ``max_abandoned``. A call that is refused
            later, while it waits for a slot, gets this error through its future.
    """
    check_sync_fn("sync_fn", sync_fn)
    hooks = make_hooks(on_abandon, repeat_every, discard, interrupt_sockets)
    check_number("wait_on_abandon", wait_on_abandon)
    if token is not None:
        check_type("token", token, CancelToken)
    if limiter is None:
        limiter = current_default_limiter()
    check_type("limiter", limiter, AbandonLimiter)
    if thread_name is None:
        thread_name = name_of(sync_fn)
    check_type("thread_name", thread_name, str)

    call = Call(sync_fn, args, thread_name, hooks, limiter)
    call.follows = token
    future: _CallFuture[T] = _CallFuture(call, wait_on_abandon)
    try:
        with HoldCtrlC():
            if not future._follow_token():
                if call.request(future._admit):
                    future._start()
                if token is not None:
                    cancel_when_set(token._state, future, future._follow_token)
    except BaseException as exc:  # the caller gets no future
        future._cancel(type(exc).__name__, describe_origin(None))
        future.add_done_callback(partial(_dispose_result, call, hooks))
        raise
    return future


@final
class _CallFuture(Future[T]):
    """Stays pending in the eyes of `Future`, which would refuse to cancel otherwise."""

    def __init__(self, call: Call, wait: float) -> None:
        super().__init__()
        self._call = call
        self._token = call.follows
        self._wait = wait
        self._wait_ends = math.inf
        self._context = [contextvars.copy_context()]  # until the call has it
        self.add_done_callback(_wake_waiters)

    def _start(self) -> None:
        # Done callbacks are the user's, and may block.
        self._call.start(self._context.pop(), self._finished, may_block=True)

    def _admit(self, error: Exception | None) -> None:
        # The limiter is in a loop over its queue. `withdraw` leaves the next call to
        # that loop, where `abandon` would recurse once for every waiting call.
        if self._token is not None and self._token.cancelled:
            if self._call.withdraw(self._token.reason):
                super().cancel()
            return
        if error is None:
            try:
                self._start()
            except RuntimeError as exc:
                error = exc
        if error is not None and self._call.withdraw():
            self.set_exception(error)

    def _finished(self) -> None:
        # The worker may have seen the token before our own listener did.
        if not self._follow_token() and (result := self._call.take()) is not None:
            value, error = result
            if error is None:
                self.set_result(value)
            else:
                self.set_exception(error)

    def _follow_token(self) -> bool:
        record = None if self._token is None else self._token._state.get()
        return record is not None and self._cancel(record.reason, record.origin)

    def _cancel(self, reason: object, origin: str) -> bool:
        with HoldCtrlC():
            self._wait_ends = min(self._wait_ends, time.monotonic() + self._wait)
            try:
                self._call.abandon(reason, origin)
            finally:
                # A reason means that this cancel or an earlier one beat the result.
                cancelled = self._call.reason is not None and super().cancel()
        return cancelled

    @enable_ki_protection
    def cancel(self) -> bool:
        origin = describe_origin(sys._getframe(1))
        return self._cancel("future cancelled", origin) or self.cancelled()

    def running(self) -> bool:
        return self._call.admitted and not self.done()

    def result(self, timeout: float | None = None) -> T:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # this frame is in the traceback: leave no cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            return self._wait_until(deadline)
        except CancelledError:
            pass
        if self._call.abandoned:
            deadline = min(deadline, self._wait_ends)
            self._call.done.wait_sync(max(0, deadline - time.monotonic()))
        token, reason = self._token, self._call.reason
        if token is None or (reason is not None and reason is not token.reason):
            token = self._call.token
        raise CancelledError from TokenCancelled(token)

    def _wait_until(self, deadline: float) -> BaseException | None:
        on_main = threading.current_thread() is threading.main_thread()
        step = _SIGNAL_CHECK if on_main else threading.TIMEOUT_MAX
        while (left := deadline - time.monotonic()) > step:
            try:
                return super().exception(step)
            except TimeoutError:
                pass
        return super().exception(left)


def _dispose_result(call: Call, hooks: Hooks, future: Future[T]) -> None:
    if not future.cancelled():
        error = future.exception()
        value = future.result() if error is None else None
        dispose(call.name, hooks, call.token, value, error)


def _wake_waiters(future: Future[T]) -> None:
    """`concurrent.futures.wait` ignores a cancelled future until this is called."""
    if future.cancelled():
        future.set_running_or_notify_cancel()
