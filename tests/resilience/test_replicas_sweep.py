"""Wherever a call to `Replicas` is cancelled, nothing is lost or stays busy."""

import math

import pytest
import trio

from trio_abandon import Hedger, Replicas
from trio_abandon.testing import sweep_cancellation

# The seconds that each target takes, in order. `None` refuses.
FLEETS = {"failover": [None, 1], "hedge": [math.inf, 1], "tie": [None, 2, 1]}


async def wait(seconds):
    if seconds is None:
        await trio.sleep(0.5)
        raise ConnectionRefusedError
    await trio.sleep(seconds)


async def use_run(replicas, opened, closed):
    async def attempt(seconds):
        await wait(seconds)
        opened.append(seconds)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return seconds

    closed.append(await replicas.run(attempt, discard=closed.append))


async def use_stream(replicas, opened, closed):
    async def source(seconds):
        opened.append(seconds)
        try:
            await wait(seconds)
            yield 1
            await trio.sleep(1)
            yield 2
        finally:
            closed.append(seconds)

    async with replicas.stream(source) as items:
        assert [item async for item in items] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("fleet", FLEETS)
@pytest.mark.parametrize("use", [use_run, use_stream])
def test_sweep(use, fleet):
    async def scenario(trial):
        hedger, opened, closed = Hedger(delay=1), [], []
        replicas = Replicas(FLEETS[fleet], hedger=hedger, max_attempts=3, in_order=True)
        with trial.cancellable():
            await use(replicas, opened, closed)
        assert sorted(opened, key=str) == sorted(closed, key=str)
        assert hedger.statistics().running == 0
        assert {row.running for row in replicas.statistics()} == {0}
        assert replicas.statistics()[-1].failures == 0

    assert sweep_cancellation(scenario, schedules=2).points >= 5
