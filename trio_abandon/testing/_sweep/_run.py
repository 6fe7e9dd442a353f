"""One run of a scenario: a fresh Trio run, on a thread that is not the caller's.

The thread is what lets a sweep outlive a run that never ends. Trio cannot abandon a
task, so such a run is parked for good, and the caller's thread reports where it was.
"""

from __future__ import annotations

import contextvars
import itertools
import queue
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import trio
import trio.testing
from trio.lowlevel import Task, checkpoint, current_task

from ..._util._frames import module_of
from .._stacks import Stack, current_stack, stack_of, thread_frames
from ._choices import Choices, Deviation, Event, Habit
from ._clock import SETTLE, VETO, IOWaits, PatientClock, exceeds
from ._options import Options
from ._resources import Resources, watched_openers
from ._scheduler import Scheduler
from ._threads import SlowThread, Workers, iterator_steps_as_jobs, only_waits_for_jobs
from ._trial import Target, Trial
from ._trio_internals import Job, hooks, hooks_installed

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


class Setup(NamedTuple):
    """The arguments of one `trio.run`."""

    async_fn: Callable[[], Awaitable[object]]
    clock: trio.testing.MockClock | None = None
    instruments: Sequence[trio.abc.Instrument] = ()


class Subject(Protocol):
    """What a sweep runs: a scenario, or a pytest test with its fixtures."""

    has_fixtures: bool

    def set_up(self, trial: Trial) -> Setup:
        """Called on each run's thread, outside Trio. So is `tear_down`."""

    def tear_down(self) -> None: ...

    def replay_command(self, replay: dict[str, Any]) -> str: ...

    def write(self, text: str, *, is_progress: bool) -> None:
        """Show `text` to the user now. Progress is only for a terminal."""


