"""One run of a scenario: a fresh Trio run on a thread of its own."""

from __future__ import annotations

import contextvars
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import NoReturn, TypeAlias

import trio
from trio.lowlevel import Task, checkpoint, current_task

from ..._util._checks import call_async
from .._places import Stack, stack_of, task_stack, thread_frames
from ._schedule import seeded_schedule
from ._trial import Block, Point, Trial
from .clock._clock import VETO, PatientClock, exceeds
from .clock._io import IOWaits
from .clock._workers import SETTLE, Workers

Scenario: TypeAlias = Callable[[Trial], Awaitable[object]]

#: A run is endless after this many task steps more than it is expected to take.
MAX_STEPS = 100_000
#: After this many, if its block has swallowed the cancellation.
MAX_TRACED_STEPS = 2_000
#: Or if its thread has not come back to the loop for this many real seconds.
MAX_FREEZE = 20.0
#: Or after this many real seconds more than expected, and ten times `thread_wait`.
#: Steps that each wait for a thread or a peer would take days to add up.
MAX_SECONDS = 40.0

_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydev")

#: True in a scenario, and in the threads that inherit its context.
in_scenario = contextvars.ContextVar("in_scenario", default=False)


class _Progress:
    __slots__ = ("number", "runnable", "steps")

    def __init__(self, number: int) -> None:
        self.number = number
        self.steps = 0
        self.runnable = False


