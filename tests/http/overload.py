"""Services under overload, in virtual time, with and without hedging."""

import random

import trio
import trio.testing

from .tools import URL

SLOTS = 10

#: The mean seconds that a request takes.
MEAN = 0.1 * 1.046 + 0.02 * 2


class Service:
    """Takes about 0.1 s, but 2% of requests stall for 2 s more.

    With `hears_hangups` false, it finishes the work of a request that has gone.
    """

    def __init__(self, nursery, seed, hears_hangups):
        self._nursery = nursery
        self._seed = seed
        self._hears_hangups = hears_hangups
        self._seen = {}
        self.busy = []  # the keys of the requests that it is working on

    async def answer(self, key):
        """Gives (status, headers). The nth attempt at a call meets the same draw."""
        attempt = self._seen[key] = self._seen.get(key, 0) + 1
        if refusal := self.refuse(key):
            await trio.sleep(0.001)
            return refusal
        rng = random.Random(f"{self._seed} {key} {attempt}")
        seconds = 0.1 * rng.lognormvariate(0, 0.3) + 2 * (rng.random() < 0.02)
        self.busy.append(key)
        if self._hears_hangups:
            await self._work(key, seconds)
        else:
            self._nursery.start_soon(self._work, key, seconds)
            await trio.sleep(seconds)
        return 200, {}

    async def _work(self, key, seconds):
        try:
            await trio.sleep(seconds)
        finally:
            self.busy.remove(key)


class LimitsConcurrency(Service):
    def refuse(self, key):
        return len(self.busy) >= SLOTS and (429, {})


class ShedsLoad(Service):
    def refuse(self, key):
        return len(self.busy) >= SLOTS and (503, {"Retry-After": "1"})


class ChecksIdempotencyKeys(Service):
    def refuse(self, key):
        return key in self.busy and (409, {})


SERVICES = [LimitsConcurrency, ShedsLoad, ChecksIdempotencyKeys]


def success_share(httpx, wrap, kind, load, seed, hears_hangups, calls):
    """The percentage of calls that get a 200, with `load` times what it can serve."""
    statuses, rng = [], random.Random(seed)

    async def main():
        async def answer(request):
            status, headers = await service.answer(request.headers["idempotency-key"])
            return httpx.Response(status, headers=headers)

        async def call(key):
            request = httpx.Request("GET", url, headers={"Idempotency-Key": str(key)})
            statuses.append((await transport.handle_async_request(request)).status_code)

        url, transport = httpx.URL(URL), wrap(httpx.MockTransport(answer))
        async with trio.open_nursery() as nursery:
            service = kind(nursery, seed, hears_hangups)
            for key in range(calls):
                nursery.start_soon(call, key)
                await trio.sleep(rng.expovariate(load * SLOTS / MEAN))

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    return 100 * statuses.count(200) / calls
