"""The errors that scopes raise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._util._errors import safe_repr


class ScopeFailed(ExceptionGroup[Exception]):
    """Every failure of a scope, earliest first, each with a note on where it was."""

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


class NoResult(RuntimeError):
    """A scope has no answer, or a subtask has no value."""

    __module__ = "trio_abandon"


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


def combine(
    error: BaseException | None, escaped: BaseException | None
) -> BaseException | None:
    """Put a scope's own error first in a group with a cancellation or an interrupt."""
    if error is None or escaped is None:
        return escaped if error is None else error
    rest = escaped.exceptions if isinstance(escaped, BaseExceptionGroup) else [escaped]
    return BaseExceptionGroup("Exceptions from a scope", [error, *rest])
