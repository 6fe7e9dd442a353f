"""Compare a plain and a hedged httpx client against a real server with a slow tail.

pip install 'trio_abandon[httpx]' hypercorn
python docs/examples/hedged_http.py [REQUESTS]
"""

import argparse
import random
import statistics
import sys
from functools import partial

import httpx
import hypercorn.config
import hypercorn.trio
import trio

from trio_abandon import as_completed
from trio_abandon.httpx import HedgedTransport

STALL_SECONDS = 1.0
STALL_SHARE = 0.02


class Service:
    """An ASGI app that answers in about 20 ms, but now and then stalls."""

    def __init__(self):
        self.random = random.Random(1)
        self.requests = 0

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
            return
        self.requests += 1
        stalled = self.random.random() < STALL_SHARE
        seconds = STALL_SECONDS if stalled else self.random.uniform(0.015, 0.025)
        with trio.move_on_after(seconds):
            while (await receive())["type"] != "http.disconnect":
                pass
            return  # a loser has hung up, so its work can stop
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"ok"})


def show_progress(name, done, total):
    if sys.stderr.isatty():
        bar = "#" * (30 * done // total)
        line = f"{name:<8}[{bar:<30}] {done}/{total}" if done < total else ""
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


async def measure(name, transport, service, url, total):
    async def timed_get(_):
        start = trio.current_time()
        (await client.get(url)).raise_for_status()
        return trio.current_time() - start

    latencies, before = [], service.requests
    async with (
        httpx.AsyncClient(transport=transport) as client,
        as_completed(timed_get, range(total), limit=8) as done,
    ):
        async for subtask in done:
            latencies.append(subtask.result() * 1000)
            show_progress(name, len(latencies), total)
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    extra = (service.requests - before) / total - 1
    print(f"{name:<8}{cuts[49]:>7.0f} ms{cuts[98]:>7.0f} ms{extra:>12.1%}", flush=True)


async def main(total):
    service, stop, config = Service(), trio.Event(), hypercorn.config.Config()
    config.bind = ["127.0.0.1:0"]
    config.loglevel = "ERROR"
    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(
            partial(hypercorn.trio.serve, service, config, shutdown_trigger=stop.wait)
        )
        print(f"{'client':<8}{'p50':>10}{'p99':>10}{'extra load':>12}", flush=True)
        await measure("plain", httpx.AsyncHTTPTransport(), service, url, total)
        await measure("hedged", HedgedTransport(), service, url, total)
        stop.set()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("requests", nargs="?", type=int, default=2000)
    total = parser.parse_args().requests
    if total < 2:
        parser.error("percentiles need 2 requests or more")
    trio.run(main, total)
