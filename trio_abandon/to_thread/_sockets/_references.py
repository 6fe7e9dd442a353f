"""What a thread's variables lead to, found without running any code of the user's."""

from __future__ import annotations

import gc
import queue
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ._frames import stack

#: How many objects one search visits, nearest first.
SEARCH_LIMIT = 5000
#: More items than this, such as a query's rows, come last: they could crowd out a pool.
_BULK = 100

#: What a pool can be made of. Not a tuple: nothing can be taken out of one.
CONTAINERS = (list, dict, set, deque, queue.SimpleQueue)
_SIZED = (list, dict, set, deque, tuple, frozenset)
#: Through these, everything leads to everything.
_NOT_FOLLOWED = (type, types.ModuleType, types.FunctionType, types.FrameType)


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def users_frames(innermost: list[types.FrameType]) -> Iterator[types.FrameType]:
    for frame in innermost:
        for each in stack(frame):
            # These lead to every call of the limiter, and to every thread.
            if module_of(each).partition(".")[0] not in ("trio_abandon", "threading"):
                yield each


def variables(innermost: list[types.FrameType]) -> Iterator[object]:
    for frame in users_frames(innermost):
        yield from list(frame.f_locals.values())


def named_globals(innermost: list[types.FrameType]) -> Iterator[object]:
    for frame in users_frames(innermost):
        yield from map(frame.f_globals.get, frame.f_code.co_names)


def reach(roots: Iterable[object], *, containers: bool = False) -> dict[int, object]:
    found: dict[int, object] = {}
    todo, bulk = deque(roots), deque[object]()
    while (todo or bulk) and len(found) < SEARCH_LIMIT:
        value = (todo or bulk).popleft()
        kind = type(value)
        if id(value) in found or not is_followed(value):
            continue
        found[id(value)] = value
        if containers or not issubclass(kind, CONTAINERS):
            inside = referents(value)
            (bulk if len(inside) > _BULK else todo).extend(inside)
    return found


def is_followed(value: object) -> bool:
    return gc.is_tracked(value) and not issubclass(type(value), _NOT_FOLLOWED)


def referents(value: Any) -> list[object]:
    """An object's attributes, or a container's items."""
    if any(type(value) is kind for kind in _SIZED):
        return gc.get_referents(value) if len(value) < SEARCH_LIMIT else []
    attributes = attributes_of(value)
    if attributes.get("is_closed") is True:
        return []  # a finished httpx response still refers to its connection
    slots = [each for each in gc.get_referents(value) if each is not attributes]
    return [*slots, *attributes.values()]


def attributes_of(value: object) -> dict[str, object]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) is dict else {}
