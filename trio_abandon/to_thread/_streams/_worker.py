"""What every stream shares: one operation at a time, and the close after it.

A blocking read cannot be taken back, so a stream never throws one away. When its caller
is cancelled the operation runs on, `SerialWorker` keeps it, and the next caller waits
for that same operation in place of starting another. That is why nothing is lost,
repeated or reordered. `UsageGuard` adds Trio's rules for busy and closed resources.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import threading
import weakref
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, TypeVar, TypeVarTuple

import trio
from trio.lowlevel import (
    checkpoint,
    checkpoint_if_cancelled,
    current_task,
    start_thread_soon,
)

from ..._cancel._latch import Latch, TrioListener
from ..._cancel._token import CancelToken, TokenCancelled, token_of
from ..._util._checks import call_hook, call_sync, check_hook, require_trio
from ..._util._errors import log_error, safe_repr
from ..._util._fork import process_id
from .._calls._hooks import (
    NO_HOOKS,
    Hooks,
    context_for_thread,
    log_interrupted,
    run_hook,
)
from ._operation import Operation, StartJob, files_in_use, watch_exit_and_fork

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_INTERRUPTS = trio.Cancelled, KeyboardInterrupt


def broken_by(name: str, error: BaseException) -> trio.BrokenResourceError:
    """The error to raise ``from`` a file's or an iterator's own."""
    broken = trio.BrokenResourceError(f"{name} failed: {safe_repr(error)}")
    vars(broken)["_stands_for_cause"] = True  # so `tolerate=` matches the cause too
    return broken


class UnseenError:
    """An error that no caller has been told of, to be logged once none will be.

    Either a caller claims it or it is logged, and one atomic ``pop`` decides which.
    """

    def __init__(self, name: str, level: int) -> None:
        self._name = name
        self._level = level
        self._box: dict[None, BaseException] = {}
        self._no_caller_left = False

    def add(self, error: BaseException) -> None:
        self._box[None] = error
        if self._no_caller_left:
            self.log()

    def claim(self) -> BaseException | None:
        return self._box.pop(None, None)

    def log(self) -> None:
        if (error := self.claim()) is not None:
            log_error(self._level, error, "%r failed", self._name)

    def log_from_now_on(self) -> None:
        # The worker may be in `add` right now. Each side writes first and reads
        # second, so at least one of them sees the other, and logs.
        self._no_caller_left = True
        self.log()


class AbandonHook:
    """A stream's ``on_abandon``, which runs once and ends before the file is closed.

    Two threads race to run it. One is the helper that an abandoned operation starts,
    which does nothing if that operation has just ended. The other is the worker, before
    it closes the file. Without the second the hook could be skipped, and without the
    lock the file could be closed under it.
    """

    def __init__(self, on_abandon: Callable[[], object]) -> None:
        check_hook("on_abandon", on_abandon)
        #: Stays true once it has run, since the close must wait for its end.
        self.owed = False
        self._on_abandon: Callable[[], object] | None = on_abandon
        self._lock = threading.Lock()
        self._pid = process_id()

    def owe(self) -> None:
        # In a forked child it would kill a process or a connection of the parent's.
        self.owed = self._pid == process_id()

    def run(self) -> None:
        """Run it if it is owed, or wait for the thread that is running it."""
        if self.owed:
            with self._lock:
                on_abandon, self._on_abandon = self._on_abandon, None
                if on_abandon is not None:
                    call_hook("on_abandon", on_abandon)

    def finish(self, stream_name: str) -> None:
        """Have it run to its end, for a worker that is about to close the file.

        Not on the worker: ``interrupt_sockets`` may be cutting that thread's
        connections, and a database's cancel needs a new one.
        """
        ended: Latch[bool] = Latch()
        context = contextvars.copy_context()

        def run() -> None:
            context.run(run_hook, "on_abandon", stream_name, self.run)

        try:
            start_thread_soon(
                run, lambda _: ended.set(True), f"cleanup of {stream_name}"
            )
        except RuntimeError:  # no thread to be had
            run()
        else:
            ended.wait_sync()


class SerialWorker:
    """Runs a blocking object's operations one at a time, and keeps their results.

    Call its methods from a task, under Ctrl-C protection.

    Args:
        capped: Whether `TooManyAbandoned` may refuse an operation. The standard
            streams need no cap, as each has one operation at most.
        has_ended: Given for an iterator, which is owed ``on_abandon`` whenever it is
            closed before its end, and never after.
        start_job: Finds each operation its thread. By default that is any free one.
    """

    def __init__(
        self,
        name: str,
        file: object,
        *,
        writes: bool = False,
        capped: bool = True,
        close: Callable[[], object] | None = None,
        on_abandon: Callable[[], object] | None = None,
        interrupt_sockets: bool = False,
        has_ended: Callable[[], bool] | None = None,
        start_job: StartJob = start_thread_soon,
    ) -> None:
        watch_exit_and_fork()
        self.name: str = name
        #: The latest operation, until its result is taken.
        self.operation: Operation | None = None
        #: That operation's value.
        self.value: Any = None
        #: The first error of any operation.
        self.error: BaseException | None = None
        # A failed write has lost data that the caller believes sent.
        level = logging.ERROR if writes else logging.INFO
        self.unseen: UnseenError = UnseenError(name, level)
        self.closed: Latch[object] = Latch()
        #: What the worker uses, for the exit and for a forked child.
        self.file: object = file
        self._start_job = start_job
        self._writes = writes
        self._capped = capped
        self._close = close
        self._has_ended = has_ended
        self._token = CancelToken()
        # One context throughout, since a generator can bind a variable across yields.
        self._context = context_for_thread()
        self._hook = None if on_abandon is None else AbandonHook(on_abandon)
        self._hooks = NO_HOOKS
        if self._hook is not None or interrupt_sockets:
            self._hooks = Hooks(
                on_abandon=None if self._hook is None else self._hook.run,
                interrupt_sockets=bool(interrupt_sockets),
            )

    @property
    def interrupts(self) -> bool:
        """Whether abandoning an operation breaks it, so that it cannot be resumed."""
        return self._hooks is not NO_HOOKS

    def check_open(self) -> None:
        if self.closed.get() is not None:
            raise trio.ClosedResourceError(f"{self.name} is closed")

    def start(self, fn: Callable[..., object], *args: object) -> Operation:
        """Start ``fn(*args)``. Nothing else may be in flight."""
        self.check_open()
        return self._launch(functools.partial(self._run, fn, args), closes=False)

    def _launch(self, step: Callable[[], None], *, closes: bool) -> Operation:
        operation = Operation(
            step,
            self.name,
            self._hooks,
            self._token,
            file=self.file,
            writes=self._writes,
            closes=closes,
            refusable=self._capped and not closes,
        )
        operation.launch(self._start_job)
        self.operation = operation
        return operation

    def _run(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        """In the worker: run one step, and keep its value or its error."""
        thread = threading.get_ident()
        files_in_use[thread] = self.file, self._writes
        try:
            self.value = self._context.run(call_sync, self.name, fn, *args)
        except BaseException as exc:
            if token_of(exc) is not self._token:  # or it stopped as our close asked
                self._fail(exc)
        files_in_use.pop(thread, None)

    def _fail(self, error: BaseException) -> None:
        operation = self.operation
        if operation is not None and operation.caused(error):
            log_interrupted(self.name, error)  # the stream is closed: no caller is left
        elif self.error is None:
            self.error = error
            self.unseen.add(error)
        else:  # closing a broken file tends to fail again, which is no news
            log_error(logging.INFO, error, "closing %r failed", self.name)

    def in_flight(self) -> Operation | None:
        """The operation that a worker is still in, if there is one."""
        operation = self.operation
        if operation is None or operation.ready.get():
            return None
        if operation.lost_in_fork():
            # The file is in an unknown state, and may be locked for ever.
            self.operation = self._close = None
            self.error = RuntimeError("a thread was using it when the process forked")
            return None
        return operation

    async def wait(self) -> None:
        """Wait for the operation in flight, and abandon it if cancelled."""
        operation = self.in_flight()
        if operation is None:
            await checkpoint()
        else:
            if operation.abandoned:
                operation.resume()
            operation.task = current_task()
            event = trio.Event()
            on_ready = TrioListener(operation.ready, event.set)
            on_closed = TrioListener(self.closed, event.set)
            try:
                await event.wait()
            except BaseException as exc:
                # If another task is in `aclose`, the operation is now that task's: it
                # may be waiting for a write, which our hooks would cut short.
                if self.closed.get() is None:
                    if self.interrupts:
                        self.abort(exc)
                    else:
                        operation.leave(exc)
                raise
            finally:
                on_ready.close()
                on_closed.close()
        # Another task may have closed the stream between our wake-up and now. The value
        # would then be that of `close()`, so a close wins over a result.
        if self.closed.get() is not None:
            raise trio.ClosedResourceError(f"another task closed {self.name}")

    async def resume_or_run(self, fn: Callable[..., object], *args: object) -> None:
        """Wait for what a cancelled call left, or else for a new ``fn(*args)``."""
        if self.operation is None and self.error is None:
            await checkpoint_if_cancelled()
            self.start(fn, *args)
        await self.wait()

    def take(self) -> Any:
        """Take the value of the operation that has ended, or raise its error."""
        self.raise_if_failed()
        value, self.value, self.operation = self.value, None, None
        return value

    def raise_if_failed(self) -> None:
        if self.error is not None:
            self.unseen.claim()
            self._raise(self.error)

    def _raise(self, error: BaseException) -> None:
        if isinstance(error, TokenCancelled):  # asked to stop, which is no failure
            raise error
        raise broken_by(self.name, error) from error

    def recover(self) -> BaseException | None:
        """Take the error of the operation that has ended, so that it does not stay."""
        error, self.error = self.error, None
        self.unseen.claim()
        return error

    # Closing.

    def abort(self, why: BaseException) -> None:
        """Close for a cancelled caller, without waiting."""
        if self._mark_closed():
            self._close_and_leave(why)

    def let_go(self, forget: Callable[[], None]) -> None:
        """For a stream that nobody closed: run ``forget`` in place of the close.

        This needs no task, and a finalizer may call it.
        """
        if self.closed.claim(object()):
            # No reference of ours may outlast the one that `forget` drops.
            self.file = None
            if self.operation is not None:
                self.operation.file = None
            self._close = forget
            self._begin_close()

    async def aclose(self) -> None:
        """Close, and wait unless that is behind a read, which may never end."""
        require_trio(self.name)
        try:
            await checkpoint_if_cancelled()
        except BaseException as exc:
            self.abort(exc)
            raise
        if not self._mark_closed():
            await checkpoint()
            return
        if not self._writes and self.in_flight() is not None:
            self._close_and_leave("closed")
            await checkpoint()
            return
        if not self._writes:
            self.unseen.log()
        if self._has_ended is not None:  # an iterator has work behind it between steps
            self._owe_hook()
        self._begin_close()
        try:
            if (operation := self.in_flight()) is None:
                await checkpoint()
            else:
                operation.task = current_task()
                await operation.ready.wait()
        except BaseException as exc:
            self._owe_hook()
            self._leave(exc)
            raise
        self._token.cancel("closed")
        if (error := self.unseen.claim()) is not None:
            self._raise(error)

    def _mark_closed(self) -> bool:
        """Wake the task that is in a call, and say whether this is the first close."""
        first = self.closed.claim(object())
        self.closed.notify(True)
        return first

    def _close_and_leave(self, why: BaseException | str) -> None:
        # In this order: once the worker is freed, it must find the close waiting.
        self._owe_hook()
        self._begin_close()
        self._leave(why)

    def _begin_close(self) -> None:
        """Have the file closed after the operation in flight, without waiting."""
        operation = self.in_flight()
        owes_hook = self._hook is not None and self._hook.owed
        if self._close is None and not owes_hook:
            return
        # The same worker closes, because closing under it would block on its lock, or
        # free a descriptor whose number it is about to use.
        if operation is None or not operation.append(self._close_file):
            try:
                self._launch(self._close_file, closes=True)
            except RuntimeError:  # no thread: better to block than to leak the file
                self._close_file()

    def _leave(self, why: BaseException | str) -> None:
        """Abandon what is in flight, for good: no caller will come for its result."""
        self.unseen.log_from_now_on()
        reason: object = "closed"
        if (operation := self.in_flight()) is not None:
            operation.leave(why)
            reason = operation.reason or reason
        self._token.cancel(reason)

    def _owe_hook(self) -> None:
        """Call this before abandoning, which may itself make an iterator end."""
        if self._has_ended is not None and self._has_ended():
            return
        if self._hook is not None:
            self._hook.owe()

    def _close_file(self) -> None:
        if self._hook is not None and self._hook.owed:
            self._hook.finish(self.name)
        if self._close is None:
            return
        if self._hooks.interrupt_sockets:
            # A close may say goodbye to its server, or release a lock there. Under
            # `run_sync` it would be in a `finally`, whose I/O goes through for a while.
            # Such cleanup is known by the exception that is being handled.
            try:
                raise GeneratorExit
            except GeneratorExit:
                self._run(self._close, ())
        else:
            self._run(self._close, ())


class UsageGuard:
    """Refuses a call on a busy or closed stream, and applies ``close_on_abandon``.

    Enter it around each call, under Ctrl-C protection.
    """

    def __init__(self, worker: SerialWorker, close_on_abandon: bool = False) -> None:
        self.worker = worker
        self._close_on_abandon = bool(close_on_abandon) or worker.interrupts
        # A list, because `pop` is atomic. Trio runs on two threads can share a standard
        # stream, and both could find a plain flag free.
        self._free = [True]
        # Only the stream holds its guard. Once that is collected, no call can come
        # that would report the worker's error.
        weakref.finalize(self, worker.unseen.log_from_now_on)

    def __enter__(self) -> None:
        require_trio(self.worker.name)
        self.worker.check_open()
        try:
            self._free.pop()
        except IndexError:
            raise trio.BusyResourceError(
                f"another task is using {self.worker.name}"
            ) from None

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        self._free.append(True)
        if self._close_on_abandon and isinstance(exc, _INTERRUPTS):
            self.worker.abort(exc)


async def unless_closed(
    worker: SerialWorker, async_fn: Callable[[*Ts], Awaitable[T]], *args: *Ts
) -> T:
    """Await ``async_fn``, but raise `trio.ClosedResourceError` if the stream closes."""
    with trio.CancelScope() as scope:
        listener = TrioListener(worker.closed, lambda: scope.cancel("closed"))
        try:
            return await async_fn(*args)
        finally:
            listener.close()
    raise trio.ClosedResourceError(f"another task closed {worker.name}")
