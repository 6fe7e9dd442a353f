"""`Replicas`: where attempts go, and how a target leaves and comes back."""

import itertools
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import trio
import trio.testing
from pytest import approx

from trio_abandon import (
    CancelToken,
    Hedger,
    RateLimiter,
    Replicas,
    ScopeFailed,
    TokenCancelled,
    gather,
)
from trio_abandon._resilience._hedge import NoMoreAttempts

from ..benchmarks import bench_fleet
from .attempts import run_virtual

SILENT = math.inf


class Fleet:
    """Each target answers with its name after its seconds, or raises its error."""

    def __init__(self, **targets):
        self.targets = targets
        self.asked = []

    async def __call__(self, name):
        self.asked.append((name, trio.current_time()))
        behaviour = self.targets[name]
        if isinstance(behaviour, type):
            await trio.sleep(0.001)
            raise behaviour(name)
        await trio.sleep(behaviour)
        return name

    async def stream(self, name):
        yield await self(name)
        yield "end"

    def times(self, name):
        return [when for each, when in self.asked if each == name]


async def through_run(replicas, fleet, **options):
    return await replicas.run(fleet, **options)


async def through_stream(replicas, fleet, **options):
    async with replicas.stream(fleet.stream, **options) as items:
        name, _ = [item async for item in items]
    return name


@pytest.fixture(params=[through_run, through_stream])
def call(request):
    return request.param


def column(replicas, field):
    return [getattr(row, field) for row in replicas.statistics()]


def no_budget(delay=1):
    return Hedger(budget=0, burst=0, delay=delay)


async def test_idle_targets_take_turns(autojump_clock, call):
    fleet, replicas = Fleet(a=1, b=1, c=1), Replicas(["a", "b", "c"])
    assert [await call(replicas, fleet) for _ in range(6)] == list("abcabc")
    assert column(replicas, "attempts") == [2, 2, 2]
    assert column(replicas, "running") == [0, 0, 0]


async def test_the_least_busy_target_is_chosen(autojump_clock, call, nursery):
    fleet, replicas = Fleet(a=100, b=1), Replicas(["a", "b"])
    nursery.start_soon(call, replicas, fleet)
    await trio.sleep(1)
    assert [await call(replicas, fleet) for _ in range(3)] == ["b"] * 3


async def test_a_stream_is_busy_until_its_block_exits(autojump_clock):
    fleet, replicas = Fleet(a=1, b=1), Replicas(["a", "b"])
    async with replicas.stream(fleet.stream):
        assert column(replicas, "running") == [1, 0]
    assert column(replicas, "running") == [0, 0]


@pytest.mark.parametrize(("max_attempts", "asked"), [(1, "a"), (2, "ab"), (9, "abc")])
async def test_each_attempt_has_its_own_target(
    autojump_clock, call, max_attempts, asked
):
    fleet = Fleet(a=OSError, b=OSError, c=OSError)
    replicas = Replicas(fleet.targets, max_attempts=max_attempts)
    with pytest.raises(ScopeFailed) as caught:
        await call(replicas, fleet)
    assert [str(error) for error in caught.value.exceptions] == list(asked)


async def test_a_hedge_that_loses_is_not_held_against_its_target(autojump_clock, call):
    fleet = Fleet(a=2, b=5)
    replicas = Replicas(fleet.targets, hedger=Hedger(delay=1), in_order=True)
    assert [await call(replicas, fleet) for _ in range(4)] == ["a"] * 4
    assert column(replicas, "attempts") == [4, 4]
    assert column(replicas, "failures") == [0, 0]


