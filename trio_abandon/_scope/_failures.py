"""`Failures`: the errors of one scope, kept until each is raised or logged."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import trio

from .._util._log import log_error
from ._causes import Displaced, find_displaced, is_consequence
from ._errors import ScopeFailed
from ._subtask import Subtask


class _Failure(NamedTuple):
    error: Exception
    began: float
    where: str
    in_subtask: bool
    #: It came after the scope had stopped, so the joiner never saw it.
    late: bool = False
    #: The joiner carried on after it, or would have.
    routine: bool = False


class Failures:
    """Others may read the attributes, and leave changing them to the methods."""

    __slots__ = ("_displaced", "_kept", "bad_argument", "fatal", "found")

    def __init__(self) -> None:
        #: Whether anything has ever been added.
        self.found: bool = False
        #: The block raises `ScopeFailed`, whatever the joiner would say.
        self.fatal: bool = False
        #: A shortcut's bad argument, which the block raises ungrouped.
        self.bad_argument: Exception | None = None
        # In the order that they happened. A subtask's is kept under the subtask.
        self._kept: dict[object, _Failure] = {}
        self._displaced: tuple[Displaced, str] | None = None

    def add(
        self, subtask: Subtask[Any], error: Exception, *, late: bool, routine: bool
    ) -> None:
        where = f"subtask {subtask.name!r}"
        self._kept[subtask] = _Failure(error, _began(error), where, True, late, routine)
        self.found = True

    def add_fatal(self, error: Exception, where: str) -> None:
        """Keep an error of the body or a hook, on which no joiner gets a say."""
        self._kept[object()] = _Failure(error, _began(error), where, in_subtask=False)
        self.found = self.fatal = True

    def add_displaced(
        self, exc: BaseException, where: str, ignore: BaseException | None = None
    ) -> None:
        """Look in what a cancelled task raised for the cause of the scope's failure."""
        for found in find_displaced(exc):
            if found.error is ignore:
                continue
            if self._displaced is None or (
                found.while_closing and not self._displaced[0].while_closing
            ):
                self._displaced = found, where

    def make_fatal(self) -> None:
        self.fatal = True

    def add_bad_argument(self, error: Exception) -> None:
        # Kept with the rest too, in case a fatal error comes to outrank it.
        self._kept["argument"] = _Failure(
            error, _began(error), "a call", in_subtask=False, late=True
        )
        self.bad_argument = error
        self.found = True

    def forget(self, subtask: Subtask[Any]) -> None:
        self._kept.pop(subtask, None)

    def any_in_time(self) -> bool:
        """Whether any came before the scope stopped."""
        return not all(each.late for each in self._kept.values())

    def take_bad_argument(self) -> Exception | None:
        del self._kept["argument"]
        error, self.bad_argument = self.bad_argument, None
        return error

    def take_group(self, label: str, *, with_late: bool) -> ScopeFailed:
        """Move failures to a group, each error once, with notes on where it was."""
        keys = [key for key, each in self._kept.items() if with_late or not each.late]
        taken = sorted(map(self._kept.pop, keys), key=lambda each: each.began)
        errors = []
        for first, *repeats in _by_error(taken):
            # A body or a hook that repeats an error has only called `result()` on the
            # subtask that failed with it.
            places = [first, *(each for each in repeats if each.in_subtask)]
            _add_notes(first.error, [f"raised in {each.where}" for each in places])
            errors.append(first.error)
        group = ScopeFailed(f"{label} failed", errors)
        group._began = taken[0].began
        if with_late:
            self._report_displaced(group, label)
        return group

    def _report_displaced(self, group: ScopeFailed, label: str) -> None:
        """Log an error that our cancellation displaced, if it may be the real cause.

        It does not become a member of the group. The task may have been about to
        recover from it, and an ``except*`` that handles the members must still do so.
        """
        if self._displaced is None:
            return
        (error, while_closing), where = self._displaced
        if any(error is each for each in group.exceptions):
            return
        is_cause = is_consequence(group)
        # An error that may have been caught counts only for want of any explanation.
        # A broken socket brings its own.
        is_explained = not is_cause or any(
            isinstance(each.__cause__, OSError) for each in group.exceptions
        )
        if is_explained and not while_closing:
            return
        message = "%s of %s was cancelled while it dealt with an error"
        log_error(logging.WARNING, error, message, where, label)
        if is_cause:
            group.__cause__ = error

    def log_rest(self, label: str) -> None:
        # Each raise of a shared error lengthens its one traceback, so printing that
        # for every subtask would take quadratic time.
        for same in _by_error(self._kept.values()):
            first = same[0]
            log_error(
                logging.INFO if all(each.routine for each in same) else logging.WARNING,
                first.error,
                "%s of %s failed%s%s",
                first.where,
                label,
                " after the scope had stopped" if first.late else "",
                f", and {len(same) - 1} more with the same error" if same[1:] else "",
            )
        self._kept.clear()
        self._displaced = None


def _began(error: Exception) -> float:
    """A nested scope began to fail with its first failure, well before it ended."""
    if type(error) is ScopeFailed and error._began is not None:
        return error._began
    return trio.current_time()


def _by_error(failures: Iterable[_Failure]) -> Iterable[list[_Failure]]:
    """Put together the failures that share one error object."""
    groups: dict[int, list[_Failure]] = {}
    for failure in failures:
        groups.setdefault(id(failure.error), []).append(failure)
    return groups.values()


def _add_notes(error: Exception, notes: list[str]) -> None:
    """Add the notes that `error` lacks, unless its class has other uses for them.

    `add_note` would go through the error's ``__getattr__``, which may answer anything,
    and its ``__setattr__``, which a frozen dataclass makes raise.
    """
    try:
        try:
            old = object.__getattribute__(error, "__notes__")
        except AttributeError:
            old = []
        if isinstance(old, (list, tuple)):
            known = {note for note in old if type(note) is str}
            new = [note for note in dict.fromkeys(notes) if note not in known]
            object.__setattr__(error, "__notes__", [*old, *new])
    except Exception:
        pass  # ``__notes__`` is a property that raises or is read-only
