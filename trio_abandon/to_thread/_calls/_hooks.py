"""What is done for a call whose caller has left: its hooks, and its lines in the log.

An abandoned call needs two things. Its worker must be freed, which is the job of an
`Interrupt`: one for the ``on_abandon`` option, and one for each open block. And its
result must go somewhere, to ``discard`` or to the log. A `Cleanup` sees both through.

Hooks are the user's code and may block, so they run on the worker or on a helper
thread, and not on the thread that abandons, which is usually Trio's.
"""

from __future__ import annotations

import contextvars
import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import trio
from trio.lowlevel import in_trio_run, start_thread_soon

from ..._cancel._latch import Latch
from ..._cancel._token import CancelToken, Interrupted, find_cancellation
from ..._util._checks import call_hook, check_hook, check_number
from ..._util._errors import log_error, logger, safe_repr
from .._sockets._watch import SocketWatch
from ._slots import lock


class Hooks(NamedTuple):
    """The options of `run_sync` that say what to do when the call is abandoned."""

    on_abandon: Callable[[], object] | None = None
    repeat_every: float | None = None
    discard: Callable[[Any], object] | None = None
    interrupt_sockets: bool = False


NO_HOOKS = Hooks()


def make_hooks(
    on_abandon: Callable[[], object] | None,
    repeat_every: float | None,
    discard: Callable[[Any], object] | None,
    interrupt_sockets: bool,
) -> Hooks:
    """Check the user's options, and bundle them."""
    if on_abandon is not None:
        check_hook("on_abandon", on_abandon)
    if repeat_every is not None:
        check_number("repeat_every", repeat_every, positive=True)
        if on_abandon is None:
            raise ValueError("repeat_every needs an on_abandon to repeat")
    if discard is not None:
        check_hook("discard", discard)
    return Hooks(on_abandon, repeat_every, discard, bool(interrupt_sockets))


def run_hook(
    kind: str, call_name: str, hook: Callable[..., object], *args: object
) -> None:
    """Call the user's `hook`, and log whatever it raises."""
    try:
        call_hook(kind, hook, *args)
    except BaseException as exc:  # on this thread, nobody else could see it
        message = "%s of the abandoned call %r raised"
        log_error(logging.ERROR, exc, message, kind, call_name)


def context_for_thread() -> contextvars.Context:
    """A copy of the current context, for a worker or a hook."""
    context = contextvars.copy_context()
    context.run(forget_event_loop)
    return context


def forget_event_loop() -> None:
    """A worker's context is a copy of the caller's, where anyio names its loop."""
    if sniffio := sys.modules.get("sniffio"):  # not a dependency of ours
        sniffio.current_async_library_cvar.set(None)


#: Abandonments are routine and errors are not, so an operator can set them apart.
abandonments = logger.getChild("to_thread")


def log_abandoned(name: str, age: float, reason: str) -> None:
    # A record's own `name` is its logger's.
    fields = {"call_name": name, "call_age": age, "call_reason": reason}
    abandonments.info(
        "abandoned %r after %.3f s, with reason %r", name, age, reason, extra=fields
    )


def may_be_lost_connection(error: BaseException) -> bool:
    """Each client has its own errors for that. A `KeyError` is more likely a bug."""
    if isinstance(find_cancellation(error), Interrupted):
        return True
    if isinstance(error, (OSError, EOFError)):
        return True
    return type(error).__module__ not in ("builtins", "trio", "trio_abandon")


def log_interrupted(name: str, error: BaseException) -> None:
    """Log an error that only shows that an interrupt worked, on one line."""
    if logger.isEnabledFor(logging.INFO):
        text = " ".join(safe_repr(error).splitlines())
        logger.info("the abandoned call %r was interrupted: %s", name, text)


def log_failed(name: str, token: CancelToken, error: BaseException) -> None:
    """Log an error that a caller has missed."""
    # A worker that stops as asked, at `token` or `check_cancelled`, has not failed.
    rest = token._without_own(error)
    if rest is not None and not issubclass(type(rest), trio.Cancelled):
        log_error(logging.INFO, error, "the abandoned call %r failed", name)