async def test_a_hedge_waits_longer_for_a_target_that_is_as_busy(autojump_clock):
    async def hedged_after(others_on_b):
        hedger, fleet = Hedger(min_delay=1), Fleet(a=0.1, b=0.1)
        replicas = Replicas(["b"], hedger=hedger)
        for _ in range(20):
            await replicas.run(fleet)
        async with trio.open_nursery() as nursery:
            for _ in range(others_on_b):
                nursery.start_soon(replicas.run, lambda _: trio.sleep_forever())
            await trio.testing.wait_all_tasks_blocked()
            replicas.targets = ["a", "b"]
            replicas.pause("b", 0.5)
            fleet.targets["a"] = SILENT
            assert await replicas.run(fleet) == "b"
            nursery.cancel_scope.cancel()
        return fleet.times("b")[-1] - fleet.times("a")[-1]

    assert await hedged_after(0) == approx(1)
    assert 4 <= await hedged_after(1) <= 5


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("outage", [OSError, SILENT])
async def test_an_outage_loses_no_call_and_the_target_comes_back(
    autojump_clock, call, outage, in_order
):
    fleet = Fleet(a=outage, b=0.5)
    replicas = Replicas(fleet.targets, hedger=Hedger(delay=1), in_order=in_order)
    while trio.current_time() < 120:
        assert await call(replicas, fleet) == "b"
        await trio.sleep(0.5)
    gaps = [b - a for a, b in itertools.pairwise(fleet.times("a"))]
    assert len(gaps) < 16
    assert 30 <= gaps[-1] <= max(gaps) < 33
    assert column(replicas, "healthy") == [False, True]

    fleet.targets["a"] = 0.5
    await trio.sleep(30)
    answers = Counter([await call(replicas, fleet) for _ in range(4)])
    assert answers["a"] == (4 if in_order else 2)
    assert column(replicas, "healthy") == [True, True]


@pytest.mark.parametrize("outage", [OSError, SILENT])
async def test_a_batch_far_beyond_the_budget_is_rescued(autojump_clock, call, outage):
    fleet = Fleet(a=outage, b=0.1)
    replicas = Replicas(fleet.targets, hedger=Hedger(delay=1), in_order=True)
    assert set(await gather(*[lambda: call(replicas, fleet)] * 60)) == {"b"}
    assert trio.current_time() < 1.5
    assert column(replicas, "sits_out_for")[0] < 1.2  # it was one event, and not 60


async def test_only_one_call_tries_a_target_that_sat_out(autojump_clock, call):
    fleet = Fleet(a=OSError, b=0.01)
    replicas = Replicas(fleet.targets, hedger=no_budget(), in_order=True)
    for _ in range(3):
        await call(replicas, fleet)
    await trio.sleep(1)
    fleet.targets["a"] = SILENT
    assert await gather(*[lambda: call(replicas, fleet)] * 5) == ("b",) * 5
    assert column(replicas, "attempts")[0] == 4


async def test_a_fallback_is_not_tried_while_the_primary_is_well(autojump_clock, call):
    fleet = Fleet(a=OSError, b=OSError)
    replicas = Replicas(fleet.targets, in_order=True)
    for _ in range(3):
        with suppress(ScopeFailed):
            await call(replicas, fleet)
    fleet.targets["a"] = 1
    await trio.sleep(1)
    assert [await call(replicas, fleet) for _ in range(3)] == ["a"] * 3
    assert column(replicas, "attempts") == [6, 3]


async def test_if_all_sit_out_all_are_used_within_the_budget(autojump_clock, call):
    fleet = Fleet(a=OSError, b=OSError, c=OSError)
    replicas = Replicas(fleet.targets, hedger=Hedger(budget=0.05, burst=0))
    for _ in range(60):
        with pytest.raises(ScopeFailed):
            await call(replicas, fleet)
    assert 60 <= len(fleet.asked) <= 70
    assert min(column(replicas, "attempts")) >= 20
    fleet.targets["b"] = 0
    for _ in range(3):
        with suppress(ScopeFailed):
            await call(replicas, fleet)
    assert column(replicas, "healthy") == [False, True, False]


@pytest.mark.parametrize("in_order", [False, True])
async def test_bad_requests_do_not_send_good_ones_to_a_dead_target(
    autojump_clock, call, in_order
):
    good, bad = Fleet(a=OSError, b=0.01), Fleet(a=OSError, b=KeyError)
    replicas = Replicas(good.targets, hedger=no_budget(), in_order=in_order)
    for _ in range(100):
        await call(replicas, good)
    for _ in range(3):
        with pytest.raises(ScopeFailed):
            await call(replicas, bad)
    assert column(replicas, "healthy") == [False, False]
    assert await call(replicas, good) == "b"


