"""The library under its own sweep: nothing may be lost, wherever it is cancelled."""

import io
import threading
from functools import partial

import pytest
import trio

from trio_abandon import (
    CancelToken,
    Hedger,
    Joiner,
    RateLimiter,
    TokenCancelled,
    as_completed,
    gather,
    hedge,
    map_concurrently,
    open_scope,
    open_token,
    race,
    stall_watchdog,
    to_thread,
)
from trio_abandon.testing import StuckCall, sweep_cancellation

from ...helpers import PATIENCE
from .tools import concerns


def sweep(scenario, schedules=1):
    report = sweep_cancellation(scenario, schedules=schedules, thread_wait=PATIENCE)
    assert concerns(report) == []
    assert report.points >= 8


class Values:
    """Each value that is made must be kept or discarded, exactly once."""

    def __init__(self):
        self.made, self.ended = [], []

    def new(self):
        self.made.append(value := object())
        return value

    async def make(self, after):
        await trio.sleep(after)
        value = self.new()
        await trio.lowlevel.cancel_shielded_checkpoint()
        return value

    def makers(self):
        return [partial(self.make, after) for after in (1, 1, 2)]

    async def discard(self, value):
        await trio.sleep(0.1)
        self.ended.append(value)

    def check(self):
        assert sorted(map(id, self.made)) == sorted(map(id, self.ended))


async def refuse():
    await trio.sleep(0.5)
    raise OSError


def results(subtasks):
    return [each.result() for each in subtasks if each.state.name == "SUCCEEDED"]


JOINERS = {
    "all_successful": (Joiner.all_successful, list),
    "await_all_successful": (Joiner.await_all_successful, None),
    "any_successful": (Joiner.any_successful, lambda value: [value]),
    "n_successful": (partial(Joiner.n_successful, 2), list),
    "await_all": (Joiner.await_all, results),
    "all_until": (partial(Joiner.all_until, lambda subtask: True), results),
}


@pytest.mark.parametrize("name", JOINERS)
def test_joiner(name):
    joiner, kept = JOINERS[name]

    async def scenario(trial):
        values, limiter = Values(), trio.CapacityLimiter(2)
        with trial.cancellable():
            options = {"discard": values.discard, "limiter": limiter, "timeout": 60}
            async with open_scope(joiner(), **options) as scope:
                subtasks = [scope.fork(make) for make in values.makers()]
                await trio.sleep(0.5)
            values.ended += kept(scope.result()) if kept else results(subtasks)
        values.check()
        assert scope.statistics().running == limiter.borrowed_tokens == 0

    sweep(scenario)


async def use_gather(values):
    values.ended += await gather(*values.makers(), discard=values.discard)


async def use_race(values):
    def accept(value):
        return value is not values.made[0]

    fns = refuse, *values.makers()
    values.ended.append(await race(*fns, accept=accept, discard=values.discard))


async def use_map_concurrently(values):
    async def items():
        for after in (1, 1, 2):
            await trio.sleep(0.1)
            yield after

    got = await map_concurrently(values.make, items(), limit=2, discard=values.discard)
    values.ended += got


async def use_as_completed(values):
    work = as_completed(values.make, [1, 1, 2], limit=2, discard=values.discard)
    async with work as done:
        async for subtask in done:
            values.ended.append(subtask.result())
            await trio.sleep(0.5)


async def use_hedge(values):
    fns = refuse, partial(values.make, 2), partial(values.make, 1)
    values.ended.append(await hedge(*fns, delay=1, discard=values.discard))


async def use_hedger(values):
    hedger = Hedger(delay=1)
    fns = refuse, partial(values.make, 2), partial(values.make, 1)
    try:
        values.ended.append(await hedger.run(*fns, discard=values.discard))
    finally:
        assert hedger.statistics().running == 0


@pytest.mark.parametrize(
    "use",
    [
        use_gather,
        use_race,
        use_map_concurrently,
        use_as_completed,
        use_hedge,
        use_hedger,
    ],
)
def test_shortcut(use):
    async def scenario(trial):
        values = Values()
        with trial.cancellable():
            await use(values)
        values.check()

    sweep(scenario)


