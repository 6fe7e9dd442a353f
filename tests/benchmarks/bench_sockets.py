"""``interrupt_sockets``: how soon it frees a worker, and what it costs meanwhile."""

import os
import random
import socket
import statistics
import sys
import threading
import time
from functools import partial

import trio

from trio_abandon import to_thread

from .harness import compare, report


def nothing():
    pass


def time_to_end(name, block, rounds=500):
    """From abandonment to the end of a worker that reads an older connection."""
    rng, times, ended = random.Random(0), [], threading.Event()
    entered = threading.Semaphore(0)

    def work(sock):
        entered.release()
        block(sock)
        times.append(time.perf_counter() - abandoned_at)
        ended.set()

    with socket.create_server(("127.0.0.1", 0)) as server:
        for _ in range(rounds):
            with socket.create_connection(server.getsockname()) as sock:
                with server.accept()[0]:
                    future = to_thread.submit(work, sock, interrupt_sockets=True)
                    entered.acquire()
                    time.sleep(rng.uniform(0.002, 0.006))
                    abandoned_at = time.perf_counter()
                    future.cancel()
                    assert ended.wait(10)
                    ended.clear()
    p99 = statistics.quantiles(times, n=100)[-1] * 1e3
    note = f"median {statistics.median(times) * 1e3:.2f} ms"
    report(f"abandonment to thread's end, {name}, p99", p99, 20, unit="ms", note=note)


def stuck_elsewhere(workers=1000, seconds=10):
    release, entered = threading.Event(), threading.Semaphore(0)
    limiter = to_thread.AbandonLimiter(workers, workers + 1)
    for _ in range(workers):
        future = to_thread.submit(
            lambda: (entered.release(), release.wait()),
            interrupt_sockets=True,
            limiter=limiter,
        )
        entered.acquire()
        future.cancel()
    time.sleep(1)
    start = time.process_time()
    time.sleep(seconds)
    share = (time.process_time() - start) / seconds * 100
    report(f"{workers:,} workers stuck on a lock, share of a core", share, 2, unit="%")
    release.set()
    trio.run(to_thread.wait_abandoned_done)


def main():
    plain = partial(to_thread.run_sync, nothing)
    ours, rivals = partial(plain, interrupt_sockets=True), {"without": (plain, 1.05)}
    work = "run_sync with interrupt_sockets"
    trio.run(partial(compare, work, ours, rivals, calls=200, rounds=101))
    time_to_end("Python", lambda sock: sock.recv(1))
    if sys.platform == "linux":
        time_to_end("C", lambda sock: os.read(sock.fileno(), 1))
    stuck_elsewhere()
