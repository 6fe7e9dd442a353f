"""The threads that work for a run: which are busy, and how to make one slow."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import trio
import trio.testing
from trio.lowlevel import Task

from ..._cancel._latch import Latch
from ..._util._checks import call_sync
from ..._util._frames import module_of
from ...to_thread._calls import _registry
from ...to_thread._calls._call import Call, current
from ...to_thread._calls._worker import sleep
from ...to_thread._streams._iterator import OwnThread, _serve
from ...to_thread._streams._operation import Operation
from .._stacks import Stack, thread_frames, thread_stack
from .._stuck import StuckCall, waiters
from ._clock import SETTLE
from ._trio_internals import Job, hooks

_SEARCH = f"{__package__}._search"


class Workers:
    """The threads that began work after its creation. Use it on the run's thread."""

    def __init__(self, tasks: Collection[Task]) -> None:
        self._tasks = tasks
        self._known_calls = set(_registry.snapshot())
        # An executor outlives a run, and its threads then work for the next.
        self._known_threads = {
            thread for thread in threading.enumerate() if not is_idle_executor(thread)
        }
        self._old_waiters = set(waiters())
        self._calls: list[Call] = []
        self._ending = False
        #: Until the run gives a thread work, a look at the threads is all it takes.
        self.has_had_work = False
        #: The jobs of `trio.to_thread.run_sync`, each with its thread once it has one.
        self._trio_jobs: dict[object, int | None] = {}

    def note_calls(self) -> None:
        """Call it after each step: a call leaves the registry before it is over."""
        if not _registry.calls:
            return
        for call in _registry.snapshot():
            if call not in self._known_calls:
                self._known_calls.add(call)
                task = call.task
                if task is None or task in self._tasks:
                    self._calls.append(call)
                    self.has_had_work = True

    def note_job(self, job: Job, is_trios: bool) -> Job:
        """Call it for each job that the run starts, and run what it returns."""
        self.has_had_work = True
        if not is_trios:
            return job

        def listed_job() -> object:
            self._trio_jobs[job] = threading.get_ident()
            try:
                return job()
            finally:
                del self._trio_jobs[job]

        self._trio_jobs[job] = None
        return listed_job

    def wait_started(self, timeout: float) -> None:
        """A call that is cancelled before its worker begins would test nothing."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(
            map(_is_starting, self._live_calls())
        ):
            time.sleep(SETTLE / 20)

    def busy(self) -> Iterator[tuple[Hashable, float]]:
        """Identify each thread that may yet wake a task, and say how soon at most."""
        # Look at the stuck ones last. One that is released in between is then busy.
        new_threads = self._new_threads()
        if not (new_threads or self.has_had_work or _registry.calls):
            return
        coming = list(filter(has_work_coming, new_threads))
        calls, threads = self._live_calls(), self._other_threads()
        stuck = [
            each for key, each in waiters().items() if key not in self._old_waiters
        ]
        for call in calls:
            is_stuck = not call.owes_interrupt() and any(
                waiter.call is call for waiter in stuck
            )
            if not is_stuck and call.status() != "waiting":
                yield call, math.inf
        if self._ending:
            # The call is over, but its thread may not have woken the task yet.
            self._ending = _is_any_thread_in(Latch.set.__code__)
            if self._ending:
                yield Latch, math.inf
        held = {waiter.thread for waiter in stuck if waiter.call is None}
        yield from ((each, math.inf) for each in threads if each.ident not in held)
        yield from ((each, math.inf) for each in coming if each not in threads)
        held -= {thread.ident for thread in threads}
        if self._count_trio_workers(calls) > len(held):
            yield from ((each, math.inf) for each in self._identify_trio_workers())

    def alive(self) -> list[tuple[str, Stack]]:
        """Name each thread that is still at work, and say where. It needs no Trio."""
        calls = self._live_calls()
        alive = [(repr(call.name), thread_stack(call.thread_id())) for call in calls]
        alive += [
            ("a threading.Thread", thread_stack(thread.ident))
            for thread in self._other_threads()
        ]
        return alive + [
            ("a worker of trio.to_thread.run_sync", thread_stack(ident))
            for ident in self._trio_jobs.copy().values()
        ]

    def _live_calls(self) -> list[Call]:
        self.note_calls()
        live = [call for call in self._calls if not _is_over(call)]
        if len(live) < len(self._calls):
            self._ending = True
        self._calls = live
        return live

    def _count_trio_workers(self, calls: list[Call]) -> int:
        """Trio counts the awaited workers; its limiter, the abandoned ones as well."""
        ours = sum(
            call.task is not None and call.status() == "running"
            for call in calls
            if not isinstance(call, Operation)
        )
        limiter = trio.to_thread.current_default_thread_limiter()
        return max(trio.testing.active_thread_count() - ours, limiter.borrowed_tokens)

    def _identify_trio_workers(self) -> Iterator[Hashable]:
        limiter = trio.to_thread.current_default_thread_limiter()
        yield from limiter.statistics().borrowers
        for task in self._tasks:
            for frame, _ in task.iter_await_frames():
                if frame.f_code is trio.to_thread.run_sync.__code__:
                    yield frame

    def _new_threads(self) -> list[threading.Thread]:
        return [t for t in threading.enumerate() if t not in self._known_threads]

    def _other_threads(self) -> list[threading.Thread]:
        """The new threads, but for Trio's pool, other sweeps and idle executors."""
        new = self._new_threads()
        frames = sys._current_frames() if new else {}
        working = []
        for thread in new:
            modules = [
                module_of(frame)
                for frame, _ in thread_frames(frames.get(thread.ident or 0))
            ]
            modules = [module for module in modules if module != "threading"]
            if (modules and modules[0].startswith("trio.")) or _SEARCH in modules:
                self._known_threads.add(thread)
            elif modules != [EXECUTOR]:
                working.append(thread)
        return working


