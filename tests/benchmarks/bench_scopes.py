"""Scopes against a hand-written nursery and other libraries doing the same work."""

from functools import partial

import aiometer
import aioresult
import anyio
import trio

from trio_abandon import CancelToken, Joiner, map_concurrently, open_scope, race

from .harness import compare


async def work(value):
    await trio.lowlevel.checkpoint()
    return value


async def fan_out(count):
    async with open_scope(Joiner.all_successful()) as scope:
        for index in range(count):
            scope.fork(work, index)
    return scope.result()


async def fan_out_by_hand(open_nursery, count):
    results = [None] * count

    async def store(index):
        results[index] = await work(index)

    async with open_nursery() as nursery:
        for index in range(count):
            nursery.start_soon(store, index)
    return results


async def fan_out_aioresult(count):
    async with trio.open_nursery() as nursery:
        captures = [
            aioresult.ResultCapture.start_soon(nursery, work, index)
            for index in range(count)
        ]
    return [capture.result() for capture in captures]


RACERS = (partial(work, "won"), trio.sleep_forever)


async def race_by_hand(open_nursery):
    winner = None

    async def attempt(async_fn):
        nonlocal winner
        winner = await async_fn()
        nursery.cancel_scope.cancel()

    async with open_nursery() as nursery:
        for async_fn in RACERS:
            nursery.start_soon(attempt, async_fn)
    return winner


async def enter_bridges(token):
    for _ in range(1000):
        with token.move_on_cancel():
            pass


async def enter_cancel_scopes():
    for _ in range(1000):
        with trio.CancelScope():
            pass


async def run():
    for count, calls, aioresult_target in [(3, 300, None), (3000, 1, 1)]:
        rivals = {
            "nursery": (partial(fan_out_by_hand, trio.open_nursery, count), 1.2),
            "anyio": (partial(fan_out_by_hand, anyio.create_task_group, count), 0.6),
            "aioresult": (partial(fan_out_aioresult, count), aioresult_target),
        }
        ours = partial(fan_out, count)
        await compare(f"fan-out of {count:,}", ours, rivals, calls=calls)
    rivals = {
        "nursery": (partial(race_by_hand, trio.open_nursery), 1.2),
        "anyio": (partial(race_by_hand, anyio.create_task_group), 0.6),
    }
    await compare("race of 2", partial(race, *RACERS), rivals, calls=300)
    await compare(
        "map_concurrently, 1,000 items, limit 50",
        partial(map_concurrently, work, range(1000), limit=50),
        {
            "aiometer": (
                lambda: aiometer.run_all(
                    [partial(work, item) for item in range(1000)], max_at_once=50
                ),
                0.25,
            )
        },
        rounds=15,
    )
    await compare(
        "move_on_cancel in and out, 1,000 times",
        partial(enter_bridges, CancelToken()),
        {"CancelScope": (enter_cancel_scopes, 2)},
    )


def main():
    trio.run(run)
