"""`Scope`: forks subtasks, shows them to the joiner, and stops when told to.

What happens when the block ends is in `_open_scope`.
"""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, TypeVarTuple, cast, final

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._cancel._cancellation import check_reason, reason_text
from .._cancel._errors import without_token
from .._cancel._token import CancelToken
from .._checks import call_async, check_callable, check_type, name_of, require_trio
from ._discard import Discard, discard_value
from ._errors import NoResult, Rejected
from ._failures import Failure
from ._joiners import Joiner
from ._subtask import CANCELLED, FAILED, SUCCEEDED, Subtask

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
Ts = TypeVarTuple("Ts")

Coro: TypeAlias = Coroutine[Any, Any, Any]
Accept: TypeAlias = Callable[[Any], object]
Limiter: TypeAlias = AbstractAsyncContextManager[object, Any]

NOTHING: Any = object()


class Stop(enum.Enum):
    """What stopped a scope. The first cause stays."""

    JOINER = enum.auto()
    TIMEOUT = enum.auto()
    CANCEL = enum.auto()
    TOKEN = enum.auto()
    ERROR = enum.auto()  # in the body or a hook, or Ctrl-C and its like anywhere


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

    def __await__(self) -> Iterator[None]:
        return iter((None,))


_PAUSE = cast("Awaitable[None]", _Pause())


@final
class Scope(Generic[R_co]):
    """What `open_scope` yields. Use it from the Trio thread only."""

    _nursery: trio.Nursery

    # Defaults live on the class: most scopes never change most of them.
    _stop_cause: Stop | None = None
    _reason: object = None
    _body_done = False
    _exited = False
    _broken = False  # the body or a hook raised, so the block fails in any case
    _misuse: Exception | None = None  # a shortcut's bad argument, to be raised bare
    _answer: Any = NOTHING
    _no_answer = "the block has not exited yet"
    _forked = _running = _failed = _cancelled = 0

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
        self._poll()
        return self._stop_cause is Stop.TIMEOUT

    @property
    def reason(self) -> object:
        """Why the scope stopped early, or ``None``.

        It is the reason given to `cancel`, the token or an enclosing cancel scope;
        ``"timeout"``; or a text that names the subtask that decided.
        """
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
            require_trio("Scope.cancel()")
            self._poll()
            self._stop(Stop.CANCEL, reason)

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
        if self._watched:
            self._poll()
        if self._exited or (self._joined() and self._stop_cause is None):
            raise RuntimeError(f"cannot fork: the {self._label} has exited")
        require_trio("Scope.fork()")
        return self._stop_cause is None

    def _joined(self) -> bool:
        return self._body_done and not self._running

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
                    self._stop(Stop.JOINER, f"subtask {subtask._name!r} was forked")
            except Exception as exc:
                self._break(exc, "the joiner's on_fork")
        if self._stop_cause is not None:
            coro.close()
            return self._turn_away(subtask)
        if token is None and accept is None and self._limiter is None:
            runner = self._run(subtask, coro, None)
        else:
            runner = self._run(subtask, coro, (token, accept))
        runner.send(None)
        self._nursery.start_soon(_identity, runner, name=subtask._name)
        self._running += 1
        return subtask

    def _turn_away(self, subtask: Subtask[T]) -> Subtask[T]:
        subtask._state = CANCELLED
        self._cancelled += 1
        return subtask

    async def _run(
        self,
        subtask: Subtask[Any],
        coro: Coro,
        guards: tuple[CancelToken | None, Accept | None] | None,
    ) -> None:
        # Protecting this frame from Ctrl-C would protect the user's code under it,
        # and a second frame to undo that costs every subtask time and memory. So
        # `_start` runs it up to the pause: wherever Ctrl-C lands, it is in the `try`.
        try:
            await _PAUSE
            value = await (self._guard(subtask, coro, *guards) if guards else coro)
        except BaseException as exc:
            self._raised(subtask, coro, exc)
        else:
            self._returned(subtask, value)

    async def _guard(
        self,
        subtask: Subtask[Any],
        coro: Coro,
        token: CancelToken | None,
        accept: Accept | None,
    ) -> Any:
        """Await `coro` with its extras; `NOTHING` if it was cut short or never ran."""
        value = NOTHING
        with nullcontext() if token is None else token.move_on_cancel():
            async with nullcontext() if self._limiter is None else self._limiter:
                if self._limiter is not None:
                    # A failing subtask hands its slot on just before the scope stops.
                    await checkpoint_if_cancelled()
                if token is None or not token.cancelled:
                    value = await coro
        coro.close()
        if accept is not None and value is not NOTHING:
            try:
                if not accept(value):
                    raise Rejected(value)
            except BaseException:
                if self._discard is not None:
                    await discard_value(
                        self._discard, value, self._discard_timeout, subtask._name
                    )
                raise
        return value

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
                self._stop(Stop.JOINER, f"subtask {subtask._name!r} {verb}")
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
        rest: BaseException | None = exc
        if self._token is not None:
            rest = without_token(exc, self._token)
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
            self._stop(Stop.ERROR, type(_first_leaf(interrupt)).__name__)
        elif self._stop_cause is not None:
            # Our own cancellation has done its work. If an enclosing scope was
            # cancelled as well, the checkpoint at the end of the block says so.
            rest = None
        elif rest is not None:
            # One `Cancelled` says as much as a tree of them, and Trio recurses over
            # the tree at every level of a deep nest.
            rest = _first_leaf(rest)
        return error, rest

    def _poll(self) -> None:
        """Notice a cancelled token or a passed deadline ahead of the run loop."""
        if self._stop_cause is not None or self._joined():
            return
        if self._token is not None and self._token.cancelled:
            self._stop(Stop.TOKEN, self._token.reason)
        elif (
            self._timeout is not None
            and self._nursery.cancel_scope.deadline <= trio.current_time()
        ):
            self._stop(Stop.TIMEOUT, "timeout")

    def _stop(self, cause: Stop, reason: object) -> None:
        if self._stop_cause is None:
            self._stop_cause = cause
            self._reason = reason
            self._nursery.cancel_scope.cancel(reason_text(reason))

    def _break(self, error: Exception, where: str) -> None:
        """Fail the block with an error that no joiner gets a say on."""
        self._broken = True
        self._failures[object()] = Failure(error, where)
        self._stop(Stop.ERROR, f"{where} raised {type(error).__name__}")

    def _abort(self, error: Exception) -> None:
        """End the block with a shortcut's bad argument, which is raised ungrouped."""
        self._misuse = error
        self._stop(Stop.ERROR, f"{type(error).__name__} while forking")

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
