"""`Waiters`: tasks that sleep until they are woken."""

from __future__ import annotations

from collections.abc import Awaitable

from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled


class Waiters:
    """A leaner `trio.lowlevel.ParkingLot`: a stream's item costs a tenth less with it.

    Use it under Ctrl-C protection, and await what `wait` returns at once.
    """

    __slots__ = ("_tasks",)

    def __init__(self) -> None:
        self._tasks: dict[Task, None] = {}

    def wait(self) -> Awaitable[object]:
        task = current_task()
        self._tasks[task] = None

        def abort(raise_cancel: object) -> Abort:
            del self._tasks[task]
            return Abort.SUCCEEDED

        return wait_task_rescheduled(abort)

    def wake_all(self) -> None:
        for task in self._tasks:
            reschedule(task)
        self._tasks.clear()