@contextmanager
def iterator_steps_as_jobs() -> Iterator[None]:
    """A wrapped iterator keeps one thread, so Trio's cache does not see its steps."""
    owner: Any = OwnThread
    start = owner.start_soon

    def start_wrapped(self: OwnThread, job: Job, deliver: object) -> None:
        if hooks.wrap_job is not None:
            job = hooks.wrap_job(job, False)
        start(self, job, deliver)

    try:
        owner.start_soon = start_wrapped
        yield
    finally:
        owner.start_soon = start


def only_waits_for_jobs(job: Job) -> bool:
    """Whether it is the loop that such a thread runs."""
    return getattr(job, "func", None) is _serve


def _is_starting(call: Call) -> bool:
    """Whether a thread is on its way. A task that was given a slot has yet to ask."""
    task = call.task
    frames = task.iter_await_frames() if isinstance(task, Task) else ()
    return call.is_starting() and all(
        frame.f_code.co_name != "acquire_on_behalf_of" for frame, _ in frames
    )


def _is_over(call: Call) -> bool:
    done = bool(call.done.get())
    return done and (not isinstance(call, Operation) or bool(call.ready.get()))


def _is_any_thread_in(code: CodeType) -> bool:
    return any(
        frame.f_code is code
        for top in sys._current_frames().values()
        for frame, _ in thread_frames(top)
    )


################################################################
# ThreadPoolExecutor, which has no public way to say who has work
################################################################

EXECUTOR = "concurrent.futures.thread"


def _belongs_to_executor(thread: threading.Thread) -> bool:
    return getattr(getattr(thread, "_target", None), "__module__", None) == EXECUTOR


def is_idle_executor(thread: threading.Thread) -> bool:
    if not _belongs_to_executor(thread):
        return False
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and frame.f_code is getattr(
        getattr(thread, "_target", None), "__code__", None
    )


def has_work_coming(thread: threading.Thread) -> bool:
    """A thread that has been handed a job looks idle until the system runs it."""
    if not _belongs_to_executor(thread):
        return False
    private: Any = thread
    try:
        executor = private._args[0]()
        if not executor._work_queue.empty():
            return True
        # Python 3.13's queue hands a job straight to a waiting thread.
        idle = sum(map(is_idle_executor, list(executor._threads)))
        return bool(executor._idle_semaphore._value < idle)
    except AttributeError:  # the thread or its executor is gone
        return False


################################################################
# A slow thread
################################################################


class SlowThread:
    """Keeps one thread call from returning until the next timer has fired.

    It holds the call in a `StuckCall`, which the clock does not wait for. The call
    stops at its first sleep, which is how a fake says "this is the slow part", or else
    when its function is about to return.
    """

    def __init__(self, thread_wait: float) -> None:
        self._call: Call | None = None
        self._give_up_at = time.monotonic() + thread_wait
        self._gate = StuckCall()
        self._started_at = trio.current_time()
        self.release = self._gate.release

    def run(self, job: Callable[[], object]) -> object:
        """On the worker thread."""
        profiler = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            return job()
        finally:
            sys.setprofile(profiler)
            self._gate()

    def _on_event(self, frame: FrameType, event: str, arg: object) -> None:
        calls_time_sleep = event == "c_call" and arg is time.sleep
        calls_our_sleep = event == "call" and frame.f_code is sleep.__code__
        # The end of the job would be too late for a call of this package's. By then
        # it counts as finished, and its `on_abandon` would not run.
        returns = event == "return" and frame.f_code is call_sync.__code__
        if calls_time_sleep or calls_our_sleep or (returns and current.call):
            self._call = current.call
            self._gate()

    def on_idle(self, workers: Workers) -> None:
        """Let the call go once the tasks have answered a timer, or if there is none."""
        if time.monotonic() < self._give_up_at:
            if self._call and self._call.owes_interrupt():
                return  # a hook that loses the race with its worker never runs
            if any(workers.busy()):
                return  # the answer may be a retry, which is to overtake this call
        left = trio.lowlevel.current_statistics().seconds_to_next_deadline
        if left == math.inf or (left > 0 and trio.current_time() > self._started_at):
            self.release()
