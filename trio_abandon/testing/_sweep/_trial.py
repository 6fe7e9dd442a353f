"""The block that gets cancelled, and the points at which that can happen."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import NamedTuple, final

import trio
from trio.lowlevel import Task, current_task

from .._places import Stack, stack_of, task_stack, thread_frames
from .tracing._swallow_analysis import REASON, SwallowAnalysis
from .tracing._tracer import Tracer


class Point(NamedTuple):
    """Just before or after a step of a task.

    Each task counts its own steps, so a thread that is late for one task does not
    move the points of another.
    """

    task: int
    step: int
    after: bool


ENTRY = Point(-1, 0, False)


@final
class Trial:
    """What a scenario is called with."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def cancellable(self) -> AbstractContextManager[trio.CancelScope, bool]:
        """Mark the block that the sweep cancels. Use it once in a scenario.

        It yields its `trio.CancelScope`, whose ``cancelled_caught`` says afterwards
        whether the block was cut short.
        """
        return self._block


class Block:
    """Lists the points that it passes, and cancels itself at `target`."""

    def __init__(self, target: Point | None, before_cancel: Callable[[], None]) -> None:
        self.points: list[Point] = []
        self.entered_at: Stack | None = None
        #: The task that is in the ``with``, for as long as it is.
        self.host: Task | None = None
        #: When the cancellation came, in words, and where the task was then.
        self.moment: tuple[str, Stack] | None = None
        self.analysis: SwallowAnalysis | None = None
        #: Virtual seconds from the cancellation to the exit.
        self.delay = 0.0
        self.cancelled_at = 0.0
        self._target = target
        self._before_cancel = before_cancel
        self._scope = trio.CancelScope()
        self._tracer: Tracer | None = None

    def __enter__(self) -> trio.CancelScope:
        if self.entered_at is not None:
            raise RuntimeError("a scenario may enter trial.cancellable() only once")
        self._scope.__enter__()
        self.host = current_task()
        self._outer_nurseries = self.host.child_nurseries
        self.entered_at = stack_of(thread_frames(sys._getframe(1)))
        if self.reaches(ENTRY):
            self.cancel("on entry to the block", self.entered_at)
        return self._scope

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        self.host = None
        if self.moment is not None:
            self.delay = trio.current_time() - self.cancelled_at
            self.stop_tracing()
        return self._scope.__exit__(exc_type, exc, tb)

    def contains(self, task: Task) -> bool:
        while task is not self.host:
            nursery = task.parent_nursery
            if self.host is None or nursery is None or nursery in self._outer_nurseries:
                return False
            task = nursery.parent_task
        return True

    def reaches(self, point: Point) -> bool:
        """Pass `point`, and return whether it is the one to cancel at."""
        if self._target is None:
            self.points.append(point)
        return point == self._target

    def cancel(self, moment: str, stack: Stack) -> None:
        self._before_cancel()
        self.moment = moment, stack
        self.cancelled_at = trio.current_time()
        self._scope.cancel(REASON)
        self._tracer = Tracer()

    def stop_tracing(self) -> SwallowAnalysis | None:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            self.analysis = SwallowAnalysis(tracer.stop(), finished=self.host is None)
        return self.analysis

    def waiting_at(self, tasks: list[Task]) -> list[Stack]:
        """Where the block's tasks are, or all of them once it has exited."""
        if self.host is not None:
            tasks = [task for task in tasks if self.contains(task)]
            tasks.reverse()  # a child first, as its parent may only be waiting for it
        stacks = []
        for task in tasks:
            if (stack := task_stack(task)) and stack not in stacks:
                stacks.append(stack)
        return stacks
