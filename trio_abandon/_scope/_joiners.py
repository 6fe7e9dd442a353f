"""`Joiner`: the policy that says when a scope stops and what its answer is.

A joiner knows nothing of scheduling. The scope shows it each subtask, and it says
whether to stop. A race has two more rules, which are here too: ``tolerate`` says which
errors it carries on after, and ``accept`` which values count as a success.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, cast

import trio

from .._cancel._token import TokenCancelled, find_cancellation
from .._util._checks import call_hook, check_count, check_hook, check_sync_fn, name_of
from .._util._errors import safe_repr
from ._subtask import FAILED, SUCCEEDED, NoResult, Subtask

if TYPE_CHECKING:
    # `typing` has defaults from Python 3.13. Type checkers bring this module with them.
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)
    R_co = typing_extensions.TypeVar("R_co", covariant=True, default=Any)
else:
    T = TypeVar("T")
    R_co = TypeVar("R_co", covariant=True)


################################################################
# What a race tolerates and accepts
################################################################


Tolerate: TypeAlias = type[Exception] | tuple[type[Exception], ...]


def as_tuple(tolerate: Tolerate) -> tuple[type[Exception], ...]:
    return tolerate if isinstance(tolerate, tuple) else (tolerate,)


def check_tolerate(tolerate: Tolerate) -> None:
    if tolerate is Exception:  # the default
        return
    for kind in as_tuple(tolerate):
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(
                "tolerate must be a subclass of Exception or a tuple of them,"
                f" not {tolerate!r}"
            )


def is_tolerated(error: Exception, tolerate: Tolerate) -> bool:
    """A group, such as a nested scope's, is tolerated when all its members are."""
    if isinstance(error, ExceptionGroup):
        if isinstance(error, tolerate):
            tolerate = (Exception, *as_tuple(tolerate))
        return all(is_tolerated(each, tolerate) for each in error.exceptions)
    if isinstance(stop := find_cancellation(error), TokenCancelled):
        # A user's stop must not start the next attempt, however it is dressed up.
        return any(
            issubclass(kind, TokenCancelled) and isinstance(stop, kind)
            for kind in as_tuple(tolerate)
        )
    if isinstance(error, tolerate):
        return True
    # A stream wrapper must raise `BrokenResourceError`, and marks those that only stand
    # for the error of what it wraps.
    return (
        type(error) is trio.BrokenResourceError
        and "_stands_for_cause" in vars(error)
        and isinstance(error.__cause__, Exception)
        and is_tolerated(error.__cause__, tolerate)
    )


Accept: TypeAlias = Callable[[Any], object]


class Rejected(Exception):
    """The failure of an attempt whose value ``accept`` refused."""

    __module__ = "trio_abandon"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        #: The refused value. ``discard``, if given, has already had it.
        self.value: Any = value

    def __str__(self) -> str:
        return f"accept refused {safe_repr(self.value)}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({safe_repr(self.value)})"


def check_accepted(accept: Accept, value: object) -> None:
    if not accept(value):
        raise Rejected(value)


################################################################
# The joiners
################################################################


class Joiner(Generic[T, R_co]):
    """A scope's policy, over subtasks that return ``T``, with an answer of type ``R``.

    Use a factory below. Name the subtasks' type to give the answer one::

        async with open_scope(Joiner[int].all_successful()) as scope:
            for shop in shops:
                scope.fork(get_price, shop)
        prices = scope.result()  # a list[int]

    For a policy of your own, subclass it. A joiner serves one scope. Its hooks are
    sync and run on the Trio thread; an error in one stops the scope and leaves the
    block inside `ScopeFailed`. A joiner never cancels anything itself: it returns true
    from a hook, and the scope cancels the subtasks that are left.
    """

    _serves_a_scope = False

    if not TYPE_CHECKING:

        def __class_getitem__(cls, types):
            if cls is Joiner and not isinstance(types, tuple):
                types = types, Any  # the default of `R_co`
            return super().__class_getitem__(types)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for hook in ("on_fork", "on_complete"):
            check_hook(f"Joiner.{hook}", getattr(cls, hook))
        # What these give is used, so it may be a generator.
        for hook in ("result", "partial_result", "unused"):
            check_sync_fn(f"Joiner.{hook}", getattr(cls, hook))

    def on_fork(self, subtask: Subtask[T]) -> bool:
        """See a subtask before it starts. True stops the scope, and it never runs."""
        return False

    def on_complete(self, subtask: Subtask[T]) -> bool:
        """See a subtask that succeeded or failed. True stops the scope.

        Neither this nor `on_fork` is called once the scope has stopped.
        """
        return False

    def result(self) -> R_co:
        """Give the answer, once every subtask has ended. The default is ``None``.

        Raise `NoResult` if there is none: the block then raises `ScopeFailed` if a
        subtask failed, and otherwise ends quietly.
        """
        return cast("R_co", None)

    def partial_result(self) -> R_co:
        """Give the answer after a timeout or `Scope.cancel`.

        The default raises `NoResult`, which a timeout turns into `trio.TooSlowError`.
        """
        raise NoResult("the scope stopped before it had an answer")

    def unused(self) -> Iterable[Subtask[T]]:
        """List the subtasks whose values the answer leaves out, for ``discard``."""
        return ()

    def _claim_for_scope(self) -> None:
        if self._serves_a_scope:
            raise RuntimeError("a Joiner serves one scope: make a new one for each")
        object.__setattr__(self, "_serves_a_scope", True)  # it may be a frozen class

    def _tolerates(self, error: Exception) -> bool:
        """Whether a failure that came too late to be seen is routine."""
        return False

    @classmethod
    def all_successful(cls) -> Joiner[T, list[T]]:
        """Stop on the first failure. The answer is the values, in fork order."""
        return AllSuccessful()

    @classmethod
    def await_all_successful(cls) -> Joiner[T, None]:
        """Stop on the first failure. It keeps nothing, so memory stays flat."""
        return _AwaitAllSuccessful()

    @classmethod
    def any_successful(cls, *, tolerate: Tolerate = Exception) -> Joiner[T, T]:
        """Stop on the first success, which is the answer.

        An error outside ``tolerate``, a class or a tuple of them, fails the scope at
        once. ``tolerate`` covers `TokenCancelled` only when it names it.
        """
        return AnySuccessful(tolerate)

    @classmethod
    def n_successful(
        cls, n: int, *, tolerate: Tolerate = Exception
    ) -> Joiner[T, list[T]]:
        """Stop on the n-th success. The answer is those values, in finish order.

        ``tolerate`` is as in `any_successful`.
        """
        check_count("n", n)
        return _NSuccessful(tolerate, n)

    @classmethod
    def await_all(cls) -> Joiner[T, list[Subtask[T]]]:
        """Never stop. The answer is the subtasks in fork order, after a timeout too."""
        return _AwaitAll()

    @classmethod
    def all_until(
        cls, predicate: Callable[[Subtask[T]], object]
    ) -> Joiner[T, list[Subtask[T]]]:
        """Like `await_all`, but stop once ``predicate`` is true of an ended subtask."""
        check_hook("predicate", predicate)
        return _AllUntil(predicate)


