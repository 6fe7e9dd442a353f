"""Seeding the order in which Trio runs tasks: the package's one use of Trio's privates.

The switch and its random generator serve the whole process. So both are replaced with
stand-ins that answer differently on one thread, and any other Trio run goes on as it
would have, without a number drawn from its generator.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio
from trio.lowlevel import Task

# Runs take turns. That also tells whose worker threads are whose.
_turn = threading.Lock()


class _Switch:
    def __init__(self, thread: threading.Thread, elsewhere: object) -> None:
        self._thread = thread
        self._elsewhere = elsewhere

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread.ident or bool(self._elsewhere)


@contextmanager
def seeded_schedule(
    thread: threading.Thread, seed: int, is_seeded: Callable[[Task], bool]
) -> Iterator[None]:
    """Make `seed` decide the order of the tasks in the Trio run on `thread`."""
    scheduler: Any = trio._core._run
    shuffle = random.Random(str(seed)).shuffle  # as an int, -1 would be 1

    def order(batch: list[Task]) -> None:
        if threading.get_ident() != thread.ident:
            random.Random.shuffle(scheduler._r, batch)
        elif len(batch) > 1:
            # System tasks wake whenever a thread happens to call in, so they must
            # not use up random numbers. The end of the batch runs first.
            seeded = [task for task in batch if is_seeded(task)]
            shuffle(seeded)
            batch[:] = seeded + [task for task in batch if not is_seeded(task)]

    with _turn:
        before = scheduler._ALLOW_DETERMINISTIC_SCHEDULING
        switch = _Switch(thread, before)
        try:
            scheduler._r.shuffle = order
            scheduler._ALLOW_DETERMINISTIC_SCHEDULING = switch
            yield
        finally:
            # Hypothesis turns it on for good when imported, which may be just now.
            if scheduler._ALLOW_DETERMINISTIC_SCHEDULING is switch:
                scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before
            vars(scheduler._r).pop("shuffle", None)
