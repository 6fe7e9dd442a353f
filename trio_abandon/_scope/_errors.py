"""The errors that scopes raise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class ScopeFailed(ExceptionGroup[Exception]):
    """Every failure of a scope, earliest first, each with a note on where it was."""

    __module__ = "trio_abandon"

    # A cancel scope or an `except*` on the way out splits the group; the parts must
    # still be a ScopeFailed.
    def derive(self, excs: Sequence[Any], /) -> Any:
        return ScopeFailed(self.message, excs)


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
        return f"accept refused {self.value!r}"
