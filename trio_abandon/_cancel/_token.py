"""`CancelToken`, the errors that mean "cancelled", and the bridges to and from Trio.

A token is a `Latch` that holds one `Cancellation`. Whatever reacts to a token, be it a
child token, a callback, a task or a cancel scope, is a listener of that latch.
"""

from __future__ import annotations

import enum
import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from types import FrameType, TracebackType
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, final

import trio
from trio.lowlevel import (
    checkpoint_if_cancelled,
    current_task,
    currently_ki_protected,
    enable_ki_protection,
    in_trio_task,
    spawn_system_task,
)

from .._util._background_task import BackgroundTask
from .._util._checks import (
    check_hook,
    check_hook_result,
    check_number,
    check_type,
    name_of,
    require_trio,
)
from .._util._clock import Moment
from .._util._ctrl_c import call_interruptibly, came_before_the_call
from .._util._errors import log_error, raise_as_is
from ._futures import cancel_when_set
from ._latch import Latch, TrioListener

FutureT = TypeVar("FutureT", bound="Future[Any]")

################################################################
# The record of a cancellation
################################################################


class Cancellation(NamedTuple):
    """Why a token was cancelled, from where and when."""

    reason: object
    #: The reason as Trio gets it.
    text: str
    origin: str
    when: Moment
    #: The parent's record, if a parent cancelled this token.
    inherited_from: Cancellation | None = None

    @classmethod
    def now(cls, reason: object, origin: str) -> Cancellation:
        return cls(reason, reason_text(reason), origin, Moment())


def check_reason(reason: object) -> None:
    if reason is None:
        raise ValueError("reason must not be None, which means 'not cancelled'")


def reason_text(reason: object) -> str:
    """The reason as Trio, logs and dumps get it.

    A broken ``__str__`` must not stop a cancel, and the result is a plain `str`, since
    the ``repr`` of a subclass could forge a line of a log.
    """
    if type(reason) is str:
        return reason
    if isinstance(reason, enum.Enum) and reason.name is not None:
        return reason.name
    try:
        return str.__str__(str(reason))
    except Exception:
        return object.__repr__(reason)


def describe_origin(frame: FrameType | None) -> str:
    """Name the current task or thread, and the line that ``frame`` is at."""
    if in_trio_task():
        who = f"task {current_task().name!r}"
    else:
        who = f"thread {threading.current_thread().name!r}"
    if frame is None:
        return who
    return f"{who} at {frame.f_code.co_filename}:{frame.f_lineno}"


################################################################
# The tree of tokens
################################################################


