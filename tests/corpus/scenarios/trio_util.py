"""Scenarios for trio-util."""

import trio
import trio_util


async def waiting_ends_its_tasks(trial):
    value = trio_util.AsyncValue(0)

    async def count():
        for value.value in range(3):
            await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(count)
        with trial.cancellable():
            async with trio_util.move_on_when(value.wait_value, 2):
                await trio_util.wait_any(value.wait_transition, trio.sleep_forever)
                await trio.sleep_forever()
    assert await value.wait_value(2) == 2


async def generator_cleans_up(trial):
    running = set()

    @trio_util.trio_async_generator
    async def numbers():
        running.add(numbers)
        try:
            for number in range(2):
                await trio.sleep(1)
                yield number
        finally:
            running.clear()

    with trial.cancellable():
        async with numbers() as channel:
            assert [number async for number in channel] == [0, 1]
    assert not running
