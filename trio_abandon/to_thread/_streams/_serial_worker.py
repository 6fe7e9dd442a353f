"""The worker's side of a stream: one operation at a time, and the close after it."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, current_task

from ..._cancel._latch import Latch, TrioListener
from ..._cancel._token import CancelToken, TokenCancelled, token_of
from ..._util._checks import call_sync, require_trio
from ..._util._errors import safe_repr
from ..._util._fork import reset_in_child
from ..._util._log import log_error
from .._calls._hooks import NO_HOOKS, Hooks, context_for_thread
from .._calls._reports import log_interrupted
from ._abandon_hook import AbandonHook
from ._operation import Operation
from ._stream_fork import files_in_use, unlock_files_in_use
from ._unseen_error import UnseenError


def broken_by(name: str, error: BaseException) -> trio.BrokenResourceError:
    """The error to raise ``from`` a file's or an iterator's own."""
    broken = trio.BrokenResourceError(f"{name} failed: {safe_repr(error)}")
    vars(broken)["_stands_for_cause"] = True  # so `tolerate=` matches the cause too
    return broken


class SerialWorker:
    """Runs a blocking object's operations one at a time, and keeps their results.

    Call its methods from a task, under Ctrl-C protection.

    Args:
        capped: Whether `TooManyAbandoned` may refuse an operation. The standard
            streams need no cap, as each has one operation at most.
        has_ended: Given for an iterator, which is owed `on_abandon` whenever it is
            closed before its end, and never after.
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
    ) -> None:
        reset_in_child(unlock_files_in_use)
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
        # The task in `wait`. A listener on `closed` would add 4% to a read's calls.
        self._waiter: TrioListener | None = None
        self._file = file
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
            file=self._file,
            drains=self._writes or closes,
            refusable=self._capped and not closes,
        )
        operation.launch()
        self.operation = operation
        return operation

    def _run(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        thread = threading.get_ident()
        files_in_use[thread] = self._file, self._writes
        try:
            self.value = self._context.run(call_sync, self.name, fn, *args)
        except BaseException as exc:
            if token_of(exc) is not self._token:
                self._fail(exc)
        files_in_use.pop(thread, None)

    def _fail(self, error: BaseException) -> None:
        operation = self.operation
        if not self._writes and operation is not None and operation.caused(error):
            log_interrupted(self.name, error)  # the stream is closed: no caller is left
        elif self.error is None:
            self.error = error
            self.unseen.add(error)
        else:  # closing a broken file tends to fail again, which is no news
            log_error(logging.INFO, error, "closing %r failed", self.name)

    def in_flight(self) -> Operation | None:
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
            self._waiter = waiter = TrioListener(operation.ready, event.set)
            # A run on another thread may be closing a standard stream. Each side writes
            # first and looks second, so at least one of them sees the other.
            if self.closed.get() is not None:
                event.set()
            try:
                await event.wait()
            except BaseException as exc:
                # If another task is in `aclose`, the operation is now that task's: it
                # may be waiting for a write, which our hooks would cut short.
                if self.closed.get() is None:
                    self._owe_hook()
                    operation.leave(exc)
                raise
            finally:
                self._waiter = None
                waiter.close()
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
        if self._has_ended is not None:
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
        first = self.closed.claim(object())
        self.closed.notify(True)
        if (waiter := self._waiter) is not None:
            waiter.notify(True)
        return first

    def _close_and_leave(self, why: BaseException | str) -> None:
        self._owe_hook()
        self._begin_close()
        self._leave(why)

    def _begin_close(self) -> None:
        operation = self.in_flight()
        if self._close is None and not (self._hook and self._hook.owed):
            return
        # The same worker closes, because closing under it would block on its lock, or
        # free a descriptor whose number it is about to use.
        if operation is None or not operation.append(self._close_file):
            try:
                self._launch(self._close_file, closes=True)
            except RuntimeError:  # no thread: better to block than to leak the file
                self._close_file()

    def _leave(self, why: BaseException | str) -> None:
        self.unseen.log_from_now_on()
        reason: object = "closed"
        if (operation := self.in_flight()) is not None:
            operation.leave(why)
            reason = operation.reason or reason
        self._token.cancel(reason)

    def _owe_hook(self) -> None:
        """Call this before abandoning, which may itself make an iterator end."""
        if self._hook is not None and not (self._has_ended and self._has_ended()):
            self._hook.owe()

    def _close_file(self) -> None:
        if self._hook is not None and self._hook.owed:
            self._hook.finish(self.name)
        if self._close is not None:
            self._run(self._close, ())
