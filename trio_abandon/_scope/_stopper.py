"""`Stopper`: whether a scope has stopped early, and why."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import trio
from trio.lowlevel import enable_ki_protection

from .._cancel._cancellation import reason_text
from .._cancel._errors import is_stop
from .._cancel._latch import TrioListener
from .._cancel._token import CancelToken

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
        others = None if rest is None else _without_stops(rest)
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
    return None if exc is None or isinstance(exc, trio.Cancelled) else _first_leaf(exc)


def _first_leaf(exc: BaseException) -> BaseException:
    while isinstance(exc, BaseExceptionGroup):
        exc = exc.exceptions[0]
    return exc
