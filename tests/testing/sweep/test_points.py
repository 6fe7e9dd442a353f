"""Which points a sweep tries, and in which orders."""

from functools import partial

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.testing import sweep_cancellation

from ...helpers import PATIENCE
from .tools import assert_replays, blamed, bug_in


async def spawn_outside(nursery, hand_over):
    async def sender():
        await trio.sleep(1)
        hand_over()

    nursery.start_soon(sender)


async def spawn_system_task(nursery, hand_over):
    async def sender():
        await trio.sleep(1)
        hand_over()

    trio.lowlevel.spawn_system_task(sender)


async def call_in_from_a_thread(nursery, hand_over):
    run_sync_soon = trio.lowlevel.current_trio_token().run_sync_soon

    async def sender():
        await trio.sleep(1)
        await to_thread.run_sync(run_sync_soon, hand_over)

    nursery.start_soon(sender)


@pytest.mark.parametrize(
    "start", [spawn_outside, spawn_system_task, call_in_from_a_thread]
)
def test_a_hand_over_in_the_tick_of_the_cancellation(start):
    async def scenario(trial, fixed=False):
        waiters, kept, box, event = [], [], [], trio.Event()

        def hand_over():
            (waiters.pop() if waiters else kept).append("item")
            event.set()

        async with trio.open_nursery() as nursery:
            await start(nursery, hand_over)
            with trial.cancellable():
                waiters.append(box)
                try:
                    await event.wait()
                finally:
                    waiters.clear()
                    if fixed and box:
                        kept.append(box.pop())
                kept += box
        await event.wait()
        assert kept == ["item"]

    for seed in range(3):
        bug = bug_in(scenario, seed=seed, thread_wait=PATIENCE)
        assert (bug.kind, blamed(bug)) == ("failed", "await event.wait()")
        assert "cancelled just before a " in str(bug)
    if start is not call_in_from_a_thread:  # whose timing can shift the numbers
        assert_replays(scenario, bug)
    fixed = partial(scenario, fixed=True)
    assert sweep_cancellation(fixed, thread_wait=PATIENCE).warnings == ()


@pytest.mark.parametrize("unwinding", ["ab", "ba"])
@pytest.mark.parametrize("starting", ["ab", "ba"])
def test_any_order_of_two_tasks_is_found_under_every_seed(starting, unwinding):
    async def scenario(trial):
        started, unwound = [], []

        async def work(name):
            started.append(name)
            try:
                await trio.sleep(1)
            except trio.Cancelled:
                unwound.append(name)
                raise

        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(work, "a")
                nursery.start_soon(work, "b")
        assert (started, unwound) != (list(starting), list(unwinding))

    for seed in range(6):
        bug = bug_in(scenario, seed=seed)
        assert bug.kind == "failed"
        assert_replays(scenario, bug)


def test_a_scenario_that_fails_in_another_order_says_so():
    async def scenario(trial):
        async def note(name):
            order.append(name)

        order = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(note, "a")
            nursery.start_soon(note, "b")
        with trial.cancellable():
            first.append(order)
        assert order == first[0]

    first = []
    bug = bug_in(scenario)
    assert (bug.kind, "only" in bug.replay) == ("fails uncancelled", True)
    assert_replays(scenario, bug)