def check_verdict(hook: object, verdict: object) -> None:
    """Refuse the true result of a hook whose body never ran, as under a decorator."""
    if isinstance(verdict, (CoroutineType, GeneratorType, AsyncGeneratorType)):
        if isinstance(verdict, CoroutineType):
            verdict.close()  # or "never awaited" would follow this error
        raise TypeError(
            f"a Joiner's hook must be a plain sync function, but {name_of(hook)!r}"
            f" returned {type(verdict).__name__!r}"
        )


class _AwaitAllSuccessful(Joiner[Any, None]):
    _failed = False

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        self._failed = subtask._state is FAILED
        return self._failed

    def result(self) -> None:
        if self._failed:
            raise NoResult("a subtask failed")


class AllSuccessful(Joiner[Any, list[Any]]):
    def __init__(self) -> None:
        self._subtasks: list[Subtask[Any]] = []

    def on_fork(self, subtask: Subtask[Any]) -> bool:
        self._subtasks.append(subtask)
        return False

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        return subtask._state is FAILED

    def result(self) -> list[Any]:
        values = []
        for subtask in self._subtasks:
            if subtask._state is not SUCCEEDED:
                raise NoResult("not every subtask succeeded")
            values.append(subtask._payload)
        return values


class _Quorum(Joiner[Any, R_co]):
    """Stops once it has the successes that it needs, or on an error not tolerated."""

    def __init__(self, tolerate: Tolerate, needed: int = 1) -> None:
        check_tolerate(tolerate)
        self._needed = needed
        self._tolerate = tolerate
        self._forked = 0
        self._failed = False
        self._values: list[Any] = []

    def on_fork(self, subtask: Subtask[Any]) -> bool:
        self._forked += 1
        return False

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        if subtask._state is FAILED:
            self._failed = True
            return not self._tolerates(subtask._payload)
        self._values.append(subtask._payload)
        return len(self._values) == self._needed

    def _tolerates(self, error: Exception) -> bool:
        return is_tolerated(error, self._tolerate)

    def _winners(self) -> list[Any]:
        if len(self._values) == self._needed:
            return self._values
        if self._forked < self._needed and not self._failed:
            raise LookupError(
                f"the scope needs {self._needed} successful subtask(s), but"
                f" {self._forked} were forked"
            )
        raise NoResult("too few subtasks succeeded")


class _NSuccessful(_Quorum[list[Any]]):
    def result(self) -> list[Any]:
        return self._winners()


class AnySuccessful(_Quorum[Any]):
    def result(self) -> Any:
        return self._winners()[0]


class _AwaitAll(Joiner[Any, list[Subtask[Any]]]):
    def __init__(self) -> None:
        self._subtasks: list[Subtask[Any]] = []

    def on_fork(self, subtask: Subtask[Any]) -> bool:
        self._subtasks.append(subtask)
        return False

    def result(self) -> list[Subtask[Any]]:
        return self._subtasks

    partial_result = result

    def _tolerates(self, error: Exception) -> bool:
        return True


class _AllUntil(_AwaitAll):
    def __init__(self, predicate: Callable[[Subtask[Any]], object]) -> None:
        super().__init__()
        self._predicate = predicate

    def on_complete(self, subtask: Subtask[Any]) -> bool:
        return bool(call_hook("predicate", self._predicate, subtask))
