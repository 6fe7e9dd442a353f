"""Attempts that never answer must not teach a `Hedger` to stop hedging."""

import random
from contextlib import suppress
from functools import partial

import pytest
import trio
from pytest import approx

from trio_abandon import Hedger, ScopeFailed

from ..helpers import fail, succeed
from .test_hedger import train


async def cancel_scope(hedger, fns):
    with trio.move_on_after(5):
        await hedger.run(*fns)


async def timeout_option(hedger, fns):
    with suppress(trio.TooSlowError):
        await hedger.run(*fns, timeout=5)


async def read_timeouts(hedger, fns):
    async def bounded(fn):
        with trio.fail_after(5):
            await fn()

    with suppress(ScopeFailed):
        await hedger.run(*(partial(bounded, fn) for fn in fns))


@pytest.mark.parametrize(
    ("give_up", "arrival_gap"),
    [
        (cancel_scope, 0.05),
        pytest.param(timeout_option, 10, marks=pytest.mark.slow),
        pytest.param(read_timeouts, 0.01, marks=pytest.mark.slow),
    ],
)
async def test_it_spends_its_budget_while_one_of_three_replicas_is_silent(
    autojump_clock, give_up, arrival_gap
):
    rng, hedger = random.Random(0), Hedger(budget=0.25)
    await train(hedger, 0.01, calls=50)

    def replica():
        silent = rng.random() < 1 / 3
        return partial(trio.sleep, 3600 if silent else rng.uniform(0.005, 0.01))

    delays = []
    async with trio.open_nursery() as nursery:
        for _ in range(600):
            nursery.start_soon(give_up, hedger, [replica(), replica()])
            await trio.sleep(arrival_gap)
            delays.append(hedger.statistics().delay)
    # A hedge that meets the silent replica too spends 5 s of the budget's time.
    assert hedger.statistics().hedges >= 0.85 * 600 * 0.25
    assert max(delays) < 0.2


async def test_the_answers_cap_the_delay(autojump_clock):
    hedger, healthy = Hedger(budget=0.5), partial(trio.sleep, 1)
    await train(hedger, 1)
    for first in [trio.sleep_forever, healthy] * 150:
        await hedger.run(first, healthy)
    assert hedger.statistics().delay == approx(2.02)


async def test_a_timeout_or_a_late_failure_is_no_sample(autojump_clock):
    hedger = Hedger(budget=0, burst=0)
    await train(hedger, 1)
    for give_up in cancel_scope, timeout_option, read_timeouts:
        await give_up(hedger, [trio.sleep_forever] * 2)
    assert hedger.statistics().delay == approx(1.01)


async def test_a_first_attempt_that_failed_is_no_sample(autojump_clock):
    hedger = Hedger()
    await train(hedger, 1)
    await hedger.run(partial(fail, OSError(), 1.5), partial(succeed, after=0.8))
    assert hedger.statistics().delay == approx(1.01)


async def test_hedges_in_vain_double_the_delay_until_a_call_succeeds(autojump_clock):
    hedger = Hedger()
    await train(hedger, 1)
    for delay in 2.02, 4.04, 8.08, 8.08:
        await cancel_scope(hedger, [trio.sleep_forever] * 2)
        assert hedger.statistics().delay == approx(delay)
    await train(hedger, 1, calls=1)
    assert hedger.statistics().delay == approx(1.01)


async def test_a_failover_in_vain_leaves_the_delay(autojump_clock):
    hedger = Hedger()
    await train(hedger, 1)
    await cancel_scope(hedger, [partial(fail, OSError()), trio.sleep_forever])
    assert hedger.statistics().delay == approx(1.01)


async def test_after_an_outage_it_finds_the_backup_again(autojump_clock):
    hedger = Hedger()
    await train(hedger, 1)
    for _ in range(3):
        await cancel_scope(hedger, [trio.sleep_forever] * 2)
    for _ in range(22):
        await cancel_scope(hedger, [trio.sleep_forever, succeed])
    assert hedger.statistics().wins == 2
