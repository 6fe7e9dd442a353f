"""Telling when a file may be reached by another way than its main method.

We like to call ``read1`` for ``read``, or to use the layer under a file. A subclass
inherits such ways and a ``__getattr__`` wrapper forwards them, often unawares, and
taking one would then skip the decoding, counting or copying that it exists for.
"""

from __future__ import annotations

import math
from types import BuiltinMethodType
from typing import Any

from ..._util._errors import safe_getattr


def owner_of(method: object) -> Any:
    """The object that a method is bound to, which for a wrapper is the inner file."""
    return safe_getattr(method, "__self__")


def built_in_owner(file: object, name: str, kind: type) -> Any:
    """If `file`'s method `name` is `kind`'s own, the instance of `kind` it acts on."""
    if type(file) is kind and name not in file.__dict__:  # a plain file, at each write
        return file
    method = safe_getattr(file, name)
    if not issubclass(type(method), BuiltinMethodType):
        return None
    owner = method.__self__
    if not issubclass(type(owner), kind):
        return None
    return owner if method == getattr(kind, name).__get__(owner, kind) else None


def bypasses(file: object, shortcut: str, main: str) -> bool:
    """Whether `file` has changed its method `main`, and left `shortcut` as it was."""
    main_depth, shortcut_depth = _depth(file, main), _depth(file, shortcut)
    if main_depth != math.inf or shortcut_depth != math.inf:
        return main_depth < shortcut_depth
    # Both are forwarded, so the file that they come from decides.
    inner = owner_of(safe_getattr(file, main))
    return inner is None or inner is file or bypasses(inner, shortcut, main)


def _depth(file: object, name: str) -> float:
    """How far Python looks for `name`: the instance, each class, ``__getattr__``."""
    try:
        if name in object.__getattribute__(file, "__dict__"):
            return 0
    except AttributeError:  # it has slots
        pass
    classes = enumerate(type(file).__mro__, 1)
    return next((depth for depth, each in classes if name in vars(each)), math.inf)
