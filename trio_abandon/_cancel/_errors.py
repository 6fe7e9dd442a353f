"""`TokenCancelled`, and telling a cancellation from a failure."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import trio

if TYPE_CHECKING:
    from ._token import CancelToken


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
        record = self.token._state.get()
        if record is None:
            return "cancelled"
        return f"cancelled with reason {record.text!r} by {record.origin}"


def is_cancellation(exc: BaseException) -> bool:
    """Tell whether `exc` only means "you were asked to stop".

    That is `trio.Cancelled`, `TokenCancelled`, a group of only these, and an error
    raised ``from`` one. A future that someone else cancelled is a failure.
    """
    return find_cancellation(exc) is not None


def cancel_reason(exc: BaseException) -> object:
    """Return why `exc` was raised, or ``None`` if it is not a cancellation.

    For `trio.Cancelled` that is its ``reason``, or else its ``source``, such as
    ``"deadline"``. A group gives the reason of its first member.
    """
    found = find_cancellation(exc)
    if isinstance(found, trio.Cancelled):
        return found.reason or found.source
    return None if found is None else found.reason


def find_cancellation(
    exc: BaseException | None, path: tuple[int, ...] = ()
) -> trio.Cancelled | TokenCancelled | None:
    seen = set(path)  # `__cause__` can form a loop
    while exc is not None and id(exc) not in seen:
        seen.add(id(exc))
        if isinstance(exc, (trio.Cancelled, TokenCancelled)):
            return exc
        if isinstance(exc, BaseExceptionGroup):
            found = [find_cancellation(each, tuple(seen)) for each in exc.exceptions]
            return None if None in found else found[0]
        exc = exc.__cause__
    return None


def without_token(
    exc: BaseException, token: CancelToken, *, ancestors: bool = False
) -> BaseException | None:
    """Return what is left of `exc` without the `TokenCancelled` that `token` caused.

    That includes those of the descendants that it cancelled and, with `ancestors`,
    of every token that the same `cancel` call reached. With nothing to take out, the
    result is `exc` itself.
    """
    own = token._state.get()
    while ancestors and own is not None and own.inherited_from is not None:
        own = own.inherited_from

    def caused(each: BaseException) -> bool:
        record = each.token._state.get() if isinstance(each, TokenCancelled) else None
        while record is not None and record is not own:
            record = record.inherited_from
        return record is not None

    if isinstance(exc, BaseExceptionGroup):
        matched, rest = exc.split(caused)
        return exc if matched is None else rest
    return None if caused(exc) else exc


def raise_as_is(exc: BaseException) -> NoReturn:
    """Raise from an ``__exit__`` without chaining to the error that `exc` replaces."""
    context = exc.__context__
    try:
        raise exc
    finally:
        object.__setattr__(exc, "__context__", context)  # it may be a frozen class
        del exc, context  # this frame is in the traceback: leave no cycle