async def test_a_silent_target_sits_out_though_nothing_can_hedge(autojump_clock, call):
    fleet = Fleet(a=SILENT, b=0.1)
    replicas = Replicas(fleet.targets, hedger=no_budget(), in_order=True)
    for _ in range(3):
        with pytest.raises(trio.TooSlowError):
            await call(replicas, fleet, timeout=2)
    assert [await call(replicas, fleet, timeout=2) for _ in range(50)] == ["b"] * 50


async def test_two_silent_targets_do_not_hide_a_third(autojump_clock, call):
    fleet = Fleet(a=SILENT, b=SILENT, c=0.1)
    replicas = Replicas(fleet.targets, hedger=Hedger(delay=1), in_order=True)
    for _ in range(3):
        with pytest.raises(trio.TooSlowError):
            await call(replicas, fleet, timeout=5)
    assert [await call(replicas, fleet, timeout=5) for _ in range(99)] == ["c"] * 99


async def test_with_no_delay_learned_the_hedge_gets_half_of_the_time(
    autojump_clock, call
):
    fleet = Fleet(a=SILENT, b=1)
    assert await call(Replicas(fleet.targets), fleet, timeout=10) == "b"
    assert fleet.times("b") == [5]


async def test_a_first_batch_with_no_deadline_escapes_a_silent_target(
    autojump_clock, call, nursery
):
    fleet = Fleet(a=SILENT, b=0.1, c=0.1)
    replicas = Replicas(fleet.targets)
    answers = []

    async def ask():
        answers.append(await call(replicas, fleet))

    for _ in range(90):
        nursery.start_soon(ask)
    await trio.sleep(2)
    assert (len(answers), len(fleet.asked)) == (90, 120)


async def test_a_call_with_no_delay_is_not_hedged_until_it_is_far_past_one(
    autojump_clock, call
):
    fleet, hedger = Fleet(a=15, b=5), Hedger()
    replicas = Replicas(fleet.targets, hedger=hedger)
    await gather(*[partial(call, replicas, fleet)] * 60)
    assert (len(fleet.asked), trio.current_time()) == (60, 15)


async def test_the_errors_of_a_stream_name_replicas():
    block = Replicas(["a"]).stream(Fleet(a=0).stream)
    async with block:
        pass
    with pytest.raises(RuntimeError, match=r"Replicas\.stream\(\)"):
        await block.__aenter__()


async def test_the_delay_is_not_learned_from_a_fallback(autojump_clock, call):
    fleet, hedger = Fleet(a=OSError, b=0.01), Hedger(max_delay=5)
    replicas = Replicas(fleet.targets, hedger=hedger, in_order=True)
    for _ in range(40):
        await call(replicas, fleet)
    assert hedger.statistics().delay == 5


async def test_what_the_caller_did_is_not_held_against_a_target(
    autojump_clock, call, nursery
):
    fleet, token = Fleet(a=KeyError), CancelToken()
    replicas = Replicas(["a"], hedger=Hedger(delay=5))
    with pytest.RaisesGroup(KeyError):
        await call(replicas, fleet, tolerate=OSError)
    fleet.targets["a"] = 2
    with trio.move_on_after(1):
        await call(replicas, fleet)
    token.cancel()
    with pytest.raises(TokenCancelled):
        await call(replicas, fleet, token=token)
    assert column(replicas, "failures") == column(replicas, "running") == [0]


async def test_a_refused_value_counts_against_its_target(autojump_clock):
    fleet, discarded = Fleet(a=1, b=1), []
    replicas = Replicas(fleet.targets)
    options = {"accept": lambda name: name == "b", "discard": discarded.append}
    assert await replicas.run(fleet, **options) == "b"
    assert (discarded, column(replicas, "failures")) == (["a"], [1, 0])


@pytest.mark.parametrize("blames", [False, True])
async def test_a_final_failure_says_whether_it_counts(autojump_clock, blames):
    class Final(NoMoreAttempts):
        blames_target = blames

    replicas = Replicas(["a", "b"])
    with pytest.raises(ScopeFailed):
        await replicas.run(Fleet(a=Final, b=1))
    assert column(replicas, "failures") == [int(blames), 0]


async def test_a_paused_target_gets_no_attempt(autojump_clock, call):
    fleet = Fleet(a=0.1, b=3)
    replicas = Replicas(fleet.targets, hedger=Hedger(delay=1), in_order=True)
    replicas.pause("a", 10)
    replicas.pause("a", 1)
    assert column(replicas, "sits_out_for") == approx([10, 0])
    assert await call(replicas, fleet) == "b"
    await trio.sleep(7)
    assert await call(replicas, fleet) == "a"


