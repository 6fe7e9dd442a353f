"""Mixes every feature under random cancellation, then checks that nothing is left.

The seed fixes each client's choices. When threads and signals land is up to the OS.
"""

import argparse
import faulthandler
import gc
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager

import coredis
import httpx
import trio

from trio_abandon import CancelToken, to_thread
from trio_abandon.redis import SharedRateLimiter, open_shared_tokens

from ..helpers import HAS_GIL
from ..servers import running_redis
from .backend import backend
from .cancellers import by_signal, by_task, by_thread
from .fleet_operations import FleetClient
from .ledger import Ledger
from .processes import forking, in_thread, under_ctrl_c

CLIENTS = 16
HANG = 60  # seconds that one operation may take
# Of memory: caches, and tables that keep their largest size. Without a GIL, about
# 8,000 stay, however long the run.
SPARE_BLOCKS = 3000 if HAS_GIL else 12_000


async def drive(client, count, cancel_later, tally):
    rng, ledger = client.rng, client.ledger
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            operation, token = rng.choice(client.operations), CancelToken()
            source = rng.choice(["none", "deadline", "task", "thread", "signal"])
            if source == "task":
                nursery.start_soon(by_task, token, rng.randrange(8))
            elif source in cancel_later:
                cancel_later[source](token)
            seconds = rng.uniform(0, 0.01) if source == "deadline" else HANG
            try:
                with trio.move_on_after(seconds) as timer:
                    with token.move_on_cancel() as scope:
                        await operation(token)
            except Exception as error:
                ledger.see(error)
            if timer.cancelled_caught and seconds == HANG:
                ledger.problems.append(f"{operation.__name__} hung")
            if timer.cancelled_caught or scope.cancelled_caught:
                tally[f"cancelled by {source}"] += 1
            tally["operations"] += 1
            await trio.lowlevel.checkpoint()
    with trio.fail_after(HANG):
        await client.finish()
    tally["bytes"] += client.received


@asynccontextmanager
async def open_shared(redis_url):
    async with (
        coredis.Redis.from_url(redis_url) as client,
        open_shared_tokens(client, "soak", remember=HANG) as tokens,
    ):
        also = {"tokens": (100_000, 100)}
        yield tokens, SharedRateLimiter(client, "soak", 2000, burst=2, also=also)


async def soak(seed, operations, url, redis_url, ledger, tally):
    # With no limit, the pool never closes a connection that is about to be used.
    limits = httpx.Limits(max_connections=None, keepalive_expiry=None)
    with httpx.Client(
        base_url=url, limits=limits, timeout=HANG, trust_env=False
    ) as http:

        def new_client(name, shared=None):
            return FleetClient(random.Random(f"{seed}/{name}"), ledger, http, shared)

        interrupted = operations // 10
        count = -(-(operations - interrupted) // CLIENTS)
        with (
            by_thread() as thread,
            by_signal() as handler,
            in_thread(forking(ledger, tally)),
        ):
            cancel_later = {"thread": thread, "signal": handler}
            async with open_shared(redis_url) as shared, trio.open_nursery() as nursery:
                for name in range(CLIENTS):
                    nursery.start_soon(
                        drive, new_client(name, shared), count, cancel_later, tally
                    )
        # Without Redis, whose client does not claim to survive a Ctrl-C in its code.
        await under_ctrl_c(new_client("main"), interrupted, tally)
        with trio.fail_after(HANG):
            await to_thread.wait_abandoned_done()


def resources(threads):
    """Count what is in use, once Trio's idle threads have timed out (after 10 s)."""
    deadline = time.monotonic() + HANG
    while threading.active_count() > threads and time.monotonic() < deadline:
        time.sleep(0.1)
    gc.collect()
    return (
        threading.active_count(),
        len(os.listdir("/dev/fd")),
        sys.getallocatedblocks(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument(
        "--seconds", type=int, default=3600, help="fail after this long"
    )
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # even in the background
    faulthandler.dump_traceback_later(args.seconds, exit=True)

    ledger, tally, threads = Ledger(), Counter(), threading.active_count()
    logger = logging.getLogger("trio_abandon")
    logger.addHandler(ledger)
    logger.setLevel(logging.INFO)
    sys.unraisablehook = ledger.see_unraisable

    with (
        backend() as url,
        tempfile.TemporaryDirectory() as folder,
        running_redis(folder) as redis_url,
    ):
        trio.run(soak, "warm-up", 2000, url, redis_url, ledger, Counter())
        before, started = resources(threads), time.monotonic()
        trio.run(soak, args.seed, args.operations, url, redis_url, ledger, tally)
        seconds, after = time.monotonic() - started, resources(threads)

    print(f"seed {args.seed}, {seconds:.0f} s")
    for name, count in sorted(tally.items()):
        print(f"{name}: {count:,}")
    print(f"Ctrl-Cs that CPython dropped in others' finalizers: {ledger.dropped}")
    print(f"values lost: {len(ledger.values)}\nerrors lost: {len(ledger.errors)}")
    problems = ledger.problems
    for name, old, new, spare in zip(
        ["threads", "descriptors", "memory blocks"],
        before,
        after,
        [0, 0, SPARE_BLOCKS],
        strict=True,
    ):
        print(f"{name}: {old:,} before, {new:,} after")
        if new > old + spare:
            problems.append(f"{name} leaked")
    calls = to_thread.statistics()
    if after[0] > threads or calls.running or calls.waiting or calls.abandoned:
        problems.append(f"workers are left: {to_thread.statistics()}")
    if ledger.values or ledger.errors:
        problems.append(
            f"values or errors were lost: {Counter(ledger.values.values())}"
        )
    if problems:
        kinds = Counter(map(str, problems)).most_common(20)
        sys.exit("\n".join(f"{count} x {problem}" for problem, count in kinds))


main()
