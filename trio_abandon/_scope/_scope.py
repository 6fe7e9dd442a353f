"""`Scope`: forks subtasks, shows them to the joiner, and stops when told to.

What happens when the block ends is in `_settle`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar, TypeVarTuple, cast, final

import trio
from trio.lowlevel import enable_ki_protection, in_trio_run

from .._cancel._cancellation import check_reason, reason_text
from .._cancel._token import CancelToken
from .._util._checks import (
    call_async,
    check_callable,
    check_type,
    name_of,
    require_trio,
)
from ._discard import Discard
from ._errors import NoResult
from ._failures import Failure
from ._guard import NOTHING, Accept, Coro, Guard, Limiter
from ._joiners import Joiner
from ._subtask import CANCELLED, FAILED, SUCCEEDED, Subtask

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
Ts = TypeVarTuple("Ts")


# What stopped a scope; the first cause stays. "error" is one in the body or a hook,
# or Ctrl-C and its like anywhere.
Stop: TypeAlias = Literal["joiner", "timeout", "cancel", "token", "error"]


@dataclass(frozen=True)
class ScopeStatistics:
    """How many subtasks a scope has forked, and how many are in each state."""

    forked: int
    running: int
    succeeded: int
    failed: int
    cancelled: int


class _Pause:
    """Suspends a coroutine once, for whoever drives it by hand."""

    __await__ = (None,).__iter__


_PAUSE = cast("Awaitable[None]", _Pause())


@final
class Scope(Generic[R_co]):
    """What `open_scope` yields. Use it from the Trio thread only."""

    _nursery: trio.Nursery

    def __init__(
        self,
        joiner: Joiner[Any, R_co],
        timeout: float | None,
        token: CancelToken | None,
        limiter: Limiter | None,
        discard: Discard | None,
        discard_timeout: float,
        name: str | None,
    ) -> None:
        self._joiner = joiner
        self._timeout = timeout
        self._token = token
        self._limiter = limiter
        self._discard = discard
        self._discard_timeout = discard_timeout
        self._name = name
        self._watched = timeout is not None or token is not None
        self._stop_cause: Stop | None = None
        self._reason: object = None
        self._body_done = self._exited = False
        self._forked = self._running = self._failed = self._cancelled = 0
        self._answer: Any = NOTHING
        self._no_answer = "the block has not exited yet"
        self._broken = False  # the block fails, whatever the joiner would say
        self._misuse: Exception | None = None  # a shortcut's bad argument
        self._failures: dict[object, Failure] = {}
        self._owned: dict[Subtask[Any], None] = {}  # with `discard`: those with values

    def __repr__(self) -> str:
        return f"<{self._label} at {id(self):#x}, {self._running} running>"

    @property
    def _label(self) -> str:
        return "scope" if self._name is None else f"scope {self._name!r}"

    @property
    def timed_out(self) -> bool:
        """Whether the timeout is what stopped the scope."""
        if in_trio_run():
            self._poll()
        return self._stop_cause == "timeout"

    @property
    def reason(self) -> object:
        """Why the scope stopped early, or ``None``.

        It is the reason given to `cancel`, the token or an enclosing cancel scope;
        ``"timeout"``; or a text that names the subtask that decided.
        """
        if in_trio_run():  # a mere look from a worker thread must not cancel anything
            self._poll()
        return self._reason

    def result(self) -> R_co:
        """Return the joiner's answer, after the block. Raises `NoResult` if none."""
        if self._answer is NOTHING:
            raise NoResult(f"the {self._label} has no result: {self._no_answer}")
        return cast("R_co", self._answer)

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
            self._poll()
            self._stop("cancel", reason)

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
        the block has exited, this raises `RuntimeError`. Cancelling `token` cancels
        this subtask alone, and does not fail the scope.
        """
        if name is not None:
            check_type("name", name, str)
        if token is not None:
            check_type("token", token, CancelToken)
        if self._is_open():
            coro = call_async("async_fn", async_fn, args)
            if name is None:
                name = getattr(coro, "__qualname__", None) or name_of(async_fn)
            return self._start(Subtask(name), coro, token)
        check_callable("async_fn", async_fn)
        self._forked += 1
        return self._turn_away(Subtask(name_of(async_fn) if name is None else name))

    def _is_open(self) -> bool:
        """Whether a subtask may start now."""
        if self._body_done and not self._running:
            if self._exited or self._stop_cause is None:
                raise RuntimeError(f"cannot fork: the {self._label} has exited")
        elif not in_trio_run():
            require_trio("Scope.fork()")
        elif self._watched:
            self._poll()
        return self._stop_cause is None

    def _start(
        self,
        subtask: Subtask[T],
        coro: Coro,
        token: CancelToken | None = None,
        accept: Accept | None = None,
    ) -> Subtask[T]:
        """Run `coro` as `subtask`. Call it under Ctrl-C protection."""
        self._forked += 1
        if self._stop_cause is None:
            try:
                if self._joiner.on_fork(subtask):
                    self._stop("joiner", f"subtask {subtask._name!r} was forked")
            except Exception as exc:
                self._break(exc, "the joiner's on_fork")
        if self._stop_cause is not None:
            coro.close()
            return self._turn_away(subtask)
        guard = None
        if token is not None or accept is not None or self._limiter is not None:
            guard = Guard(
                token, self._limiter, accept, self._discard, self._discard_timeout
            )
        runner = self._run(subtask, coro, guard)
        runner.send(None)
        self._nursery.start_soon(_identity, runner, name=subtask._name)
        self._running += 1
        return subtask

    def _turn_away(self, subtask: Subtask[T]) -> Subtask[T]:
        subtask._state = CANCELLED
        self._cancelled += 1
        return subtask

    async def _run(
        self, subtask: Subtask[Any], coro: Coro, guard: Guard | None
    ) -> None:
        # Protecting this frame from Ctrl-C would protect the user's code under it,
        # and a second frame to undo that costs every subtask time and memory. So
        # `_start` runs it up to the pause: wherever Ctrl-C lands, it is in the `try`.
        try:
            await _PAUSE
            value = await (coro if guard is None else guard.run(coro, subtask._name))
        except BaseException as exc:
            self._raised(subtask, coro, exc)
        else:
            self._returned(subtask, value)

    @enable_ki_protection
    def _returned(self, subtask: Subtask[Any], value: object) -> None:
        if self._watched:
            self._poll()
        if value is NOTHING:
            self._turn_away(subtask)
        else:
            subtask._payload = value
            subtask._state = SUCCEEDED
            if self._discard is not None:
                self._owned[subtask] = None
                if self._stop_cause is not None:
                    # It is bound for `discard`, so no partial result may count it.
                    self._turn_away(subtask)
        self._finish(subtask)

    @enable_ki_protection
    def _raised(self, subtask: Subtask[Any], coro: Coro, exc: BaseException) -> None:
        coro.close()  # it may never have started
        error, passing = self._sort(exc)
        if error is None:
            self._turn_away(subtask)
        else:
            subtask._payload = error
            subtask._state = FAILED
            self._failed += 1
            late = self._stop_cause is not None
            routine = not late or self._joiner._tolerates(error)
            where = f"subtask {subtask._name!r}"
            self._failures[subtask] = Failure(error, where, late, routine)
        self._finish(subtask)
        if passing is not None:
            try:
                raise passing
            finally:
                del passing, exc  # this frame is in the traceback: leave no cycle

    def _finish(self, subtask: Subtask[Any]) -> None:
        try:
            if (
                self._stop_cause is None
                and subtask._state is not CANCELLED
                and self._joiner.on_complete(subtask)
            ):
                verb = "failed" if subtask._state is FAILED else "succeeded"
                self._stop("joiner", f"subtask {subtask._name!r} {verb}")
        except Exception as exc:
            self._break(exc, "the joiner's on_complete")
        finally:
            self._running -= 1
            if subtask._done is not None:
                subtask._done.set()

    def _sort(
        self, exc: BaseException
    ) -> tuple[Exception | None, BaseException | None]:
        """Split what a task raised into its failure and what the nursery must see."""
        if self._watched:
            self._poll()
        if self._stop_cause is not None and type(exc) is trio.Cancelled:
            return None, None  # how every loser ends; the same answer as below
        rest: BaseException | None = exc
        if self._token is not None:
            rest = self._token._without_own(exc, ancestors=True)
        if rest is None or isinstance(rest, Exception):
            return rest, None
        error = None
        interrupt: BaseException | None
        if isinstance(rest, BaseExceptionGroup):
            error, rest = rest.split(Exception)
            interrupt = rest and rest.split(trio.Cancelled)[1]
        else:
            interrupt = None if isinstance(rest, trio.Cancelled) else rest
        if interrupt is not None:
            self._broken |= error is not None
            self._stop("error", type(_first_leaf(interrupt)).__name__)
        elif self._stop_cause is not None:
            # Our own cancellation has done its work. If an enclosing scope was
            # cancelled as well, the checkpoint at the end of the block says so.
            rest = None
        elif rest is not None:
            # One `Cancelled` says as much as a tree of them, and Trio recurses over
            # the tree at every level of a deep nest.
            rest = _first_leaf(rest)
        return error, rest

    @enable_ki_protection
    def _poll(self) -> None:
        """Notice a cancelled token or a passed deadline ahead of the run loop."""
        if self._stop_cause is not None or (self._body_done and not self._running):
            return
        if self._token is not None and self._token.cancelled:
            self._stop("token", self._token.reason)
        elif (
            self._timeout is not None
            and self._nursery.cancel_scope.deadline <= trio.current_time()
        ):
            self._stop("timeout", "timeout")

    def _stop(self, cause: Stop, reason: object) -> None:
        if self._stop_cause is None:
            self._stop_cause = cause
            self._reason = reason
            self._nursery.cancel_scope.cancel(reason_text(reason))

    def _break(self, error: Exception, where: str) -> None:
        """Fail the block with an error that no joiner gets a say on."""
        self._broken = True
        self._failures[object()] = Failure(error, where)
        self._stop("error", f"{where} raised {type(error).__name__}")

    def _abort(self, error: Exception) -> None:
        """End the block with a shortcut's bad argument, which is raised ungrouped."""
        self._misuse = error
        self._stop("error", f"{type(error).__name__} while forking")

    def _hand_over(self, subtask: Subtask[Any]) -> None:
        """Make a finished subtask's value or error the caller's business."""
        self._owned.pop(subtask, None)
        self._failures.pop(subtask, None)


def _first_leaf(exc: BaseException) -> BaseException:
    while isinstance(exc, BaseExceptionGroup):
        exc = exc.exceptions[0]
    return exc


def _identity(coro: Coro) -> Coro:
    return coro