class TokenState(Latch[Cancellation]):
    """The part of a token that its parents hold on to.

    A child is a listener of each of its parents, and is its own key there. A parent
    refers to this state, never to the `CancelToken` itself. So the token can be
    collected, and the state then stays linked only while it has listeners.

    A cancellation goes through the tree twice. The first pass marks every descendant
    and runs no code of the user's. The second calls the listeners, which therefore
    never see a live child and cannot give one a reason of their own.
    """

    __slots__ = ("_has_children", "_orphaned", "_parents", "_tree_marked")

    def __init__(self) -> None:
        super().__init__()
        self._parents: tuple[TokenState, ...] = ()
        self._has_children = False
        #: Its `CancelToken` has been collected.
        self._orphaned = False
        #: The first pass is done for all the descendants.
        self._tree_marked = False

    def follow(self, parents: tuple[TokenState, ...]) -> None:
        self._parents = parents
        for parent in parents:
            parent._has_children = True
            parent.add(self, partial(self._parent_notified, parent))
        if self._box:
            # One parent's cancel unlinked us before we had joined the later ones.
            self._parents = parents
            self._unlink()

    def notify(self, direct: bool) -> None:
        self._before_listeners()
        self._unlink()
        super().notify(direct)

    def _before_listeners(self) -> None:
        """Mark every descendant as cancelled.

        This goes on below a child that is marked already. Another thread may be halfway
        through that child's descendants, and our listeners would get there first.
        """
        if self._tree_marked or not self._has_children:
            return
        parents, seen = [self], {self}
        for parent in parents:  # which grows as we go
            for key in parent._listeners.copy():
                if type(key) is TokenState:
                    key._inherit(parent)
                    if key._has_children and key not in seen:
                        seen.add(key)
                        parents.append(key)
        for parent in parents:
            parent._tree_marked = True

    def _inherit(self, parent: TokenState) -> bool:
        """Take the parent's cancellation. True if that is ours, now or from before."""
        cause = parent._box[None]
        if not self._box:
            self.claim(cause._replace(inherited_from=cause))
        return self._box[None].inherited_from is cause

    def _parent_notified(self, parent: TokenState, direct: bool) -> TokenState | None:
        if not self._inherit(parent):
            return None  # whoever cancelled us first calls our listeners
        self._unlink()
        return self

    def _survives_fork(self, key: object) -> bool:
        return type(key) is TokenState

    # Once the token is gone, nobody can add a listener. Its finalizer, in `orphan`,
    # races with the last listener's `remove`. Each writes first and looks second, so
    # whichever comes last unlinks.

    def orphan(self) -> None:
        self._orphaned = True
        if self._parents and not self._listeners:
            self._unlink()

    def remove(self, key: object) -> None:
        self._listeners.pop(key, None)
        if self._orphaned and not self._listeners:
            self._unlink()

    def _unlink(self) -> None:
        """Leave the parents. An orphan that was kept only for us leaves its own."""
        todo = [self]
        while todo:
            state = todo.pop()
            parents, state._parents = state._parents, ()
            for parent in parents:
                parent._listeners.pop(state, None)
                if parent._orphaned and not parent._listeners:
                    todo.append(parent)


################################################################
# The token
################################################################


@final
class Registration:
    """A callback's place on a token, which `CancelToken.on_cancel` returns.

    As a context manager, it disposes on exit.
    """

    __slots__ = ("__weakref__", "_state")

    def __init__(self, state: TokenState) -> None:
        self._state = state

    def dispose(self) -> None:
        """Remove the callback.

        This never waits. If another thread is cancelling the token right now, the
        callback may still be running, or about to, when this returns.
        """
        self._state.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.dispose()


