"""One process of `test_processes`: ``python worker.py URL CLOCK``.

It reads one job from each line of its input, and prints a line when that is done.
"""

import json
import random
import sys
import time

import coredis
import trio
import trio.testing

from trio_abandon.redis import SharedRateLimiter


async def call_provider(limiter, port, estimate):
    async with await trio.open_tcp_stream("127.0.0.1", port) as provider:
        while True:
            await limiter.acquire(tokens=estimate)
            used = random.randint(50, 150)
            await provider.send_all(b"%d" % used)
            if await provider.receive_some() == b"end":
                return
            await limiter.refund(tokens=estimate - used)


async def main(url):
    async with coredis.Redis.from_url(url) as client:
        print("ready", flush=True)
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            limits, job, *args = json.loads(line)
            limiter = SharedRateLimiter(client, **limits)
            if job == "call_provider":
                async with trio.open_nursery() as nursery:
                    for _ in range(3):
                        nursery.start_soon(call_provider, limiter, *args)
            else:
                await getattr(limiter, job)(*args)
            print("done", flush=True)


if __name__ == "__main__":
    url, kind = sys.argv[1:]
    clock = None
    if kind == "wrong":  # a day ahead, and running at twice the speed
        real_time = time.time
        time.time = lambda: real_time() + 86_400
        time.time_ns = lambda: int(time.time() * 1e9)
        clock = trio.testing.MockClock(rate=2)
    trio.run(main, url, clock=clock)
