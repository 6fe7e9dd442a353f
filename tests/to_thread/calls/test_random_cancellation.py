"""Each result has exactly one owner, wherever the cancellation lands."""

import collections
import concurrent.futures as cf
import functools
import random
import sys
import time

import pytest
import trio

from trio_abandon import CancelToken, to_thread

from ...helpers import PATIENCE, logged
from ..tools import counts, leaves_no_call, settle  # noqa: F401


@pytest.fixture(autouse=True)
def frequent_switches():
    earlier = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(earlier)


class Outcomes:
    def __init__(self, caplog):
        self.made, self.returned, self.discarded, self.hooked = [], [], [], []
        self.caplog = caplog
        self.limiter = to_thread.AbandonLimiter(3)

    def work(self, n, yields, cancel=None):
        self.made.append(n)
        if cancel is not None:
            cancel()
        for _ in range(yields):
            time.sleep(0)
        if n % 10 == 0:
            raise LookupError(n)
        return n

    def options(self, n):
        return {
            "discard": self.discarded.append,
            "on_abandon": (lambda: self.hooked.append(n)) if n % 2 else None,
            "limiter": self.limiter,
        }

    def check(self, calls):
        settle()
        errors = [error.args[0] for _, error in logged(self.caplog)]
        owners = collections.Counter(self.returned + self.discarded + errors)
        assert owners == collections.Counter(set(self.made))
        assert len(self.made) == len(owners) < calls  # and some never started
        assert self.returned
        assert self.discarded
        assert len(self.hooked) == len(set(self.hooked))
        assert set(self.hooked) <= set(self.discarded)
        assert counts(self.limiter) == (0, 0, 0)
        assert "0/3 running, 0/1000 abandoned" in repr(self.limiter)


@pytest.mark.slow
async def test_10000_cancellations_of_run_sync(caplog):
    outcomes, rng, numbers = Outcomes(caplog), random.Random(0), iter(range(10**6))
    cancelled, run = 0, trio.lowlevel.current_trio_token()

    async def cancel(scope, ticks):
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    async def caller():
        nonlocal cancelled
        while cancelled < 10_000:
            n, scope = next(numbers), trio.CancelScope()
            args = [n, rng.randrange(3)]
            if rng.random() < 0.5:
                nursery.start_soon(cancel, scope, rng.randrange(4))
            else:  # timed from the worker's side, to race with its end
                args.append(functools.partial(run.run_sync_soon, scope.cancel))
            with scope:
                try:
                    value = await to_thread.run_sync(
                        outcomes.work, *args, **outcomes.options(n)
                    )
                except LookupError as exc:
                    value = exc.args[0]
                outcomes.returned.append(value)
            cancelled += scope.cancelled_caught

    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(caller)
    outcomes.check(next(numbers))


def test_futures_cancelled_two_ways_at_once(caplog):
    outcomes, rng = Outcomes(caplog), random.Random(0)
    with cf.ThreadPoolExecutor(1) as rival:
        for batch in range(0, 3000, 6):
            calls = []
            for n in range(batch, batch + 6):
                token = CancelToken()
                future = to_thread.submit(
                    outcomes.work,
                    n,
                    rng.randrange(3),
                    token=token,
                    **outcomes.options(n),
                )
                calls.append((future, token))
            rng.shuffle(calls)
            for future, token in calls:
                rival.submit(token.cancel, "esc")
                time.sleep(0)
                won = future.cancel()
                assert cf.wait([future], PATIENCE).done
                try:
                    outcomes.returned.append(future.result())
                except LookupError as exc:
                    outcomes.returned.append(exc.args[0])
                except cf.CancelledError as exc:
                    assert exc.__cause__.reason in ("esc", "future cancelled")
                assert won == future.cancelled()
    outcomes.check(3000)
