"""Handling errors and values that are not ours, whose methods may do anything."""

from __future__ import annotations

from typing import Any, NoReturn


def raise_as_is(exc: BaseException) -> NoReturn:
    """Raise from an ``__exit__`` without chaining to the error that `exc` replaces."""
    context = exc.__context__
    try:
        raise exc
    finally:
        object.__setattr__(exc, "__context__", context)  # it may be a frozen class
        del exc, context  # this frame is in the traceback: leave no cycle


def safe_repr(value: object) -> str:
    """The `repr`, or the default one if that raises."""
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def safe_getattr(thing: object, name: str) -> Any:
    """Get an attribute, or None. A ``__getattr__`` may say "no" with any error."""
    try:
        return getattr(thing, name, None)
    except Exception:
        return None