class RunThread:
    """The thread that executes a sweep's runs, one after another.

    Starting a thread for each would cost about as much as a short run does.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def submit(self, job: Job) -> threading.Thread:
        if self._thread is None:
            self._jobs = queue.SimpleQueue()
            self._thread = threading.Thread(
                target=_serve, args=[self._jobs], name="cancellation sweep", daemon=True
            )
            self._thread.start()
        self._jobs.put(job)
        return self._thread

    def abandon(self) -> None:
        """Leave the thread to the run that it has. The next run gets a new one."""
        self._jobs.put(None)
        self._thread = None

    def close(self) -> None:
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join()


def _serve(jobs: queue.SimpleQueue[Job | None]) -> None:
    while (job := jobs.get()) is not None:
        job()


_turn = threading.Lock()


@contextmanager
def open_run_thread() -> Iterator[RunThread]:
    """Prepare the process for runs, which replaces parts of Trio and of the stdlib.

    So sweeps take turns. That also tells whose worker threads are whose.
    """
    with (
        _turn,
        hooks_installed(),
        iterator_steps_as_jobs(),
        watched_openers(),
        closing(RunThread()) as thread,
    ):
        yield thread


class Run(trio.abc.Instrument):
    """`execute` it, then read what happened from its attributes.

    `plain` is the scenario's plain run, which tells how long this one should take.
    """

    def __init__(
        self,
        subject: Subject,
        options: Options,
        choices: Choices,
        habit: Habit,
        plain: Run | None,
    ) -> None:
        self.choices = choices
        self.target = Target(choices, self._wait_for_starting_calls)
        self.scheduler = Scheduler(
            choices,
            habit,
            self.target,
            self._wait_for_starting_calls,
            has_fixtures=subject.has_fixtures,
            is_deep=options.depth > 1,
        )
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
        expected_steps = plain.scheduler.count if plain else 0
        expected_seconds = plain.seconds if plain else 0
        self._max_seconds = (
            2 * expected_seconds + MAX_SECONDS + 10 * options.thread_wait
        )
        self._max_steps = 2 * expected_steps + MAX_STEPS
        self._check_at = 2 * expected_steps + MAX_TRACED_STEPS
        self._tasks = self.scheduler.tasks
        self._runnable = 0
        self._was_idle = False
        self._ticks = self._system_steps = 0
        self._given_up = self._watched_to_the_end = False
        self._jobs = itertools.count()
        self._slow_threads: list[SlowThread] = []
        # A bare lock, which is released when the run is over, costs less than an event.
        self._going = threading.Lock()

    # On the caller's thread.

    def execute(self, thread: RunThread) -> None:
        has_ended = False
        self._going.acquire()
        try:
            job = partial(contextvars.copy_context().run, self._run)
            self._supervise(thread.submit(job))
            has_ended = self.hang is None
        finally:  # after Ctrl-C too, the run must not go on behind the caller
            self._given_up = True
            self._release_slow_threads()
            if not has_ended:
                thread.abandon()
        if has_ended and self.error is None and not self._watched_to_the_end:
            # Trio logs an instrument's error and goes on without it.
            raise RuntimeError("the sweep lost track of a run: see Trio's log")

    def _supervise(self, thread: threading.Thread) -> None:
        ticks = -1
        while not self._going.acquire(timeout=MAX_FREEZE):
            frames = thread_frames(sys._current_frames().get(thread.ident or 0))
            if any(module_of(frame).startswith(_DEBUGGERS) for frame, _ in frames):
                continue
            self.seconds += MAX_FREEZE
            if ticks == self._ticks:
                self.hang = "a task blocks the Trio thread", [stack_of(frames)]
                return
            ticks = self._ticks

    def used_real_time(self) -> bool:
        """Whether threads or I/O took part, so that a repeat may go differently."""
        if self.refused:
            return False
        has_waited = self._workers.has_had_work or self._io.has_waited
        return has_waited or self.scheduler.system_steps > 0

    # On the run's thread.

    def _run(self) -> None:
        in_scenario.set(True)
        try:
            try:
                self._run_trio()
            except BaseException as exc:
                self.error = exc
            hooks.arrange = hooks.wrap_job = None  # a fixture may run Trio for itself
            self.resources.leave_this_thread()
            self._release_slow_threads()
            self._subject.tear_down()
            if self._subject.has_fixtures and self.error is None:
                for _ in self._wait_for_threads():
                    pass
        except BaseException as exc:
            if self.error is None:
                self.error = exc
        finally:
            self._going.release()

    def _run_trio(self) -> None:
        setup = self._subject.set_up(Trial(self.target))
        self._workers = Workers(self._tasks)
        self._io = IOWaits(self._tasks)
        self._clock = PatientClock(self._options.thread_wait, self._busy, setup.clock)
        hooks.arrange, hooks.wrap_job = self.scheduler.arrange, self._wrap_job
        instruments = [self, *setup.instruments]
        trio.run(
            self._main, setup.async_fn, clock=self._clock.mock, instruments=instruments
        )

    async def _main(self, async_fn: Callable[[], Awaitable[object]]) -> None:
        self.scheduler.begin(current_task(), self._clock.mock)
        trio.socket.set_custom_socket_factory(self._io)
        self.resources.watch_this_thread([])
        scenario = async_fn()
        self.refused = False
        try:
            await scenario
        except BaseException as exc:
            if not (self.target.had_ctrl_c() and _is_only_ctrl_c(exc)):
                raise
        self._clock.forget_waits()
        self._tasks.clear()  # so that the wait below counts as no steps
        self._release_slow_threads()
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

    def _wait_for_starting_calls(self) -> None:
        self._workers.wait_started(self._options.thread_wait)

    def _busy(self) -> Iterator[tuple[Hashable, float]]:
        yield from self._workers.busy()
        yield from self._io.busy()

    def _wrap_job(self, job: Job, is_trios: bool) -> Job:
        if only_waits_for_jobs(job):
            return job
        started_at, slow = current_stack(), None
        point = (next(self._jobs),)
        if self.choices.choose("slow", point) is not None:
            words = "a thread call was held up until the next timer had fired"
            deviation, now = Deviation("slow", point), trio.current_time()
            actors = [self.target.current_actor()]
            self.choices.tell(Event(deviation, now, words, actors))
            slow = SlowThread(self._options.thread_wait)
            self._slow_threads.append(slow)

        def watched_job() -> object:
            self.resources.watch_this_thread(started_at)
            try:
                return job() if slow is None else slow.run(job)
            finally:
                self.resources.leave_this_thread()

        return self._workers.note_job(watched_job, is_trios)

    def _release_slow_threads(self) -> None:
        for slow in self._slow_threads:
            slow.release()

    def _park(self, why: str) -> NoReturn:
        """A task that ignores cancellation cannot be ended, only never run again."""
        if not self._given_up:
            self.target.stop_tracing()
            self.hang = why, self.target.waiting_at(self._tasks)
            self._going.release()
        while True:
            threading.Event().wait()

    # What Trio calls, since a run is its own instrument.

    def task_spawned(self, task: Task) -> None:
        self.scheduler.on_spawned(task)

    def task_exited(self, task: Task) -> None:
        self._tasks.pop(task, None)

    def task_scheduled(self, task: Task) -> None:
        self._runnable += 1
        self.scheduler.on_scheduled(task)

    def before_task_step(self, task: Task) -> None:
        self._runnable -= 1
        self._ticks += 1
        if self._given_up:
            self._park("interrupted")
        if self.seconds > self._max_seconds:
            self._park("its tasks keep running, in real time")
        if self.resources.objects:
            self.resources.close_lost()
        progress = self._tasks.get(task)
        if progress is None:
            # A system task can keep a run going for ever too.
            if task.name != VETO:
                self._system_steps += 1
                if self._system_steps > MAX_STEPS:
                    self._park("only system tasks keep running")
                self.scheduler.before_system_step(task)
            return
        self._system_steps = 0
        if self._was_idle:
            self._on_waking()
        if self.scheduler.count >= self._check_at:
            self._check_steps()
        self.scheduler.before_step(task, progress)

    def after_task_step(self, task: Task) -> None:
        progress = self.scheduler.current
        if progress is None:
            self.scheduler.after_system_step()
        else:
            self._workers.note_calls()
            self.scheduler.after_step(task, progress)

    def after_io_wait(self, timeout: float) -> None:
        self._ticks += 1
        if self._runnable:
            return
        self._was_idle = True
        if self.resources.objects:
            self.resources.close_lost()
        for slow in self._slow_threads:
            slow.on_idle(self._workers)
        if self._given_up or self._clock.on_idle(timeout):
            self._park("every task is blocked, and no deadline is left")

    def after_run(self) -> None:
        self._watched_to_the_end = True

    def _on_waking(self) -> None:
        """One of the scenario's tasks is about to run, and time may have passed."""
        self._was_idle = False
        self._clock.progressed()
        target = self.target
        if target.cancelled and target.host is not None and self.overdue_at is None:
            delay = target.time_since_cancel()
            if exceeds(delay, self._options.max_delay):
                self.overdue_at = target.waiting_at(self._tasks)

    def _check_steps(self) -> None:
        if self.scheduler.count >= self._max_steps:
            self._park("its tasks keep running")
        self._check_at = self._max_steps
        self._release_slow_threads()  # a task that polls for one is never idle
        if self.target.host is not None:
            analysis = self.target.stop_tracing()  # or its events would fill the memory
            if analysis and not all(map(self._options.ignores, analysis.swallowed_at)):
                self._park("its tasks keep running")


def _is_only_ctrl_c(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_only_ctrl_c, error.exceptions))
    return isinstance(error, KeyboardInterrupt)
