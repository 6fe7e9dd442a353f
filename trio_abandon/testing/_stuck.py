"""A call that hangs until the test says so, and a check that nothing waits for it.

Unlike a sweep, both work in the test's own Trio run, with one cancellation.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVarTuple, final

import outcome
import trio
import trio.testing
from trio.lowlevel import Task, in_trio_run

from .._cancel._latch import Latch
from .._util._checks import (
    call_async,
    check_callable,
    check_number,
    name_of,
    require_trio,
)
from ..to_thread._calls import _registry
from ..to_thread._calls._call import Call, current
from ._stacks import render, task_stack
from ._sweep._clock import exceeds


class Waiter(NamedTuple):
    stuck: StuckCall
    thread: int
    #: What the thread is the worker of, if `to_thread` started it.
    call: Call | None


_waiters: dict[object, Waiter] = {}

#: When it is set, it releases the calls made in this context, and lists them.
overdue: ContextVar[Latch[list[StuckCall]]] = ContextVar("overdue")


def waiters() -> dict[object, Waiter]:
    """The threads that a `StuckCall` holds now, in the whole process."""
    return {
        key: waiter
        for key, waiter in _waiters.copy().items()
        if not waiter.stuck._released.get()
    }


@final
class StuckCall:
    """A stand-in for a blocking function that hangs, such as a dead server's ``recv``.

    Call it on any threads, with any arguments. Every call blocks until `release`, and
    then returns ``None``. A sweep's virtual clock never waits for it.

    Cancelling the task that waits for the thread does not release the call, just as it
    would not end a real ``recv``. So `release` can stand in for what frees the thread::

        stuck = StuckCall()
        with trio.move_on_after(1):
            await to_thread.run_sync(stuck, on_abandon=stuck.release)
    """

    def __init__(self) -> None:
        self._started: Latch[bool] = Latch()
        self._released: Latch[bool] = Latch()

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        if in_trio_run():
            raise RuntimeError(
                "a StuckCall on the Trio thread would stop every task:"
                " call it in a worker thread"
            )
        # First, or a sweep's clock could jump while this wake-up is still to come.
        self._started.set(True)
        key = object()
        _waiters[key] = Waiter(self, threading.get_ident(), current.call)
        latch = overdue.get(None) or Latch()
        try:
            if not self._released.get():
                latch.add(key, lambda _: self._give_up(latch))
            self._released.wait_sync()
        finally:
            latch.remove(key)
            del _waiters[key]

    def _give_up(self, latch: Latch[list[StuckCall]]) -> None:
        held = latch.get()
        assert held is not None
        held.append(self)
        self.release()

    def release(self) -> None:
        """Let every call return, now and later. Safe from any thread, and to repeat."""
        self._released.set(True)

    async def wait_started(self) -> None:
        """Wait until a thread has called it. Cancelling this releases nothing."""
        require_trio("StuckCall.wait_started()")
        await self._started.wait()


################################################################
# One cancellation
################################################################

Ts = TypeVarTuple("Ts")

#: Real seconds of quiet after which the call counts as blocked: time for a worker
#: thread to begin.
_CUSHION = 0.02
#: A call that never blocks is cancelled after this many task steps.
_MAX_STEPS = 1000
#: If it or another task keeps waking, after this many real seconds of waiting in all.
_MAX_WAIT = 0.1


async def assert_cancels_promptly(
    async_fn: Callable[[*Ts], Awaitable[object]], *args: *Ts, within: float = 1.0
) -> None:
    """Start ``async_fn(*args)``, cancel it once it blocks, and time its exit.

    It fails if the call ends before it can be cancelled, or more than ``within``
    seconds of Trio's clock afterwards. The call's own error comes out ungrouped::

        async def test_a_hung_query_can_be_left(stuck_call):
            await assert_cancels_promptly(to_thread.run_sync, stuck_call, within=0.5)

    Cancelling this function cancels the call too.

    Trio cannot leave a task behind, so this returns only when the call has. If that is
    overdue, any `StuckCall` that it has entered is released. To catch code that may
    never exit, use `sweep_cancellation`.
    """
    __tracebackhide__ = True
    check_callable("async_fn", async_fn)
    check_number("within", within)
    require_trio("assert_cancels_promptly()")
    coro = call_async("async_fn", async_fn, args)
    name = name_of(async_fn)
    held: list[StuckCall] = []
    give_up: Latch[list[StuckCall]] = Latch()
    scope, ended = trio.CancelScope(), trio.Event()
    result: outcome.Outcome[object] = outcome.Value(None)
    ended_at = 0.0

    async def call() -> None:
        nonlocal result, ended_at
        overdue.set(give_up)
        try:
            with scope:
                await coro
        except Exception as exc:
            result = outcome.Error(exc)
        ended_at = trio.current_time()
        ended.set()

    where: list[str] = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, name=name)
        try:
            await _wait_blocked()
            too_early, cancelled_at = ended.is_set(), trio.current_time()
            scope.cancel("assert_cancels_promptly")
            with _no_jump_past_threads(within), trio.move_on_after(within):
                await ended.wait()
            for task in nursery.child_tasks:
                where = ["It was waiting here:", *render(task_stack(task))]
        finally:
            if not ended.is_set():
                give_up.set(held)

    result.unwrap()
    if too_early:
        raise AssertionError(f"{name} returned before it could be cancelled")
    if held or exceeds(ended_at - cancelled_at, within):
        summary = f"{name} was still running {within:g} s after it was cancelled."
        raise AssertionError("\n".join([summary, *where]))


class _Limit(trio.abc.Instrument):
    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._steps = 0
        self._waited = self._waiting_since = 0.0

    def before_io_wait(self, timeout: float) -> None:
        self._waiting_since = time.monotonic()

    def after_io_wait(self, timeout: float) -> None:
        self._waited += min(timeout, time.monotonic() - self._waiting_since)
        if self._waited > _MAX_WAIT:
            self.scope.cancel()

    def after_task_step(self, task: Task) -> None:
        self._steps += 1
        if self._steps == _MAX_STEPS:
            self.scope.cancel()


async def _wait_blocked() -> None:
    limit = _Limit()
    trio.lowlevel.add_instrument(limit)
    try:
        with limit.scope:
            await trio.testing.wait_all_tasks_blocked(_CUSHION)
    finally:
        trio.lowlevel.remove_instrument(limit)


@contextmanager
def _no_jump_past_threads(seconds: float) -> Iterator[None]:
    """An autojumping clock would time out a thread that needs a millisecond."""
    clock = trio.lowlevel.current_clock()
    if not isinstance(clock, trio.testing.MockClock) or not (
        trio.testing.active_thread_count() or _registry.calls
    ):
        yield
        return
    threshold = clock.autojump_threshold
    clock.autojump_threshold = max(threshold, seconds)
    try:
        yield
    finally:
        clock.autojump_threshold = threshold
