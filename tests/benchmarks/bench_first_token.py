"""The time to a model's first token, with and without `Hedger.stream`."""

import itertools
import random
from contextlib import aclosing
from functools import partial

import trio

from trio_abandon import Hedger

from ..http.http_server import serve
from ..resilience.model_server import REQUEST, Reply, answer, openai_client
from .bench_hedging import around, arrive, extra_load, percentile, stalling, virtual
from .harness import compare, report


def report_latency(work, latencies, hedger):
    note = f"{extra_load(hedger):.1%} extra" if hedger.statistics().calls else ""
    for percent in (50, 99):
        figure = percentile(latencies, percent) * 1e3
        report(f"{work}: p{percent}", figure, unit="ms", note=note)


async def unhedged(hedger, first, second, ready):
    await read_until(await first(), ready)


async def hedged_request(hedger, first, second, ready):
    stream = await hedger.run(first, second, discard=lambda loser: loser.aclose())
    await read_until(stream, ready)


async def hedged_stream(hedger, first, second, ready):
    async with hedger.stream(first, second, ready=ready):
        pass


async def read_until(stream, ready):
    async with aclosing(stream):
        while not ready(await anext(stream)):
            pass


CLIENTS = {
    "unhedged": unhedged,
    "Hedger.run": hedged_request,
    "Hedger.stream": hedged_stream,
}


def report_simulated(calls=5000):
    """Headers come in 50 ms and a token 400 ms later, but 2% stall for about 10 s."""

    async def chunks(seconds):
        yield ""  # the role
        await trio.sleep(seconds)
        yield "Hello"

    async def ask(headers, token):
        await trio.sleep(headers)
        return chunks(token)

    def attempt(rng):
        return partial(ask, around(rng, 0.05), stalling(rng, 0.4, 0.02, 10))

    for name, client in CLIENTS.items():
        rng, hedger = random.Random(1), Hedger()
        each = (
            partial(client, hedger, attempt(rng), attempt(rng), bool)
            for _ in range(calls)
        )
        report_latency(
            f"simulated first token, {name}", virtual(arrive, 5, each), hedger
        )


async def report_loopback(name, calls=400):
    """The OpenAI SDK. A token takes 50 ms, but every 50th request stalls for 1 s."""
    rng, hedger, numbers = random.Random(1), Hedger(), itertools.count(1)

    class Delayed(Reply):
        async def reach(self, point):
            if point == "token":
                await trio.sleep(around(rng, 0.05) + (next(numbers) % 50 == 0))

    async with serve(partial(answer, reply=Delayed())) as server:
        async with openai_client(server) as sdk:
            ask = partial(sdk.chat.completions.create, stream=True, **REQUEST)
            call = partial(CLIENTS[name], hedger, ask, ask, has_text)
            await call()  # the SDK imports much on its first call
            latencies = await arrive(40, [call] * calls)
    report_latency(f"first token on loopback, {name}", latencies, hedger)


def has_text(chunk):
    return chunk.choices and chunk.choices[0].delta.content


async def report_item_cost(items=1000):
    async def source():
        for item in range(items):
            yield item

    async def drain(stream):
        async with stream as each:
            async for _ in each:
                pass

    async def send_all(channel):
        with channel:
            async for item in source():
                await channel.send(item)

    async def memory_channel():
        send, receive = trio.open_memory_channel(0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send_all, send)
            await drain(receive)

    hedger, safe = Hedger(), trio.as_safe_channel(source)
    await compare(
        f"{items:,} items of Hedger.stream",
        lambda: drain(hedger.stream(source)),
        {
            "a memory channel": (memory_channel, 1.1),
            "as_safe_channel": (lambda: drain(safe()), None),
        },
    )


def main():
    report_simulated()
    for name in ("unhedged", "Hedger.stream"):
        trio.run(report_loopback, name)
    trio.run(report_item_cost)


if __name__ == "__main__":
    main()
