"""A sweep of N points against N plain runs of its scenario on a virtual clock."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import trio
import trio.testing

import trio_abandon
from trio_abandon.testing import sweep_cancellation

from .harness import compare


async def one_task(trial):
    lock = trio.Lock()
    with trial.cancellable():
        for _ in range(10):
            async with lock:
                await trio.sleep(1)


async def pipeline(trial):
    send, receive = trio.open_memory_channel(0)

    async def produce():
        async with send:
            for item in range(20):
                await send.send(item)

    async def consume():
        async for _ in receive:
            await trio.sleep(1)

    with trial.cancellable():
        async with trio.open_nursery() as nursery:
            for async_fn in (produce, consume, consume):
                nursery.start_soon(async_fn)


async def wide_scope(trial):
    with trial.cancellable():
        await trio_abandon.gather(*(partial(trio.sleep, n) for n in range(30)))


def run_plainly(scenario, times):
    trial = SimpleNamespace(cancellable=nullcontext)
    for _ in range(times):
        trio.run(scenario, trial, clock=trio.testing.MockClock(autojump_threshold=0))


def main():
    for scenario in (one_task, pipeline, wide_scope):
        points = sweep_cancellation(scenario).points
        # The harness runs in Trio, so both rivals go to a thread.
        ours = partial(trio.to_thread.run_sync, sweep_cancellation, scenario)
        plain = partial(trio.to_thread.run_sync, run_plainly, scenario, points)
        work = f"sweep of {scenario.__name__}, {points} points"
        trio.run(partial(compare, work, ours, {"as many runs": (plain, 3)}, rounds=3))
