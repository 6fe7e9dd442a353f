import contextlib
import itertools
import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from trio_abandon import Joiner, RateLimited, RateLimiter, open_scope

from ..helpers import PATIENCE, posix_only, run_script
from .attempts import run_virtual


@pytest.mark.slow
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


@pytest.mark.slow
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


async def test_a_pause_holds_new_and_waiting_calls(autojump_clock):
    limiter, times = RateLimiter(1, burst=2), []

    async def take():
        await limiter.acquire()
        times.append(trio.current_time())

    await limiter.acquire(2)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(take)
        await trio.sleep(0.5)
        limiter.pause(10)
        await trio.sleep(1)
        limiter.pause(1)
    assert times == [10.5, 10.5, 11.5]
    await trio.sleep(100)
    limiter.pause(3)
    await limiter.acquire(0)
    assert trio.current_time() == 114.5


async def test_max_wait_counts_a_pause(autojump_clock):
    limiter, refused = RateLimiter(1, max_wait=5), []

    async def take():
        with pytest.raises(RateLimited) as caught:
            await limiter.acquire()
        refused.append((trio.current_time(), caught.value.retry_after))

    await limiter.acquire()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(take)
        nursery.start_soon(take)
        await trio.sleep(0.5)
        limiter.pause(20)
    await take()
    assert refused == [(0.5, 15)] * 3
    assert limiter.statistics().refused == 3
    await trio.sleep(15)
    await limiter.acquire()
    assert trio.current_time() == 20.5


async def test_max_wait_counts_on_no_more_than_a_burst_after_a_pause(autojump_clock):
    limiter, ends = RateLimiter(1, max_wait=5), []

    async def take():
        with contextlib.suppress(RateLimited):
            await limiter.acquire()
        ends.append(trio.current_time())

    limiter.pause(4)
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(take)
    assert ends == [0, 0, 0, 4, 5]


def test_a_pause_from_outside_a_run_ends_on_the_runs_clock():
    limiter = RateLimiter(1)
    limiter.pause(1000)

    async def take():
        await limiter.acquire()
        return trio.current_time()

    assert 900 < run_virtual(take) <= 1000
    for bad, error in [(-1, ValueError), (math.nan, ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="seconds"):
            limiter.pause(bad)


async def test_a_queue_that_a_busy_loop_holds_up_keeps_max_wait(mock_clock):
    limiter, waits = RateLimiter(100, max_wait=1), []

    async def take():
        with contextlib.suppress(RateLimited):
            await limiter.acquire()
            waits.append(trio.current_time())

    async with trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(take)
        while nursery.child_tasks:
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(0.05)
    assert len(waits) > 20
    assert max(waits) < 1.2


async def test_calls_that_the_timer_is_too_coarse_for_are_refused_at_once():
    fast = RateLimiter(2000, max_wait=0.5)
    fast.pause(0.2)  # so that the queue stands while it fills

    async def take():
        with contextlib.suppress(RateLimited):
            await fast.acquire()

    async with trio.open_nursery() as nursery:
        for _ in range(600):
            nursery.start_soon(take)
        for _ in range(3):
            await trio.lowlevel.checkpoint()
        stats = fast.statistics()
        nursery.cancel_scope.cancel()
    assert stats.tasks_waiting < 400
    assert stats.refused > 200


def test_threads_share_one_rate():
    limiter, start = RateLimiter(500), time.monotonic()

    async def take():
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(limiter.acquire)

    with ThreadPoolExecutor(3) as pool:
        for run in [pool.submit(trio.run, take) for _ in range(3)]:
            run.result(PATIENCE)
    assert time.monotonic() - start > 58 / 500
    assert limiter.statistics().acquired == 60


@pytest.mark.slow
@posix_only
def test_a_forked_child_does_not_queue_behind_its_parent():
    done = run_script("""
        import os, signal, threading, warnings, trio, trio_abandon
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        limiter = trio_abandon.RateLimiter(0.001)
        trio.run(limiter.acquire)
        threading.Thread(target=trio.run, args=[limiter.acquire], daemon=True).start()
        while not limiter.statistics().tasks_waiting:
            pass
        holder = threading.Thread(target=limiter._lock.acquire)
        holder.start()
        holder.join()
        for first_use in (
            lambda: trio.run(limiter.acquire, 0),
            lambda: limiter.pause(1),
            lambda: limiter.statistics().tasks_waiting,
        ):
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(1 if first_use() else 7)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os._exit(0)
    """)
    assert (done.stdout, done.stderr) == ("7\n" * 3, "")


async def test_try_acquire_passes_no_waiter_and_no_pause(autojump_clock, nursery):
    limiter = RateLimiter(1, burst=2)
    assert limiter._try_acquire()
    nursery.start_soon(limiter.acquire, 2)
    await trio.testing.wait_all_tasks_blocked()
    assert not limiter._try_acquire()
    await trio.sleep(1.5)
    assert not limiter._try_acquire()
    limiter.pause(5)
    await trio.sleep(4)
    assert not limiter._try_acquire()
    await trio.sleep(1)
    assert limiter._try_acquire()


async def test_try_acquire_respects_a_debt_in_any_bucket(autojump_clock):
    limiter = RateLimiter(1, also={"tokens": (1, 1)})
    limiter.refund(tokens=-3)
    assert not limiter._try_acquire()
    await trio.sleep(2)
    assert limiter._try_acquire()


async def test_a_wait_for_one_bucket_saves_up_no_grants_in_another(autojump_clock):
    limiter, times = RateLimiter(1, also={"tokens": (10, 100)}), []

    async def take(tokens):
        await limiter.acquire(tokens=tokens)
        times.append(trio.current_time())

    async with trio.open_nursery() as nursery:
        for tokens in 100, 100, 1, 1, 1:
            nursery.start_soon(take, tokens)
            await trio.testing.wait_all_tasks_blocked()
    assert times == approx([0, 10, 11, 12, 13])


@pytest.mark.parametrize(("rate", "served"), [(10, 5.5), (0.1, 55)])
async def test_a_new_rate_counts_from_then_on(autojump_clock, rate, served):
    limiter = RateLimiter(1, burst=10)
    await limiter.acquire(10)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(limiter.acquire, 10)
        await trio.sleep(5)
        limiter.rate = rate
    assert trio.current_time() == approx(served)
    for bad, error in [(0, ValueError), (math.inf, ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="rate"):
            limiter.rate = bad
    assert limiter.rate == rate


async def test_a_debt_as_the_timer_fires_is_waited_out(mock_clock):
    limiter = RateLimiter(1)
    await limiter.acquire()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(limiter.acquire)
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(1)
        limiter.refund(-5)
        mock_clock.autojump_threshold = 0
    assert trio.current_time() == 6


async def test_a_refund_from_a_thread_wakes_a_waiter():
    limiter = RateLimiter(1e-5)
    await limiter.acquire()
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(limiter.acquire)
            await trio.testing.wait_all_tasks_blocked()
            await trio.to_thread.run_sync(limiter.refund, 1)
    assert limiter.statistics().acquired == 2