@final
class CancelToken:
    """A request to stop, which any thread, task or signal handler can make.

    A `trio.CancelScope` belongs to one block on one thread. A token can be handed to
    anyone, says why it was cancelled, and stays cancelled::

        stop = CancelToken()
        button.on_click(lambda: stop.cancel("user-stop"))  # on any thread

        with stop.move_on_cancel():
            await stream_the_reply()
        if stop.cancelled:
            print("stopped:", stop.reason)

    It needs no running Trio, and one token serves any number of runs.

    Args:
        parents: The token is cancelled when any of these is, with that parent's reason
            and origin. A child needs no closing: a parent keeps it alive only while a
            callback or a task listens to it.
    """

    __slots__ = ("__weakref__", "_state")

    def __init__(self, *parents: CancelToken) -> None:
        self._state = TokenState()
        if parents:
            for parent in parents:
                check_type("each of parents", parent, CancelToken)
            self._state.follow(tuple(parent._state for parent in parents))

    def __del__(self) -> None:
        if hasattr(self, "_state"):  # it has none if the call had a bad keyword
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

        Any thread or signal handler may call this, any number of times. It takes no
        lock, and is not a checkpoint.

        Args:
            reason: Any object but ``None``. Trio gets it as text: an enum member's
                name, or else its `str`.

        Returns:
            True for the one call that came first. Its reason is the one that stays.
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

        Use the result as a context manager, to listen only during a block::

            with token.on_cancel(connection.cancel):
                connection.execute(query)

        Callbacks run in the order they were added, on the cancelling thread. That may
        be inside a signal handler, so they must not block or touch Trio objects. One
        that raises is logged, and the rest still run. A forked child has none of them.
        """
        check_hook("callback", callback)
        registration = Registration(self._state)
        self._state.add(registration, partial(_run_callback, callback))
        return registration

    def cancel_future(self, future: FutureT) -> FutureT:
        """Call ``future.cancel()`` on cancellation, and return the future.

        The token lets go of the future when it is done. A cancel from a signal
        handler reaches the future a moment later, through a helper thread.
        """
        if not isinstance(future, Future):
            raise TypeError(
                f"future must be a concurrent.futures.Future, not {future!r}"
            )
        cancel_when_set(self._state, future, future.cancel)
        return future

    def raise_if_cancelled(self) -> None:
        """Raise `TokenCancelled` if the token has been cancelled.

        This is how a thread's loop stops between two steps. It is not a checkpoint.
        """
        if self._state.get() is not None:
            raise TokenCancelled(self)

    async def wait_cancelled(self) -> object:
        """Wait until the token is cancelled, and return the reason.

        This is a checkpoint. Cancelling the task that waits does not cancel the token.
        """
        require_trio("wait_cancelled()")
        return (await self._state.wait()).reason

    def wait_cancelled_sync(self, timeout: float | None = None) -> bool:
        """Block this thread until the token is cancelled, or ``timeout`` seconds pass.

        Returns whether it is cancelled. In a worker, use it in place of `time.sleep`.
        Do not call it from a task, since it would block the whole run.
        """
        if timeout is not None:
            check_number("timeout", timeout)
        return self._state.wait_sync(timeout)

    def move_on_cancel(
        self, *, grace: float = 0
    ) -> AbstractContextManager[trio.CancelScope, bool]:
        """Like `trio.move_on_after`: a real cancel scope that this token cancels.

        ::

            with shutdown.move_on_cancel(grace=5) as cancel_scope:
                await handle(request)
            if cancel_scope.cancelled_caught:
                print("cut short by", shutdown.reason)

        The scope is cancelled ``grace`` seconds after the token was, with its reason.
        The block also absorbs the `TokenCancelled` of this token and of the
        descendants that it cancelled, and sets ``cancelled_caught``.

        A cancel from ordinary task code is seen at the next checkpoint. One from a
        thread or a signal handler arrives through the run loop.
        """
        return Bridge(self, grace, fail=False)

    def fail_on_cancel(
        self, *, grace: float = 0
    ) -> AbstractContextManager[trio.CancelScope]:
        """Like `move_on_cancel`, but a block cut short raises `TokenCancelled`.

        If you give the scope a deadline, passing it raises `trio.TooSlowError`.
        """
        return Bridge(self, grace, fail=True)

    def _without_own(
        self, exc: BaseException, *, ancestors: bool = False
    ) -> BaseException | None:
        """Return what is left of an error without the `TokenCancelled` that we caused.

        That includes those of the descendants that this token cancelled and, with
        ``ancestors``, of every token that the same `cancel` call reached. With nothing
        to take out, the result is ``exc`` itself.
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
        check_hook_result("callback", callback, (), result)
    except Exception as error:
        log_error(
            logging.ERROR, error, "on_cancel callback %r raised", name_of(callback)
        )
    except KeyboardInterrupt as interrupt:
        if direct and came_before_the_call(interrupt):
            _run_callback(callback, False)
        raise


################################################################
# Errors that mean "cancelled"
################################################################


