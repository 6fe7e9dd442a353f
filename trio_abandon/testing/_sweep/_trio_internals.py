"""Everything that the sweep needs of Trio and that Trio has no public way to do.

No other module touches Trio's private parts, and ``test_private_parts.py`` fails when
one of them changes. Each stand-in answers differently only on a thread that has asked
for it, so any other Trio run in the process goes on as it would have.
"""

from __future__ import annotations

import math
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeAlias

import trio
from trio.lowlevel import Task

Job: TypeAlias = Callable[[], object]

_core: Any = trio._core


class _Hooks(threading.local):
    #: Puts a batch of runnable tasks in order. Trio runs a batch from its end.
    arrange: Callable[[list[Task]], None] | None = None
    #: Gives the job to run in place of one that goes to a thread. The second argument
    #: says whether it comes from `trio.to_thread.run_sync`.
    wrap_job: Callable[[Job, bool], Job] | None = None


#: A thread sets these for its own Trio run. They work within `hooks_installed`.
hooks = _Hooks()


class _Switch:
    """Stands in for the flag that makes Trio call ``shuffle`` on each batch."""

    def __init__(self, elsewhere: object) -> None:
        self._elsewhere = elsewhere

    def __bool__(self) -> bool:
        return hooks.arrange is not None or bool(self._elsewhere)


@contextmanager
def hooks_installed() -> Iterator[None]:
    scheduler = _core._run
    # The callers of `start_thread_soon` have imported it by name, so it cannot be
    # replaced, but the thread cache that it asks can be.
    cache = _core._thread_cache.ThreadCache
    start = cache.start_thread_soon
    flag = scheduler._ALLOW_DETERMINISTIC_SCHEDULING
    switch = _Switch(flag)

    def shuffle(batch: list[Task]) -> None:
        arrange = hooks.arrange
        if arrange is None:
            random.Random.shuffle(scheduler._r, batch)
        else:
            arrange(batch)

    def start_wrapped(self: object, job: Job, *args: object) -> None:
        if hooks.wrap_job is not None:
            caller = sys._getframe(2).f_code
            job = hooks.wrap_job(job, caller is trio.to_thread.run_sync.__code__)
        start(self, job, *args)

    try:
        cache.start_thread_soon = start_wrapped
        scheduler._r.shuffle = shuffle
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = switch
        yield
    finally:
        # pytest-trio turns the flag on for good when imported, which may be just now.
        if scheduler._ALLOW_DETERMINISTIC_SCHEDULING is switch:
            scheduler._ALLOW_DETERMINISTIC_SCHEDULING = flag
        vars(scheduler._r).pop("shuffle", None)
        cache.start_thread_soon = start


def _runner() -> Any:
    return _core._run.GLOBAL_RUN_CONTEXT.runner


# `trio.lowlevel.current_statistics` answers the next three as well. But they are asked
# at each jump of the clock, where it would add a third to the cost of a plain run.


def has_timer() -> bool:
    return bool(_runner().deadlines.next_deadline() != math.inf)


def has_call_from_thread() -> bool:
    """Whether a `trio.lowlevel.TrioToken.run_sync_soon` is waiting to be run."""
    return bool(_runner().entry_queue.size())


def io_statistics() -> object:
    return _runner().io_manager.statistics()


class Timers:
    """The pending deadlines of the current run. Create it before there is any.

    It takes the place of Trio's table of deadlines, and passes everything on to that.
    ``on_set(scope, frame)`` is called for each deadline that is not a sleep's, with the
    frame that entered the scope or moved its deadline. ``on_fired(scope)`` is called
    for each of those that passes.
    """

    def __init__(
        self,
        on_set: Callable[[trio.CancelScope, FrameType], None],
        on_fired: Callable[[trio.CancelScope], None],
    ) -> None:
        self.pending: dict[trio.CancelScope, float] = {}
        self._timeouts: set[trio.CancelScope] = set()
        self._on_set = on_set
        self._on_fired = on_fired
        runner = _runner()
        self._table, runner.deadlines = runner.deadlines, self
        self.next_deadline = self._table.next_deadline
        self.expire = self._table.expire

    def add(self, deadline: float, scope: trio.CancelScope) -> None:
        self._table.add(deadline, scope)
        self.pending[scope] = deadline
        # Frames 1 and 2 are a context manager of Trio's, and 3 is the scope's method.
        method = sys._getframe(3)
        caller = method.f_back
        if caller is None or caller.f_code is not trio.sleep_until.__code__:
            self._timeouts.add(scope)
            self._on_set(scope, method)

    def remove(self, deadline: float, scope: trio.CancelScope) -> None:
        self._table.remove(deadline, scope)
        del self.pending[scope]
        if scope in self._timeouts:
            self._timeouts.remove(scope)
            if deadline <= trio.current_time():
                self._on_fired(scope)

    def kind_of(self, scope: trio.CancelScope) -> str:
        return "a timeout" if scope in self._timeouts else "the sleep"


def scopes_around(task: Task) -> Iterator[trio.CancelScope]:
    """The cancel scopes that `task` is in, innermost first."""
    status: Any = task._cancel_status
    while status is not None:
        yield status._scope
        status = status._parent


class CtrlC:
    """Ctrl-C as Trio delivers it: at an await of the main task's, shielded or not.

    The scenario's block need not be in the main task, and under pytest-trio it never
    is. So `task` stands in as the main task until `withdraw`. That must come before
    the task ends, or Trio would take its end for the end of the run.
    """

    def __init__(self, task: Task) -> None:
        self._runner = _runner()
        self._main, self._runner.main_task = self._runner.main_task, task

    def press(self) -> None:
        self._runner.ki_pending = True
        self._runner.main_task._attempt_delivery_of_pending_ki()

    def is_pending(self) -> bool:
        return bool(self._runner.ki_pending)

    def withdraw(self) -> None:
        self._runner.ki_pending = False
        self._runner.main_task = self._main
