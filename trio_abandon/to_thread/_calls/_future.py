"""The future that `submit` returns."""

from __future__ import annotations

import math
import sys
import threading
import time
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar, final

from trio.lowlevel import enable_ki_protection

from ..._cancel._cancellation import describe_origin
from ..._cancel._token import TokenCancelled
from ..._util._ctrl_c import HoldCtrlC, longest_lock_wait
from ..._util._fork import reset_in_child
from ._call import Call

T = TypeVar("T")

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
        self._call.start(self._finished, for_user=True)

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

    def __repr__(self) -> str:
        # `Future`'s own asks whether the error is true, which may be wrong or raise.
        if (
            not self.done()
            or self.cancelled()
            or (error := super().exception()) is None
        ):
            return super().__repr__()
        state = f"state=finished raised {type(error).__name__}"
        return f"<{type(self).__name__} at {id(self):#x} {state}>"

    def running(self) -> bool:
        return self._call.status() != "waiting" and not self.done()

    def result(self, timeout: float | None = None) -> T:
        try:
            # `Future.result` would take an error that is false for no error.
            if (error := self.exception(timeout)) is not None:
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
        token, reason = self._token, self._call.reason
        if token is None or (reason is not None and reason is not token.reason):
            token = self._call.token
        raise CancelledError from TokenCancelled(token)

    def _wait_until(self, deadline: float) -> BaseException | None:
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
