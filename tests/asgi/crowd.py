"""500 clients, half of which hang up, and then a real SIGTERM. Prints what happened."""

import json
import os
import random
import resource
import signal
import sys
import threading
from collections import Counter
from contextvars import ContextVar

import h2.events
import trio
from trio.lowlevel import current_statistics

from trio_abandon import CancelToken, asgi, cancel_on_signals, to_thread

from . import apps
from .serving import Http2, connect, serving

GRACE = 8
KINDS = ["leaves"] * 125 + ["leaves-early"] * 125 + ["fits"] * 235 + ["endless"] * 15

kind_of_request = ContextVar("kind")


class Work:
    def __init__(self, shutdown):
        self.shutdown, self.started, self.cancelled = shutdown, Counter(), Counter()
        self.leavers_started = trio.Event()

    async def work(self):
        kind = kind_of_request.get()
        self.started[kind] += 1
        if self.started["leaves"] == 125:
            self.leavers_started.set()
        try:
            if kind == "fits":
                await self.shutdown.wait_cancelled()
            seconds = 0.001 if kind in ("fits", "leaves-early") else 1000
            await to_thread.run_sync(to_thread.sleep, seconds)
        except trio.Cancelled as exc:
            if kind != "leaves-early":  # whose hang-up races with its response
                self.cancelled[f"{kind}: {exc.reason}"] += 1
            raise


async def until(condition):
    while not condition():
        await trio.sleep(0.05)


def resources():
    descriptors = len(os.listdir("/dev/fd"))
    return current_statistics().tasks_living, threading.active_count(), descriptors


async def main(framework, version):
    shutdown, rng, statuses = CancelToken(), random.Random(0), Counter()
    work = Work(shutdown)
    inner = getattr(apps, framework)(work)

    async def app(scope, receive, send):
        kind_of_request.set(scope.get("query_string", b"").decode())
        await inner(scope, receive, send)

    async def visit(kind, delay):
        async with await connect(port) as stream:
            if version == "2":
                peer = Http2(stream)
                peer.request(f"/work?{kind}")
                await peer.flush()
            else:
                line = f"GET /work?{kind} HTTP/1.1\r\nhost: x\r\n\r\n"
                await stream.send_all(line.encode())
            if kind == "leaves":
                await work.leavers_started.wait()
            if kind.startswith("leaves"):
                await trio.sleep(delay)
            elif version == "2":
                events = await peer.until(h2.events.StreamEnded, patience=55)
                status = dict(events[h2.events.ResponseReceived].headers)[b":status"]
                statuses[f"{kind}: {int(status)}"] += 1
            else:
                statuses[f"{kind}: {int((await stream.receive_some())[9:12])}"] += 1

    middleware = asgi.CancelMiddleware(app, token=shutdown, grace=GRACE, timeout=55)
    with cancel_on_signals(shutdown):
        before = resources()
        async with serving(middleware, backlog=1000) as port:
            async with trio.open_nursery() as nursery:
                for kind in rng.sample(KINDS, len(KINDS)):
                    nursery.start_soon(visit, kind, rng.random())
                await until(lambda: work.started["fits"] == 235)
                await until(lambda: work.started["endless"] == 15)
                await until(lambda: work.cancelled.total() == 125)
                os.kill(os.getpid(), signal.SIGTERM)
        with trio.move_on_after(20):  # Trio keeps an idle thread for 10 s
            await until(lambda: resources() == before)
        left = [now - then for now, then in zip(resources(), before, strict=True)]
    print(json.dumps({"statuses": statuses, "cancelled": work.cancelled, "left": left}))


if __name__ == "__main__":
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, hard))
    trio.run(main, *sys.argv[1:])
