"""How a scope reports its failures: as a `ScopeFailed`, in the log, or unwrapped.

Each error is kept until it has been raised or logged, so none is lost. Most of the care
here goes to telling the error that caused a failure from those that followed from it.

The usual case is a producer that fails inside ``async with send_channel:``. The channel
closes while the error is still on its way out, so the consumer's `trio.EndOfChannel`
can reach the scope first. The scope then cancels the producer. If that is still at an
``await`` of its cleanup, `trio.Cancelled` takes the place of the real error, which
survives only as its ``__context__``.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from traceback import walk_tb
from types import TracebackType
from typing import Any, NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from .._cancel._token import is_stop
from .._util._errors import log_error, raise_as_is, safe_repr
from ._subtask import Subtask


class ScopeFailed(ExceptionGroup[Exception]):
    """Every failure of a scope, earliest first, each with a note on where it was.

    It is an `ExceptionGroup`. Catch the whole with ``except ScopeFailed``, or its
    members with ``except* OSError``. `unwrap_failure` raises the cause in its place.
    A cancellation is never a member.
    """

    __module__ = "trio_abandon"

    # When its first failure happened, on Trio's clock.
    _began: float | None = None

    # A cancel scope or an `except*` on the way out splits the group; the parts must
    # still be a ScopeFailed.
    def derive(self, excs: Sequence[Any], /) -> Any:
        part = ScopeFailed(self.message, excs)
        part._began = self._began
        return part

    # Trio takes the `repr` of whatever leaves a task, and crashes if that raises.
    def __repr__(self) -> str:
        members = ", ".join(map(safe_repr, self.exceptions))
        return f"{type(self).__name__}({self.message!r}, [{members}])"


def combine(
    error: BaseException | None, escaped: BaseException | None
) -> BaseException | None:
    """Put a scope's own error first in a group with a cancellation or an interrupt."""
    if error is None:
        return escaped
    if escaped is None:
        return error
    rest = escaped.exceptions if isinstance(escaped, BaseExceptionGroup) else [escaped]
    return BaseExceptionGroup("Exceptions from a scope", [error, *rest])


################################################################
# Causes and consequences
################################################################


_OTHER_END_HAS_GONE = (
    trio.EndOfChannel,
    trio.BrokenResourceError,
    trio.ClosedResourceError,
)


def is_consequence(error: BaseException) -> bool:
    """Whether ``error`` only reports that another task has gone, or has stopped us.

    So does an error that began as such a report, and a group of nothing else.
    """
    seen = set()  # a chain can form a loop, and groups can nest very deep
    waiting = [error]
    while waiting:
        error = waiting.pop()
        if isinstance(error, BaseExceptionGroup):
            waiting += error.exceptions
        elif not _says_only_that_it_ended(error):
            earlier = error.__cause__
            if earlier is None:
                earlier = error.__context__
            if earlier is None or id(error) in seen:
                return False
            seen.add(id(error))
            waiting.append(earlier)
    return True


def _says_only_that_it_ended(error: BaseException) -> bool:
    if isinstance(error, _OTHER_END_HAS_GONE):
        # A stream wrapper marks those that stand for the error of what it wraps.
        return "_stands_for_cause" not in vars(error)
    return is_stop(error)


class Displaced(NamedTuple):
    """An error that a task was dealing with when a cancellation took its place."""

    error: Exception
    #: The task was closing something, so the error was on its way out. Otherwise it
    #: may have been caught for good, as it is during a retry's backoff.
    while_closing: bool


def find_displaced(exc: BaseException) -> Iterator[Displaced]:
    """Search what a cancelled task raised for errors that it would have raised."""
    seen = set()
    waiting = [exc]
    while waiting:
        exc = waiting.pop()
        if id(exc) in seen:
            continue
        seen.add(id(exc))
        if isinstance(exc, BaseExceptionGroup):
            waiting += reversed(exc.exceptions)
        elif isinstance(exc, trio.Cancelled) and exc.__context__ is not None:
            context = exc.__context__
            if not isinstance(context, Exception):
                waiting.append(context)  # each further cleanup was cancelled in turn
            elif not is_consequence(context):
                yield Displaced(context, _was_closing(exc, context))