def test_rate_limiter():
    async def scenario(trial):
        limiter, served = RateLimiter(1), []

        async def take():
            async with limiter:
                served.append(trio.current_time())

        async with trio.open_nursery() as outside:
            outside.start_soon(take)
            with trial.cancellable():
                await gather(take, take, take)
        await take()
        # A cancelled waiter has spent nothing, so it leaves no gap.
        assert served == pytest.approx(range(len(served)))
        assert limiter.statistics().tasks_waiting == 0

    sweep(scenario)


@pytest.mark.parametrize("grace", [0, 1])
def test_token_to_scope(grace):
    async def scenario(trial):
        first, second = CancelToken(), CancelToken()
        with trial.cancellable():
            async with stall_watchdog(first, 1), stall_watchdog(second, 3):
                with first.move_on_cancel(grace=grace):
                    await trio.sleep_forever()
                try:
                    with second.fail_on_cancel(grace=grace):
                        await trio.sleep_forever()
                except TokenCancelled:
                    pass
            assert trio.current_time() == 3 + grace

    sweep(scenario, schedules=3)


def test_scope_to_token():
    async def scenario(trial):
        def work():
            gate = StuckCall()
            token.on_cancel(gate.release)
            gate()
            token.raise_if_cancelled()

        with trial.cancellable() as block, trio.move_on_after(1):
            async with open_token() as token:
                await trio.to_thread.run_sync(work)
        assert token.reason == "deadline" or block.cancelled_caught
        assert token.cancelled

    sweep(scenario, schedules=3)


@pytest.mark.parametrize("wait_on_abandon", [0, 1])
def test_run_sync(wait_on_abandon):
    async def scenario(trial):
        values, stuck = Values(), StuckCall()
        limiter = to_thread.AbandonLimiter(max_running=1)

        def slow():
            stuck()
            return values.new()

        async def call(fn):
            value = await to_thread.run_sync(
                fn,
                on_abandon=stuck.release,
                discard=values.ended.append,
                wait_on_abandon=wait_on_abandon,
                limiter=limiter,
            )
            values.ended.append(value)

        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call, slow)
                await trio.sleep(1)
                nursery.start_soon(call, values.new)
                await trio.sleep(1)
                stuck.release()
        stuck.release()
        await limiter.wait_abandoned_done()
        values.check()
        statistics = limiter.statistics()
        assert statistics.running == statistics.waiting == statistics.abandoned == 0

    sweep(scenario, schedules=3)


class Trickle(io.RawIOBase):
    """Moves two bytes at a time."""

    def __init__(self, data=b""):
        self.data = data

    def readable(self):
        return True

    writable = readable

    def readinto(self, buffer):
        chunk, self.data = self.data[:2], self.data[2:]
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def write(self, data):
        assert threading.current_thread().name != "cancellation sweep"
        self.data += bytes(data[:2])
        return len(data[:2])


def test_reader():
    async def scenario(trial):
        file, got = Trickle(b"one\ntwo\nrest"), []
        async with to_thread.wrap_reader(file) as reader:
            with trial.cancellable(), trio.fail_after(10):
                got.append(await reader.readline())
                got.append(await reader.receive_some())
            got += [chunk async for chunk in reader]
        assert b"".join(got) == b"one\ntwo\nrest"

    sweep(scenario, schedules=3)


def test_writer():
    async def scenario(trial):
        file, accepted = Trickle(), b""
        writer = to_thread.wrap_writer(file)
        with trial.cancellable(), trio.fail_after(10):
            async with writer:
                for data in (b"one", b"two"):
                    await writer.send_all(data)
                    accepted += data
                await writer.flush()
        await to_thread.wait_abandoned_done()
        assert (file.data, file.closed) == (accepted, True)

    sweep(scenario, schedules=3)


def test_iterator():
    async def scenario(trial):
        got = []
        async with to_thread.wrap_iterator(range(3)) as items:
            with trial.cancellable(), trio.fail_after(10):
                async for item in items:
                    got.append(item)
            got += [item async for item in items]
        assert got == [0, 1, 2]

    sweep(scenario, schedules=3)
