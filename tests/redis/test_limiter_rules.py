"""The rules of both limiters. The local one runs on a virtual clock."""

import contextvars
import itertools
import math
import random
import secrets

import coredis
import pytest
import trio
import trio.testing
from pytest import approx

from trio_abandon import RateLimited, RateLimiter
from trio_abandon.redis import SharedRateLimiter

from ..helpers import PATIENCE
from .server import MARKS, until_queued

NEVER = 1e-5  # a rate at which nothing refills during a test

last_asked = contextvars.ContextVar("last_asked")


class NotingClient(coredis.Redis):
    def evalsha(self, *args):
        last_asked.get([0])[0] = trio.current_time()
        return super().evalsha(*args)


class Local:
    has_rate = True
    seeds = 25

    def new(self, rate, **options):
        self.limiter = RateLimiter(rate, **options)
        self.acquire = self.limiter.acquire

    async def refund(self, *args, **costs):
        self.limiter.refund(*args, **costs)

    async def pause(self, seconds):
        self.limiter.pause(seconds)

    async def until_waiting(self, count):
        await trio.testing.wait_all_tasks_blocked()
        assert self.limiter.statistics().tasks_waiting == count

    async def timed(self, call):
        """Await a call. Return two times between which it had its effect."""
        await call
        return trio.current_time(), trio.current_time()


class Shared:
    """Calls take turns at two clients, as if they came from two processes."""

    has_rate = False
    seeds = 5

    def __init__(self, clients):
        self._clients = clients

    def new(self, rate, **options):
        self._key = secrets.token_hex(4)
        self._limiters = itertools.cycle(
            [SharedRateLimiter(c, self._key, rate, **options) for c in self._clients]
        )

    def __getattr__(self, name):
        return getattr(next(self._limiters), name)

    async def until_waiting(self, count):
        await until_queued(self._clients[0], self._key, count)

    async def timed(self, call):
        last_asked.set(asked := [None])
        await call
        return asked[0], trio.current_time()


@pytest.fixture(params=["local", pytest.param("shared", marks=MARKS)])
def url(request):
    return (
        request.getfixturevalue("redis_server") if request.param == "shared" else None
    )


@pytest.fixture
def clock(url):
    return None if url else trio.testing.MockClock(autojump_threshold=0)


@pytest.fixture
async def kit(url):
    if url is None:
        yield Local()
        return
    async with NotingClient.from_url(url) as one, NotingClient.from_url(url) as two:
        yield Shared([one, two])


async def retry_after(call):
    with pytest.raises(RateLimited) as caught:
        await call
    return caught.value.retry_after


async def test_a_call_takes_from_all_buckets_or_from_none(kit, clock):
    kit.new(NEVER, burst=3, max_wait=0, also={"tokens": (NEVER, 100)})
    await kit.acquire(tokens=70)
    assert await retry_after(kit.acquire(tokens=40)) == approx(10 / NEVER, rel=0.01)
    await kit.acquire(2)
    assert await retry_after(kit.acquire(tokens=30)) == approx(1 / NEVER, rel=0.01)
    await kit.acquire(0, tokens=30)


async def test_a_refund_fills_no_further_than_burst(kit, clock):
    kit.new(NEVER, burst=3, max_wait=0, also={"tokens": (NEVER, 100)})
    await kit.acquire(3, tokens=100)
    await kit.refund(50, tokens=30)
    await kit.acquire(3, tokens=30)
    assert await retry_after(kit.acquire()) == approx(1 / NEVER, rel=0.01)
    assert await retry_after(kit.acquire(0, tokens=2)) == approx(2 / NEVER, rel=0.01)


async def test_every_later_call_waits_out_a_debt(kit, clock):
    kit.new(1000, max_wait=10, also={"tokens": (1, 100)})
    await kit.refund(tokens=-10_110)
    assert await retry_after(kit.acquire()) == approx(10_000, abs=PATIENCE)


async def test_refunds_serve_the_queue_in_order(kit, clock, nursery):
    kit.new(1000, burst=10, also={"tokens": (NEVER, 100)})
    await kit.acquire(tokens=95)
    served = []

    async def take(tokens):
        await kit.acquire(tokens=tokens)
        served.append(tokens)

    costs = [100, 6, 50, 7]
    for count, tokens in enumerate(costs, 1):
        nursery.start_soon(take, tokens)
        await kit.until_waiting(count)
    start = trio.current_time()
    for left, tokens in [(3, 95), (2, 6), (1, 50), (0, 7)]:
        await kit.refund(tokens=tokens)
        await kit.until_waiting(left)
        while len(served) < 4 - left:
            await trio.sleep(0.001)
    assert served == costs
    assert trio.current_time() - start < PATIENCE


async def test_a_cancelled_waiter_spends_nothing(kit, clock):
    kit.new(NEVER, burst=10)
    await kit.acquire(4)
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as small, trio.open_nursery() as large:
            large.start_soon(kit.acquire, 10)
            await kit.until_waiting(1)
            small.start_soon(kit.acquire, 6)
            await kit.until_waiting(2)
            large.cancel_scope.cancel()


async def test_max_wait_counts_the_queue_of_every_bucket(kit, clock, nursery):
    kit.new(1000, burst=10, max_wait=1500, also={"tokens": (0.01, 10)})
    await kit.acquire(tokens=10)
    nursery.start_soon(lambda: kit.acquire(tokens=10))
    await kit.until_waiting(1)
    assert await retry_after(kit.acquire(tokens=10)) == approx(500, abs=PATIENCE)
    nursery.cancel_scope.cancel()


