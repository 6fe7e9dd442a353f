"""Counting the steps of a run's tasks, and cancelling the block at the right one."""

from __future__ import annotations

import trio
from trio.lowlevel import Task, current_statistics

from .._places import task_stack
from ._order import Order
from ._points import Point, Points
from ._trial import Block

_SLEEPS = {id(f.__code__) for f in (trio.sleep, trio.sleep_until, trio.sleep_forever)}


class Progress:
    __slots__ = ("number", "only_sleeps", "runnable", "steps")

    def __init__(self, number: int, task: Task) -> None:
        #: Such a task has nothing to hand over, and it does not matter when it runs.
        self.only_sleeps = id(getattr(task.coro, "cr_code", None)) in _SLEEPS
        self.number = number
        self.steps = 0
        self.runnable = False


class Steps:
    def __init__(
        self, block: Block, points: Points, order: Order, has_fixtures: bool
    ) -> None:
        #: The scenario's task and its descendants, oldest first.
        self.tasks: dict[Task, Progress] = {}
        #: How many steps those have taken, and how many were started beside the first.
        self.count = self.spawned = 0
        #: The progress of the one that is taking a step.
        self.current: Progress | None = None
        #: Whether any has run or been woken since the last point inside the block.
        self.changed = False
        #: Whether the order of tasks could matter, before and after the cancellation.
        self.had_choice_before = self.had_choice_after = False
        self.order = order
        self._block = block
        self._points = points
        self._has_fixtures = has_fixtures
        self._current_is_inside = False
        self._system_tasks: set[Task] = set()

    def begin(self, main: Task) -> None:
        """Call it in the first step of the scenario's task."""
        self.tasks[main] = self.current = Progress(0, main)

    def add(self, task: Task) -> None:
        nursery = task.parent_nursery
        if nursery is not None and nursery.parent_task in self.tasks:
            self.spawned += 1
            self.tasks[task] = Progress(self.spawned, task)
        elif self.tasks:
            self._system_tasks.add(task)

    def arrange(self, batch: list[Task]) -> None:
        """Put the runnable tasks in order. The last of them will run first."""
        tasks, cancelled = self.tasks, self._block.cancelled
        ours = {tasks[task].number: task for task in batch if task in tasks}
        if sum(not tasks[task].only_sleeps for task in ours.values()) > 1:
            self.had_choice_before |= not cancelled
            self.had_choice_after |= cancelled
        numbers = sorted(ours)
        self.order.arrange(numbers, cancelled)
        # System tasks wake whenever a thread happens to call in, so they must not
        # disturb the order of the others.
        batch[:] = [ours[n] for n in numbers] + [t for t in batch if t not in tasks]

    def before_step(self, task: Task) -> None:
        self.count += 1
        self.current = progress = self.tasks[task]
        progress.runnable = self._current_is_inside = False
        block, points = self._block, self._points
        if block.host is None or block.cancelled:
            return
        if block.contains(task):
            self._current_is_inside = True
            # With no change since the last point, this is that point again. But a run
            # that is aiming for it takes it: a thread may have come at another time.
            if (self.changed or points.target is not None) and points.reaches(
                Point("inside", progress.steps, progress.number)
            ):
                self._cancel(
                    "when a task had been woken, but had not yet run"
                    if progress.steps
                    else "before a new task's first step",
                    task,
                )
        elif not progress.only_sleeps and points.reaches(
            Point("outside", progress.steps, progress.number)
        ):
            self._cancel("just before a task outside the block ran", task)

    def before_system_step(self, task: Task) -> None:
        block = self._block
        if block.host is None or block.cancelled:
            return
        # Trio's own system task brings what threads send. It also wakes for nothing.
        has_work = (
            task in self._system_tasks or current_statistics().run_sync_soon_queue_size
        )
        if has_work and self._points.reaches_next("system"):
            moment = "just before a thread's result or a system task came in"
            self._cancel(moment, block.host)

    def after_step(self, task: Task) -> None:
        progress, self.current, block = self.current, None, self._block
        assert progress is not None
        self.changed = True
        step = progress.steps
        progress.steps += 1
        if self._has_fixtures and not self.count:
            self._number_by_name()
        if block.host is None or block.cancelled:
            return
        if self._current_is_inside or task is block.host:
            self.changed = False
            if not self._points.reaches(Point("inside", step, progress.number, True)):
                return
            if task not in self.tasks:
                self._cancel("just after a task had ended, while others went on", task)
            elif progress.runnable:
                self._cancel("while a task was at a checkpoint", task)
            else:
                self._cancel("while a task was blocked", task)

    def _number_by_name(self) -> None:
        """pytest-trio starts a task for each fixture, in an order that varies."""
        for number, task in enumerate(sorted(list(self.tasks)[1:], key=_name), 1):
            self.tasks[task] = self.tasks.pop(task)
            self.tasks[task].number = number

    def _cancel(self, moment: str, task: Task) -> None:
        self._block.cancel(moment, task_stack(task))


def _name(task: Task) -> str:
    return task.name
