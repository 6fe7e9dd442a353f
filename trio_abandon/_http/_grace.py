"""How long a step that must not be cut may hold a cancellation off.

A step that waits for the network gets seconds. One that does not gets scheduler ticks,
because a busy loop can make a few of those last any number of seconds.
"""

from __future__ import annotations

from collections.abc import Callable

from trio.lowlevel import checkpoint

#: The most seconds for a step that waits for the network.
GRACE = 1.0

#: Far more ticks than a step of httpcore's takes, if it does not wait for the network.
TICKS = 20

#: The same for setting an HTTP/2 connection up: a tick for each of its 100 streams.
SET_UP_TICKS = 200


async def spin(busy: Callable[[], bool], ticks: int = TICKS) -> None:
    """Let other tasks run until not `busy`, for at most `ticks`."""
    for _ in range(ticks):
        if not busy():
            return
        await checkpoint()
