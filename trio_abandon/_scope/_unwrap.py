"""`unwrap_failure`: raising a scope's earliest failure in place of its group."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import TracebackType

import trio
from trio.lowlevel import enable_ki_protection

from .._util._errors import raise_as_is
from .._util._log import log_error
from ._errors import ScopeFailed


def unwrap_failure() -> AbstractContextManager[None, None]:
    """Turn a `ScopeFailed` that leaves the ``with`` block into its earliest failure.

    A plain ``except`` and a framework's error handlers then match it. This looks
    through nested scopes, and logs the other failures as warnings. A nested scope
    counts as failing when it ends, which may be well after its first failure.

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
        earliest, *others = {id(each): each for each in _failures(exc)}.values()
        for other in others:
            log_error(logging.WARNING, other, "unwrap_failure() left out a failure")
        try:
            raise_as_is(earliest)
        finally:
            del earliest, exc  # this frame is in the traceback: leave no cycle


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
            stack += reversed(group.exceptions)