class Interrupt:
    """Calls `callback` once, or every `repeat_every` seconds, until it is stopped."""

    def __init__(
        self, call_name: str, callback: Callable[[], object], repeat_every: float | None
    ) -> None:
        #: Set when the first round has ended, or there will be none.
        self.tried: Latch[bool] = Latch()
        self._call_name = call_name
        self._callback = callback
        self._repeat_every = repeat_every
        self._has_begun = False
        self._stopped: Latch[bool] = Latch()
        # Reentrant, because the callback may close a generator that holds its block.
        self._in_round = threading.RLock()

    def run(self, may_repeat: bool) -> None:
        """Run the rounds on this thread. Unless it `may_repeat`, there is only one."""
        while True:
            with self._in_round:
                if not self._stopped.get():
                    self._has_begun = True
                    run_hook("on_abandon", self._call_name, self._callback)
            self.tried.set(True)
            if self._repeat_every is None or not may_repeat:
                return
            if self._stopped.wait_sync(self._repeat_every):
                return

    def wait_for_effect(self, deadline: float) -> None:
        """Wait until the callback has done what it can."""
        if self._repeat_every is None:
            self.tried.wait_until(deadline)
        else:  # any round may be lost, so only the block's end shows that one worked
            self._stopped.wait_until(deadline)

    def wait_if_not_begun(self) -> None:
        """Wait for the first round, unless it has begun: this may be inside it."""
        if not self._has_begun:
            self.tried.wait_sync()

    def stop(self) -> None:
        """Let no further round begin. One that has begun goes on."""
        self._stopped.set(True)

    def stop_and_wait(self) -> None:
        self.stop()
        # `run` looks at `_stopped` under this lock, so a round is either over by the
        # time we have had it, or never begins.
        with self._in_round:
            self.tried.set(True)

    def caused(self, error: BaseException) -> bool:
        """Whether this ran a library's method, and `error` is that library's own.

        So it is with ``conn.interrupt`` and `sqlite3.OperationalError`. Of any other
        pair we cannot tell, and the error may be a bug.
        """
        if not self._has_begun:
            return False
        try:
            owner = self._callback.__self__  # type: ignore[attr-defined]
            ours, its = (type(each).__module__.split(".")[0] for each in (owner, error))
        except Exception:  # not a method; an object's `__getattr__` may raise anything
            return False
        return ours == its and ours not in ("builtins", "__main__")


#: The interrupts of the open ``with on_abandon`` blocks, under their worker's token. A
#: stream's token outlasts its steps, as a block in a generator does. Guarded by `lock`.
open_blocks: dict[CancelToken, list[Interrupt]] = {}


def due_blocks(token: CancelToken) -> list[Interrupt]:
    """The open blocks of `token`'s worker, if it has been abandoned."""
    if not token.cancelled:
        return []
    return list(open_blocks.get(token, ()))


def start_interrupting(call_name: str, job: Callable[[bool], object]) -> bool:
    """Run ``job(may_repeat)`` on another thread. False if it could not be run at all.

    If the OS refuses a thread it runs here, once, unless this is a Trio thread: it may
    wait for the stuck worker, and would then stop every task.
    """
    try:
        start_helper(call_name, lambda: job(True))
    except RuntimeError as exc:
        if in_trio_run():
            log_error(logging.ERROR, exc, "no thread for on_abandon of %r", call_name)
            return False
    else:
        return True
    job(False)
    return True


def start_helper(call_name: str, job: Callable[[], object]) -> None:
    """Raises `RuntimeError` if the OS refuses a thread, or Python 3.12 is exiting."""
    start_thread_soon(job, lambda result: result.unwrap(), f"cleanup of {call_name}")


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
        on_abandon = self._hooks.on_abandon
        if on_abandon is not None:
            self._hook = Interrupt(self._name, on_abandon, self._hooks.repeat_every)
            self.tried = self._hook.tried
        elif self._blocks:  # the helper must wait for them, and then see to the sockets
            self.tried = Latch()
        if self.tried is not None:
            self._threads = 2

    def interrupt(self) -> None:
        """Free the running worker, without blocking.

        The callbacks of open blocks go before the sockets: a worker that a shutdown
        wakes would leave its block before the server has been told to stop. The call's
        own hook goes after them: it may close a socket, which wakes no reader and
        leaves nothing to shut down.
        """
        if self._sockets is not None and not self._blocks:
            self._sockets.interrupt()
        elif self._sockets is not None:
            # Note what it waits on, before the caller closes that and frees its number.
            self._sockets.look()
        if self.tried is None:  # no helper is needed
            return
        if not start_interrupting(self._name, partial(self._help, self._interrupt)):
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
        _, error = result
        try:
            if self._hook is not None:
                self._hook.stop()
            if error is not None and self._was_caused(error, was_interrupt):
                log_interrupted(self._name, error)
            else:
                dispose(self._name, self._hooks, self._token, result)
        finally:
            self._thread_ended()

    def _was_caused(
        self, error: BaseException, was_interrupt: Callable[[BaseException], bool]
    ) -> bool:
        """Whether `error` only shows that freeing the worker has worked."""
        if was_interrupt(error):
            return True
        return self._hook is not None and self._hook.caused(error)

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
        """Be the helper thread: run `job` with the caller's context variables."""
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
