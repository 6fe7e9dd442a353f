"""How cost and memory grow with the number of subtasks, callbacks and bridges."""

import gc
import statistics
import tracemalloc
from contextlib import suppress
from functools import partial

import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import CancelToken, Joiner, ScopeFailed, open_scope

from .harness import measure, report

SMALL, LARGE = 10_000, 100_000


async def bare_tasks(count):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(trio.lowlevel.checkpoint)


async def subtasks(count):
    async with open_scope() as scope:
        for _ in range(count):
            scope.fork(trio.lowlevel.checkpoint)


async def shared_failures(count):
    async def fail():
        raise error

    error = OSError()
    with suppress(ScopeFailed):
        async with open_scope(Joiner.any_successful()) as scope:
            for index in range(count):
                scope.fork(fail, name=str(index))


async def callbacks(count):
    token = CancelToken()
    for _ in range(count):
        token.on_cancel(int)
    token.cancel()


async def bridged_scopes(count):
    async def listen():
        with token.move_on_cancel():
            await trio.sleep_forever()

    token = CancelToken()
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(listen)
        await wait_all_tasks_blocked()
        token.cancel()


async def growth():
    kinds = [bare_tasks, subtasks, shared_failures, callbacks, bridged_scopes]
    times = await measure(
        {(kind, n): partial(kind, n) for kind in kinds for n in (SMALL, LARGE)},
        rounds=3,
    )
    bare = None
    for kind in kinds:
        small, large = (statistics.median(times[kind, n]) / n for n in (SMALL, LARGE))
        name = kind.__name__.replace("_", " ")
        note = f"{small * 1e6:.1f} to {large * 1e6:.1f} us each"
        work = f"{name}: cost of each, {LARGE:,} / {SMALL:,}"
        report(work, large / small, bare, note=note)
        bare = bare or round(large / small, 2)


async def bytes_per_task(start, async_fn):
    gc.collect()
    tracemalloc.start()
    for _ in range(SMALL):
        start(async_fn)
    await wait_all_tasks_blocked()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / SMALL


async def memory():
    async def idle():
        await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        bare = await bytes_per_task(nursery.start_soon, idle)
        nursery.cancel_scope.cancel()
    async with open_scope() as scope:
        ours = await bytes_per_task(scope.fork, idle)
        scope.cancel()
    note = f"{ours:,.0f} against {bare:,.0f} bytes"
    report("memory of a live subtask / bare task", ours / bare, 1.25, note=note)


def main():
    trio.run(memory)
    trio.run(growth)
