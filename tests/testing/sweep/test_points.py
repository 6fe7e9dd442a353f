"""Which points a sweep tries, in which orders, and what their numbers mean."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.testing import sweep_cancellation

from ...helpers import PATIENCE
from .tools import assert_replays, blamed, bug_in


def story(seed, only):
    """A letter for each thing that a task does in one run; a capital if cancelled."""

    async def scenario(trial):
        log.clear()
        send, receive = trio.open_memory_channel(0)

        def note(letter):
            log.append(letter.upper() if block and block.cancel_called else letter)

        async def produce():
            with send:
                for _ in range(3):
                    note("p")
                    await trio.sleep(1)
                    with suppress(trio.WouldBlock):
                        send.send_nowait(None)

        async def consume(letter):
            try:
                async for _ in receive:
                    note(letter)
                    await trio.lowlevel.checkpoint()
            finally:
                note(letter)

        block = None
        async with trio.open_nursery() as outside:
            outside.start_soon(produce)
            outside.start_soon(trio.sleep, 1)
            with trial.cancellable() as block:
                async with trio.open_nursery() as inside:
                    for letter in "abc":
                        inside.start_soon(consume, letter)
            note("x")

    log = []
    sweep_cancellation(scenario, seed=seed, only=only)
    return "".join(log)


@pytest.mark.parametrize("seed", [0, 7])
def test_the_points_of_version_0_1_keep_their_numbers(seed):
    recorded = Path(__file__).with_name("points-of-0.1.json").read_text()
    stories = json.loads(recorded)[str(seed)]
    assert [story(seed, n) for n in range(1, len(stories) + 1)] == stories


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
        assert ", just before a " in str(bug)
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


def test_the_fixed_orders_are_tried_once_and_only_where_they_can_matter():
    async def scenario(trial, children):
        async def child():
            await trio.sleep(1)

        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                for _ in range(children):
                    nursery.start_soon(child)

    def points(children, **options):
        return sweep_cancellation(
            partial(scenario, children=children), **options
        ).points

    seeded = points(2, schedules=2) - points(2, seed=1)
    assert 3 * seeded < points(2) < 5 * seeded + 2
    assert points(1, schedules=2) == 2 * points(1)
    with pytest.raises(ValueError, match="only is 1000, but with seed 0"):
        points(2, only=1000)
