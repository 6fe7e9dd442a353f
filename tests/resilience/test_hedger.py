"""What a `Hedger` adds to `hedge`: the budget, the learned delay and the books."""

import gc
import math
import tracemalloc
from dataclasses import asdict
from functools import partial

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from trio_abandon import CancelToken, Hedger, Rejected, ScopeFailed, TokenCancelled
from trio_abandon._resilience._hedger_state import DelayEstimate

from ..benchmarks.bench_hedging import percentile, tail
from ..helpers import fail, logged, succeed
from .attempts import Script, run_virtual


def counts(hedger):
    """The counters that are not zero."""
    stats = asdict(hedger.statistics())
    return {name: n for name, n in stats.items() if n and name != "delay"}


async def train(hedger, seconds, calls=20):
    for _ in range(calls):
        await hedger.run(partial(trio.sleep, seconds), partial(trio.sleep, seconds))


async def test_with_no_budget_the_first_attempt_runs_on(autojump_clock):
    script, hedger = Script(), Hedger(budget=0, burst=0, delay=1)
    assert await hedger.run(script(500, "a"), script(0, "b")) == "a"
    assert script.starts == [0]
    assert counts(hedger) == {"calls": 1, "denied": 1}


@pytest.mark.parametrize("delay", [0, 1, 100])
async def test_with_no_budget_a_failure_comes_at_once(autojump_clock, delay):
    script, hedger = Script(), Hedger(budget=0, burst=0, delay=delay)
    with pytest.RaisesGroup(OSError):
        await hedger.run(script(5, OSError()), script(0))
    assert (script.starts, script.now) == ([0], 5)


async def test_a_refused_failover_leaves_the_other_attempt_running(autojump_clock):
    script, hedger = Script(), Hedger(budget=0, burst=1, delay=1)
    assert await hedger.run(script(9, "a"), script(0, OSError()), script(0)) == "a"
    assert counts(hedger) == {"calls": 1, "hedges": 1, "denied": 1}


