"""Telling a cancellation from a failure."""

from __future__ import annotations

from concurrent.futures import CancelledError
from typing import TypeAlias

import trio

from .._util._checks import check_type
from .._util._errors import safe_getattr
from ._token import TokenCancelled


class Interrupted(BaseException):
    """Raised by a socket call in a worker abandoned with ``interrupt_sockets``.

    Like `KeyboardInterrupt` it is no `Exception`. So a client cleans up, and neither
    retries nor takes it for the end of the data. If you catch it, raise it again.
    """

    __module__ = "trio_abandon.to_thread"

    def __init__(self, reason: object = None) -> None:
        super().__init__(reason)
        #: Why the call was abandoned, as the worker's ``current_token()`` has it.
        self.reason: object = reason


_Cancellation: TypeAlias = trio.Cancelled | TokenCancelled | Interrupted


def is_cancellation(exc: BaseException) -> bool:
    """Tell whether `exc` only means "you were asked to stop".

    That is `trio.Cancelled`, `TokenCancelled`, `to_thread.Interrupted`, a group of only
    these, and an error raised ``from`` one. A future that someone else cancelled is a
    failure.
    """
    return _checked_find(exc) is not None


def cancel_reason(exc: BaseException) -> object:
    """Return why `exc` was raised, or ``None`` if it is not a cancellation.

    For `trio.Cancelled` that is its ``reason``, or else its ``source``, such as
    ``"deadline"``. A group gives the reason of its first member.
    """
    found = _checked_find(exc)
    if isinstance(found, trio.Cancelled):
        return found.reason or found.source
    if found is None:
        return None
    reason = safe_getattr(found, "reason")  # a subclass may have skipped ``__init__``
    return "unspecified" if reason is None else reason


def is_stop(exc: BaseException) -> bool:
    """Whether ``exc`` means "I stopped", if it comes from work that was told to.

    There a cancelled future counts too, though it does not say who cancelled it.
    """
    if isinstance(exc, BaseExceptionGroup):
        return all(map(is_stop, exc.exceptions))
    return isinstance(exc, CancelledError) or find_cancellation(exc) is not None


def _checked_find(exc: BaseException | None) -> _Cancellation | None:
    if exc is not None:  # as `Subtask.exception` gives when there is none
        check_type("exc", exc, BaseException)
    return find_cancellation(exc)


def find_cancellation(
    exc: BaseException | None, path: tuple[int, ...] = ()
) -> _Cancellation | None:
    seen = set(path)  # `__cause__` can form a loop
    while exc is not None and id(exc) not in seen:
        seen.add(id(exc))
        if isinstance(exc, _Cancellation):
            return exc
        if isinstance(exc, BaseExceptionGroup):
            found = [find_cancellation(each, tuple(seen)) for each in exc.exceptions]
            return None if any(each is None for each in found) else found[0]
        exc = exc.__cause__
    return None
