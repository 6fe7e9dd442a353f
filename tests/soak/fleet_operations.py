"""What a fleet does: replicas, quotas, drained pipelines, commands and Redis."""

import itertools
import os
import shutil
import tempfile

import trio

from trio_abandon import (
    CancelToken,
    Hedger,
    RateLimiter,
    Replicas,
    as_completed,
    run_process,
    stall_watchdog,
)

from .processes import protected
from .service_operations import ServiceClient


@protected
class FleetClient(ServiceClient):
    def __init__(self, rng, ledger, http, shared=None):
        super().__init__(rng, ledger, http)
        self.quota = RateLimiter(5000, burst=2, also={"tokens": (100_000, 100)})
        self.replicas = Replicas(
            ["east", "west", "south"],
            hedger=Hedger(delay=0.0005, budget=0.5, limiter=self.quota),
            in_order=rng.random() < 0.5,
        )
        self.fifo = os.path.join(tempfile.mkdtemp(), "fifo")
        os.mkfifo(self.fifo)
        self.fifo_fd = os.open(self.fifo, os.O_RDONLY | os.O_NONBLOCK)
        self.operations += [
            self.replicated,
            self.replicated_stream,
            self.billed,
            self.pipeline,
            self.slow_reader,
            self.command,
        ]
        if shared is not None:
            self.shared_tokens, self.shared_quota = shared
            self.operations += [self.shared_cancel, self.shared_acquire]

    def check_replicas_are_idle(self):
        if any(row.running for row in self.replicas.statistics()):
            self.ledger.problems.append("a replica still counts as busy")

    async def replicated(self, token):
        if self.rng.random() < 0.1:
            self.replicas.targets = self.rng.sample(["east", "west", "south", "up"], 3)
            self.replicas.pause(self.replicas.targets[0], 0.002)
        try:
            self.ledger.settle(
                await self.replicas.run(self.work, **self.options(token))
            )
        finally:
            self.check_replicas_are_idle()

    async def replicated_stream(self, token):
        try:
            async with self.replicas.stream(self.chunks) as stream:
                got = [chunk async for chunk in stream]
        finally:
            self.check_replicas_are_idle()
        if got != [(got[0][0], index) for index in range(4)]:
            self.ledger.problems.append(f"a replica's stream gave {got}")

    async def billed(self, token):
        await self.quota.acquire(tokens=50)
        self.quota.refund(tokens=self.rng.randint(-50, 50))
        self.quota.rate = self.rng.choice([2000, 5000])

    async def pipeline(self, token):
        def items():
            for item in itertools.count():
                pulled.append(item)
                yield item

        async def work(item):
            if item == last:
                drain.cancel()
            return await self.work()

        drain, last, pulled, got = CancelToken(), self.rng.randrange(4), [], []
        async with as_completed(
            work, items(), limit=2, in_order=True, drain=drain, **self.options(token)
        ) as done:
            async for subtask in done:
                got.append(subtask.item)
                if subtask.exception() is None:
                    self.ledger.settle(subtask.result())
                else:
                    self.ledger.see(subtask.exception())
        if got != pulled:
            self.ledger.problems.append(f"a drain gave {got} of {pulled}")

    async def slow_reader(self, token):
        stall = CancelToken()
        async with stall_watchdog(stall, 0.0005) as watchdog:
            with watchdog.paused():
                await trio.sleep(0.002)
                if stall.cancelled:
                    self.ledger.problems.append("a paused watchdog saw a stall")

    async def command(self, token):
        if self.rng.random() > 0.05:  # one costs as much as a hundred other operations
            return
        # Every process of the command holds the FIFO open, so it is at its end only
        # once the last of them has gone.
        script = 'exec 3>"$0"; sleep 60 & echo hi'
        try:
            done = await run_process(
                ["sh", "-c", script, self.fifo], capture_stdout=True
            )
            if done.stdout != b"hi\n":
                self.ledger.problems.append(f"a command gave {done.stdout}")
        finally:
            try:
                os.read(self.fifo_fd, 1)
            except BlockingIOError:
                self.ledger.problems.append("a process outlived run_process")

    async def shared_cancel(self, token):
        key = str(self.rng.random())
        cancels_first = self.rng.random() < 0.5
        if cancels_first:
            await self.shared_tokens.cancel(key, key)
        async with self.shared_tokens.open(key) as shared:
            if not cancels_first:
                await self.shared_tokens.cancel(key, key)
            if shared.reason != key:
                self.ledger.problems.append("a shared cancel was lost")

    async def shared_acquire(self, token):
        await self.shared_quota.acquire(tokens=50)
        await self.shared_quota.refund(tokens=self.rng.randint(-50, 50))

    async def finish(self):
        await super().finish()
        os.close(self.fifo_fd)
        shutil.rmtree(os.path.dirname(self.fifo))