async def test_if_all_are_paused_only_first_attempts_go_out(autojump_clock, call):
    fleet, replicas = Fleet(a=OSError, b=1), Replicas(["a", "b"])
    for name in "ab":
        replicas.pause(name, 10)
    with pytest.raises(ScopeFailed):
        await call(replicas, fleet)
    assert await call(replicas, fleet) == "b"


async def test_a_paused_hedger_stops_hedges_but_strands_no_call(autojump_clock, call):
    fleet, hedger = Fleet(a=2, b=0.1), Hedger(delay=1)
    replicas = Replicas(fleet.targets, hedger=hedger, in_order=True)
    hedger.pause(1000)
    assert await call(replicas, fleet) == "a"
    fleet.targets["a"] = OSError
    assert [await call(replicas, fleet) for _ in range(20)] == ["b"] * 20


async def test_a_free_failover_still_needs_the_limiter(autojump_clock, call):
    fleet = Fleet(a=OSError, b=0.1)
    hedger = Hedger(limiter=RateLimiter(0.001, burst=1))
    replicas = Replicas(fleet.targets, hedger=hedger, in_order=True)
    assert await call(replicas, fleet) == "b"
    with pytest.raises(ScopeFailed):
        await call(replicas, fleet)


async def test_targets_can_change_under_a_running_call(autojump_clock, call, nursery):
    fleet = Fleet(a=SILENT, b=SILENT, c=1)
    replicas = Replicas(["a", "b"], hedger=Hedger(delay=2))

    async def change():
        await trio.sleep(1)
        replicas.targets = iter(["c"])
        replicas.pause("a", 5)  # as its attempt would, on a Retry-After

    nursery.start_soon(change)
    assert await call(replicas, fleet) == "c"
    assert replicas.targets == ("c",)
    with pytest.raises(ValueError, match="'a' is not one of the targets"):
        replicas.pause("a", 5)


def test_a_target_that_stays_keeps_its_record():
    replicas = Replicas([{"host": "a"}, {"host": "b"}])  # these are not hashable
    replicas.pause({"host": "b"}, 100)
    replicas.targets = [{"host": "b"}, {"host": "c"}]
    assert column(replicas, "healthy") == [False, True]
    assert "2 targets" in repr(replicas)


def test_runs_on_several_threads_keep_the_books_whole():
    replicas = Replicas(range(3))

    async def calls():
        for _ in range(50):
            await replicas.run(lambda _: trio.lowlevel.checkpoint())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_virtual, [calls] * 4))
    assert sum(column(replicas, "attempts")) == 200
    assert column(replicas, "running") == [0, 0, 0]


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "targets", []),
        (TypeError, "targets", "http://a"),
        (TypeError, "targets", 3),
        (TypeError, "hedger", 3),
        (ValueError, "max_attempts", 0),
        (TypeError, "in_order", "yes"),
    ],
)
def test_bad_arguments(error, name, value):
    with pytest.raises(error, match=name):
        Replicas(**{"targets": ["a"], name: value})


async def test_bad_calls_leave_nothing_running():
    replicas = Replicas(["a", "b"])
    with pytest.raises(TypeError, match="async_fn"):
        await replicas.run(None)
    with pytest.raises(TypeError, match="open_fn"):
        replicas.stream(None)
    with pytest.raises(TypeError):
        await replicas.run(str.upper)
    with pytest.raises(TypeError, match="async iterable"):
        async with replicas.stream(str.upper):
            pass
    with pytest.raises(ValueError, match="seconds"):
        replicas.pause("a", -1)
    assert column(replicas, "running") == column(replicas, "failures") == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", bench_fleet.SCENARIOS)
def test_untuned_it_does_well_in_a_fleet_with_queues(name):
    scenario = bench_fleet.SCENARIOS[name]
    ours, failed = bench_fleet.simulate(scenario, bench_fleet.replicas, calls=2000)
    theirs, _ = bench_fleet.simulate(scenario, bench_fleet.two_choices, calls=2000)
    assert failed <= 0.002
    assert ours / theirs < (0.3 if name == "stalls" else 1.5)