def _was_closing(cancelled: trio.Cancelled, error: Exception) -> bool:
    """Whether the frame that ``error`` had reached was waiting for a close."""
    if error.__traceback__ is None:
        return False
    caller = None
    for frame, _ in walk_tb(cancelled.__traceback__):
        if caller is error.__traceback__.tb_frame:
            return frame.f_code.co_name in ("__aexit__", "aclose")
        caller = frame
    return False


################################################################
# The failures of one scope
################################################################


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
    """The errors of one scope, kept until each is raised or logged.

    Others may read the attributes, and leave changing them to the methods.
    """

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
            # Keep the first, unless a later one is surer to be a real failure.
            if self._displaced is not None:
                kept, _ = self._displaced
                if kept.while_closing or not found.while_closing:
                    continue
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
        """Log the failures that the block does not raise."""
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
    """Add the notes that the error lacks, unless its class has other uses for them.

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


################################################################
# Unwrapping
################################################################


def unwrap_failure() -> AbstractContextManager[None, None]:
    """Turn a `ScopeFailed` that leaves the ``with`` block into the error behind it.

    A plain ``except`` and a framework's error handlers then match it::

        try:
            with unwrap_failure():
                user, orders = await gather(load_user, load_orders)
        except PermissionError:
            return forbidden()

    This looks through nested scopes, and logs the other failures as warnings.

    It raises the earliest failure that is not a mere consequence. A
    `trio.EndOfChannel`, `trio.BrokenResourceError` or `trio.ClosedResourceError` only
    says that the other end has gone, so the error that made it go comes first.

    If a `trio.Cancelled` came in one group with the `ScopeFailed`, the failure is
    raised alone, and the next checkpoint raises the cancellation again. A group that
    holds anything else beside it, such as Ctrl-C, passes unchanged.
    """
    return _Unwrapper()


class _Unwrapper:
    # Not `contextlib.contextmanager`, which assigns to errors that may be frozen.

    def __enter__(self) -> None:
        pass

    @enable_ki_protection
    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        if exc is None or _scope_failed_in(exc) is None:
            return
        # By identity, since nested scopes may have failed with one shared error.
        failures = list({id(each): each for each in _failures(exc)}.values())
        cause = min(failures, key=is_consequence)  # the first, among equals
        for other in failures:
            if other is not cause:
                log_error(logging.WARNING, other, "unwrap_failure() left out a failure")
        try:
            raise_as_is(cause)
        finally:
            # This frame is in the traceback: leave no cycle.
            del cause, other, failures, exc


def _scope_failed_in(exc: BaseException) -> ScopeFailed | None:
    """Find the `ScopeFailed` that is all there is to an error, cancellations aside."""
    while not isinstance(exc, ScopeFailed):
        if not isinstance(exc, BaseExceptionGroup):
            return None
        members = [each for each in exc.exceptions if not _is_only_cancelled(each)]
        if len(members) != 1:
            return None
        exc = members[0]
    return exc


def _is_only_cancelled(exc: BaseException) -> bool:
    if isinstance(exc, BaseExceptionGroup):
        return all(map(_is_only_cancelled, exc.exceptions))
    return isinstance(exc, trio.Cancelled)


def _failures(exc: BaseException) -> Iterator[BaseException]:
    """List them in order. Scopes can nest deeper than Python can recurse."""
    stack = [exc]
    while stack:
        exc = stack.pop()
        group = _scope_failed_in(exc)
        if group is None:
            yield exc
        else:
            if isinstance(group.__cause__, Exception):
                stack.append(group.__cause__)  # what a cancellation displaced
            stack += reversed(group.exceptions)
