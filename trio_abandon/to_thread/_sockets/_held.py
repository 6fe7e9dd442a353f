"""Which of the sockets that a call opened are still in its hands alone.

A worker can depend on a socket without blocking on it: it polls and sleeps, reads more
slowly than the server writes, or waits for a thread of its own that does the reading.
But a socket that it opened may also have gone into a pool, and on to another thread.
Nothing announces that, so we look at what refers to the socket.
"""

from __future__ import annotations

import socket
import types

from ._frames import is_readable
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

    A stack holds what its variables lead to through attributes. What is in a list, a
    queue or a global counts as pooled. httpx also lists the connections that are in
    use, so one that an open response has yet to read from is an exception.
    """
    held = reach(variables(ours))
    sockets = [sock for sock in sockets if id(sock) in held]
    if not sockets:
        return []
    around = reach([*variables(ours), *named_globals(ours)], containers=True)
    shared = [each for each in around.values() if issubclass(type(each), CONTAINERS)]
    items = [
        *named_globals(ours),
        *(item for each in shared for item in referents(each)),
    ]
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
