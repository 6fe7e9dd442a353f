"""What one client of the soak can do. Any of it may be cancelled at any moment."""

import itertools
import os
from concurrent.futures import CancelledError
from functools import partial

import trio

from trio_abandon import (
    CancelToken,
    Hedger,
    Joiner,
    RateLimiter,
    SubtaskState,
    as_completed,
    gather,
    hedge,
    map_concurrently,
    open_scope,
    open_token,
    race,
    to_thread,
)

from .processes import protected

PERIOD = 251
PATTERN = bytes(range(PERIOD)) * 1000


def pattern(offset, size):
    return PATTERN[offset % PERIOD :][:size]


@protected
class Client:
    def __init__(self, rng, ledger):
        self.rng = rng
        self.ledger = ledger
        self.hedger = Hedger(budget=0.5, on_hedge=self.sometimes_fail)
        self.rate = RateLimiter(5000, burst=2)
        read_fd, write_fd = os.pipe()
        self.reader = to_thread.wrap_reader(open(read_fd, "rb"))  # noqa: SIM115
        self.writer = to_thread.wrap_writer(open(write_fd, "wb"))  # noqa: SIM115
        self.channel = to_thread.wrap_iterator(itertools.count())
        self.sent = self.received = self.items = 0
        self.operations = [
            self.scope,
            self.race,
            self.mapped,
            self.hedged,
            self.tokens,
            self.thread,
            self.future,
            self.pipe,
            self.iterator,
        ]

    def sometimes_fail(self, *args):
        if self.rng.random() < 0.1:
            self.ledger.fail()

    async def work(self, item=None):
        if self.rng.random() < 0.05:
            return await self.in_thread()
        try:
            for _ in range(self.rng.randrange(3)):
                await trio.lowlevel.checkpoint()
        finally:
            self.sometimes_fail()
        return self.ledger.value()

    async def slow_discard(self, value):
        try:
            await trio.lowlevel.checkpoint()
        finally:  # Ctrl-C may come, but only once we have the value
            self.ledger.discard(value)

    def options(self, token):
        discard = self.rng.choice([self.ledger.discard, self.slow_discard])
        timeout = self.rng.choice([None, None, 0.002])
        return {"discard": discard, "timeout": timeout, "token": token}

    async def scope(self, token):
        joiner = Joiner.all_until(self.sometimes_fail)
        limiter = self.rng.choice([None, self.rate, trio.Semaphore(1)])
        async with open_scope(joiner, limiter=limiter, **self.options(token)) as scope:
            scope.fork(self.work)
            scope.fork(self.work, token=CancelToken(token))
        for subtask in scope.result():
            if subtask.state is SubtaskState.SUCCEEDED:
                self.ledger.settle(subtask.result())

    async def race(self, token):
        inner = partial(race, self.work, self.work, **self.options(None))
        for value in await gather(self.work, inner, **self.options(token)):
            self.ledger.settle(value)

    async def mapped(self, token):
        options = {"limit": 2, **self.options(token)}
        if self.rng.random() < 0.5:
            for value in await map_concurrently(self.work, range(3), **options):
                self.ledger.settle(value)
        else:
            async with as_completed(self.work, itertools.count(), **options) as done:
                self.ledger.settle((await anext(done)).result())

    async def hedged(self, token):
        run = self.rng.choice([self.hedger.run, partial(hedge, delay=0)])
        value = await run(
            self.work, self.work, accept=lambda n: n % 5, **self.options(token)
        )
        self.ledger.settle(value)

    async def tokens(self, token):
        async with open_token(token) as child:
            grandchild = CancelToken(child)
            grandchild.on_cancel(partial(self.ledger.discard, self.ledger.value()))
            with grandchild.move_on_cancel(grace=self.rng.choice([0, 0.0001])):
                del grandchild  # its callback must run all the same
                await trio.lowlevel.checkpoint()

    def blocking(self, seconds, fails):
        to_thread.sleep(seconds)
        if fails:
            self.ledger.fail()
        return self.ledger.value()

    def call(self):
        """The arguments of a blocking call."""
        seconds, fails = self.rng.choice([0, 0, 0.002]), self.rng.random() < 0.1
        return partial(self.blocking, seconds, fails), {
            "discard": self.ledger.discard,
            "on_abandon": self.rng.choice([None, self.ledger.fail]),
        }

    async def in_thread(self):
        sync_fn, hooks = self.call()
        wait = self.rng.choice([0, 0, 5])
        return await to_thread.run_sync(sync_fn, wait_on_abandon=wait, **hooks)

    async def thread(self, token):
        self.ledger.settle(await self.in_thread())

    async def future(self, token):
        sync_fn, hooks = self.call()
        future = to_thread.submit(sync_fn, token=token, **hooks)
        done = CancelToken()
        future.add_done_callback(lambda _: done.cancel())
        try:
            await done.wait_cancelled()
        finally:
            future.cancel()
            try:
                self.ledger.settle(future.result())
            except CancelledError:
                pass

    async def send(self):
        size = self.rng.choice([1, 300, 5000])
        await self.writer.send_all(pattern(self.sent, size))
        self.sent += size

    async def receive(self):
        data = await self.reader.receive_some()
        if data != pattern(self.received, len(data)):
            self.ledger.problems.append(f"wrong bytes at offset {self.received}")
        self.received += len(data)
        return data

    async def pipe(self, token):
        await gather(self.send, self.receive)

    async def iterator(self, token):
        if (item := await self.channel.receive()) != self.items:
            self.ledger.problems.append(f"got item {item}, not {self.items}")
        self.items = item + 1

    async def finish(self):
        async def drain():
            while await self.receive():
                pass

        await gather(self.writer.aclose, drain)
        await self.iterator(None)
        await gather(self.reader.aclose, self.channel.aclose)
        if self.received != self.sent:
            self.ledger.problems.append(f"got {self.received} of {self.sent} bytes")
