"""`Joiner`: the policy that says when a scope stops and what its answer is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Generic, TypeVar, cast

from .._util._checks import call_hook, check_count, check_hook, check_sync_fn, name_of
from ._errors import NoResult
from ._subtask import FAILED, SUCCEEDED, Subtask
from ._tolerance import Tolerate, check_tolerate, is_tolerated

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)


class Joiner(Generic[T, R_co]):
    """A scope's policy, over subtasks that return ``T``, with an answer of type ``R``.

    Use a factory below, or subclass it. A joiner serves one scope. Its hooks are
    sync and run on the Trio thread; an error in one stops the scope and leaves the
    block inside `ScopeFailed`.
    """

    _serves_a_scope = False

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

    @staticmethod
    def all_successful() -> Joiner[Any, list[Any]]:
        """Stop on the first failure. The answer is the values, in fork order."""
        return AllSuccessful()

    @staticmethod
    def await_all_successful() -> Joiner[Any, None]:
        """Stop on the first failure. It keeps nothing, so memory stays flat."""
        return _AwaitAllSuccessful()

    @staticmethod
    def any_successful(*, tolerate: Tolerate = Exception) -> Joiner[Any, Any]:
        """Stop on the first success, which is the answer.

        An error outside `tolerate`, a class or a tuple of them, fails the scope at
        once. `tolerate` covers `TokenCancelled` only when it names it.
        """
        return AnySuccessful(tolerate)

    @staticmethod
    def n_successful(
        n: int, *, tolerate: Tolerate = Exception
    ) -> Joiner[Any, list[Any]]:
        """Stop on the `n`-th success. The answer is those values, in finish order.

        `tolerate` is as in `any_successful`.
        """
        check_count("n", n)
        return _NSuccessful(tolerate, n)

    @staticmethod
    def await_all() -> Joiner[Any, list[Subtask[Any]]]:
        """Never stop. The answer is the subtasks in fork order, after a timeout too."""
        return _AwaitAll()

    @staticmethod
    def all_until(
        predicate: Callable[[Subtask[Any]], object],
    ) -> Joiner[Any, list[Subtask[Any]]]:
        """Like `await_all`, but stop when `predicate` is true of a finished subtask."""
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
    def __init__(self, tolerate: Tolerate, needed: int = 1) -> None:
        if tolerate is not Exception:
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
