"""`slow_threads=True`."""

import time
from functools import partial

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.testing import sweep_cancellation

from ...helpers import PATIENCE
from .tools import assert_replays, blamed, bug_in, concerns

sweep = partial(sweep_cancellation, thread_wait=PATIENCE)


async def read_a_wrapped_iterator(fn):
    async with to_thread.wrap_iterator(fn() for _ in range(1)) as items:
        await items.receive()


@pytest.mark.parametrize("fn", [int, partial(time.sleep, 0.001)])
@pytest.mark.parametrize(
    "run_sync",
    [
        to_thread.run_sync,
        partial(trio.to_thread.run_sync, abandon_on_cancel=True),
        read_a_wrapped_iterator,
    ],
)
def test_a_bug_on_the_path_of_a_timeout(run_sync, fn):
    async def scenario(trial):
        slots = trio.Semaphore(0)
        with trial.cancellable():
            try:
                with trio.fail_after(1):
                    await run_sync(fn)
            except trio.TooSlowError:
                slots.release()
            finally:
                slots.release()
        assert slots.value == 1

    [warning] = sweep(scenario).warnings
    assert warning.startswith("a timeout never fired")
    bug = bug_in(scenario, slow_threads=True, thread_wait=PATIENCE)
    assert (bug.kind, blamed(bug)[:6]) == ("failed", "await ")
    if run_sync is not read_a_wrapped_iterator:  # whose steps depend on its thread
        assert_replays(scenario, bug)


@pytest.mark.parametrize("sleep", [time.sleep, to_thread.sleep])
def test_each_call_is_slow_in_one_run_and_is_abandoned_halfway(sleep):
    async def scenario(trial):
        def work(log):
            log.append("began")
            try:
                sleep(0)
            finally:
                log.append("ended")

        for number in range(2):
            with trio.move_on_after(1):
                log = []
                await to_thread.run_sync(work, log, on_abandon=lambda: hooks.append(1))
                continue
            slow.append((number, log[:]))
        with trial.cancellable():
            await trio.sleep(1)

    slow, hooks = [], []
    assert sweep(scenario, slow_threads=True).warnings == ()
    assert (slow, hooks) == ([(0, ["began"]), (1, ["began"])], [1, 1])


def test_only_the_next_timer_fires_and_no_timer_is_needed():
    async def scenario(trial):
        await trio.to_thread.run_sync(int)
        with trial.cancellable(), trio.fail_after(10):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep, 1)
                await to_thread.run_sync(int)
                times.add(trio.current_time())

    times = set()
    assert concerns(sweep(scenario, slow_threads=True)) == []
    assert times == {0, 1}


def test_a_task_that_polls_for_the_call_is_no_endless_loop():
    async def scenario(trial):
        future = to_thread.submit(int)
        while not future.done():
            time.sleep(0)
            await trio.lowlevel.checkpoint()
        with trial.cancellable():
            await trio.sleep(1)

    assert sweep(scenario, slow_threads=True, only=4).points == 1


def test_a_later_call_overtakes_the_slow_one():
    async def scenario(trial):
        def write(value):
            time.sleep(0)
            written.append(value)

        written = []
        with trio.move_on_after(1):
            await to_thread.run_sync(write, "old")
        await to_thread.run_sync(write, "new")
        await to_thread.wait_abandoned_done()
        orders.append(written)
        with trial.cancellable():
            await trio.sleep(1)

    for _ in range(10):
        orders = []
        sweep(scenario, slow_threads=True)
        assert orders.count(["new", "old"]) == 1
