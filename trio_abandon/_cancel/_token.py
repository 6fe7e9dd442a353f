"""`CancelToken`: a request to stop that says why and can be made from anywhere."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, TypeVar, final

import trio
from trio.lowlevel import (
    currently_ki_protected,
    enable_ki_protection,
    in_trio_task,
)

from .._util._checks import (
    check_hook,
    check_hook_result,
    check_number,
    check_type,
    name_of,
    require_trio,
)
from .._util._ctrl_c import call_interruptibly, came_before_the_call
from .._util._errors import safe_getattr, safe_repr
from .._util._log import log_error
from ._bridge import Bridge
from ._cancellation import Cancellation, check_reason, describe_origin
from ._futures import cancel_when_set
from ._state import TokenState

FutureT = TypeVar("FutureT", bound="Future[Any]")


class TokenCancelled(Exception):
    """Raised when work stops because a `CancelToken` was cancelled.

    Unlike `trio.Cancelled` it is an ordinary `Exception`, which you may catch.
    """

    __module__ = "trio_abandon"

    def __init__(self, token: CancelToken) -> None:
        super().__init__(token)
        #: The token that was cancelled.
        self.token: CancelToken = token
        #: Its reason.
        self.reason: object = token.reason

    def __str__(self) -> str:
        record = _record_of(self)
        if record is None:
            return "cancelled"
        return f"cancelled with reason {record.text!r} by {record.origin}"


def token_of(error: BaseException) -> CancelToken | None:
    """The token of a `TokenCancelled`. A subclass that skips ``__init__`` has none."""
    token = safe_getattr(error, "token") if isinstance(error, TokenCancelled) else None
    return token if type(token) is CancelToken else None


def _record_of(error: BaseException) -> Cancellation | None:
    token = token_of(error)
    return None if token is None else token._state.get()


@final
class Registration:
    """A callback's place on a token. As a context manager, it disposes on exit."""

    __slots__ = ("__weakref__", "_state")

    def __init__(self, state: TokenState) -> None:
        self._state = state

    def dispose(self) -> None:
        """Remove the callback. This never waits, not even for a running callback."""
        self._state.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.dispose()


