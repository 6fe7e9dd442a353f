"""Eight real processes on one key. The last one's clock is wrong."""

import contextlib
import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from trio_abandon import RateLimited
from trio_abandon.redis import SharedRateLimiter

from ..helpers import PATIENCE
from .server import MARKS, until_queued

pytestmark = MARKS


@contextlib.contextmanager
def start_workers(url, clocks):
    script = Path(__file__).with_name("worker.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        workers = []
        for clock in clocks:
            worker = subprocess.Popen(
                [sys.executable, "-P", script, url, clock], **pipes
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        assert [each.stdout.readline() for each in workers] == ["ready\n"] * len(clocks)
        yield workers


@pytest.fixture(scope="module")
def workers(redis_server):
    with start_workers(redis_server, ["right"] * 7 + ["wrong"]) as workers:
        yield workers


def begin(worker, *job):
    print(json.dumps(job), file=worker.stdin, flush=True)


async def finish(worker):
    with trio.fail_after(PATIENCE):
        read = worker.stdout.readline
        assert await trio.to_thread.run_sync(read, abandon_on_cancel=True) == "done\n"


class Provider:
    """It has a bucket for requests and one for tokens, each 1.5 seconds deep."""

    SECONDS = 4

    def __init__(self, **rates):
        self.rates = rates
        self.levels = {name: 1.5 * rate for name, rate in rates.items()}
        self.used = dict.fromkeys(rates, 0)  # in the last 3 seconds, after the burst
        self.refused = 0
        self.start = self.counted = None

    async def serve(self, stream):
        async for request in stream:
            await stream.send_all(self.answer(requests=1, tokens=int(request)))

    def answer(self, **costs):
        now = trio.current_time()
        if self.start is None:
            self.start = self.counted = now
        for name, rate in self.rates.items():
            level = self.levels[name] + (now - self.counted) * rate
            self.levels[name] = min(level, 1.5 * rate)
        self.counted = now
        if now > self.start + self.SECONDS:
            return b"end"
        if any(self.levels[name] < cost for name, cost in costs.items()):
            self.refused += 1
            return b"429"
        for name, cost in costs.items():
            self.levels[name] -= cost
            if now > self.start + 1:
                self.used[name] += cost
        return b"200"

    def share_used(self, name):
        return self.used[name] / (self.rates[name] * (self.SECONDS - 1))


# The limit that is tight, the two rates, and the estimate. A request uses about 100
# tokens, so the first estimates end in refunds, and the last in debts.
QUOTAS = [
    ("requests", 50, 50_000, 400),
    ("tokens", 200, 8000, 400),
    ("tokens", 200, 8000, 50),
]


async def use_the_quota(workers, key, requests, tokens, estimate):
    """Have all workers call a provider as fast as they may, and return the provider."""
    provider = Provider(requests=requests, tokens=tokens)
    limits = {"key": key, "rate": requests, "burst": requests / 2}
    limits["also"] = {"tokens": (tokens, tokens / 2)}
    async with trio.open_nursery() as nursery:
        serve = functools.partial(trio.serve_tcp, provider.serve, 0, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        port = listener.socket.getsockname()[1]
        for worker in workers:
            begin(worker, limits, "call_provider", port, estimate)
        for worker in workers:
            await finish(worker)
        nursery.cancel_scope.cancel()
    return provider


@pytest.mark.parametrize(("tight", "requests", "tokens", "estimate"), QUOTAS)
async def test_no_429(workers, key, tight, requests, tokens, estimate):
    provider = await use_the_quota(workers, key, requests, tokens, estimate)
    assert provider.refused == 0
    # How much is used depends on the machine's load, so `bench_redis` measures that.
    assert provider.share_used(tight) > 0


async def test_one_pause_holds_those_who_wait_and_those_who_come(workers, client, key):
    limits = {"key": key, "rate": 100, "burst": 10}
    limiter = SharedRateLimiter(client, **limits)
    await limiter.refund(-1e6)
    pauser, *others = reversed(workers)
    for worker in others[:4]:
        begin(worker, limits, "acquire")
    await until_queued(client, key, 4)
    start = trio.current_time()
    begin(pauser, limits, "pause", 1)
    await finish(pauser)
    await limiter.refund(1e6)
    for worker in others[4:]:
        begin(worker, limits, "acquire")

    async def is_held(worker):
        await finish(worker)
        assert trio.current_time() - start >= 1

    async with trio.open_nursery() as nursery:
        for worker in others:
            nursery.start_soon(is_held, worker)


async def test_a_killed_waiter_costs_at_most_its_own_tokens(redis_server, client, key):
    limits = {"key": key, "rate": 1e-5, "burst": 10}
    limiter = SharedRateLimiter(client, **limits, max_wait=0)
    await limiter.acquire(10)
    with start_workers(redis_server, ["right"]) as [victim]:
        begin(victim, limits, "acquire", 3)
        await until_queued(client, key, 1)
    await limiter.refund(10)
    await limiter.acquire(7)
    with pytest.raises(RateLimited):
        await limiter.acquire(1)