class TokenCancelled(Exception):
    """Raised when work stops because a `CancelToken` was cancelled.

    Unlike `trio.Cancelled` it is an ordinary `Exception`, which you may catch. The
    token stays cancelled, so the next check raises again.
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
    if not isinstance(error, TokenCancelled):
        return None
    token = getattr(error, "token", None)
    return token if isinstance(token, CancelToken) else None


def _record_of(error: BaseException) -> Cancellation | None:
    token = token_of(error)
    return None if token is None else token._state.get()


class Interrupted(BaseException):
    """Raised by a socket call in a worker abandoned with ``interrupt_sockets``.

    Like `KeyboardInterrupt` it is no `Exception`. So a client cleans up, and neither
    retries nor takes it for the end of the data. It counts as a cancellation, and is
    not logged as a failure. If you catch it, raise it again::

        def download(sock, path):
            try:
                path.write_bytes(sock.makefile("rb").read())
            except to_thread.Interrupted as exc:
                log.info("gave up on %s: %s", path, exc.reason)
                raise
    """

    __module__ = "trio_abandon.to_thread"

    def __init__(self, reason: object = None) -> None:
        super().__init__(reason)
        #: Why the call was abandoned, as the worker's ``current_token()`` has it.
        self.reason: object = reason


_CancellationError: TypeAlias = trio.Cancelled | TokenCancelled | Interrupted


def is_cancellation(exc: BaseException) -> bool:
    """Tell whether an error only means "you were asked to stop".

    That is `trio.Cancelled`, `TokenCancelled`, `~trio_abandon.to_thread.Interrupted`,
    a group of only these, and an error raised ``from`` one. A future that someone else
    cancelled is a failure. Use it to keep stops out of your error reports::

        try:
            await handle(request)
        except BaseException as exc:
            if not is_cancellation(exc):
                report(exc)
            raise
    """
    return _checked_find(exc) is not None


def cancel_reason(exc: BaseException) -> object:
    """Return why an error was raised, or ``None`` if it is not a cancellation.

    For `trio.Cancelled` that is its ``reason``, or else its ``source``, such as
    ``"deadline"``. A group gives the reason of its first member::

        try:
            await handle(request)
        except BaseException as exc:
            if (reason := cancel_reason(exc)) is not None:
                log.info("stopped: %s", reason)
            raise
    """
    found = _checked_find(exc)
    if found is None:
        return None
    if isinstance(found, trio.Cancelled):
        return found.reason or found.source
    reason = getattr(found, "reason", None)  # a subclass may have skipped ``__init__``
    return "unspecified" if reason is None else reason


def is_stop(exc: BaseException) -> bool:
    """Whether ``exc`` means "I stopped", if it comes from work that was told to.

    There a cancelled future counts too, though it does not say who cancelled it.
    """
    if isinstance(exc, BaseExceptionGroup):
        return all(map(is_stop, exc.exceptions))
    return isinstance(exc, CancelledError) or find_cancellation(exc) is not None


def _checked_find(exc: BaseException | None) -> _CancellationError | None:
    if exc is not None:  # as `Subtask.exception` gives when there is none
        check_type("exc", exc, BaseException)
    return find_cancellation(exc)


def find_cancellation(
    exc: BaseException | None, path: tuple[int, ...] = ()
) -> _CancellationError | None:
    """Find the cancellation that an error is, or was raised from."""
    seen = set(path)  # `__cause__` can form a loop
    while exc is not None and id(exc) not in seen:
        seen.add(id(exc))
        if isinstance(exc, _CancellationError):
            return exc
        if isinstance(exc, BaseExceptionGroup):
            found = [find_cancellation(each, tuple(seen)) for each in exc.exceptions]
            if any(each is None for each in found):
                return None
            return found[0]
        exc = exc.__cause__
    return None


################################################################
# From a token to a cancel scope
################################################################


class Bridge:
    """The context manager behind `move_on_cancel` and `fail_on_cancel`.

    A block can learn of the token in two ways: as `trio.Cancelled` at a checkpoint, or
    as a `TokenCancelled` that its own code raises. The exit treats both alike. With
    ``ancestors``, so is the `TokenCancelled` of a parent that cancelled the token.
    """

    __slots__ = (
        "_ancestors",
        "_fail",
        "_grace",
        "_listener",
        "_scope",
        "_timer",
        "_token",
    )

    def __init__(
        self, token: CancelToken, grace: float, fail: bool, ancestors: bool = False
    ) -> None:
        # Checking the default would add about 5% to the cost of a block.
        if type(grace) is not int or grace != 0:
            check_number("grace", grace)
        self._token = token
        self._grace = grace
        self._fail = fail
        self._ancestors = ancestors
        self._scope = trio.CancelScope()
        self._timer: trio.CancelScope | None = None

    @enable_ki_protection
    def __enter__(self) -> trio.CancelScope:
        try:
            self._scope.__enter__()
        except RuntimeError:
            require_trio("a token's cancel scope")
            raise
        state = self._token._state
        if self._grace and (record := state.get()) is not None:
            self._grace -= record.when.age()  # a late block gets what is left
        self._listener = TrioListener(state, self._token_cancelled)
        return self._scope

    def _token_cancelled(self) -> None:
        if self._grace <= 0:
            self._cancel()
            return
        # A deadline would cancel with no reason, so a task has to wait out the grace.
        # A plain `with` block cannot open a nursery for it, so it is a system task.
        self._timer = trio.CancelScope()
        deadline = trio.current_time() + self._grace
        try:
            spawn_system_task(self._cancel_at, deadline, self._timer, name="grace")
        except RuntimeError:  # the run is ending and starts no more tasks
            self._scope.deadline = min(self._scope.deadline, deadline)

    async def _cancel_at(self, deadline: float, timer: trio.CancelScope) -> None:
        with timer:
            timer.shield = True  # a system task's block has grace during shutdown too
            await trio.sleep_until(deadline)
            self._cancel()

    def _cancel(self) -> None:
        record = self._token._state.get()
        assert record is not None
        self._scope.cancel(record.text)

    @enable_ki_protection
    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        self._listener.close()
        if self._timer is not None:
            self._timer.cancel()
        if exc is None or not self._token.cancelled:
            # The token has no part in this ending, but the user may have cancelled the
            # scope or given it a deadline.
            absorbed = self._scope.__exit__(exc_type, exc, tb)
            if absorbed and self._fail and self._scope.deadline <= trio.current_time():
                raise trio.TooSlowError("the fail_on_cancel block passed its deadline")
            return absorbed

        # We take our `TokenCancelled` out of the error, and the scope its `Cancelled`.
        rest = self._token._without_own(exc, ancestors=self._ancestors)
        if rest is not exc:
            self._cancel()  # a thread's cancel may not have come through the loop yet
            exc_type = None if rest is None else type(rest)
        try:
            absorbed = self._scope.__exit__(exc_type, rest, tb)
        except BaseException as trimmed:  # a group, without its `Cancelled`
            return self._leave(exc, trimmed)
        if rest is not exc:
            self._scope.cancelled_caught = True
        return self._leave(exc, None if absorbed else rest)

    def _leave(self, exc: BaseException, rest: BaseException | None) -> bool:
        """End a block that raised ``exc``, of which ``rest`` is not the token's."""
        if rest is None:
            if not self._fail:
                return True
            if not isinstance(exc, (trio.Cancelled, BaseExceptionGroup)):
                return False  # it is a `TokenCancelled` already
            self._token.raise_if_cancelled()
        elif rest is not exc:
            raise_as_is(rest)
        return False


