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

import outcome
from trio.lowlevel import in_trio_run, start_thread_soon

from ..._cancel._cancellation import Cancellation
from ..._cancel._latch import Latch
from ..._cancel._token import CancelToken
from ..._util._checks import call_sync
from ..._util._log import logger
from .._sockets._watch import SocketWatch
from . import _registry
from ._hooks import NO_HOOKS, Hooks, dispose, run_hook
from ._limiter import AbandonLimiter, Admit
from ._registry import lock


class _State(enum.Enum):
    NEW = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    CLOSED = enum.auto()


_NEW, _RUNNING, _FINISHED, _CLOSED = _State
_NO_RESULT = (None, None)


class _Current(threading.local):
    call: Call | None = None


#: The call that this thread is the worker of.
current = _Current()


class Call:
    """Enter it with `request`, run `work` on a thread, then `take` or `abandon` it.

    On the Trio thread, call its methods under Ctrl-C protection.
    """

    # Only what most calls never touch has its default here, where access is slower.

    #: A token that will have the call abandoned, perhaps only a moment later.
    follows: CancelToken | None = None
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
        self.name: str = name
        self.limiter: AbandonLimiter | None = limiter
        self.created: float = time.monotonic()
        self.admitted: bool = False
        self.abandoned: bool = False
        self.reason: object = None
        #: The clock and the deadline behind `time_remaining`.
        self.deadline: tuple[Callable[[], float], float] | None = None
        #: The Trio task that waits for it, if one does.
        self.task: object = None
        self._job: tuple[Callable[..., object], tuple[object, ...]] | None
        self._job = (sync_fn, args)
        self._hooks = hooks
        self._state = _NEW
        self._result: tuple[Any, BaseException | None] = _NO_RESULT
        self._worker: int | None = None
        self._token: CancelToken | None = None
        self._done: Latch[bool] | None = None
        self._sockets: SocketWatch | None = None
        self._context: contextvars.Context | None = None
        if hooks.interrupt_sockets:
            self._sockets = SocketWatch(name, self.token)

    # Most calls need neither of the next two.

    @property
    def done(self) -> Latch[bool]:
        """Set when the call is off the books, with no thread left working for it."""
        with lock:
            if self._done is None:
                self._done = Latch()
                if self._state is _CLOSED:
                    self._done.set(True)
            return self._done

    @property
    def token(self) -> CancelToken:
        """Cancelled when the call is abandoned."""
        with lock:
            if self._token is None:
                self._token = CancelToken()
            return self._token

    def worker_token(self) -> CancelToken:
        """The worker's `current_token()`."""
        return self.token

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
        self,
        context: contextvars.Context,
        finished: Callable[[], object],
        *,
        may_block: bool = False,
    ) -> None:
        """Run `work` with no Trio involved, then `finished`, on a cached thread.

        Unless `finished` `may_block`, it runs when the thread is already on offer for
        its next job. If the OS refuses a thread, that error comes out and the call is
        still new.
        """
        self._context = context
        todo = [finished]  # emptied, as the traceback of an error keeps these frames

        def job() -> None:
            context.run(_outside_async, self.work)
            if may_block:
                todo.pop()()

        def deliver(result: outcome.Outcome[None]) -> None:
            result.unwrap()
            if todo:
                todo.pop()()

        start_thread_soon(job, deliver, self.name)

    def take(self) -> tuple[Any, BaseException | None] | None:
        """Claim the value and the error, or get None if `abandon` came first."""
        with lock:
            if self._state is not _FINISHED or self.abandoned:
                return None
            self._state = _CLOSED  # `work` has already left the limiter
            _registry.calls.pop(self, None)
        result, self._result = self._result, _NO_RESULT
        self.task = None
        self._let_go()
        return result

    def withdraw(self, reason: object = None) -> bool:
        """Close a call that has not started, without serving the limiter's queue."""
        with lock:
            if self._state is not _NEW:
                return False
            self.reason = reason
            self._close()
        self._let_go()
        return True

    def abandon(self, reason: object, origin: str) -> bool:
        """Leave the call to itself, without blocking. False if already settled."""
        record, token = Cancellation.now(reason, origin), self.token._state
        with lock:
            state = self._state
            if state is _CLOSED or self.abandoned:
                return False
            # Whoever loses to us must find the reason in the token too.
            token.claim(record)
            self.reason = reason
            if state is _NEW:
                self._close()
            else:
                self._mark_abandoned(state)
                needs_helper = state is _FINISHED or self._hooks_ran is not None
        try:
            token.notify(False)
        finally:
            if state is _NEW:
                self._let_go()
            else:
                if self._sockets is not None:
                    self._sockets.interrupt()
                if needs_helper:
                    self._start_helper(state)
            if self.limiter is not None:
                self.limiter._admit_waiting()
        return True

    def resume(self) -> None:
        """Undo `abandon`, if the worker still runs and there were no hooks to fire."""
        with lock:
            if not (
                self.abandoned and self._state is _RUNNING and self._hooks is NO_HOOKS
            ):
                return
            self.abandoned, self.reason = False, None
            if self.limiter is not None:
                self.limiter._mark_resumed(self)
            done, self._done = self._done, None
        if done is not None:
            done.set(True)  # whoever waits for abandoned calls must look again

    def _mark_abandoned(self, state: _State) -> None:
        self._threads = 1
        if state is _RUNNING:
            self._worker_ended = Latch()
            if self._hooks.on_abandon is not None:
                self._threads = 2
                self._hooks_ran = Latch()
        self.abandoned = True
        self.task = None
        if self.limiter is not None:
            self.limiter._mark_abandoned(self)

    def _start_helper(self, state: _State) -> None:
        context = self._context
        context = contextvars.copy_context() if context is None else context.copy()

        def help_(repeat_every: float | None = self._hooks.repeat_every) -> None:
            self._helper = threading.get_ident()
            try:
                if state is _FINISHED:
                    context.run(_outside_async, self._dispose)
                else:
                    context.run(_outside_async, self._interrupt, repeat_every)
            finally:
                self._helper = None
                self._thread_ended()

        if state is _FINISHED and self._hooks.discard is None:
            help_()  # at most a line to log
            return
        try:
            start_thread_soon(help_, lambda _: None, f"cleanup of {self.name}")
            return
        except RuntimeError:  # also what Python 3.12 says once it is exiting
            if state is _RUNNING and in_trio_run():
                # It may wait for the stuck worker, and so stop every task.
                logger.exception("no thread for on_abandon of %r", self.name)
                self._thread_ended()
                return
        help_(None)  # better to block the caller than to lose the cleanup

    # The worker's side.

    def work(self) -> None:
        with lock:
            if self._job is None or self._state is not _NEW:
                return
            (sync_fn, args), self._job = self._job, None
            self._state = _RUNNING
            self._worker = threading.get_ident()
        current.call = self
        try:
            if self._sockets is not None:
                self._sockets.begin()
            self._result = call_sync("sync_fn", sync_fn, *args), None
        except BaseException as exc:
            self._result = None, exc
        current.call = None
        del sync_fn, args
        if self._sockets is not None:
            self._sockets.end()
        limiter = self.limiter
        with lock:
            self._state = _FINISHED
            abandoned = self.abandoned
            if not abandoned:
                self._worker = None
                if limiter is not None:
                    limiter._running.discard(self)
        if abandoned:
            assert self._worker_ended is not None
            self._worker_ended.set(True)
            try:
                self._dispose()
            finally:
                self._worker = None
                self._thread_ended()
        elif limiter is not None and limiter._waiting:
            limiter._admit_waiting()

    def _interrupt(self, every: float | None) -> None:
        on_abandon = self._hooks.on_abandon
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
        result, self._result = self._result, _NO_RESULT
        dispose(self.name, self._hooks, self.token, *result)

    def _thread_ended(self) -> None:
        with lock:
            self._threads -= 1
            if self._threads:
                return
            self._close()
        if self._hooks_ran is not None:
            self._hooks_ran.set(True)
        self._let_go()

    def _let_go(self) -> None:
        """Follows `_close`, without the lock: these may have finalizers."""
        self._job = self._context = None
        self._hooks = NO_HOOKS
        if self._done is not None:
            self._done.set(True)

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

    def thread_id(self) -> int:
        """Its worker's, or else that of the thread that runs a hook, or else 0."""
        return self._worker or self._helper or 0

    def stack(self) -> traceback.StackSummary:
        frame = sys._current_frames().get(self.thread_id())
        if frame is None:
            return traceback.StackSummary()
        return traceback.extract_stack(frame)

    def wait_for_cleanup(self, deadline: float) -> None:
        """Wait for a `discard` that is owed, or else for one round of `on_abandon`."""
        follows = self.follows
        if follows and follows.cancelled and self._state in (_RUNNING, _FINISHED):
            # A signal handler has left the abandoning to another thread.
            self.token.wait_cancelled_sync(max(0, deadline - time.monotonic()))
        with lock:
            latch = self._hooks_ran if self._hooks.discard is None else self.done
            if latch is None or not self.abandoned:
                return
        latch.wait_sync(max(0, deadline - time.monotonic()))

    def forget(self) -> None:
        """In a forked child: the worker, the hooks and the sockets are the parent's."""
        self._close()
        self.done.claim(True)
        if self.reason is None and self._worker != threading.get_ident():
            self.reason = "process forked"  # lets its future be cancelled
            self.token._state.claim(Cancellation.now(self.reason, "os.fork()"))
        if self._sockets is not None:
            self._sockets.end()


def _outside_async(fn: Callable[..., object], *args: object) -> None:
    forget_event_loop()
    fn(*args)


def forget_event_loop() -> None:
    """A worker's context is a copy of the caller's, where anyio names its loop."""
    if sniffio := sys.modules.get("sniffio"):  # not a dependency of ours
        sniffio.current_async_library_cvar.set(None)
