"""What is done for a call once it is abandoned: interrupting it, and its result."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from ..._cancel._latch import Latch
from ..._cancel._token import CancelToken
from .._sockets._watch import SocketWatch
from ._hooks import Hooks, forget_event_loop, run_hook
from ._interrupt import Interrupt, start_helper, start_interrupting
from ._reports import log_failed, log_interrupted
from ._slots import lock

#: The most seconds that the sockets wait for the callbacks of `on_abandon` blocks.
SOCKET_DELAY = 0.5

Result = tuple[object, BaseException | None]


class Cleanup:
    """The work for one abandonment, shared by the worker and one helper thread.

    It calls `ended` once both are done. Create it under `lock`.
    """

    def __init__(
        self,
        name: str,
        hooks: Hooks,
        token: CancelToken,
        context: contextvars.Context,
        ended: Callable[[], None],
    ) -> None:
        #: The helper thread, while there is one.
        self.helper: int | None = None
        self._name = name
        self._hooks = hooks
        self._token = token
        self._context = context
        self._ended = ended
        self._threads = 1
        self._sockets: SocketWatch | None = None
        self._blocks: Sequence[Interrupt] = ()
        self._hook: Interrupt | None = None
        #: Set when the helper, if one is needed, has interrupted the worker once.
        self.tried: Latch[bool] | None = None

    def plan_interrupt(
        self, sockets: SocketWatch | None, blocks: Sequence[Interrupt]
    ) -> None:
        """Under `lock`, so that a worker that ends now knows to expect a helper."""
        self._sockets = sockets
        if sockets is not None:
            self._blocks = list(blocks)
            sockets.abandon(self._token, has_blocks=bool(blocks))
        if (on_abandon := self._hooks.on_abandon) is not None:
            self._hook = Interrupt(self._name, on_abandon, self._hooks.repeat_every)
        if self._hook is not None or self._blocks:
            self._threads = 2
            self.tried = Latch() if self._hook is None else self._hook.tried

    def interrupt(self) -> None:
        """Free the running worker, without blocking.

        The callbacks of open blocks go before the sockets: a worker that a shutdown
        wakes would leave its block before the server has been told to stop. The call's
        own hook goes after them: it may close a socket, which wakes no reader and
        leaves nothing to shut down.
        """
        if self._sockets is not None and not self._blocks:
            self._sockets.interrupt()
        if self.tried is not None and not start_interrupting(
            self._name, partial(self._help, self._interrupt)
        ):
            self._interrupt_delayed_sockets(0)
            self.tried.set(True)
            self._thread_ended()

    def _interrupt(self, may_repeat: bool) -> None:
        assert self.tried is not None
        self._interrupt_delayed_sockets(SOCKET_DELAY)
        if self._hook is not None:
            self._hook.run(may_repeat)
        self.tried.set(True)

    def _interrupt_delayed_sockets(self, delay: float) -> None:
        if self._sockets is not None and self._blocks:
            deadline = time.monotonic() + delay
            for block in self._blocks:
                block.wait_for_effect(deadline)
            self._sockets.interrupt()

    def worker_ended(
        self, result: Result, was_interrupt: Callable[[BaseException], bool]
    ) -> None:
        """Deal with the result, on the worker."""
        hook, error = self._hook, result[1]
        try:
            if hook is not None:
                hook.stop()
            if error is not None and (
                was_interrupt(error) or (hook is not None and hook.caused(error))
            ):
                log_interrupted(self._name, error)
            else:
                dispose(self._name, self._hooks, self._token, result)
        finally:
            self._thread_ended()

    def dispose_soon(self, result: Result) -> None:
        """The worker had ended already, so `discard` needs a thread in its place."""
        job = partial(self._help, dispose, self._name, self._hooks, self._token, result)
        if self._hooks.discard is not None:
            try:
                start_helper(self._name, job)
                return
            except RuntimeError:
                pass  # better to block the caller than to lose the value
        job()

    def _help(self, job: Callable[..., None], *args: object) -> None:
        self.helper = threading.get_ident()
        context = self._context.copy()
        context.run(forget_event_loop)
        try:
            context.run(job, *args)
        finally:
            self.helper = None
            self._thread_ended()

    def _thread_ended(self) -> None:
        with lock:
            self._threads -= 1
            if self._threads:
                return
        self._ended()


def dispose(name: str, hooks: Hooks, token: CancelToken, result: Result) -> None:
    """Discard the value, or log the error, that a caller has missed."""
    value, error = result
    if error is not None:
        log_failed(name, token, error)
    elif hooks.discard is not None:
        run_hook("discard", name, hooks.discard, value)