class Run(trio.abc.Instrument):
    """`execute` it, then read what happened from its attributes."""

    def __init__(
        self,
        scenario: Scenario,
        seed: int,
        max_delay: float,
        thread_wait: float,
        target: Point | None = None,
        baseline: Run | None = None,
    ) -> None:
        self.block = Block(target, lambda: self._workers.wait_started(thread_wait))
        self.steps = 0
        #: Real time outside a debugger, rounded down to a multiple of `MAX_FREEZE`.
        self.seconds = 0.0
        self.error: BaseException | None = None
        #: Whether `error` came from calling the scenario, before it could run.
        self.refused = False
        #: Why the run was given up, and where its tasks were.
        self.hang: tuple[str, list[Stack]] | None = None
        #: Where the block was when `max_delay` had passed.
        self.overdue_at: list[Stack] | None = None
        self.leaked: list[tuple[str, Stack]] = []

        self._scenario = scenario
        self._seed = seed
        self._max_delay = max_delay
        self._thread_wait = thread_wait
        expected_steps = baseline.steps if baseline else 0
        expected_seconds = baseline.seconds if baseline else 0
        self._max_seconds = 2 * expected_seconds + MAX_SECONDS + 10 * thread_wait
        self._max_steps = 2 * expected_steps + MAX_STEPS
        self._check_at = 2 * expected_steps + MAX_TRACED_STEPS
        # The scenario's task and its descendants, oldest first.
        self._tasks: dict[Task, _Progress] = {}
        self._spawned = 0
        self._runnable = 0
        self._ticks = self._system_steps = 0
        self._stepping: _Progress | None = None
        self._stepping_inside = False
        self._changed = False  # since the last point
        self._given_up = self._watched_to_the_end = False
        self._io = IOWaits(self._tasks)
        self._clock = PatientClock(thread_wait, self._busy)
        self._over = threading.Event()

    # On the caller's thread.

    def execute(self) -> None:
        thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run,),
            name="cancellation sweep",
            daemon=True,
        )
        with seeded_schedule(thread, self._seed, self._tasks.__contains__):
            try:
                thread.start()
                self._supervise(thread)
            finally:  # after Ctrl-C too, the run must not go on behind the caller
                self._given_up = True
            if self.hang is None:
                thread.join()
                if self.error is None and not self._watched_to_the_end:
                    # Trio logs an instrument's error and goes on without it.
                    raise RuntimeError("the sweep lost track of a run: see Trio's log")

    def _supervise(self, thread: threading.Thread) -> None:
        ticks = -1
        while not self._over.wait(MAX_FREEZE):
            frames = thread_frames(sys._current_frames().get(thread.ident or 0))
            if any(
                str(frame.f_globals.get("__name__")).startswith(_DEBUGGERS)
                for frame, _ in frames
            ):
                continue
            self.seconds += MAX_FREEZE
            if ticks == self._ticks:
                self.hang = "a task blocks the Trio thread", [stack_of(frames)]
                return
            ticks = self._ticks

    # On the run's thread.

    def _run(self) -> None:
        try:
            in_scenario.set(True)
            self._workers = Workers(self._tasks)
            trio.run(self._main, clock=self._clock.mock, instruments=[self])
        except BaseException as exc:
            self.error = exc
        finally:
            self._over.set()

    async def _main(self) -> None:
        self._tasks[current_task()] = self._stepping = _Progress(0)
        trio.socket.set_custom_socket_factory(self._io)
        self.refused = True
        scenario = call_async("scenario", self._scenario, (Trial(self.block),))
        self.refused = False
        await scenario
        deadline = time.monotonic() + self._thread_wait
        self._tasks.clear()  # so that this wait counts as no steps
        while (alive := self._workers.alive()) and time.monotonic() < deadline:
            self._system_steps = 0
            time.sleep(SETTLE / 4)
            await checkpoint()  # Trio's workers report their end through the loop
        self.leaked = alive

    def _busy(self) -> Iterator[tuple[Hashable, float]]:
        yield from self._workers.busy()
        yield from self._io.busy()

    def _park(self, why: str) -> NoReturn:
        """A task that ignores cancellation cannot be ended, only never run again."""
        if not self._given_up:
            self.block.stop_tracing()
            self.hang = why, self.block.waiting_at(list(self._tasks))
            self._over.set()
        while True:
            threading.Event().wait()

    def task_spawned(self, task: Task) -> None:
        nursery = task.parent_nursery
        if nursery is not None and nursery.parent_task in self._tasks:
            self._spawned += 1
            self._tasks[task] = _Progress(self._spawned)

    def task_exited(self, task: Task) -> None:
        self._tasks.pop(task, None)

    def task_scheduled(self, task: Task) -> None:
        self._runnable += 1
        if (progress := self._tasks.get(task)) is not None:
            progress.runnable = self._changed = True

    def before_task_step(self, task: Task) -> None:
        self._runnable -= 1
        self._ticks += 1
        if self._given_up:
            self._park("interrupted")
        if self.seconds > self._max_seconds:
            self._park("its tasks keep running, in real time")
        self._stepping = progress = self._tasks.get(task)
        if progress is None:
            # A system task can keep a run going for ever too.
            self._system_steps += task.name != VETO
            if self._system_steps > MAX_STEPS:
                self._park("only system tasks keep running")
            return
        self._system_steps = 0
        self._clock.progressed()
        self.steps += 1
        if self.steps > self._check_at:
            self._check_steps()
        progress.runnable = False
        block = self.block
        self._stepping_inside = block.moment is None and block.contains(task)
        if self._stepping_inside:
            point = Point(progress.number, progress.steps, False)
            # With no change since the last point, this is that point again. But a run
            # that is aiming for it takes it: a thread may have come at another time.
            if (self._changed or not block.points) and block.reaches(point):
                self._cancel(
                    "when a task had been woken, but had not yet run"
                    if progress.steps
                    else "before a new task's first step",
                    task,
                )
        elif block.host is not None and block.moment is not None:
            late = exceeds(trio.current_time() - block.cancelled_at, self._max_delay)
            if late and self.overdue_at is None:
                self.overdue_at = block.waiting_at(list(self._tasks))

    def after_task_step(self, task: Task) -> None:
        progress, block = self._stepping, self.block
        if progress is None:
            return
        self._workers.note_calls()
        self._changed = True
        point = Point(progress.number, progress.steps, True)
        progress.steps += 1
        if block.host is None or block.moment is not None:
            return
        if self._stepping_inside or task is block.host:
            self._changed = False
            if not block.reaches(point):
                return
            if task not in self._tasks:
                self._cancel("just after a task had ended, while others went on", task)
            elif progress.runnable:
                self._cancel("while a task was at a checkpoint", task)
            else:
                self._cancel("while a task was blocked", task)

    def after_io_wait(self, timeout: float) -> None:
        self._ticks += 1
        if not self._runnable and (self._given_up or self._clock.on_idle(timeout)):
            self._park("every task is blocked, and no deadline is left")

    def after_run(self) -> None:
        self._watched_to_the_end = True

    def _cancel(self, moment: str, task: Task) -> None:
        self.block.cancel(moment, task_stack(task))

    def _check_steps(self) -> None:
        if self.steps > self._max_steps:
            self._park("its tasks keep running")
        self._check_at = self._max_steps
        if self.block.host is not None:
            analysis = self.block.stop_tracing()  # or its events would fill the memory
            if analysis is not None and analysis.swallowed_at is not None:
                self._park("its tasks keep running")
