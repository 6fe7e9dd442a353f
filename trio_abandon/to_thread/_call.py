"""The state machine of one abandonable call, for `run_sync`, `submit` and streams.

::

    NEW --work()--> RUNNING ----> FINISHED --take()--> CLOSED
     |                 |             |
     | abandon()       | abandon()   | abandon()
     v                 v             v
    CLOSED          hooks, then   discard ------------> CLOSED
    (never starts)  discard

The caller and the worker race at every arrow, so each is one step under the
registry's lock. Whoever loses a race learns it there, and a result gets one owner.
"""

from __future__ import annotations

import contextvars
import enum
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from trio.lowlevel import start_thread_soon

from .._cancel._errors import TokenCancelled
from .._cancel._latch import Latch
from .._cancel._token import CancelToken
from .._checks import call_sync
from .._log import logger
from . import _registry
from ._hooks import Hooks, run_hook
from ._limiter import AbandonLimiter, Admit
from ._registry import lock


class _State(enum.Enum):
    NEW = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    CLOSED = enum.auto()


_NEW, _RUNNING, _FINISHED, _CLOSED = _State


class _Current(threading.local):
    call: Call | None = None


#: The call that this thread is the worker of.
current = _Current()


class Call:
    """Enter it with `request`, run `work` on a thread, then `take` or `abandon` it.

    On the Trio thread, call its methods under Ctrl-C protection.
    """

    admitted = False
    abandoned = False
    reason: object = None
    #: The clock and the deadline behind `time_remaining`.
    deadline: tuple[Callable[[], float], float] | None = None
    #: The Trio task that waits for it, if one does.
    task: object = None

    _state = _NEW
    _value: Any = None
    _error: BaseException | None = None
    _worker: int | None = None
    _helper: int | None = None
    _threads = 0  # how many still have work to do for an abandoned call
    _hooks_ran: Latch[bool] | None = None
    _worker_ended: Latch[bool] | None = None

    def __init__(
        self,
        sync_fn: Callable[..., object],
        args: tuple[object, ...],
        name: str,
        hooks: Hooks,
        limiter: AbandonLimiter | None,
    ) -> None:
        self.name = name
        self.limiter = limiter
        self.created = time.monotonic()
        #: The worker's `current_token()`.
        self.token = CancelToken()
        #: Set when the call is off the books, with no thread left working for it.
        self.done: Latch[bool] = Latch()
        self._job: tuple[Callable[..., object], tuple[object, ...]] | None
        self._job = (sync_fn, args)
        self._hooks = hooks

    # The caller's side.

    def request(self, admit: Admit) -> bool:
        """Enter the books. True with a slot; else the limiter calls `admit` later.

        With no limiter, the caller finds a slot itself and sets `admitted`.
        """
        with lock:
            if self.limiter is not None:
                self.admitted = self.limiter._request(self, admit)
            _registry.add(self)
            return self.admitted

    def start(
        self, context: contextvars.Context, finished: Callable[[], object]
    ) -> None:
        """Run `work` with no Trio involved, then `finished`, on a cached thread.

        If the OS refuses a thread, that error comes out and the call is still new.
        """
        start_thread_soon(
            lambda: context.run(self.work), lambda _: finished(), self.name
        )

    def take(self) -> tuple[Any, BaseException | None] | None:
        """Claim the value and the error, or get None if `abandon` came first."""
        with lock:
            if self._state is not _FINISHED or self.abandoned:
                return None
            self._close()
        self.done.set(True)
        return self._pop_result()

    def withdraw(self) -> bool:
        """Close a call that has not started, without serving the limiter's queue."""
        with lock:
            if self._state is not _NEW:
                return False
            self._job = None
            self._close()
        self.done.set(True)
        return True

    def abandon(self, reason: object, origin: str) -> bool:
        """Leave the call to itself, without blocking. False if already settled."""
        with lock:
            state = self._state
            if state is _CLOSED or self.abandoned:
                return False
            self.reason = reason
            if state is _NEW:
                self._job = None
                self._close()
            else:
                job = self._mark_abandoned(state)
        try:
            self.token._cancel(reason, origin)
        finally:
            if state is _NEW:
                self.done.set(True)
            elif job is not None:
                self._start_helper(job, state)
            if self.limiter is not None:
                self.limiter._admit_waiting()
        return True

    def _mark_abandoned(self, state: _State) -> Callable[[], None] | None:
        """Return what a helper thread has to do, if anything."""
        self.abandoned = True
        self.task = None
        self._context = contextvars.copy_context()
        if self.limiter is not None:
            self.limiter._mark_abandoned(self)
        self._threads = 1
        if state is _FINISHED:
            return self._dispose
        self._worker_ended = Latch()
        if self._hooks.on_abandon is None:
            return None
        self._threads = 2
        self._hooks_ran = Latch()
        return self._interrupt

    def _start_helper(self, job: Callable[[], None], state: _State) -> None:
        def help_() -> None:
            self._helper = threading.get_ident()
            try:
                self._context.run(job)
            finally:
                self._helper = None
                self._thread_ended()

        if state is _FINISHED and self._hooks.discard is None:
            help_()  # at most a line to log
            return
        try:
            start_thread_soon(help_, lambda _: None, f"cleanup of {self.name}")
        except RuntimeError:
            logger.exception("no thread for the cleanup of %r", self.name)
            if state is _FINISHED:
                help_()  # better to block the caller than to lose the value
            else:
                self._thread_ended()

    # The worker's side.

    def work(self) -> None:
        with lock:
            if self._job is None:
                return
            (sync_fn, args), self._job = self._job, None
            self._state = _RUNNING
            self._worker = threading.get_ident()
        current.call = self
        try:
            self._value = call_sync("sync_fn", sync_fn, *args)
        except BaseException as exc:
            self._error = exc
        current.call = None
        with lock:
            self._state = _FINISHED
            abandoned = self.abandoned
            if not abandoned:
                self._worker = None
                if self.limiter is not None:
                    self.limiter._forget(self)
        if abandoned:
            assert self._worker_ended is not None
            self._worker_ended.set(True)
            try:
                self._dispose()
            finally:
                self._worker = None
                self._thread_ended()
        elif self.limiter is not None:
            self.limiter._admit_waiting()

    def _interrupt(self) -> None:
        on_abandon, every = self._hooks.on_abandon, self._hooks.repeat_every
        assert on_abandon is not None
        assert self._hooks_ran is not None
        assert self._worker_ended is not None
        while self._state is _RUNNING:
            run_hook("on_abandon", self.name, on_abandon)
            self._hooks_ran.set(True)
            if every is None:
                break
            self._worker_ended.wait_sync(every)

    def _dispose(self) -> None:
        value, error = self._pop_result()
        if error is None:
            if self._hooks.discard is not None:
                run_hook("discard", self.name, self._hooks.discard, value)
        elif not (isinstance(error, TokenCancelled) and error.token is self.token):
            logger.info("the abandoned call %r failed", self.name, exc_info=error)

    def _thread_ended(self) -> None:
        with lock:
            self._threads -= 1
            if self._threads:
                return
            self._close()
        if self._hooks_ran is not None:
            self._hooks_ran.set(True)
        self.done.set(True)

    def _pop_result(self) -> tuple[Any, BaseException | None]:
        result = self._value, self._error
        self._value = self._error = None
        return result

    def _close(self) -> None:
        self._state = _CLOSED
        self.task = None
        _registry.calls.pop(self, None)
        if self.limiter is not None:
            self.limiter._forget(self)

    # For the registry.

    def status(self) -> str:
        if self.abandoned:
            return "abandoned"
        if self._state is _FINISHED:
            return "finished"
        return "running" if self.admitted else "waiting"

    def age(self) -> float:
        return time.monotonic() - self.created

    def stack(self) -> traceback.StackSummary:
        frame = sys._current_frames().get(self._worker or self._helper or 0)
        if frame is None:
            return traceback.StackSummary()
        return traceback.extract_stack(frame)

    def wait_for_cleanup(self, deadline: float) -> None:
        """Wait for a `discard` that is owed, or else for one round of `on_abandon`."""
        if self.abandoned:
            latch = self._hooks_ran if self._hooks.discard is None else self.done
            if latch is not None:
                latch.wait_sync(max(0, deadline - time.monotonic()))
