"""Which of the sockets that a call opened are still in its hands alone.

A worker can depend on a socket without blocking on it: it polls and sleeps, reads more
slowly than the server writes, or waits for a thread of its own that does the reading.
But a socket that it opened may also have gone into a pool, and on to another thread.
Nothing announces that, so we look at what refers to the socket.
"""

from __future__ import annotations

import itertools
import socket
import types
from collections.abc import Iterable, Iterator

from ._frames import is_readable
from ._made import made_by
from ._next_use import still_needed
from ._references import (
    CONTAINERS,
    attributes_of,
    named_globals,
    reach,
    referents,
    variables,
)


def held_alone(
    sockets: list[socket.socket],
    ours: list[types.FrameType],
    others: list[types.FrameType],
) -> list[socket.socket]:
    """Those of `sockets` that the stacks `ours` hold, and no pool or other stack does.

    A stack holds what its variables lead to through attributes. What is in a global,
    or in a list or queue that the call did not make, counts as pooled. httpx also lists
    the connections that are in use, so one that an open response has yet to read from
    is an exception.

    A pool may be out of our sight, such as in another module, while a variable still
    has the connection that went back to it. No code reads that variable again, and
    nothing comes in on that connection.
    """
    made = _own_containers(ours, others)
    held = reach([*variables(ours), *_items(made.values())])
    needed = reach(still_needed(ours), containers=True)
    sockets = [
        sock
        for sock in sockets
        if id(sock) in held and (id(sock) in needed or is_readable(sock))
    ]
    if not sockets:
        return []
    items = _shared_items(ours, made)
    # Those that we also hold get a search of their own, which a big pool cannot crowd.
    pooled = reach(items) | reach(item for item in items if id(item) in held)
    reading = reach(
        x for x in held.values() if attributes_of(x).get("is_closed") is False
    )
    sockets = [
        sock
        for sock in sockets
        if id(sock) not in pooled or (id(sock) in reading and is_readable(sock))
    ]
    for frame in others:
        if sockets:
            theirs = reach(variables([frame]))
            sockets = [sock for sock in sockets if id(sock) not in theirs]
    return sockets


def _own_containers(
    ours: list[types.FrameType], others: list[types.FrameType]
) -> dict[int, object]:
    """Those that `ours` made, and have not put where another thread can find them."""
    if not (made := made_by(ours)):
        return {}
    published = reach([*_shared_items(ours, made), *variables(others)])
    own = [each for key, each in made.items() if key not in published]
    return _containers(reach(own))  # a queue has one inside


def _shared_items(ours: list[types.FrameType], own: dict[int, object]) -> list[object]:
    """The globals that `ours` name, and what is in any container but `own`."""
    around = reach([*variables(ours), *named_globals(ours)], containers=True)
    shared = [each for key, each in _containers(around).items() if key not in own]
    return [*named_globals(ours), *_items(shared)]


def _containers(objects: dict[int, object]) -> dict[int, object]:
    return {key: x for key, x in objects.items() if issubclass(type(x), CONTAINERS)}


def _items(containers: Iterable[object]) -> Iterator[object]:
    return itertools.chain.from_iterable(map(referents, containers))
