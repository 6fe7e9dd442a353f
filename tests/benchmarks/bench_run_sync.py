"""The cost of one trip to a worker thread, and of looking at abandoned calls."""

import math
import threading
import time
from functools import partial

import anyio
import trio

from trio_abandon import to_thread

from .harness import compare, report


def nothing():
    pass


def nothing_in_a_block():
    with to_thread.on_abandon(nothing):
        pass


def listing_cost(count):
    """The seconds that `abandoned_calls` takes for each of `count` stuck calls."""
    limiter = to_thread.AbandonLimiter(math.inf, math.inf)
    entered, freed = threading.Semaphore(0), threading.Event()
    for _ in range(count):
        future = to_thread.submit(
            lambda: (entered.release(), freed.wait()), limiter=limiter
        )
        entered.acquire()
        future.cancel()
    times = []
    for _ in range(5):
        start = time.process_time()
        to_thread.abandoned_calls()
        times.append(time.process_time() - start)
    freed.set()
    trio.run(to_thread.wait_abandoned_done)
    return min(times) / count


def main():
    options = {"calls": 200, "rounds": 61}
    rivals = {
        name: (partial(run_sync, nothing, abandon_on_cancel=True), 1)
        for name, run_sync in [
            ("trio.to_thread", trio.to_thread.run_sync),
            ("anyio.to_thread", anyio.to_thread.run_sync),
        ]
    }
    ours = partial(to_thread.run_sync, nothing)
    trio.run(partial(compare, "run_sync", ours, rivals, **options))
    hooked, plain = partial(to_thread.run_sync, nothing_in_a_block), (ours, None)
    trio.run(partial(compare, "on_abandon block", hooked, {"none": plain}, **options))
    few, many = listing_cost(200), listing_cost(2000)
    note = f"{many * 1e6:,.1f} against {few * 1e6:,.1f} us"
    report("abandoned_calls, for each of 2,000 / of 200", many / few, 2, note=note)
