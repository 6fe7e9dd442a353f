"""`unwrap_failure`: raising the cause of a scope's failure in place of its group."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import TracebackType

import trio
from trio.lowlevel import enable_ki_protection

from .._util._errors import raise_as_is
from .._util._log import log_error
from ._causes import is_consequence
from ._errors import ScopeFailed


def unwrap_failure() -> AbstractContextManager[None, None]:
    """Turn a `ScopeFailed` that leaves the ``with`` block into the error behind it.

    A plain ``except`` and a framework's error handlers then match it. This looks
    through nested scopes, and logs the other failures as warnings.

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
    """Find the `ScopeFailed` that is all there is to `exc`, cancellations aside."""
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
