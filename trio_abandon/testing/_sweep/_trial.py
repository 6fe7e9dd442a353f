"""`Trial`, and the block of a scenario that gets cancelled."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import final

import trio
from trio.lowlevel import Task, current_task

from ..._util._errors import safe_repr
from .._places import Stack, current_stack, stack_of, task_stack, thread_frames
from ._points import ENTRY, Points
from .tracing._swallow_analysis import REASON, SwallowAnalysis
from .tracing._tracer import Tracer


@final
class Trial:
    """What a scenario is called with, and what the ``trial`` fixture gives."""

    def __init__(self, block: Block, points: Points) -> None:
        self._block = block
        self._points = points

    def cancellable(self) -> AbstractContextManager[trio.CancelScope, bool]:
        """Mark the block that the sweep cancels. Use it once in a scenario.

        It yields its `trio.CancelScope`, whose ``cancelled_caught`` says afterwards
        whether the block was cut short.
        """
        return self._block

    def maybe_fail(self, error: BaseException | type[BaseException]) -> None:
        """Do nothing, except in one more run of the sweep, where it raises `error`.

        It is for a test's fakes, on any thread. Each call that the uncancelled run
        makes gets such a run, which is not cancelled. The scenario must catch the
        error if it expects that to come out.
        """
        __tracebackhide__ = True
        if not issubclass(
            error if isinstance(error, type) else type(error), BaseException
        ):
            raise TypeError(f"error must be an exception, not {safe_repr(error)}")
        if self._points.reaches_next("failure"):
            self._points.describe(
                "trial.maybe_fail() raised its error", current_stack()
            )
            raise error


class Block:
    """The ``with trial.cancellable():`` of one run, and how its cancellation went."""

    def __init__(self, points: Points, before_cancel: Callable[[], None]) -> None:
        self.entered_at: Stack | None = None
        #: The task that is in the ``with``, for as long as it is.
        self.host: Task | None = None
        self.cancelled: bool = False
        self.analysis: SwallowAnalysis | None = None
        #: Virtual seconds from the cancellation to the exit.
        self.delay: float = 0.0
        self.cancelled_at: float = 0.0
        self._points = points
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
        if self._points.reaches(ENTRY):
            self.cancel("on entry to the block", self.entered_at)
        return self._scope

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        self.host = None
        if self.cancelled:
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

    def cancel(self, moment: str, stack: Stack) -> None:
        self._before_cancel()
        self._points.describe(moment, stack)
        self.cancelled = True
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