@pytest.mark.parametrize("setback", ["pause", "debt"])
async def test_a_setback_refuses_waiters_at_once(kit, clock, setback):
    kit.new(0.01, max_wait=1000)
    await kit.acquire()
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(retry_after, kit.acquire())
            await kit.until_waiting(4)
            await (kit.pause(5000) if setback == "pause" else kit.refund(-50))


async def test_a_shorter_pause_does_not_cut_a_longer_one(kit, clock):
    kit.new(1000, max_wait=0)
    await kit.pause(5000)
    await kit.pause(0)
    assert await retry_after(kit.acquire(0)) == approx(5000, abs=PATIENCE)


async def test_bad_arguments_change_nothing(kit, clock):
    for error, message, also in [
        (TypeError, "also must be a Mapping", [("tokens", (1, 1))]),
        (TypeError, "each name in also", {1: (1, 1)}),
        (TypeError, r"must be \(rate, burst\)", {"tokens": 5}),
        (ValueError, "the rate of 'tokens'", {"tokens": (0, 1)}),
        (ValueError, "the burst of 'tokens'", {"tokens": (1, math.inf)}),
        (ValueError, "'cost' names the first", {"cost": (1, 1)}),
    ]:
        with pytest.raises(error, match=message):
            kit.new(1, also=also)
    kit.new(NEVER, max_wait=0, also={"tokens": (NEVER, 10)})
    for error, message, call, costs in [
        (TypeError, "no bucket named 'token'", kit.acquire, {"token": 1}),
        (ValueError, "tokens must not exceed burst", kit.acquire, {"tokens": 11}),
        (ValueError, "tokens must be 0 or more", kit.acquire, {"tokens": -1}),
        (TypeError, "no bucket named 'token'", kit.refund, {"token": 1}),
        (TypeError, "tokens must be a number", kit.refund, {"tokens": None}),
        (
            ValueError,
            "cost must be finite",
            kit.refund,
            {"tokens": -5, "cost": math.nan},
        ),
        (ValueError, "tokens must be finite", kit.refund, {"tokens": -math.inf}),
    ]:
        with pytest.raises(error, match=message):
            await call(**costs)
    await kit.acquire(tokens=10)


async def test_no_window_is_over_a_limit_and_no_waiter_starves(kit, clock):
    for seed in range(kit.seeds):
        await check_random_history(kit, random.Random(seed))


async def check_random_history(kit, rng):
    bursts = {"cost": rng.choice([1, 3]), "tokens": rng.choice([100, 300])}
    kit.new(100, burst=bursts["cost"], also={"tokens": (4000, bursts["tokens"])})
    rates = {"cost": [(-math.inf, 100)], "tokens": [(-math.inf, 4000)]}
    grants, refunds, pauses, arrivals, served = [], [], [], itertools.count(), []

    async def take(costs, patience):
        with trio.move_on_after(patience):
            number = next(arrivals)
            grants.append((*await kit.timed(kit.acquire(**costs)), costs))
            served.append(number)

    async def refund(amounts):
        refunds.append((*await kit.timed(kit.refund(**amounts)), amounts))

    async def pause(seconds):
        pauses.append((*await kit.timed(kit.pause(seconds)), seconds))

    patient = 0
    # If a waiter starves, this fails.
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            for _ in range(60):
                await trio.sleep(rng.uniform(0, 0.012))
                costs = {
                    n: rng.choice([0, 1, rng.random()]) * b for n, b in bursts.items()
                }
                [what] = rng.choices(
                    ["take", "give up", "refund", "debt", "pause", "rate"],
                    [8, 4, 2, 2, 1, kit.has_rate],
                )
                if what == "take":
                    patient += 1
                    nursery.start_soon(take, costs, math.inf)
                elif what == "give up":
                    nursery.start_soon(take, costs, rng.uniform(0, 0.1))
                elif what == "refund":
                    nursery.start_soon(refund, costs)
                elif what == "debt":
                    nursery.start_soon(refund, {n: -cost for n, cost in costs.items()})
                elif what == "pause":
                    nursery.start_soon(pause, rng.uniform(0, 0.05))
                else:
                    kit.limiter.rate = rng.uniform(20, 200)
                    rates["cost"].append((trio.current_time(), kit.limiter.rate))
    assert len(grants) >= patient
    await kit.until_waiting(0)
    if kit.has_rate:
        assert served == sorted(served)

    # Each event had its effect at some time between `early` and `late`. So count a
    # grant or a debt only if it surely was in the window, and a refund if it may be.
    for early, late, _ in grants:
        for began, known, seconds in pauses:
            assert not (known < early and late < began + seconds - 1e-6)
    for (start, _, _), last in itertools.product(grants + refunds, grants):
        last_early, end, _ = last
        if start > last_early:
            continue
        for name, burst in bursts.items():
            spent = sum(c[name] for a, b, c in grants if start <= a and b <= end)
            for early, late, amounts in refunds:
                if amounts[name] > 0:
                    counts = start <= late and early <= end
                else:
                    counts = start <= early and late < last_early
                if counts:
                    spent -= amounts[name]
            assert spent <= 1.001 * burst + refilled(rates[name], start, end)


def refilled(rates, start, end):
    ends = [time for time, _ in rates[1:]] + [math.inf]
    return sum(
        rate * max(min(end, until) - max(start, since), 0)
        for (since, rate), until in zip(rates, ends, strict=True)
    )