################################################################
# From Trio's cancellation to a token
################################################################


def open_token(*parents: CancelToken) -> AbstractAsyncContextManager[CancelToken, None]:
    """Give a block a token that follows Trio's cancellation, to hand to a thread.

    ::

        with trio.move_on_after(5):
            async with open_token() as token:
                await trio.to_thread.run_sync(crunch, token)

    The token is cancelled a scheduler tick after an enclosing cancel scope is, with
    Trio's ``reason or source``. At the latest it is cancelled when the block exits,
    with ``"block exited"``. A parent cancels the token, not the block.

    Errors leave the block ungrouped. Leaving it is a checkpoint; if Trio cancelled
    the token, its `TokenCancelled` goes on as `trio.Cancelled`. So do an error raised
    ``from`` it, and the `~concurrent.futures.CancelledError` of a cancelled future.
    """
    return _OpenToken(CancelToken(*parents), describe_origin(sys._getframe(1)))


class _OpenToken:
    def __init__(self, token: CancelToken, origin: str) -> None:
        self._token = token
        self._origin = origin

    @enable_ki_protection
    async def __aenter__(self) -> CancelToken:
        self._task = BackgroundTask("open_token", shield=False)
        await self._task.start(self._watch)
        return self._token

    async def _watch(self) -> None:
        try:
            await trio.sleep_forever()
        except trio.Cancelled as exc:
            self._token._cancel(cancel_reason(exc), self._origin)
            raise

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        try:
            # The watcher cancels the token on its way out: with the reason of an
            # enclosing scope if that came first, else with "block exited".
            await self._task.stop()
        finally:
            self._token._cancel("block exited", self._origin)
        if exc is None or (isinstance(exc, Exception) and is_stop(exc)):
            await checkpoint_if_cancelled()
