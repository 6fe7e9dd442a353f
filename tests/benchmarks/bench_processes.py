"""`run_process` against `trio.run_process`, with no child that resists."""

import os
from functools import partial

import trio

from trio_abandon import run_process

from .harness import compare


async def to_its_end(run):
    await run(["true"], capture_stdout=True)


async def start_and_cancel(run, count=1):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            await nursery.start(run, ["sleep", "60"])
        nursery.cancel_scope.cancel()


async def rows(suffix):
    for work, async_fn, calls in [
        ("a command to its end", to_its_end, 20),
        ("a start and a cancel", start_and_cancel, 20),
        ("100 starts, one cancel", partial(start_and_cancel, count=100), 1),
    ]:
        rivals = {"trio": (partial(async_fn, trio.run_process), 2)}
        ours = partial(async_fn, run_process)
        await compare(work + suffix, ours, rivals, calls=calls, rounds=11)


async def run():
    await rows("")
    # On Linux, the search for a session's members looks at every process.
    async with trio.open_nursery() as nursery:
        for _ in range(500):
            await nursery.start(trio.run_process, ["sleep", "600"])
        await rows(", 500 other processes")
        nursery.cancel_scope.cancel()


def main():
    if os.name == "posix":
        trio.run(run)
    else:
        print("needs the programs true and sleep")
