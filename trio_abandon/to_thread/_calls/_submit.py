"""`submit` and its future: an abandonable call for code with no Trio running."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, final

from trio.lowlevel import enable_ki_protection

from ..._cancel._futures import cancel_when_set
from ..._cancel._token import CancelToken, TokenCancelled, describe_origin
from ..._util._checks import check_number, check_type
from ..._util._ctrl_c import HoldCtrlC, longest_lock_wait
from ..._util._fork import reset_in_child
from ._call import Call
from ._hooks import Hooks, context_for_thread, dispose, make_hooks
from ._limiter import AbandonLimiter, current_default_limiter
from ._run_sync import check_and_name

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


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

    This is `run_sync` for code that runs no Trio::

        future = to_thread.submit(requests.get, url, interrupt_sockets=True)
        try:
            reply = future.result(timeout=5)
        finally:
            future.cancel()  # a timeout or Ctrl-C alone abandons nothing

    The future's ``cancel()`` succeeds even while the call runs. On that or on
    ``token``, the worker is abandoned, whoever waits on the future wakes at once, and
    ``result()`` raises `~concurrent.futures.CancelledError` from `TokenCancelled`.
    From a signal handler, cancel the token and not the future.

    The other options are those of `run_sync`. With ``wait_on_abandon``, it is
    ``result()`` and ``exception()`` that wait before they raise, within their own
    timeout.

    The call keeps its slot until the future's done-callbacks have returned. On a full
    limiter, a call that a worker makes borrows that worker's slot.

    Raises:
        TooManyAbandoned: The limiter is at ``max_abandoned``. A call that is refused
            later, while it waits for a slot, gets this error through its future.
    """
    name = check_and_name(sync_fn, thread_name)
    hooks = make_hooks(on_abandon, repeat_every, discard, interrupt_sockets)
    check_number("wait_on_abandon", wait_on_abandon)
    if token is not None:
        check_type("token", token, CancelToken)
    if limiter is None:
        limiter = current_default_limiter()
    check_type("limiter", limiter, AbandonLimiter)

    call = Call(sync_fn, args, name, hooks, limiter._slots)
    call.follows, call.context = token, context_for_thread()
    future: CallFuture[T] = CallFuture(call, wait_on_abandon)
    try:
        with HoldCtrlC():
            future._note_pending()
            if not future._follow_token():
                if call.enter(future._on_turn):
                    future._start()
                if token is not None:
                    cancel_when_set(token._state, future, future._follow_token)
    except BaseException as exc:  # the caller gets no future
        future._cancel(type(exc).__name__, describe_origin(None))
        future.add_done_callback(partial(_dispose_result, call, hooks))
        raise
    return future


def _dispose_result(call: Call, hooks: Hooks, future: Future[T]) -> None:
    """Dispose of a result that came before the cancel of a future that nobody has."""
    if future.cancelled():
        return
    error = future.exception()
    if error is None:
        dispose(call.name, hooks, call.token, (future.result(), None))
    else:
        dispose(call.name, hooks, call.token, (None, error))


#: The futures that a forked child would wait on for ever, having none of the workers.
_pending: dict[CallFuture[Any], None] = {}


@final
class CallFuture(Future[T]):
    """Stays pending in the eyes of `Future`, which would refuse to cancel otherwise."""

    def __init__(self, call: Call, wait: float) -> None:
        super().__init__()
        self._call = call
        self._token = call.follows
        self._wait = wait
        self._wait_ends = math.inf
        self.add_done_callback(_on_done)

    def _note_pending(self) -> None:
        reset_in_child(_cancel_parents_futures)
        _pending[self] = None

    def _cancel_in_child(self) -> None:
        """Cancel it without its waiters and callbacks, which are the parent's."""
        self._condition = threading.Condition()  # another thread may have held it
        if self.cancelled() or not self.done():
            super().__init__()
            super().cancel()
            self.set_running_or_notify_cancel()

    def _start(self) -> None:
        self._call.start(self._finished)

    def _on_turn(self, error: Exception | None) -> None:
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
        """On the worker: hand the result to the future, unless a cancel came first."""
        # The worker may have seen the token before our own listener did.
        if self._follow_token():
            return
        result = self._call.take()
        if result is None:
            return
        value, error = result
        if error is None:
            self.set_result(value)
        else:
            self.set_exception(error)

    def _follow_token(self) -> bool:
        """Cancel the future if its token is cancelled, and tell whether that worked."""
        if self._token is None:
            return False
        record = self._token._state.get()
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
        return self._call.status() != "waiting" and not self.done()

    def result(self, timeout: float | None = None) -> T:
        try:
            # `Future.result` would take an error that is false for no error.
            error = self.exception(timeout)
            if error is not None:
                raise error
            return super().result()
        finally:  # this frame is in the traceback: leave no cycle
            self = error = None  # type: ignore[assignment]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            return self._wait_until(deadline)
        except CancelledError:
            pass
        if self._call.abandoned:
            deadline = min(deadline, self._wait_ends)
            self._call.done.wait_until(deadline)
        # Name the user's token if it was the cause, and otherwise the call's own.
        token, reason = self._token, self._call.reason
        if token is None or (reason is not None and reason is not token.reason):
            token = self._call.token
        raise CancelledError from TokenCancelled(token)

    def _wait_until(self, deadline: float) -> BaseException | None:
        """`Future.exception`, in steps where a long wait would hold Ctrl-C off."""
        step = longest_lock_wait()
        while (left := deadline - time.monotonic()) > step:
            try:
                return super().exception(step)
            except TimeoutError:
                pass
        return super().exception(left)


def _on_done(future: Future[T]) -> None:
    if future.cancelled():  # which `concurrent.futures.wait` ignores until told so
        future.set_running_or_notify_cancel()
    _pending.pop(future, None)  # type: ignore[call-overload]


def _cancel_parents_futures() -> None:
    while _pending:
        _pending.popitem()[0]._cancel_in_child()
