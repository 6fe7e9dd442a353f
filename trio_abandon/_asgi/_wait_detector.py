"""Finding out that a coroutine is about to wait, without a second task."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator
from contextlib import closing
from operator import attrgetter
from typing import Any

from trio.lowlevel import cancel_shielded_checkpoint

# What a task hands to Trio at a checkpoint where it does not block. Should that ever
# stop being one object, each checkpoint counts as a wait: slower, but still right.
with closing(cancel_shielded_checkpoint()) as _sample:
    _CHECKPOINT = _sample.send(None)

# Sending a short response takes about ten. A loop that never blocks gets no more.
_FREE_CHECKPOINTS = 32


class WaitDetector(Generator[Any, Any, None]):
    """Awaits `coro`, and calls `on_wait` each time that it is about to block.

    Await it under Ctrl-C protection: an interrupt in `send` would drop `coro` halfway.
    """

    __slots__ = ("_checkpoints", "_coro", "_on_wait")

    def __init__(
        self, coro: Coroutine[Any, Any, None], on_wait: Callable[[], None]
    ) -> None:
        self._coro = coro
        self._on_wait = on_wait
        self._checkpoints = 0

    def __await__(self) -> WaitDetector:
        return self

    def send(self, value: Any) -> Any:
        trap = self._coro.send(value)
        self._checkpoints += 1
        if trap is not _CHECKPOINT or self._checkpoints > _FREE_CHECKPOINTS:
            self._on_wait()
        return trap

    def throw(self, *error: Any) -> Any:
        return self._coro.throw(*error)

    # Trio walks a task's stack by these two, for `dump` and for debuggers.
    cr_frame = property(attrgetter("_coro.cr_frame"))
    cr_await = property(attrgetter("_coro.cr_await"))
