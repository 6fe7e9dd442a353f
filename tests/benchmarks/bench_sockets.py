"""``interrupt_sockets``: how soon it frees a worker, and what it costs meanwhile."""

import contextlib
import os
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


@contextlib.contextmanager
def connected():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as ours:
            with server.accept()[0] as theirs:
                yield ours, theirs


def time_to_end(read, how):
    """From abandonment to the end of a worker that reads an older connection."""
    entered, ended, times = threading.Event(), threading.Event(), []

    def work():
        entered.set()
        try:
            read(sock)
        finally:
            times.append(time.perf_counter())
            ended.set()

    with connected() as (sock, _):
        shutdown = partial(sock.shutdown, socket.SHUT_RDWR)
        future = to_thread.submit(
            work,
            interrupt_sockets=how == "option",
            on_abandon=shutdown if how == "hook" else None,
        )
        entered.wait()
        time.sleep(0.003)
        start = time.perf_counter()
        future.cancel()
        if how == "by hand":
            shutdown()
        assert ended.wait(10)
        time.sleep(0.001)  # the thread's own end must not slow the next round
    return times[0] - start


def freeing(name, read, target, rounds=300):
    times = {"option": [], "by hand": [], "hook": []}
    for _ in range(rounds):
        for how, each in times.items():
            each.append(time_to_end(read, how))
    ms = {how: statistics.median(each) * 1e3 for how, each in times.items()}
    p99 = statistics.quantiles(times["option"], n=100)[-1] * 1e3
    for rival in ("by hand", "hook"):
        note = f"{ms['option']:.2f} (p99 {p99:.2f}) against {ms[rival]:.2f} ms"
        work = f"freeing a thread from {name} / shutdown, {rival}"
        report(work, ms["option"] / ms[rival], target, note=note)


def other_threads(calls=2000, rounds=101):
    """What a thread without the option pays, against the method that was wrapped."""
    to_thread.submit(nothing, interrupt_sockets=True).result()

    class Unwrapped(socket.socket):
        __slots__ = ()
        recv = socket.SocketType.recv

    def echo():
        while data := theirs.recv(1):
            theirs.send(data)

    def at_hand(sock):
        theirs.sendall(bytes(calls))
        start = time.perf_counter()
        for _ in range(calls):
            sock.recv(1)
        return (time.perf_counter() - start) / calls

    def reply(sock):
        start = time.perf_counter()
        for _ in range(calls // 10):
            socket.SocketType.send(sock, b"?")
            sock.recv(1)
        return (time.perf_counter() - start) / (calls // 10)

    def measure(name, timed):
        pairs = [(timed(ours), timed(plain)) for _ in range(rounds)]
        us = [statistics.median(each) * 1e6 for each in zip(*pairs, strict=True)]
        note = "{:.2f} against {:.2f} us".format(*us)
        ratio = statistics.median(a / b for a, b in pairs)
        report(f"another thread's recv, {name} / unwrapped", ratio, 1.05, note=note)

    with connected() as (ours, theirs):
        with Unwrapped(fileno=socket.dup(ours.fileno())) as plain:
            measure("of data at hand", at_hand)
            (peer := threading.Thread(target=echo)).start()
            measure("of a reply", reply)
            ours.shutdown(socket.SHUT_WR)
            peer.join()


async def time_to_cancel(option, calls):
    """The Trio thread's CPU time, and the real time, until every caller has left."""
    limiter = to_thread.AbandonLimiter(calls, calls + 1)
    run = partial(to_thread.run_sync, interrupt_sockets=option, limiter=limiter)
    with contextlib.ExitStack() as stack:
        pairs = [socket.socketpair() for _ in range(calls)]
        for pair in pairs:
            for sock in pair:
                stack.enter_context(sock)
        async with trio.open_nursery() as nursery:
            for ours, _ in pairs:
                nursery.start_soon(run, ours.recv, 1)
            while limiter.statistics().total_started < calls:
                await trio.sleep(0.05)
            await trio.sleep(0.2)
            start = time.thread_time(), time.perf_counter()
            nursery.cancel_scope.cancel()
        times = time.thread_time() - start[0], time.perf_counter() - start[1]
        for _, theirs in pairs:
            theirs.close()
        await limiter.wait_abandoned_done()
    return times


def mass_cancel(calls=1000, rounds=5):
    if sys.platform != "win32":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * calls, hard), hard))
    times = {True: [], False: []}
    for _ in range(rounds):
        for option, each in times.items():
            each.append(trio.run(time_to_cancel, option, calls))
    for column, clock in enumerate(["CPU", "real"]):
        on, off = (
            statistics.median(row[column] for row in each) * 1e3
            for each in times.values()
        )
        work = f"cancelling {calls:,} calls, {clock} time / without the option"
        report(work, on / off, 3, note=f"{on:.0f} against {off:.0f} ms")


def stuck_elsewhere(workers=1000, seconds=5):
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
    trio.run(partial(compare, work, ours, rivals, calls=200, rounds=41))
    freeing("Python", lambda sock: sock.recv(1), 1.5)
    if sys.platform == "linux":
        freeing("C", lambda sock: os.read(sock.fileno(), 1), None, rounds=100)
    other_threads()
    mass_cancel()
    stuck_elsewhere()
