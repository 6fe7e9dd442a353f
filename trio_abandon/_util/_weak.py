"""A table that does not keep its values alive."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakTable(Generic[T]):
    """Unlike a `weakref.WeakValueDictionary`, safe to read while it changes."""

    def __init__(self) -> None:
        self._refs: dict[int, weakref.ref[T]] = {}

    def add(self, key: int, value: T) -> None:
        """No other value may get `key` while this one lives."""
        # The callback is written in C. It runs wherever `value` is collected, and
        # CPython would drop a Ctrl-C that landed in a Python function there.
        self._refs[key] = weakref.ref(value, partial(self._refs.pop, key))

    def values(self) -> list[T]:
        found = [ref() for ref in self._refs.copy().values()]
        return [value for value in found if value is not None]
