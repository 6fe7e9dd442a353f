"""A sweep of N runs against N plain runs on a virtual clock, and its memory."""

import gc
import sys
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import trio
import trio.testing

import trio_abandon
from trio_abandon.testing import sweep_cancellation

from .harness import compare, report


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


def memory_growth(runs):
    """Python's allocated blocks at the end of a long search, against a tenth of it."""

    async def scenario(trial):
        nonlocal count
        count += 1
        if count in (runs // 10, runs):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        # The shortest runs that there are enough of.
        with trial.cancellable():
            for _ in range(20):
                with suppress(OSError):
                    trial.maybe_fail(OSError)
            await trio.lowlevel.checkpoint()

    count, blocks = 0, []
    sweep_cancellation(scenario, depth=9, max_points=runs)
    return blocks[1] / blocks[0]


def main():
    deep = {"depth": 2, "stalls": True, "max_points": 1500}
    for scenario, options in [
        (one_task, {}),
        (pipeline, {}),
        (wide_scope, {}),
        (pipeline, deep),
    ]:
        sweep = partial(sweep_cancellation, scenario, **options)
        runs = sweep().points + 1
        # The harness runs in Trio, so both rivals go to a thread.
        ours = partial(trio.to_thread.run_sync, sweep)
        plain = partial(trio.to_thread.run_sync, run_plainly, scenario, runs)
        work = f"{scenario.__name__}, depth {options.get('depth', 1)}, {runs} runs"
        rivals = {"as many plain runs": (plain, 2.5)}
        trio.run(partial(compare, work, ours, rivals, rounds=3))
    report("memory after 100,000 runs / after 10,000", memory_growth(100_000), 1.1)
