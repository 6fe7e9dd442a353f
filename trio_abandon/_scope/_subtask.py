"""`Subtask`: the handle on one forked call, and names that a scope's parts share."""

from __future__ import annotations

import enum
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeAlias, TypeVar, cast

import trio
from outcome import Error, Value

T_co = TypeVar("T_co", covariant=True)


Coro: TypeAlias = Coroutine[Any, Any, Any]
Limiter: TypeAlias = AbstractAsyncContextManager[object, Any]

#: No value, where `None` would be one. A subtask that returns it ends ``CANCELLED``.
NOTHING: Any = object()


class NoResult(RuntimeError):
    """A scope has no answer, or a subtask has no value."""

    __module__ = "trio_abandon"


class SubtaskState(enum.Enum):
    """Where a subtask stands. It leaves ``RUNNING`` once."""

    #: Forked and not finished; it may still be waiting for the scope's limiter.
    RUNNING = enum.auto()
    #: It returned a value.
    SUCCEEDED = enum.auto()
    #: It raised an `Exception`.
    FAILED = enum.auto()
    #: It was cut short, never ran, or was too late and its value went to ``discard``.
    CANCELLED = enum.auto()


# Looking a member up on its enum is slow enough to show in the fan-out benchmarks.
RUNNING = SubtaskState.RUNNING
SUCCEEDED = SubtaskState.SUCCEEDED
FAILED = SubtaskState.FAILED
CANCELLED = SubtaskState.CANCELLED

_DISCARDED: Any = object()


class Subtask(Generic[T_co]):
    """The handle that `Scope.fork` returns.

    Read it after the block, or await `wait_done` inside it::

        async with open_scope() as scope:
            user = scope.fork(load_user, user_id)
            orders = scope.fork(load_orders, user_id)
        return render(user.result(), orders.result())

    A handle cannot cancel its subtask. For that, give ``fork`` a ``token``.
    """

    # A record: its scope writes the fields, and the built-in joiners read them.
    __slots__ = ("__weakref__", "_done", "_name", "_payload", "_state")

    def __init__(self, name: str) -> None:
        self._name = name
        self._state = RUNNING
        self._payload: Any = None  # the value or the error
        self._done: trio.Event | None = None  # made only if someone waits

    def __repr__(self) -> str:
        return f"<Subtask {self._name!r}, {self._state.name}>"

    @property
    def name(self) -> str:
        """The name given to ``fork``, or else the function's."""
        return self._name

    @property
    def state(self) -> SubtaskState:
        """Where the subtask stands."""
        return self._state

    @property
    def outcome(self) -> Value[T_co] | Error | None:
        """A fresh `outcome.Value` or `outcome.Error`; ``None`` if there is neither."""
        if self._state is FAILED:
            return Error(self._payload)
        if self._state is SUCCEEDED and self._payload is not _DISCARDED:
            return Value(self._payload)
        return None

    def result(self) -> T_co:
        """Return the value, or raise the error.

        Raises `NoResult` if the subtask is running, was cancelled or was discarded.
        """
        if self._payload is _DISCARDED:
            raise NoResult(f"the value of subtask {self._name!r} was discarded")
        if self._state is SUCCEEDED:
            return cast("T_co", self._payload)
        if self._state is FAILED:
            raise self._payload
        problem = "is still running" if self._state is RUNNING else "was cancelled"
        raise NoResult(f"subtask {self._name!r} {problem}")

    def exception(self) -> Exception | None:
        """Return the error if the subtask failed, else ``None``.

        A cancelled subtask has no error either. To know that there is a value, check
        that `state` is ``SUCCEEDED``.
        """
        return self._payload if self._state is FAILED else None

    @trio.lowlevel.enable_ki_protection
    async def wait_done(self) -> None:
        """Wait until the subtask has ended, in any way.

        This is a checkpoint. Cancelling the wait leaves the subtask running.
        """
        if self._state is not RUNNING:
            await trio.lowlevel.checkpoint()
            return
        if self._done is None:
            self._done = trio.Event()
        await self._done.wait()

    def _take_for_discard(self) -> Any:
        """Give up the value, so that `result` cannot hand out one that is closed."""
        value, self._payload = self._payload, _DISCARDED
        return value
