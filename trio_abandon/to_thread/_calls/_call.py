"""The state machine of one abandonable call, for `run_sync`, `submit` and streams.

::

  enter()         admit()           work()         worker ends         take()
  ------> WAITING ------> ADMITTED -------> RUNNING ---------> FINISHED -----> CLOSED
             |               |               |   ^                |              ^
             +-------+-------+     abandon() |   | resume()       | abandon()    |
                     | abandon(),            v   |                v              |
                     v withdraw()          ABANDONED ---------> CLEANING --------+
                   CLOSED                           worker ends          hooks end

The caller and the worker race at every arrow, so each move is one step under `lock`.
Whoever loses a race learns it there, and a result gets exactly one owner.

The end of this file says what becomes of the open calls at exit and in a forked child.
"""

from __future__ import annotations

import contextvars
import enum
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import outcome
from trio.lowlevel import start_thread_soon

from ..._cancel._latch import Latch
from ..._cancel._token import Cancellation, CancelToken
from ..._util._checks import call_sync
from ..._util._ctrl_c import in_signal_handler
from ..._util._exit import (
    flush_standard_streams,
    is_ending,
    keep_files_open,
    wait_after_run,
    wait_at_exit,
)
from ..._util._fork import reset_in_child
from .._sockets._watch import SocketWatch, drop_tracebacks
from .._sockets._wrappers import rebound
from ._hooks import (
    NO_HOOKS,
    Cleanup,
    Hooks,
    abandonments,
    due_blocks,
    log_abandoned,
    may_be_lost_connection,
    open_blocks,
)
from ._slots import OnTurn, Slots, forget_parent, lock, mark_context, process_totals


class State(enum.Enum):
    #: It has no slot yet.
    WAITING = enum.auto()
    #: It has a slot, and its worker has yet to begin.
    ADMITTED = enum.auto()
    #: The worker is in the function, and a caller waits for it.
    RUNNING = enum.auto()
    #: The result is there for the caller to take.
    FINISHED = enum.auto()
    #: The worker is in the function, and the caller has left.
    ABANDONED = enum.auto()
    #: The function has ended, and the result's disposal or a hook has not.
    CLEANING = enum.auto()
    #: No thread works for it any more.
    CLOSED = enum.auto()


WAITING, ADMITTED, RUNNING, FINISHED, ABANDONED, CLEANING, CLOSED = State


_NO_RESULT = (None, None)


class _Current(threading.local):
    #: The call that this thread is the worker of.
    call: Call | None = None


current = _Current()

#: The calls that are not closed, oldest first. Guarded by `lock`. A worker removes its
#: own, so this stays right when the Trio run that made the call is long gone.
open_calls: dict[Call, None] = {}