async def test_a_refused_call_hedges_once_others_have_earned_it(autojump_clock):
    script, hedger = Script(), Hedger(budget=0.25, burst=0, delay=1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(hedger.run, script(99), script(1))
        await trio.sleep(2.5)
        await train(hedger, 0, calls=3)
    assert (script.starts, script.now) == ([0, 4], 5)


async def test_a_refused_call_asks_again_when_its_attempt_fails(autojump_clock):
    script, hedger = Script(), Hedger(budget=0.25, burst=0, delay=1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(hedger.run, script(3, OSError()), script(1))
        await trio.sleep(2.5)
        await train(hedger, 0, calls=3)
    assert script.starts == [0, 3]


async def test_good_times_save_up_only_the_burst(autojump_clock):
    hedger = Hedger(budget=0.125, burst=3, delay=1)
    await train(hedger, 0, calls=200)
    await train(hedger, 2, calls=16)
    assert hedger.statistics().hedges == 3 + 16 * 0.125


async def test_a_batch_may_spend_all_that_it_earns(autojump_clock):
    hedger = Hedger(budget=0.125, burst=3, delay=1)
    async with trio.open_nursery() as nursery:
        for number in range(400):
            nursery.start_soon(train, hedger, 9 if number % 2 else 0.5, 1)
    assert hedger.statistics().hedges == 3 + 200 * 0.125  # half were still running


@pytest.mark.slow
@given(
    st.sampled_from([0, 0.05, 0.3, 1.5]),
    st.sampled_from([0, 0.5, 2]),
    st.lists(
        st.tuples(
            st.integers(0, 10),
            st.integers(0, 8),
            st.lists(
                st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=4
            ),
        ),
        max_size=15,
    ),
)
def test_the_books_match_what_was_started(budget, burst, calls):
    hedger, started = Hedger(budget=budget, burst=burst, delay=1), []

    async def attempt(index, seconds, ok):
        started.append(index)
        assert sum(map(bool, started)) <= budget * hedger.statistics().calls + burst
        await (succeed(None, seconds) if ok else fail(OSError(), seconds))

    async def call(arrival, patience, plan):
        await trio.sleep(arrival)
        fns = [partial(attempt, i, *each) for i, each in enumerate(plan)]
        with trio.move_on_after(patience):
            try:
                await hedger.run(*fns, tolerate=OSError)
            except* OSError:
                pass

    async def main():
        async with trio.open_nursery() as nursery:
            for each in calls:
                nursery.start_soon(call, *each)

    run_virtual(main)
    stats = hedger.statistics()
    assert (stats.running, stats.calls) == (0, started.count(0))
    assert stats.hedges + stats.failovers == len(started) - stats.calls


async def test_a_stopped_call_spends_nothing(autojump_clock):
    script, hedger, token = Script(), Hedger(delay=2), CancelToken()

    async def stop():
        token.cancel()
        raise OSError

    with trio.move_on_after(2):
        await hedger.run(script(9), script(0))
    for _ in range(2):  # the second time, it is cancelled beforehand
        with pytest.raises(TokenCancelled):
            await hedger.run(stop, script(0), token=token)
    assert counts(hedger) == {"calls": 2}


async def test_on_hedge_and_the_counters(autojump_clock):
    script, seen = Script(), []
    hedger = Hedger(delay=2, on_hedge=lambda *args: seen.append(args))
    fns = script(99), script(1, error := OSError()), script(1, 0), script(1, "d")
    assert await hedger.run(*fns, accept=bool) == "d"
    assert seen[:2] == [(1, None), (2, error)]
    assert [(index, type(cause)) for index, cause in seen[2:]] == [(3, Rejected)]
    assert counts(hedger) == {"calls": 1, "hedges": 1, "failovers": 2, "wins": 1}


async def test_a_generator_behind_on_hedge_is_logged(autojump_clock, caplog):
    script, hedger = Script(), Hedger(delay=1, on_hedge=lambda *args: (_ for _ in args))
    assert await hedger.run(script(9), script(1, "b")) == "b"
    assert "generator function" in caplog.text


async def test_an_error_in_on_hedge_is_logged(autojump_clock, caplog):
    script, hedger = Script(), Hedger(delay=1, on_hedge=lambda *_: 1 / 0)
    assert await hedger.run(script(9), script(1, "b")) == "b"
    [(level, error)] = logged(caplog)
    assert (level, type(error)) == ("ERROR", ZeroDivisionError)


async def test_before_it_has_samples_it_only_fails_over(autojump_clock):
    script, hedger = Script(), Hedger()
    assert await hedger.run(script(999, OSError()), script(1, "b")) == "b"
    assert script.starts == [0, 999]
    await train(hedger, 1, calls=19)
    assert hedger.statistics().delay == math.inf
    await train(hedger, 1, calls=1)
    assert hedger.statistics().delay == approx(1.01)
    assert "delay 1.01 s" in repr(hedger)


async def test_the_learned_delay_stays_within_its_bounds(autojump_clock):
    hedger = Hedger(budget=1, min_delay=2, max_delay=3)
    assert hedger.statistics().delay == 3
    await train(hedger, 1)
    assert hedger.statistics().delay == 2
    await train(hedger, 9, calls=100)
    assert hedger.statistics().delay == 3


@pytest.mark.parametrize("seconds", [0.1, 0])
async def test_steady_latency_is_never_hedged(autojump_clock, seconds):
    hedger = Hedger()
    await train(hedger, seconds, calls=200)
    assert counts(hedger) == {"calls": 200}


async def test_cancelled_losers_keep_the_estimate_from_drifting_low(autojump_clock):
    # First attempts take 1 to 100 s evenly, and every hedge wins at once.
    hedger = Hedger(budget=0.25)
    for number in range(1200):
        await hedger.run(partial(trio.sleep, 1 + number * 37 % 100), succeed)
    assert 78 < hedger.statistics().delay < 90


async def slow_to_stop():
    try:
        await trio.sleep(10)
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(50)


async def test_a_losers_cleanup_is_not_counted_as_latency(autojump_clock):
    hedger = Hedger()
    await train(hedger, 1)
    for _ in range(5):
        await hedger.run(slow_to_stop, succeed)
    assert hedger.statistics().delay < 1.1


async def test_early_failures_and_cancellations_teach_nothing(autojump_clock):
    hedger = Hedger(budget=1)
    await train(hedger, 10)
    for _ in range(150):
        with trio.move_on_after(1):
            await hedger.run(slow_to_stop, succeed)
        await hedger.run(partial(fail, OSError(), 1), succeed)
    assert hedger.statistics().delay == approx(10.1)


async def test_calls_that_time_out_past_the_delay_raise_it(autojump_clock):
    hedger = Hedger()
    await train(hedger, 1)
    for _ in range(5):
        with trio.move_on_after(7):
            await train(hedger, 99)
    assert hedger.statistics().delay > 7


async def test_it_follows_the_latency_up_and_down(autojump_clock):
    hedger = Hedger(budget=0.25)
    await train(hedger, 1, calls=200)
    await train(hedger, 5, calls=45)
    assert hedger.statistics().delay == approx(5.05)
    await train(hedger, 1, calls=200)
    assert hedger.statistics().delay == approx(1.01)


@pytest.mark.slow
async def test_a_batch_larger_than_the_window_is_sampled_fairly(autojump_clock):
    hedger = Hedger()
    async with trio.open_nursery() as nursery:
        for number in range(4000):
            nursery.start_soon(train, hedger, 1 if number % 67 else 100, 1)
    assert hedger.statistics().delay == approx(1.01)


def test_it_outlives_a_run():
    hedger = Hedger()

    async def first():
        await trio.sleep(100_000)
        await train(hedger, 1)

    async def second():
        script = Script()
        await hedger.run(script(99), script(0))
        return script.starts

    run_virtual(first)
    assert run_virtual(second) == [0, approx(1.01)]


@pytest.mark.slow
async def test_memory_is_bounded(autojump_clock):
    hedger = Hedger(budget=0.25)

    async def held_after(calls):
        for number in range(calls):
            await hedger.run(partial(trio.sleep, 1 + number % 10), succeed)
        gc.collect()
        ours = tracemalloc.Filter(True, "*_hedge*")
        return len(tracemalloc.take_snapshot().filter_traces([ours]).traces)

    tracemalloc.start()
    try:
        full = await held_after(300)
        assert await held_after(900) < full + 150
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("share", [0, 1e-6])
def test_the_smallest_budget_still_forgets_old_samples(share):
    estimate = DelayEstimate(share)
    for seconds in [5] + [1] * 9_999:
        estimate.add(seconds)
    assert estimate.seconds == approx(5.05)
    estimate.add(1)
    assert estimate.seconds == approx(1.01)


@pytest.mark.slow
def test_untuned_it_comes_close_to_the_best_fixed_delay():
    latencies, extra_load = tail("rare stalls", calls=5000)
    plain, best, ours = (percentile(each, 99.9) for each in latencies.values())
    assert ours <= 1.15 * best < plain / 10
    assert extra_load <= 0.05


@pytest.mark.parametrize("outage", ["slow", "down"])
@pytest.mark.slow
async def test_an_outage_stays_inside_the_budget(autojump_clock, outage):
    hedger, attempts = Hedger(), []
    await train(hedger, 0.01, calls=300)

    async def attempt():
        attempts.append(None)
        await (succeed(after=30) if outage == "slow" else fail(OSError(), 0.001))

    async def call():
        try:
            await hedger.run(attempt, attempt, attempt)
        except ScopeFailed:
            assert outage == "down"

    async with trio.open_nursery() as nursery:
        for _ in range(500):
            nursery.start_soon(call)
            await trio.sleep(0.01)
    assert 500 < len(attempts) <= 500 * 1.05 + 10


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"budget": -0.1}),
        (ValueError, {"budget": math.inf}),
        (ValueError, {"burst": math.nan}),
        (ValueError, {"min_delay": 2, "max_delay": 1}),
        (ValueError, {"delay": 2, "max_delay": 1}),
        (TypeError, {"max_delay": None}),
        (TypeError, {"on_hedge": succeed}),
        (TypeError, {"on_hedge": lambda *_: (yield)}),
    ],
)
def test_bad_arguments(error, options):
    with pytest.raises(error, match=next(iter(options))):
        Hedger(**options)
