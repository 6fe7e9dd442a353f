"""Setting ``max_running`` while the limiter is in use."""

import functools
import math
import random

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.to_thread import AbandonLimiter, submit

from ...helpers import PATIENCE
from ..tools import Gate, Peak, counts, leaves_no_call, wait_for  # noqa: F401


def test_raising_starts_calls_at_once_and_lowering_stops_none():
    limiter, gates = AbandonLimiter(1), [Gate(n) for n in range(5)]
    futures = [submit(gate, limiter=limiter) for gate in gates]
    limiter.max_running = 3
    assert (limiter.max_running, counts(limiter)) == (3, (3, 2, 0))
    limiter.max_running = 1
    assert counts(limiter) == (3, 2, 0)
    for gate, in_use in zip(gates, ["2/1", "1/1"], strict=False):
        gate.open()
        wait_for(lambda in_use=in_use: in_use in repr(limiter))
        assert counts(limiter)[1] == 2
    gates[2].open()
    wait_for(lambda: counts(limiter) == (1, 1, 0))
    limiter.max_running = math.inf
    assert counts(limiter) == (2, 0, 0)
    gates[3].open()
    gates[4].open()
    assert [future.result(PATIENCE) for future in futures] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("bad", [0, -1, 1.5, math.nan, True, None, "2"])
def test_a_bad_value_changes_nothing(bad):
    limiter = AbandonLimiter(7)
    with pytest.raises((TypeError, ValueError), match="max_running"):
        limiter.max_running = bad
    assert limiter.max_running == 7


async def test_no_call_is_lost_under_load():
    limiter, peak, rng, got = AbandonLimiter(1), Peak(), random.Random(0), []
    run = functools.partial(to_thread.run_sync, limiter=limiter)

    def work(n):
        limiter.max_running = rng.randint(1, 6)
        return peak.work(n)

    async def call(n):
        got.append(await run(work, n))

    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            futures = [submit(work, n, limiter=limiter) for n in range(300)]
            for n in range(300, 600):
                nursery.start_soon(call, n)
    got += [future.result(PATIENCE) for future in futures]
    assert sorted(got) == list(range(600))
    assert peak.most <= 6