@final
class CancelToken:
    """A request to stop, which any thread, task or signal handler can make.

    It needs no running Trio, and one token serves any number of runs. It is
    cancelled when any of `parents` is, with that parent's reason and origin. A parent
    keeps a child alive only while a callback or a task listens to the child.
    """

    __slots__ = ("__weakref__", "_state")

    def __init__(self, *parents: CancelToken) -> None:
        self._state = TokenState()
        if parents:
            for parent in parents:
                check_type("each of parents", parent, CancelToken)
            self._state.follow(tuple(parent._state for parent in parents))

    def __del__(self) -> None:
        if hasattr(self, "_state"):
            self._state.orphan()

    def __reduce__(self) -> str | tuple[Any, ...]:
        raise TypeError("a CancelToken cannot be copied or sent to another process")

    def __repr__(self) -> str:
        record = self._state.get()
        state = "not cancelled" if record is None else f"cancelled: {record.text!r}"
        return f"<CancelToken at {id(self):#x}, {state}>"

    @property
    def cancelled(self) -> bool:
        """Whether the token has been cancelled. Once true, it stays true."""
        return self._state.get() is not None

    @property
    def reason(self) -> object:
        """The first reason given, or ``None`` until the token is cancelled."""
        record = self._state.get()
        return None if record is None else record.reason

    @property
    def origin(self) -> str | None:
        """The task or thread, file and line that cancelled, or ``None``."""
        record = self._state.get()
        return None if record is None else record.origin

    def cancel(self, reason: object = "unspecified") -> bool:
        """Cancel the token and all its descendants, and then run their callbacks.

        `reason` is any object but ``None``. Trio gets it as text: an enum member's
        name, else its `str`. Returns true for the one call that won.
        """
        check_reason(reason)
        return self._cancel(reason, describe_origin(sys._getframe().f_back))

    def _cancel(self, reason: object, origin: str) -> bool:
        # A signal handler can interrupt Trio's own code, where touching a cancel
        # scope hangs the run. Trio marks that code as protected from Ctrl-C, so ask
        # before our own protection hides the answer.
        direct = in_trio_task() and not currently_ki_protected()
        return self._settle(Cancellation.now(reason, origin), direct)

    @enable_ki_protection
    def _settle(self, record: Cancellation, direct: bool) -> bool:
        won = self._state.claim(record)
        if won:
            self._state.notify(direct)
        return won

    def on_cancel(self, callback: Callable[[], object]) -> Registration:
        """Call ``callback()`` once on cancellation, or now if that has happened.

        Callbacks run in the order they were added, on the cancelling thread. That may
        be inside a signal handler, so they must not block or touch Trio objects. One
        that raises is logged, and the rest still run. A forked child has none of them.
        """
        check_hook("callback", callback)
        registration = Registration(self._state)
        self._state.add(registration, partial(_run_callback, callback))
        return registration

    def cancel_future(self, future: FutureT) -> FutureT:
        """Call ``future.cancel()`` on cancellation, and return `future`.

        The token lets go of the future when it is done. A cancel from a signal
        handler reaches the future a moment later, through a helper thread.
        """
        if not isinstance(future, Future):
            raise TypeError(
                f"future must be a concurrent.futures.Future, not {safe_repr(future)}"
            )
        cancel_when_set(self._state, future, future.cancel)
        return future

    def raise_if_cancelled(self) -> None:
        """Raise `TokenCancelled` if the token has been cancelled."""
        if self._state.get() is not None:
            raise TokenCancelled(self)

    async def wait_cancelled(self) -> object:
        """Wait until the token is cancelled, and return the reason."""
        require_trio("wait_cancelled()")
        return (await self._state.wait()).reason

    def wait_cancelled_sync(self, timeout: float | None = None) -> bool:
        """Block this thread until the token is cancelled; false after `timeout`."""
        if timeout is not None:
            check_number("timeout", timeout)
        return self._state.wait_sync(timeout)

    def move_on_cancel(
        self, *, grace: float = 0
    ) -> AbstractContextManager[trio.CancelScope, bool]:
        """Like `trio.move_on_after`: a real cancel scope that this token cancels.

        The scope is cancelled `grace` seconds after the token was, with its reason.
        The block also absorbs the `TokenCancelled` of this token and of the
        descendants that it cancelled, and sets ``cancelled_caught``.

        A cancel from ordinary task code is seen at the next checkpoint. One from a
        thread or a signal handler arrives through the run loop.
        """
        return Bridge(self, grace, False)

    def fail_on_cancel(
        self, *, grace: float = 0
    ) -> AbstractContextManager[trio.CancelScope]:
        """Like `move_on_cancel`, but a block cut short raises `TokenCancelled`.

        If you give the scope a deadline, passing it raises `trio.TooSlowError`.
        """
        return Bridge(self, grace, True)

    def _without_own(
        self, exc: BaseException, *, ancestors: bool = False
    ) -> BaseException | None:
        """Return what is left of `exc` without the `TokenCancelled` that this caused.

        That includes those of the descendants that it cancelled and, with `ancestors`,
        of every token that the same `cancel` call reached. With nothing to take out,
        the result is `exc` itself.
        """
        own = self._state.get()
        while ancestors and own is not None and own.inherited_from is not None:
            own = own.inherited_from

        def caused(each: BaseException) -> bool:
            # A future's `CancelledError`, for one, is raised from a `TokenCancelled`.
            seen = set()  # `__cause__` can form a loop
            while not isinstance(each, (TokenCancelled, BaseExceptionGroup)):
                if each.__cause__ is None or id(each) in seen:
                    return False
                seen.add(id(each))
                each = each.__cause__
            record = _record_of(each)
            while record is not None and record is not own:
                record = record.inherited_from
            return record is not None

        if isinstance(exc, BaseExceptionGroup):
            matched, rest = exc.split(caused)
            return exc if matched is None else rest
        return None if caused(exc) else exc


def _run_callback(callback: Callable[[], object], direct: bool) -> None:
    try:
        # Unprotected, so that a token that it cancels is as direct as this one.
        result = call_interruptibly(callback) if direct else callback()
        if result is not None:
            check_hook_result("callback", callback, (), result)
    except Exception as error:
        log_error(
            logging.ERROR, error, "on_cancel callback %r raised", name_of(callback)
        )
    except KeyboardInterrupt as interrupt:
        if direct and came_before_the_call(interrupt):
            _run_callback(callback, False)
        raise
