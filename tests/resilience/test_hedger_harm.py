"""What keeps hedges from doing harm: their time, their record and the limiter."""

import math
import random
from functools import partial

import pytest
import trio

from trio_abandon import Hedger, RateLimiter, ScopeFailed

from ..helpers import fail, succeed
from .test_hedger import counts, train


@pytest.mark.parametrize("delay", [None, 0.02])
async def test_heavy_calls_do_not_multiply_the_work(autojump_clock, delay):
    rng, hedger = random.Random(1), Hedger(delay=delay)
    needed = done = 0

    async def work(seconds):
        nonlocal done
        start = trio.current_time()
        try:
            # The hedges of heavy calls often win, so only their time can stop them.
            await trio.sleep(seconds * rng.uniform(0.5, 1.5))
        finally:
            done += trio.current_time() - start

    for _ in range(1500):
        seconds = 1 if rng.random() < 0.03 else 0.01
        needed += seconds
        await hedger.run(partial(work, seconds), partial(work, seconds))
    assert hedger.statistics().wins > 0
    assert done / needed < 1.15


async def test_hedges_that_never_win_thin_out_until_one_does(autojump_clock):
    hedger = Hedger(budget=1, delay=1)

    async def hedges_in(calls, second):
        before = hedger.statistics().hedges
        for _ in range(calls):
            await hedger.run(partial(trio.sleep, 1.1), partial(trio.sleep, second))
        return hedger.statistics().hedges - before

    assert await hedges_in(40, second=5) == 40
    assert await hedges_in(50, second=5) == 5
    assert await hedges_in(30, second=0) >= 20


async def test_a_stuck_call_is_hedged_whatever_the_record(autojump_clock):
    hedger = Hedger(budget=1, delay=1)
    await train(hedger, 1.1, calls=42)
    start = trio.current_time()
    assert await hedger.run(partial(trio.sleep, math.inf), partial(succeed, 2)) == 2
    assert trio.current_time() - start == pytest.approx(4)

    # Now that it has seen a stall, the next one is hedged on time, though it is rare.
    await train(hedger, 1.1, calls=150)
    start = trio.current_time()
    assert await hedger.run(partial(trio.sleep, math.inf), partial(succeed, 2)) == 2
    assert trio.current_time() - start == pytest.approx(1)


async def test_each_extra_attempt_takes_a_token_or_is_not_made(autojump_clock):
    hedger = Hedger(delay=1, limiter=RateLimiter(0.001, burst=2))
    slow, broken = partial(succeed, "slow", 5), partial(fail, OSError())
    quick = partial(succeed, "quick")
    assert await hedger.run(quick, quick) == "quick"  # a first attempt takes none
    assert await hedger.run(slow, quick) == "quick"
    assert await hedger.run(broken, quick) == "quick"
    assert await hedger.run(slow, quick) == "slow"
    with pytest.raises(ScopeFailed):
        await hedger.run(broken, quick)
    assert trio.current_time() == 6
    expected = {"calls": 5, "hedges": 1, "failovers": 1, "wins": 2, "denied": 2}
    assert counts(hedger) == expected


async def test_a_refusal_by_the_budget_or_the_limiter_spends_neither(autojump_clock):
    limiter = RateLimiter(0.001, burst=2)
    slow, quick = partial(succeed, "slow", 5), partial(succeed, "quick")
    hedger = Hedger(budget=0, burst=1, delay=1, limiter=limiter)
    limiter.pause(10)
    assert await hedger.run(slow, quick) == "slow"
    await trio.sleep(10_000)
    assert [await hedger.run(slow, quick) for _ in range(2)] == ["quick", "slow"]
    with trio.fail_after(1):
        await limiter.acquire()


def test_the_limiter_must_be_a_rate_limiter():
    with pytest.raises(TypeError, match="limiter"):
        Hedger(limiter=trio.CapacityLimiter(1))