class Call:
    """`enter` it, run `work` on a thread once it is admitted, then `take` or `abandon`.

    On the Trio thread, call its methods under Ctrl-C protection.
    """

    def __init__(
        self,
        sync_fn: Callable[..., object],
        args: tuple[object, ...],
        name: str,
        hooks: Hooks,
        slots: Slots | None,
    ) -> None:
        self.name: str = name
        self.slots: Slots | None = slots
        self.created: float = time.monotonic()
        self.reason: object = None
        #: The clock and the deadline behind `time_remaining`.
        self.deadline: tuple[Callable[[], float], float] | None = None
        #: The Trio task that waits for it, if one does.
        self.task: object = None
        #: A token that will have the call abandoned, perhaps only a moment later.
        self.follows: CancelToken | None = None
        #: The caller's context. None if it is the caller who abandons, and so is in it.
        self.context: contextvars.Context | None = None
        self._then: Callable[[], object] | None = None
        self._cleanup: Cleanup | None = None
        self._interrupt_error: BaseException | None = None
        self._job: tuple[Callable[..., object], tuple[object, ...]] | None
        self._job = (sync_fn, args)
        self._hooks = hooks
        self._state = WAITING
        self._result: tuple[Any, BaseException | None] = _NO_RESULT
        self._worker: int | None = None
        self._token: CancelToken | None = None
        self._done: Latch[bool] | None = None
        self._sockets: SocketWatch | None = None
        if hooks.interrupt_sockets:
            self._sockets = SocketWatch(name)

    # Most calls need neither of the next two, so each is made on first use.

    @property
    def done(self) -> Latch[bool]:
        """Set when the call is closed, with no thread left working for it."""
        with lock:
            if self._done is None:
                self._done = Latch()
                if self._state is CLOSED:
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

    # The caller's moves.

    def enter(self, on_turn: OnTurn = lambda _: None) -> bool:
        """Ask for a slot. True if admitted; otherwise `on_turn` is called later.

        A call with no `slots` waits until its caller has a slot from elsewhere, and
        calls `admit`. Raises `TooManyAbandoned`.
        """
        if not process_totals.started:
            wait_at_exit(_wait_for_cleanups)
            reset_in_child(_forget_parents_calls, lock)
        with lock:
            if self.slots is not None and self.slots.request(self, on_turn):
                self._state = ADMITTED
            open_calls[self] = None
            return self._state is ADMITTED

    def admit(self) -> None:
        """Give a waiting call its slot. Hold `lock`."""
        self._state = ADMITTED

    def start(self, then: Callable[[], object]) -> None:
        """Run `work` on a cached thread, with no Trio involved, and `then` after it.

        The thread has the call's name and context. `then` runs the user's
        done-callbacks, which may block, so the call keeps its slot meanwhile.

        If the OS refuses a thread, that error comes out and the call is still admitted.
        """
        self._then = then
        start_thread_soon(self._work_and_deliver, self._thread_ended, self.name)

    def take(self) -> tuple[Any, BaseException | None] | None:
        """Claim the value and the error, or get None if `abandon` came first."""
        with lock:
            if self._state is not FINISHED:
                return None
            self._close()
        result = self._result
        self._drop_references()
        return result

    def withdraw(self, reason: object = None) -> bool:
        """Close a call that has not started. It is left to the caller to `serve`."""
        with lock:
            if self._state not in (WAITING, ADMITTED):
                return False
            self.reason = reason
            self._close()
            self._leave_limiter()
        self._then = None
        self._drop_references()
        return True

    def abandon(self, reason: object, origin: str) -> bool:
        """Leave the call to itself, without blocking. False if already settled.

        We race with the worker, which may be about to begin or to end. The state that
        we find under the lock decides: a call that has not begun is closed, a running
        one is interrupted, and a finished one has its result disposed of. The rest
        happens outside the lock, because the token's callbacks are the user's code.
        """
        record, token = Cancellation.now(reason, origin), self.token
        context = self.context
        is_the_caller = context is None
        if context is None:
            context = contextvars.copy_context()
        with lock:
            state, cleanup = self._state, None
            if state in (ABANDONED, CLEANING, CLOSED):
                return False
            # A worker that sees the new state must find the reason in its token too.
            token._state.claim(record)
            self.reason = reason
            self._leave_limiter()
            if state in (WAITING, ADMITTED):
                self._close()
            else:
                cleanup = self._begin_cleanup(context)
                wait_after_run()
        try:
            token._state.notify(False)
        finally:
            if cleanup is None:
                self._then = None
                self._drop_references()
            elif state is RUNNING:
                cleanup.interrupt()
            else:
                cleanup.dispose_soon(self._result)
            if self.slots is not None:
                self.slots.serve()
        if cleanup is not None and abandonments.isEnabledFor(logging.INFO):
            # Last, because a handler may need a lock that the stuck worker holds.
            log = partial(log_abandoned, self.name, self.age(), record.text)
            log = partial(context.copy().run, log)
            if not is_the_caller and in_signal_handler():
                # The code that it has interrupted may be halfway through a log handler.
                self.done.add(log, lambda _: log())
            else:
                self._report(log)
        return True

    def _begin_cleanup(self, context: contextvars.Context) -> Cleanup:
        self._cleanup = cleanup = Cleanup(
            self.name, self._hooks, self.token, context, self._cleanup_ended
        )
        if self._state is RUNNING:
            blocks = open_blocks.get(self.worker_token(), ())
            cleanup.plan_interrupt(self._sockets, blocks)
            self._state = ABANDONED
        else:
            self._state = CLEANING
        self.task = None
        process_totals.abandoned += 1
        if self.slots is not None:
            self.slots.abandoned.add(self)
            self.slots.totals.abandoned += 1
        return cleanup

    def _report(self, log: Callable[[], None]) -> None:
        """Log the abandonment. A stream's write overrides this to log it later."""
        log()

    def resume(self) -> None:
        """Undo `abandon`, if the worker still runs and there were no hooks to fire."""
        with lock:
            if self._state is not ABANDONED or self._hooks is not NO_HOOKS:
                return
            self._state, self.reason, self._cleanup = RUNNING, None, None
            if self.slots is not None:
                self.slots.abandoned.discard(self)
                self.slots.holders.add(self)
            done, self._done = self._done, None
        if done is not None:
            done.set(True)  # whoever waits for abandoned calls must look again

    # The worker's moves.

    def work(self, keep_slot: bool = False) -> None:
        """Run the function, unless the call was closed first.

        If the caller is still there, the result waits for `take`. Otherwise this thread
        disposes of it. With `keep_slot`, it is left to our caller to release the slot.
        """
        slots = self.slots
        with lock:
            if self._state is not ADMITTED:
                return
            assert self._job is not None
            (sync_fn, args), self._job = self._job, None
            self._state = RUNNING
            self._worker = threading.get_ident()
            process_totals.started += 1
            if slots is not None:
                slots.totals.started += 1
        current.call = self
        try:
            if self._sockets is not None:
                self._sockets.begin()
                sync_fn = rebound(sync_fn)
            self._result = call_sync("sync_fn", sync_fn, *args), None
        except BaseException as exc:
            self._result = None, exc
            if self._sockets is not None and self.caused(exc):
                # Nobody will see its frames. They may hold a socket that was left open,
                # whose end must come while the watch can still make it a reset.
                drop_tracebacks(exc)
        current.call = None
        del sync_fn, args
        if self._sockets is not None:
            self._sockets.end()
        with lock:
            cleanup = None
            if self._state is RUNNING:
                self._state, self._worker = FINISHED, None
                if slots is not None and not keep_slot:
                    slots.release(self)
            elif self._state is ABANDONED:  # not so in a child that the worker forked
                self._state, cleanup = CLEANING, self._cleanup
        if cleanup is not None:
            try:
                cleanup.worker_ended(self._result, self.caused)
            finally:
                self._result, self._worker, cleanup = _NO_RESULT, None, None
        elif slots is not None:
            slots.serve()

    def work_in_context(self, keep_slot: bool = False) -> None:
        """`work`, for a thread that is in a copy of the caller's context."""
        mark_context(self)
        self.work(keep_slot)

    def _work_and_deliver(self) -> None:
        assert self.slots is not None
        context = self.context  # None once the call is closed
        try:
            if context is None:
                self._deliver()
            else:
                # The done-callbacks still hold the slot, so they can lend it too.
                context = context.copy()
                context.run(self.work_in_context, True)
                context.run(self._deliver)
        finally:
            with lock:
                self.slots.release(self)
            self.slots.serve()

    def _deliver(self) -> None:
        then, self._then = self._then, None
        if then is not None:
            then()

    def _thread_ended(self, job: outcome.Outcome[None]) -> None:
        self._deliver()  # in case the job failed before it got there
        job.unwrap()  # an error is a bug of ours, which Trio then prints

    def _cleanup_ended(self) -> None:
        with lock:
            self._close()
            self._leave_limiter()
        self._drop_references()

    def _close(self) -> None:
        self._state = CLOSED
        self.task = None
        open_calls.pop(self, None)

    def _leave_limiter(self) -> None:
        if self.slots is not None:
            self.slots.abandoned.discard(self)
            self.slots.release(self)

    def _drop_references(self) -> None:
        """Follows `_close`, without the lock: these may have finalizers."""
        self._job = self.context = self._cleanup = self._interrupt_error = None
        self._hooks, self._result = NO_HOOKS, _NO_RESULT
        if self._done is not None:
            self._done.set(True)

    # Telling an interrupt's error from a failure.

    def blame_interrupt(self, error: BaseException) -> None:
        """Note that the callback of an ``on_abandon`` block brought `error` about."""
        self._interrupt_error = error

    def caused(self, error: BaseException) -> bool:
        """Whether `error` comes of an interrupted socket call, or of a block's hook."""
        if error is self._interrupt_error:
            return True
        if self._sockets is not None and self._sockets.has_interrupted:
            return may_be_lost_connection(error)
        return False

    # For whoever looks on.

    @property
    def abandoned(self) -> bool:
        return self._state in (ABANDONED, CLEANING)

    def status(self) -> str:
        if self._state is WAITING:
            return "waiting"
        if self._state in (ADMITTED, RUNNING):
            return "running"
        if self.abandoned:
            return "abandoned"
        return "finished"

    def is_starting(self) -> bool:
        """Whether it has a slot, and its worker has yet to begin."""
        return self._state is ADMITTED

    def age(self) -> float:
        return time.monotonic() - self.created

    def thread_id(self) -> int:
        """Its worker's, or else that of the thread that runs a hook, or else 0."""
        # Read each once, since those threads may end at any moment.
        worker, cleanup = self._worker, self._cleanup
        if worker is not None:
            return worker
        if cleanup is not None:
            return cleanup.helper or 0
        return 0

    def owes_interrupt(self) -> bool:
        """Whether an ``on_abandon`` callback is due, and has yet to run once."""
        return not all(latch.get() for latch in self._first_rounds())

    def _first_rounds(self) -> list[Latch[bool]]:
        """A latch for each callback that is due, set when it has run once."""
        with lock:
            if self._cleanup is None:
                return []
            blocks = due_blocks(self.worker_token())
            latches = [self._cleanup.tried, *(block.tried for block in blocks)]
        return [latch for latch in latches if latch is not None]

    # Exit and fork.

    def wait_for_cleanup(self, deadline: float) -> None:
        """Wait for a `discard` that is owed, or else for one round of each hook."""
        follows = self.follows
        if follows and follows.cancelled and self._state in (RUNNING, FINISHED):
            # A signal handler has left the abandoning to another thread.
            self.token._state.wait_until(deadline)
        with lock:
            if self.abandoned and self._hooks.discard is not None:
                latches = [self.done]
            else:
                latches = self._first_rounds()
        for latch in latches:
            latch.wait_until(deadline)

    def forget(self) -> None:
        """In a forked child: the worker, the hooks and the sockets are the parent's."""
        self._close()
        self._leave_limiter()
        self.done.claim(True)
        if self.reason is None and self._worker != threading.get_ident():
            self.reason = "process forked"  # lets its future be cancelled
            self.token._state.claim(Cancellation.now(self.reason, "os.fork()"))
        if self._sockets is not None:
            self._sockets.forget()


def _wait_for_cleanups(deadline: float) -> None:
    """At exit. Workers are daemon threads, and would die with cleanup half done."""
    with lock:
        left = list(open_calls)
    if left and is_ending():
        keep_files_open(left)  # a worker may be stuck in `sys.stdin`
    for call in left:
        call.wait_for_cleanup(deadline)
    with lock:  # these include the blocks of idle streams, which have no call
        blocks = [each for token in list(open_blocks) for each in due_blocks(token)]
    for block in blocks:
        block.tried.wait_until(deadline)
    if left and is_ending():  # or in `sys.stdout`
        deadline = flush_standard_streams()
        for call in left:
            call.done.wait_until(deadline)


def _forget_parents_calls() -> None:
    """In a forked child, which has none of the threads that worked for these calls."""
    for call in list(open_calls):
        call.forget()
    open_blocks.clear()
    forget_parent()
