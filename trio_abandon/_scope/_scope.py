"""`Scope`: forks subtasks, records how each ends, and shows them to the joiner.

A `Stopper` knows whether the scope has stopped, and why. Its errors are kept in
`Failures`, and its values in `OwnedValues`. `open_scope` puts these together.

`Scope` is a public class, so the methods that it offers to the rest of the package
have an underscore too. They are in two marked sections. No other module uses a field.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import CodeType, CoroutineType
from typing import Any, Generic, Literal, TypeAlias, TypeVar, TypeVarTuple, cast, final

import trio
from trio.lowlevel import (
    checkpoint_if_cancelled,
    enable_ki_protection,
    in_trio_run,
)

from .._cancel._latch import TrioListener
from .._cancel._token import Bridge, CancelToken, check_reason, is_stop, reason_text
from .._util._checks import (
    call_async,
    check_callable,
    check_type,
    name_of,
    require_trio,
)
from .._util._ctrl_c import await_interruptibly, call_interruptibly
from ._discard import OwnedValues
from ._failures import Failures
from ._joiners import Accept, Joiner, check_accepted, check_verdict
from ._subtask import (
    CANCELLED,
    FAILED,
    NOTHING,
    RUNNING,
    SUCCEEDED,
    Coro,
    Limiter,
    NoResult,
    Subtask,
)

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
Ts = TypeVarTuple("Ts")


################################################################
# Stopping
################################################################


#: "error" is one in the body or a hook, or Ctrl-C and its like anywhere.
Cause: TypeAlias = Literal["joiner", "timeout", "cancel", "token", "error"]


class Stopper:
    """Cancels a scope's nursery, once, and watches its timeout and its token.

    Others may read the three attributes, and leave changing them to the methods.
    """

    #: The first cause stays. It is None while the scope goes on.
    cause: Cause | None
    reason: object
    #: Whether `poll` has anything to look for. Hot paths test it to save the call.
    watching: bool

    __slots__ = ("_cancel_scope", "_listener", "_token", "cause", "reason", "watching")

    def __init__(
        self,
        cancel_scope: trio.CancelScope,
        timeout: float | None,
        token: CancelToken | None,
    ) -> None:
        self.cause = self.reason = None
        self.watching = timeout is not None or token is not None
        self._cancel_scope = cancel_scope
        self._token = token
        self._listener = None
        if timeout is not None:
            cancel_scope.deadline = trio.current_time() + timeout
        if token is not None:
            self._listener = TrioListener(token._state, self.poll)

    def stop(self, cause: Cause, reason: object) -> None:
        if self.cause is None:
            self.cause = cause
            self.reason = reason
            self.watching = False
            self._cancel_scope.cancel(reason_text(reason))

    @enable_ki_protection
    def poll(self) -> None:
        """Notice a cancelled token or a passed deadline ahead of the run loop.

        Trio looks at deadlines, and hears from other threads, only between batches of
        tasks. Without this, a subtask could start, or win, after the scope's end.
        """
        if not self.watching:
            return
        if self._token is not None and self._token.cancelled:
            self.stop("token", self._token.reason)
        elif self._cancel_scope.deadline <= trio.current_time():
            self.stop("timeout", "timeout")

    def stop_watching(self) -> None:
        """The body and the subtasks have ended, so nothing can time out any more."""
        self.watching = False

    def close(self) -> None:
        """Let go of the token, which may outlive the scope."""
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def explain(self, reason: object) -> None:
        """Record the reason of a cancellation that showed only as the block ended."""
        if self.reason is None:
            self.reason = reason

    def split(
        self, exc: BaseException
    ) -> tuple[Exception | None, BaseException | None]:
        """Split what a task raised into its failure and what the nursery must see.

        The scope's own cancellation is neither, and nor is any other way in which a
        cancelled task says that it has stopped. Ctrl-C and its like stop the scope.
        """
        if self.watching:
            self.poll()
        if self.cause is not None and type(exc) is trio.Cancelled:
            return None, None  # how every loser ends; a short cut to the same answer
        rest: BaseException | None = exc
        if self._token is not None:
            rest = self._token._without_own(exc, ancestors=True)
        if rest is not None:
            # "I stopped" is no failure, but only from a task that was told to stop.
            others = _without_stops(rest)
            if others is not rest and trio.current_effective_deadline() == -math.inf:
                rest = others
        if rest is None or isinstance(rest, Exception):
            return rest, None
        failure = None
        if isinstance(rest, BaseExceptionGroup):
            failure, rest = rest.split(Exception)
        if rest is None:
            return failure, None
        if (interrupt := find_interrupt(rest)) is not None:
            self.stop("error", type(interrupt).__name__)
            return failure, rest
        if self.cause is not None:
            # Our own cancellation has done its work. If an enclosing scope was
            # cancelled as well, the checkpoint at the end of the block says so.
            return failure, None
        # One `Cancelled` says as much as a tree of them, and Trio recurses over the
        # tree at every level of a deep nest.
        return failure, _first_leaf(rest)


def _without_stops(exc: BaseException) -> BaseException | None:
    """Take out what only says "I stopped". Trio must still see its own `Cancelled`."""

    def can_go(each: BaseException) -> bool:
        if isinstance(each, (trio.Cancelled, BaseExceptionGroup)):
            return False
        return is_stop(each)

    if isinstance(exc, BaseExceptionGroup):
        matched, rest = exc.split(can_go)
        return exc if matched is None else rest
    return None if can_go(exc) else exc


def find_interrupt(exc: BaseException | None) -> BaseException | None:
    """Find Ctrl-C or its like in what `Stopper.split` leaves for the nursery."""
    if isinstance(exc, BaseExceptionGroup):
        exc = exc.split(trio.Cancelled)[1]
    if exc is None or isinstance(exc, trio.Cancelled):
        return None
    return _first_leaf(exc)


def _first_leaf(exc: BaseException) -> BaseException:
    while isinstance(exc, BaseExceptionGroup):
        exc = exc.exceptions[0]
    return exc


################################################################
# The scope
################################################################


@dataclass(frozen=True)
class ScopeStatistics:
    """How many subtasks a scope has forked, and how many are in each state."""

    forked: int
    running: int
    succeeded: int
    failed: int
    cancelled: int


@final
class Scope(Generic[R_co]):
    """What `open_scope` yields: a nursery whose children return values.

    `fork` starts a subtask, `cancel` stops them all, and after the block `result` gives
    the joiner's answer. None of its methods is a checkpoint. Use it from the Trio
    thread only.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        joiner: Joiner[Any, R_co],
        stopper: Stopper,
        failures: Failures,
        values: OwnedValues | None,
        limiter: Limiter | None,
        name: str | None,
    ) -> None:
        self._nursery = nursery
        self._joiner = joiner
        self._stopper = stopper
        self._failures = failures
        self._values = values
        self._limiter = limiter
        self._name = name
        self._body_done = self._exited = False
        self._forked = self._running = self._failed = self._cancelled = 0
        self._answer: R_co = NOTHING
        self._why_no_answer = "the block has not exited yet"

    def __repr__(self) -> str:
        return f"<{label(self._name)} at {id(self):#x}, {self._running} running>"

    @property
    def timed_out(self) -> bool:
        """Whether the timeout is what stopped the scope."""
        if in_trio_run():
            self._stopper.poll()
        return self._stopper.cause == "timeout"

    @property
    def reason(self) -> object:
        """Why the scope stopped early, or ``None``.

        It is the reason given to `cancel`, the token or an enclosing cancel scope;
        ``"timeout"``; or a text that names the subtask that decided.
        """
        if in_trio_run():  # a mere look from a worker thread must not cancel anything
            self._stopper.poll()
        return self._stopper.reason

    def result(self) -> R_co:
        """Return the joiner's answer, after the block. Raises `NoResult` if none."""
        if self._answer is NOTHING:
            why = self._why_no_answer
            raise NoResult(f"the {label(self._name)} has no result: {why}")
        return self._answer

    def statistics(self) -> ScopeStatistics:
        """Count the subtasks: ``forked``, ``running``, ``succeeded``, and so on."""
        succeeded = self._forked - self._running - self._failed - self._cancelled
        return ScopeStatistics(
            self._forked, self._running, succeeded, self._failed, self._cancelled
        )

    @enable_ki_protection
    def cancel(self, reason: object = "unspecified") -> None:
        """Cancel the subtasks and the body, and let the block end quietly.

        From a thread or a signal handler, cancel the scope's token instead.
        """
        check_reason(reason)
        if not self._exited:
            require_trio("Scope.cancel()", task=False)
            self._stopper.poll()
            self._stopper.stop("cancel", reason)

    @enable_ki_protection
    def fork(
        self,
        async_fn: Callable[[*Ts], Awaitable[T]],
        *args: *Ts,
        name: str | None = None,
        token: CancelToken | None = None,
    ) -> Subtask[T]:
        """Start ``async_fn(*args)`` as a subtask. Any task may do so.

        After the scope has stopped, the subtask is ``CANCELLED`` and never runs; after
        the block has exited, this raises `RuntimeError`. Cancelling ``token`` cancels
        this subtask alone, and does not fail the scope.
        """
        if name is not None:
            check_type("name", name, str)
        if token is not None:
            check_type("token", token, CancelToken)
        if not self._is_open():
            check_callable("async_fn", async_fn)
            self._forked += 1
            name = name_of(async_fn) if name is None else name
            return self._mark_cancelled(Subtask(name))
        coro = call_async("async_fn", async_fn, args)
        if name is None:
            if type(coro) is CoroutineType:
                name = coro.__qualname__  # which sees through a `lambda`
            else:
                name = name_of(async_fn)
        return self._start(Subtask(name), coro, token)

    # For the shortcuts and the hedges. Call these under Ctrl-C protection.

    def _is_open(self) -> bool:
        """Whether a subtask may start now. Raises if the block has exited."""
        stopper = self._stopper
        if self._body_done and not self._running:
            # The nursery is closed. A stopped scope may still be running `discard`, and
            # a fork from there gets a cancelled subtask, as any late fork does.
            if self._exited or stopper.cause is None:
                raise RuntimeError(f"cannot fork: the {label(self._name)} has exited")
        elif not in_trio_run():
            require_trio("Scope.fork()")
        elif stopper.watching:
            stopper.poll()
        return stopper.cause is None

    def _start(
        self,
        subtask: Subtask[T],
        coro: Coro,
        token: CancelToken | None = None,
        accept: Accept | None = None,
    ) -> Subtask[T]:
        """Run the subtask, unless the scope has stopped since `_is_open`."""
        stopper = self._stopper
        self._forked += 1
        try:
            if stopper.cause is None and (verdict := self._joiner.on_fork(subtask)):
                check_verdict(self._joiner.on_fork, verdict)
                stopper.stop("joiner", f"subtask {subtask._name!r} was forked")
        except Exception as exc:
            self._fail(exc, "the joiner's on_fork")
        if stopper.cause is not None:
            coro.close()
            return self._mark_cancelled(subtask)
        if token is not None or accept is not None or self._limiter is not None:
            coro = with_options(
                coro, subtask._name, token, self._limiter, accept, self._values
            )
        runner = self._run(subtask, coro)
        runner.send(None)  # as far as the pause: see `_run`
        self._nursery.start_soon(_identity, runner, name=subtask._name)
        self._running += 1
        return subtask

    def _abort(self, error: Exception) -> None:
        """End the block with a shortcut's bad argument, which is raised ungrouped."""
        self._failures.add_bad_argument(error)
        self._stopper.stop("error", f"{type(error).__name__} while forking")

    def _hand_over(self, subtask: Subtask[Any]) -> None:
        """Make a finished subtask's value or error the caller's business."""
        self._failures.forget(subtask)
        if self._values is not None:
            self._values.forget(subtask)

    # For `ScopeManager`.

    def _fail(self, error: Exception, where: str) -> None:
        """Stop, and fail the block with an error that no joiner gets a say on."""
        self._failures.add_fatal(error, where)
        self._stopper.stop("error", f"{where} raised {type(error).__name__}")

    def _end_body(self) -> None:
        self._body_done = True
        if self._stopper.watching and not self._running:
            self._stopper.stop_watching()

    def _close(self, answer: Any, why_no_answer: str) -> None:
        self._exited = True
        self._answer = answer
        self._why_no_answer = why_no_answer

    # The life of a subtask.

    def _mark_cancelled(self, subtask: Subtask[T]) -> Subtask[T]:
        subtask._state = CANCELLED
        self._cancelled += 1
        return subtask

    async def _run(self, subtask: Subtask[Any], coro: Coro) -> None:
        # This frame is open to Ctrl-C: protecting it would protect the user's code
        # under it too, and a second frame to undo that costs every subtask time and
        # memory. An interrupt before the `try` would leave the subtask RUNNING for
        # ever, so `_start`, which is protected, runs this as far as the pause. After
        # the `await`, CPython runs no signal handler before the protected call.
        try:
            await _PAUSE
            self._finish(subtask, await coro)
        except BaseException as exc:
            self._raised(subtask, coro, exc)

    @enable_ki_protection
    def _raised(self, subtask: Subtask[Any], coro: Coro, exc: BaseException) -> None:
        """End a subtask that raised. Only what the nursery must see is raised on."""
        coro.close()  # it may never have started
        failure, passing = self._stopper.split(exc)
        if self._failures.found:
            self._failures.add_displaced(exc, f"subtask {subtask._name!r}")
        if subtask._state is RUNNING:
            if failure is not None:
                self._mark_failed(subtask, failure, passing)
            self._finish(subtask, NOTHING)
        elif failure is not None:  # it came out of `_finish`, beside an interrupt
            self._fail(failure, "the joiner's on_complete")
        if passing is not None:
            try:
                raise passing
            finally:
                del passing, exc  # this frame is in the traceback: leave no cycle

    def _mark_failed(
        self, subtask: Subtask[Any], failure: Exception, beside: BaseException | None
    ) -> None:
        subtask._state = FAILED
        subtask._payload = failure
        self._failed += 1
        late = self._stopper.cause is not None
        routine = not late or self._joiner._tolerates(failure)
        self._failures.add(subtask, failure, late=late, routine=routine)
        if find_interrupt(beside) is not None:
            self._failures.make_fatal()  # so that it is raised with the interrupt

    @enable_ki_protection
    def _finish(self, subtask: Subtask[Any], value: object) -> None:
        """Record a subtask's end, and ask the joiner whether the scope goes on."""
        stopper = self._stopper
        if stopper.watching:
            stopper.poll()
        if value is not NOTHING:
            subtask._state = SUCCEEDED
            subtask._payload = value
            if self._values is not None:
                self._values.add(subtask)
                if stopper.cause is not None:
                    # It is bound for `discard`, so no partial result may count it.
                    self._mark_cancelled(subtask)
        elif subtask._state is RUNNING:
            self._mark_cancelled(subtask)
        try:
            if (
                stopper.cause is None
                and subtask._state is not CANCELLED
                and (verdict := self._joiner.on_complete(subtask))
            ):
                check_verdict(self._joiner.on_complete, verdict)
                verb = "failed" if value is NOTHING else "succeeded"
                stopper.stop("joiner", f"subtask {subtask._name!r} {verb}")
        except Exception as exc:
            self._fail(exc, "the joiner's on_complete")
        finally:
            self._running -= 1  # only now, so that `on_complete` may still fork
            if stopper.watching and self._body_done and not self._running:
                stopper.stop_watching()
            if subtask._done is not None:
                subtask._done.set()


