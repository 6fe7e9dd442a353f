"""One run of a scenario: a fresh Trio run on a thread of its own."""

from __future__ import annotations

import contextvars
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import NoReturn

import trio
from trio.lowlevel import Task, checkpoint, current_task, in_trio_run

from .._places import Stack, current_stack, module_of, stack_of, thread_frames
from ._options import Options
from ._order import Order
from ._points import Point, Points
from ._resources import Resources, watched_openers
from ._schedule import controlled_schedule
from ._steps import Steps
from ._subject import Subject
from ._thread_starts import Job, wrapped_jobs
from ._trial import Block, Trial
from .clock._clock import VETO, PatientClock, exceeds
from .clock._io import IOWaits
from .clock._slow_thread import SlowThread
from .clock._workers import SETTLE, Workers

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


# Runs take turns, since each replaces parts of Trio and of the standard library. That
# also tells whose worker threads are whose.
_turn = threading.Lock()


class Run(trio.abc.Instrument):
    """`execute` it, then read what happened from its attributes."""

    def __init__(
        self,
        subject: Subject,
        options: Options,
        order: Order,
        target: Point | None = None,
        baseline: Run | None = None,
    ) -> None:
        wait = options.thread_wait
        self.points = Points(target)
        self.block = Block(self.points, lambda: self._workers.wait_started(wait))
        self.steps = Steps(self.block, self.points, order, subject.has_fixtures)
        self.resources = Resources()
        #: Real time outside a debugger, rounded down to a multiple of `MAX_FREEZE`.
        self.seconds = 0.0
        self.error: BaseException | None = None
        #: Whether `error` came before the scenario ran: from a fixture, or the call.
        self.refused = True
        #: Why the run was given up, and where its tasks were.
        self.hang: tuple[str, list[Stack]] | None = None
        #: Where the block was when `max_delay` had passed.
        self.overdue_at: list[Stack] | None = None
        self.leaked_threads: list[tuple[str, Stack]] = []

        self._subject = subject
        self._options = options
        expected_steps = baseline.steps.count if baseline else 0
        expected_seconds = baseline.seconds if baseline else 0
        self._max_seconds = 2 * expected_seconds + MAX_SECONDS + 10 * wait
        self._max_steps = 2 * expected_steps + MAX_STEPS
        self._check_at = 2 * expected_steps + MAX_TRACED_STEPS
        self._tasks = self.steps.tasks
        self._runnable = 0
        self._ticks = self._system_steps = 0
        self._given_up = self._watched_to_the_end = False
        self._slow_thread: SlowThread | None = None
        self._over = threading.Event()

    # On the caller's thread.

    def execute(self) -> None:
        thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run,),
            name="cancellation sweep",
            daemon=True,
        )
        with (
            _turn,
            controlled_schedule(thread, self.steps.arrange),
            wrapped_jobs(thread, self._wrap_job),
            watched_openers(),
        ):
            try:
                thread.start()
                self._supervise(thread)
            finally:  # after Ctrl-C too, the run must not go on behind the caller
                self._given_up = True
                self._release_slow_thread()
            if self.hang is None:
                thread.join()
                if self.error is None and not self._watched_to_the_end:
                    # Trio logs an instrument's error and goes on without it.
                    raise RuntimeError("the sweep lost track of a run: see Trio's log")

    def _supervise(self, thread: threading.Thread) -> None:
        ticks = -1
        while not self._over.wait(MAX_FREEZE):
            frames = thread_frames(sys._current_frames().get(thread.ident or 0))
            if any(module_of(frame).startswith(_DEBUGGERS) for frame, _ in frames):
                continue
            self.seconds += MAX_FREEZE
            if ticks == self._ticks:
                self.hang = "a task blocks the Trio thread", [stack_of(frames)]
                return
            ticks = self._ticks

    # On the run's thread.

    def _run(self) -> None:
        in_scenario.set(True)
        try:
            try:
                self._run_trio()
            except BaseException as exc:
                self.error = exc
            self.resources.leave_this_thread()
            self._release_slow_thread()
            self._subject.tear_down()
            if self._subject.has_fixtures and self.error is None:
                for _ in self._wait_for_threads():
                    pass
        except BaseException as exc:
            if self.error is None:
                self.error = exc
        finally:
            self._over.set()

    def _run_trio(self) -> None:
        setup = self._subject.set_up(Trial(self.block, self.points))
        self._workers = Workers(self._tasks)
        self._io = IOWaits(self._tasks)
        self._clock = PatientClock(self._options.thread_wait, self._busy, setup.clock)
        instruments = [self, *setup.instruments]
        trio.run(
            self._main, setup.async_fn, clock=self._clock.mock, instruments=instruments
        )

    async def _main(self, async_fn: Callable[[], Awaitable[object]]) -> None:
        self.steps.begin(current_task())
        trio.socket.set_custom_socket_factory(self._io)
        self.resources.watch_this_thread([])
        scenario = async_fn()
        self.refused = False
        await scenario
        self._clock.forget_waits()
        self._tasks.clear()  # so that the wait below counts as no steps
        self._release_slow_thread()
        if not self._subject.has_fixtures:  # whose teardown may yet end a thread
            for _ in self._wait_for_threads():
                self._system_steps = 0
                await checkpoint()  # a worker may need the loop in order to end

    def _wait_for_threads(self) -> Iterator[None]:
        deadline = time.monotonic() + self._options.thread_wait
        while (alive := self._workers.alive()) and time.monotonic() < deadline:
            time.sleep(SETTLE / 4)
            yield
        self.leaked_threads = alive

    def _busy(self) -> Iterator[tuple[Hashable, float]]:
        yield from self._workers.busy()
        yield from self._io.busy()

    def _wrap_job(self, job: Job, is_trios: bool) -> Job:
        if not in_trio_run():  # a fixture's
            return job
        started_at, slow = current_stack(), None
        if self.points.reaches_next("slow thread"):
            self.points.describe(
                "a timer was let fire during a thread call", started_at
            )
            slow = self._slow_thread = SlowThread(self._options.thread_wait)

        def watched_job() -> object:
            self.resources.watch_this_thread(started_at)
            try:
                return job() if slow is None else slow.run(job)
            finally:
                self.resources.leave_this_thread()

        return self._workers.note_job(watched_job, is_trios)

    def _release_slow_thread(self) -> None:
        if self._slow_thread is not None:
            self._slow_thread.release()

    def _park(self, why: str) -> NoReturn:
        """A task that ignores cancellation cannot be ended, only never run again."""
        if not self._given_up:
            self.block.stop_tracing()
            self.hang = why, self.block.waiting_at(list(self._tasks))
            self._over.set()
        while True:
            threading.Event().wait()

    def task_spawned(self, task: Task) -> None:
        self.steps.add(task)

    def task_exited(self, task: Task) -> None:
        self._tasks.pop(task, None)

    def task_scheduled(self, task: Task) -> None:
        self._runnable += 1
        if (progress := self._tasks.get(task)) is not None:
            progress.runnable = self.steps.changed = True

    def before_task_step(self, task: Task) -> None:
        self._runnable -= 1
        self._ticks += 1
        if self._given_up:
            self._park("interrupted")
        if self.seconds > self._max_seconds:
            self._park("its tasks keep running, in real time")
        if self.resources.objects:
            self.resources.close_lost()
        if task not in self._tasks:
            # A system task can keep a run going for ever too.
            if task.name != VETO:
                self._system_steps += 1
                if self._system_steps > MAX_STEPS:
                    self._park("only system tasks keep running")
                self.steps.before_system_step(task)
            return
        self._system_steps = 0
        self._clock.progressed()
        if self.steps.count >= self._check_at:
            self._check_steps()
        block = self.block
        if block.cancelled and block.host is not None and self.overdue_at is None:
            delay = self._clock.mock.current_time() - block.cancelled_at
            if exceeds(delay, self._options.max_delay):
                self.overdue_at = block.waiting_at(list(self._tasks))
        self.steps.before_step(task)

    def after_task_step(self, task: Task) -> None:
        if self.steps.current is not None:
            self._workers.note_calls()
            self.steps.after_step(task)

    def after_io_wait(self, timeout: float) -> None:
        self._ticks += 1
        if self._runnable:
            return
        if self.resources.objects:
            self.resources.close_lost()
        if self._slow_thread is not None:
            self._slow_thread.on_idle()
        if self._given_up or self._clock.on_idle(timeout):
            self._park("every task is blocked, and no deadline is left")

    def after_run(self) -> None:
        self._watched_to_the_end = True

    def _check_steps(self) -> None:
        if self.steps.count >= self._max_steps:
            self._park("its tasks keep running")
        self._check_at = self._max_steps
        self._release_slow_thread()  # a task that polls for it is never idle
        if self.block.host is not None:
            analysis = self.block.stop_tracing()  # or its events would fill the memory
            if analysis and not all(map(self._options.ignores, analysis.swallowed_at)):
                self._park("its tasks keep running")
