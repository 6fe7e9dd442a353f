import itertools
import math
import pickle
import time

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from trio_abandon import Joiner, RateLimited, RateLimiter, open_scope

from .attempts import run_virtual


async def test_5000_waiters_are_served_in_order_at_the_rate(autojump_clock):
    limiter, arrived, served = RateLimiter(10), itertools.count(), []

    async def wait():
        number = next(arrived)
        async with limiter:
            served.append((number, trio.current_time()))

    async with trio.open_nursery() as nursery:
        for _ in range(5000):
            nursery.start_soon(wait)
    numbers, times = zip(*served, strict=True)
    assert numbers == tuple(range(5000))
    assert min(b - a for a, b in itertools.pairwise(times)) > 0.1 - 1e-9
    assert times[-1] == approx(499.9)


async def test_idle_time_saves_up_a_burst_and_no_more(autojump_clock):
    limiter, times = RateLimiter(1, burst=3), []
    await limiter.acquire(3)
    await trio.sleep(100)
    for _ in range(5):
        await limiter.acquire()
        times.append(trio.current_time())
    assert times == [100, 100, 100, 101, 102]


async def test_a_small_cost_does_not_overtake_a_large_one(autojump_clock):
    limiter = RateLimiter(1, burst=5)
    await limiter.acquire(3)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(limiter.acquire, 5)
        await trio.testing.wait_all_tasks_blocked()
        await limiter.acquire(1)
        assert trio.current_time() == 4


async def test_waiters_past_max_wait_are_refused_at_once(autojump_clock):
    limiter, refused = RateLimiter(10, max_wait=1), []

    async def wait():
        try:
            await limiter.acquire()
        except RateLimited as exc:
            refused.append((trio.current_time(), exc.retry_after))

    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(wait)
    assert refused == [(0, approx(0.1))] * 39
    assert trio.current_time() == approx(1)
    stats = limiter.statistics()
    assert (stats.acquired, stats.refused, stats.tasks_waiting) == (11, 39, 0)


async def test_a_retry_after_retry_after_is_let_in(autojump_clock):
    await trio.sleep(200_000)  # a real run's clock can start here, with coarse floats
    limiter = RateLimiter(7, max_wait=0)
    for _ in range(100):
        await limiter.acquire()
        with pytest.raises(RateLimited, match=r"retry after 0\.143 s") as caught:
            await limiter.acquire()
        await trio.sleep(caught.value.retry_after)
    assert pickle.loads(pickle.dumps(caught.value)).retry_after == approx(1 / 7)


@pytest.mark.parametrize("patience", [0, 1, 4])
async def test_a_cancelled_waiter_spends_nothing(autojump_clock, patience):
    limiter = RateLimiter(1, burst=4)
    await limiter.acquire(4)

    async def give_up():
        with trio.move_on_after(patience) as scope:
            await limiter.acquire(4)
        assert scope.cancelled_caught

    async with trio.open_nursery() as nursery:
        nursery.start_soon(give_up)
        await trio.testing.wait_all_tasks_blocked()
        await limiter.acquire(2)
    assert trio.current_time() == max(2, patience)


async def test_a_cancelled_waiter_gives_up_its_room_in_the_queue(autojump_clock):
    limiter = RateLimiter(1, max_wait=2)
    await limiter.acquire()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(limiter.acquire)
        await trio.testing.wait_all_tasks_blocked()
        with trio.move_on_after(0.25):
            await limiter.acquire()
        await limiter.acquire()
    assert trio.current_time() == 2


async def test_a_cancellation_during_the_checkpoint_spends_nothing(autojump_clock):
    seen = set()
    for _ in range(40):
        limiter = RateLimiter(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(limiter.acquire)
            while not limiter.statistics().tasks_waiting:
                await trio.lowlevel.checkpoint()
                if limiter.statistics().acquired:
                    break
            before = limiter.statistics().tokens
            nursery.cancel_scope.cancel()
        assert limiter.statistics().tokens == before
        seen.add(before)
    assert 1 in seen


async def test_it_is_a_checkpoint():
    with trio.testing.assert_checkpoints():
        await RateLimiter(1).acquire()


async def test_a_loop_of_refusals_lets_other_tasks_run(autojump_clock):
    limiter = RateLimiter(1, max_wait=0)
    await limiter.acquire()
    with trio.testing.assert_checkpoints(), pytest.raises(RateLimited):
        await limiter.acquire()


async def test_as_a_scopes_limiter(autojump_clock):
    async def stamp():
        return trio.current_time()

    limiter = RateLimiter(2, max_wait=1)
    async with open_scope(Joiner.await_all(), limiter=limiter) as scope:
        subtasks = [scope.fork(stamp) for _ in range(4)]
    [refused] = [each for each in subtasks if each.exception()]
    assert isinstance(refused.exception(), RateLimited)
    subtasks.remove(refused)
    assert sorted(each.result() for each in subtasks) == [0, 0.5, 1]


def test_between_runs_it_counts_real_time(monkeypatch):
    real = [50.0]
    monkeypatch.setattr(time, "monotonic", lambda: real[0])
    limiter = RateLimiter(1, burst=10)

    async def drain(offset):
        await trio.sleep(offset)
        await limiter.acquire(10)
        return trio.current_time() - offset

    assert run_virtual(drain, 1000) == 0
    assert run_virtual(drain, 0) == 10  # an earlier clock is no debt
    real[0] += 4
    assert limiter.statistics().tokens == 4
    assert run_virtual(drain, 5000) == 6  # and a later one no gift
    assert "1 a second, 0 waiting" in repr(limiter)


async def test_bad_arguments():
    for name, options in [
        ("rate", {"rate": 0}),
        ("rate", {"rate": math.inf}),
        ("burst", {"rate": 1, "burst": 0}),
        ("max_wait", {"rate": 1, "max_wait": math.nan}),
    ]:
        with pytest.raises(ValueError, match=name):
            RateLimiter(**options)
    limiter = RateLimiter(1, burst=2)
    for cost in (2.5, -1, math.nan):
        with pytest.raises(ValueError, match="cost"):
            await limiter.acquire(cost)
    with pytest.raises(TypeError, match="cost"):
        await limiter.acquire("1")
    assert limiter.statistics().tokens == 2


def test_it_needs_trio():
    with pytest.raises(RuntimeError, match="needs Trio"):
        RateLimiter(1).acquire().send(None)


@given(
    st.lists(st.tuples(st.floats(0, 10), st.floats(0, 3), st.floats(0, 6)), max_size=25)
)
def test_no_window_is_over_the_rate_and_no_wait_over_max_wait(calls):
    limiter, grants = RateLimiter(2, burst=3, max_wait=4), []

    async def call(arrival, cost, patience):
        await trio.sleep(arrival)
        with trio.move_on_after(patience):
            try:
                await limiter.acquire(cost)
            except RateLimited:
                assert trio.current_time() == arrival
            else:
                assert trio.current_time() - arrival <= 4 + 1e-6
                grants.append((trio.current_time(), cost))

    async def main():
        async with trio.open_nursery() as nursery:
            for each in calls:
                nursery.start_soon(call, *each)

    run_virtual(main)
    for i, j in itertools.combinations(range(len(grants)), 2):
        spent = sum(cost for _, cost in grants[i : j + 1])
        assert spent <= 3 + 2 * (grants[j][0] - grants[i][0]) + 1e-6
    assert limiter.statistics().tasks_waiting == 0
