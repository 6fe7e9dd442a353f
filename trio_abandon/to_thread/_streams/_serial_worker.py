"""The worker's side of a stream: one operation at a time, and the close after it."""

from __future__ import annotations

import contextvars
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, current_task

from ..._cancel._latch import Latch, TrioListener
from ..._cancel._token import CancelToken, TokenCancelled
from ..._util._checks import call_sync, require_trio
from ..._util._log import exc_info, logger
from .._calls._call import forget_event_loop
from .._calls._hooks import NO_HOOKS, Hooks, run_hook
from ._operation import Operation


class UnseenError:
    """An error that no caller has been told of, to be logged once none will be."""

    def __init__(self, name: str, level: int) -> None:
        self._name = name
        self._level = level
        self._box: dict[None, BaseException] = {}
        self._nobody_left = False

    def add(self, error: BaseException) -> None:
        self._box[None] = error
        if self._nobody_left:
            self.log()

    def claim(self) -> BaseException | None:
        return self._box.pop(None, None)

    def log(self) -> None:
        if (error := self.claim()) is not None:
            logger.log(self._level, "%r failed", self._name, exc_info=exc_info(error))

    def log_from_now_on(self) -> None:
        # Set first and look second, as `add` does, so that one of us sees the other.
        self._nobody_left = True
        self.log()


class Lane:
    """Runs a blocking object's operations in turn, and keeps what they leave.

    Call its methods from a task, under Ctrl-C protection.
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
    ) -> None:
        self.name: str = name
        #: The latest operation, until its result is taken.
        self.operation: Operation | None = None
        #: Its value.
        self.value: Any = None
        #: The first error of any operation.
        self.error: BaseException | None = None
        # A failed write has lost data that the caller believes sent.
        level = logging.ERROR if writes else logging.INFO
        self.unseen: UnseenError = UnseenError(name, level)
        self.closed: Latch[object] = Latch()
        self._file = file
        self._writes = writes
        self._capped = capped  # the standard streams have one operation each at most
        self._close = close
        self._token = CancelToken()
        # One context throughout, since a generator can bind a variable across yields.
        self._context = contextvars.copy_context()
        self._context.run(forget_event_loop)
        self._on_abandon = on_abandon
        self._hooks = NO_HOOKS if on_abandon is None else Hooks(self._free_worker)
        self._hook_lock = threading.Lock()
        self._hook_owed = False  # even if it has begun: the close waits for its end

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
        try:
            self.value = self._context.run(call_sync, self.name, fn, *args)
        except BaseException as exc:
            if not (isinstance(exc, TokenCancelled) and exc.token is self._token):
                self._fail(exc)

    def _fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
            self.unseen.add(error)
        else:  # closing a broken file tends to fail again, which is no news
            logger.info("closing %r failed", self.name, exc_info=exc_info(error))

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
        """Wait for the operation in flight. A checkpoint, which abandons it."""
        operation = self.in_flight()
        if operation is None:
            await checkpoint()
        else:
            if operation.abandoned:
                operation.resume()
            operation.task = current_task()
            event = trio.Event()
            on_ready = TrioListener(operation.ready, event.set)
            on_close = TrioListener(self.closed, event.set)
            try:
                await event.wait()
            except BaseException as exc:
                if self.closed.get() is None:  # else the closer may want to drain it
                    operation.leave(exc)
                raise
            finally:
                on_ready.close()
                on_close.close()
        # Also if the result woke this task first, since closing overwrites it.
        if self.closed.get() is not None:
            raise trio.ClosedResourceError(f"another task closed {self.name}")

    async def resume_or_run(self, fn: Callable[..., object], *args: object) -> None:
        """Wait for the result that is owed, or else for a new ``fn(*args)``."""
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
        if isinstance(error, TokenCancelled):  # a stop, and no breakage
            raise error
        raise trio.BrokenResourceError(f"{self.name} failed: {error!r}") from error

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
        self._begin_close()
        try:
            if (operation := self.in_flight()) is None:
                await checkpoint()
            else:
                operation.task = current_task()
                await operation.ready.wait()
        except BaseException as exc:
            self._hook_owed = self._hooks is not NO_HOOKS
            self._leave(exc)
            raise
        self._token.cancel("closed")
        if (error := self.unseen.claim()) is not None:
            self._raise(error)

    def _mark_closed(self) -> bool:
        first = self.closed.claim(object())
        self.closed.notify(True)
        return first

    def _close_and_leave(self, why: BaseException | str) -> None:
        self._hook_owed = self._hooks is not NO_HOOKS
        self._begin_close()
        self._leave(why)

    def _begin_close(self) -> None:
        operation = self.in_flight()
        if self._close is None and not self._hook_owed:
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

    def _close_file(self) -> None:
        if self._hook_owed:
            run_hook("on_abandon", self.name, self._free_worker)
        if self._close is not None:
            self._run(self._close, ())

    def _free_worker(self) -> None:
        # Once, whether a worker was in flight or not, and never under a closing file.
        with self._hook_lock:
            on_abandon, self._on_abandon = self._on_abandon, None
            if on_abandon is not None:
                call_sync("on_abandon", on_abandon)