#: The code of the outermost frame of every subtask.
SUBTASK_CODE: CodeType = Scope._run.__code__


def label(name: str | None) -> str:
    """How errors and logs refer to a scope."""
    return "scope" if name is None else f"scope {name!r}"


class _Pause:
    """Suspends a coroutine once, for whoever drives it by hand."""

    __await__ = (None,).__iter__


_PAUSE = cast("Awaitable[None]", _Pause())


def _identity(coro: Coro) -> Coro:
    return coro


@enable_ki_protection
async def with_options(
    coro: Coro,
    name: str,
    token: CancelToken | None,
    limiter: Limiter | None,
    accept: Accept | None,
    values: OwnedValues | None,
) -> Any:
    """Run a subtask under its token, the scope's limiter, and ``accept``.

    The result is `NOTHING` if the token cut it short. A subtask with none of these
    options skips this frame.
    """
    value = NOTHING
    try:
        with (
            nullcontext() if token is None else Bridge(token, 0, False, ancestors=True)
        ):
            async with nullcontext() if limiter is None else limiter:
                if limiter is not None:
                    # A subtask that fails frees its slot just before it stops the
                    # scope, so we may have got the slot and been cancelled since.
                    await checkpoint_if_cancelled()
                if token is None or not token.cancelled:
                    value = await await_interruptibly(lambda: coro)
        if accept is not None and value is not NOTHING:
            call_interruptibly(check_accepted, accept, value)
    except BaseException:
        # `accept` refused the value, or it or the limiter's exit raised.
        if values is not None and value is not NOTHING:
            await values.discard(value, name)
        raise
    finally:
        coro.close()  # it may never have started
    return value
