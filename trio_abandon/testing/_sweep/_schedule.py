"""Taking over the order in which Trio runs tasks, for which it has no public way.

Trio's private switch and its random generator serve the whole process. So both are
replaced with stand-ins that answer differently on one thread, and any other Trio run
goes on as it would have, without a number drawn from its generator.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio
from trio.lowlevel import Task


class _Switch:
    def __init__(self, thread: threading.Thread, elsewhere: object) -> None:
        self._thread = thread
        self._elsewhere = elsewhere

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread.ident or bool(self._elsewhere)


@contextmanager
def controlled_schedule(
    thread: threading.Thread, arrange: Callable[[list[Task]], None]
) -> Iterator[None]:
    """Let `arrange` sort each batch of runnable tasks in the Trio run on `thread`.

    A batch comes oldest task first, and Trio runs it from the end.
    """
    scheduler: Any = trio._core._run

    def shuffle(batch: list[Task]) -> None:
        if threading.get_ident() != thread.ident:
            random.Random.shuffle(scheduler._r, batch)
        elif len(batch) > 1:
            arrange(batch)

    before = scheduler._ALLOW_DETERMINISTIC_SCHEDULING
    switch = _Switch(thread, before)
    try:
        scheduler._r.shuffle = shuffle
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = switch
        yield
    finally:
        # pytest-trio turns it on for good when imported, which may be just now.
        if scheduler._ALLOW_DETERMINISTIC_SCHEDULING is switch:
            scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before
        vars(scheduler._r).pop("shuffle", None)
