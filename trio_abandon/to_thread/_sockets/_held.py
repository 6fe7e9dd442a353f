"""Which of the sockets that a call opened are still in its hands alone.

A worker can depend on a socket without blocking on it: it polls and sleeps, reads more
slowly than the server writes, or waits for a thread of its own that does the reading.
But a socket that it opened may also have gone into a pool, and on to another thread.
Nothing announces that, so we look at what refers to the socket.
"""

from __future__ import annotations

import gc
import queue
import socket
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ._frames import is_readable, stack

#: How many objects one search visits, nearest first.
SEARCH_LIMIT = 5000

#: What a pool can be made of. Not a tuple: nothing can be taken out of one.
_CONTAINERS = (list, dict, set, deque, queue.SimpleQueue)
_SIZED = (list, dict, set, deque, tuple, frozenset)
#: Through these, everything leads to everything.
_NOT_FOLLOWED = (type, types.ModuleType, types.FunctionType, types.FrameType)


def held_alone(
    sockets: list[socket.socket],
    ours: list[types.FrameType],
    others: list[types.FrameType],
) -> list[socket.socket]:
    """Those of `sockets` that the stacks `ours` hold, and no pool or other stack does.

    A stack holds what its variables lead to through attributes. What is in a list, a
    queue or a global counts as pooled. httpx also lists the connections that are in
    use, so one that an open response has yet to read from is an exception.
    """
    held = _reach(_variables(ours))
    sockets = [sock for sock in sockets if id(sock) in held]
    if not sockets:
        return []
    around = _reach([*_variables(ours), *_globals(ours)], containers=True)
    shared = [each for each in around.values() if issubclass(type(each), _CONTAINERS)]
    items = [*_globals(ours), *(item for each in shared for item in _referents(each))]
    # Those that we also hold get a search of their own, which a big pool cannot crowd.
    pooled = _reach(items) | _reach(item for item in items if id(item) in held)
    reading = _reach(
        x for x in held.values() if _attributes(x).get("is_closed") is False
    )
    sockets = [
        sock
        for sock in sockets
        if id(sock) not in pooled or (id(sock) in reading and is_readable(sock))
    ]
    for frame in others:
        if sockets:
            theirs = _reach(_variables([frame]))
            sockets = [sock for sock in sockets if id(sock) not in theirs]
    return sockets


def threads_held(frame: types.FrameType) -> list[threading.Thread]:
    """The threads that this stack leads to, such as an executor's or a client's."""
    found: list[Any] = list(_reach(_variables([frame]), containers=True).values())
    return [each for each in found if issubclass(type(each), threading.Thread)]


def _frames(innermost: list[types.FrameType]) -> Iterator[types.FrameType]:
    for frame in innermost:
        for each in stack(frame):
            # These lead to every call of the limiter, and to every thread.
            module = str(each.f_globals.get("__name__"))
            if module.partition(".")[0] not in ("trio_abandon", "threading"):
                yield each


def _variables(innermost: list[types.FrameType]) -> Iterator[object]:
    for frame in _frames(innermost):
        yield from list(frame.f_locals.values())


def _globals(innermost: list[types.FrameType]) -> Iterator[object]:
    for frame in _frames(innermost):
        yield from map(frame.f_globals.get, frame.f_code.co_names)


def _reach(roots: Iterable[object], *, containers: bool = False) -> dict[int, object]:
    found: dict[int, object] = {}
    todo = deque(roots)
    while todo and len(found) < SEARCH_LIMIT:
        value = todo.popleft()
        kind = type(value)
        if id(value) in found or not gc.is_tracked(value):
            continue
        if issubclass(kind, _NOT_FOLLOWED):
            continue
        found[id(value)] = value
        if containers or not issubclass(kind, _CONTAINERS):
            todo.extend(_referents(value))
    return found


def _referents(value: Any) -> list[object]:
    """An object's attributes, or a container's items."""
    if any(type(value) is kind for kind in _SIZED):
        return gc.get_referents(value) if len(value) < SEARCH_LIMIT else []
    attributes = _attributes(value)
    if attributes.get("is_closed") is True:
        return []  # a finished httpx response still refers to its connection
    slots = [each for each in gc.get_referents(value) if each is not attributes]
    return [*slots, *attributes.values()]


def _attributes(value: object) -> dict[str, object]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) is dict else {}
