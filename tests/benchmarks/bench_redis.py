"""The shared limiter and the shared tokens, against a Redis on loopback."""

import signal
import statistics
import subprocess
import sys
import tempfile
import time

import coredis
import limits
import limits.aio.storage
import limits.aio.strategies
import trio

from trio_abandon.redis import SharedRateLimiter, open_shared_tokens

from ..redis.test_processes import QUOTAS, start_workers, use_the_quota
from ..servers import serving
from .harness import compare, report

ROUNDS = 300


async def acquire(client, url):
    limiter = SharedRateLimiter(client, "one", 1e9, burst=1e9)
    both = SharedRateLimiter(client, "two", 1e9, burst=1e9, also={"tokens": (1e9, 1e9)})
    bare = await client.script_load("return 1")
    item = limits.RateLimitItemPerSecond(10**9)
    async with coredis.ConnectionPool.from_url(url) as pool:
        storage = limits.aio.storage.RedisStorage(f"async+{url}", connection_pool=pool)
        moving = limits.aio.strategies.MovingWindowRateLimiter(storage)
        fixed = limits.aio.strategies.FixedWindowRateLimiter(storage)
        rivals = {
            "a bare script call": (lambda: client.evalsha(bare, ["key"]), None),
            "limits, moving window": (lambda: moving.hit(item, "moving"), None),
            "limits, fixed window": (lambda: fixed.hit(item, "fixed"), None),
        }
        await compare("SharedRateLimiter.acquire", limiter.acquire, rivals, calls=50)

        async def hit_twice():
            await moving.hit(item, "requests")
            await moving.hit(item, "tokens")

        rivals = {"limits, two moving windows": (hit_twice, None)}
        await compare("two buckets", lambda: both.acquire(tokens=1), rivals, calls=50)


async def listen(url):
    """The other process. It prints the time at which each message has reached it."""
    async with (
        coredis.Redis.from_url(url) as client,
        open_shared_tokens(client, "bench") as tokens,
        client.pubsub(channels=["bare"], ignore_subscribe_messages=True) as bare,
    ):
        for number in range(ROUNDS):
            async with tokens.open(str(number)) as token:
                print("ready", flush=True)
                await token.wait_cancelled()
                print(time.monotonic(), flush=True)
            print("ready", flush=True)
            await anext(bare)
            print(time.monotonic(), flush=True)


async def cancel(client, url):
    command = [sys.executable, "-m", __name__, url]
    ours, bare = [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as listener:

        async def time_to_arrive(send, *args):
            listener.stdout.readline()
            await trio.sleep(0.002)  # for the listener to fall asleep
            start = time.monotonic()
            await send(*args)
            return float(listener.stdout.readline()) - start

        async with open_shared_tokens(client, "bench") as tokens:
            for number in range(ROUNDS):
                ours.append(await time_to_arrive(tokens.cancel, str(number), "stop"))
                bare.append(await time_to_arrive(client.publish, "bare", "stop"))
    ratio = statistics.median(a / b for a, b in zip(ours, bare, strict=True))
    us = [statistics.median(times) * 1e6 for times in (ours, bare)]
    note = "{:,.0f} against {:,.0f} us".format(*us)
    report("a cancel to another process / a bare publish", ratio, 2, note=note)


async def dead_waiters(client):
    """Nobody comes for these tickets, as if their process had been killed."""
    limiter = SharedRateLimiter(client, "dead", 50)
    await limiter.acquire()
    start = time.monotonic()
    for number in range(50):
        await limiter._call("acquire", id=f"dead:{number}", costs={"cost": 1})
    await limiter.acquire()
    lost = (time.monotonic() - start) * 50 - 1
    report("tokens lost to 50 dead waiters / their own", lost / 50, 1.01)


async def eight_processes(url):
    with start_workers(url, ["right"] * 7 + ["wrong"]) as workers:
        for number, (tight, *quota) in enumerate(QUOTAS):
            provider = await use_the_quota(workers, f"quota{number}", *quota)
            work = f"{tight} left unused by 8 processes that estimate {quota[-1]}"
            unused = 1 - provider.share_used(tight)
            report(work, unused, 0.1, note=f"{provider.refused} 429s")


async def run(url):
    async with coredis.Redis.from_url(url) as client:
        await acquire(client, url)
        await cancel(client, url)
        await dead_waiters(client)
    await eight_processes(url)


def main():
    command = ["redis-server", "--bind", "127.0.0.1", "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(
            lambda port: [*command, "--port", str(port)],
            folder,
            ready=b"Ready to accept connections",
            stop=signal.SIGTERM,
        ) as port,
    ):
        trio.run(run, f"redis://127.0.0.1:{port}")


if __name__ == "__main__":
    trio.run(listen, sys.argv[1])
