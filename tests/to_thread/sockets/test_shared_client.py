"""Fifty threads share one pool, and half of their calls are abandoned at any moment."""

import collections
import contextlib
import os
import queue
import random
import select
import socket
import socketserver
import time
from functools import partial

import httpx
import pytest
import requests
import trio

from trio_abandon import to_thread

from ...helpers import PATIENCE
from .backends import running
from .tools import needs_proc


class Slow(socketserver.StreamRequestHandler):
    """Answers ``GET /NAME/SECONDS`` with NAME after that long, or never if it is -1."""

    def handle(self):
        while line := self.rfile.readline():
            while self.rfile.readline().strip():
                pass
            _, name, seconds = line.split()[1].split(b"/")
            if float(seconds) < 0:
                self.rfile.read()
                return
            time.sleep(float(seconds))
            head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(name)
            self.wfile.write(head + name)


@contextlib.contextmanager
def with_httpx(port):
    # With fewer kept alive, httpcore itself closes connections that it has just lent.
    limits = httpx.Limits(max_connections=None, keepalive_expiry=None)
    with httpx.Client(timeout=None, limits=limits, verify=False) as client:
        yield lambda path: client.get(f"http://127.0.0.1:{port}{path}").text


@contextlib.contextmanager
def with_requests(port):
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=200))
        yield lambda path: session.get(f"http://127.0.0.1:{port}{path}").text


def poll_and_read(sock):
    """As psycopg does it, where no wrapper sees."""
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    poll.poll()
    return os.read(sock.fileno(), 1000)


@contextlib.contextmanager
def with_sockets(port, read=lambda sock: sock.recv(1000)):
    """A pool that hands the last connection on at once, and never checks it."""
    idle = queue.LifoQueue()

    def get(path):
        try:
            sock = idle.get_nowait()
        except queue.Empty:
            sock = socket.create_connection(("127.0.0.1", port))
        try:
            sock.sendall(f"GET {path}\r\n\r\n".encode())
            if not (reply := read(sock)):
                raise ConnectionError(path)
        except BaseException:
            sock.close()
            raise
        idle.put(sock)
        return reply.decode().rpartition("\n")[2]

    yield get
    while not idle.empty():
        idle.get().close()


@contextlib.contextmanager
def with_redis(url):
    import redis

    def get(path):
        _, name, seconds = path.split("/")
        if float(seconds) < 0:
            return client.blpop("nothing")
        return client.echo(name)

    # With retries, it would hide a cut connection from us.
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
    options = {"max_connections": 2000, "retry": retry}
    options |= {"socket_timeout": None, "socket_connect_timeout": None}
    with redis.Redis.from_url(url, decode_responses=True, **options) as client:
        yield get


async def share(client, calls, seed=0):
    rng, outcomes = random.Random(seed), collections.Counter()
    numbers = iter(range(calls))
    limiter = to_thread.AbandonLimiter(50, 1000)

    async def caller(get):
        for number in numbers:
            doomed, delay = rng.random() < 0.5, rng.uniform(0, 0.01)
            if doomed and rng.random() < 0.3:
                delay = -1
            with trio.move_on_after(
                rng.uniform(0, 0.03) if doomed else PATIENCE
            ) as scope:
                reply = await to_thread.run_sync(
                    get, f"/{number}/{delay}", interrupt_sockets=True, limiter=limiter
                )
                assert reply == str(number)
            assert doomed or not scope.cancelled_caught
            outcomes["abandoned" if scope.cancelled_caught else "answered"] += 1

    with running(Slow) as server, client(server.port) as get:
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(caller, get)
        with trio.fail_after(PATIENCE):
            await to_thread.wait_abandoned_done()
    assert outcomes.total() == calls
    assert outcomes["abandoned"] > calls / 10


async def test_no_other_call_fails():
    await share(with_sockets, 200)


# In batches, so that none comes near the hang guard under coverage on a busy machine.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("client", "seed"),
    [
        (client, seed)
        for client, batches in [
            (with_httpx, 10),
            (with_sockets, 10),
            (with_requests, 2),
        ]
        for seed in range(batches)
    ],
)
async def test_no_other_call_fails_in_many(client, seed):
    await share(client, 1000, seed)


@needs_proc
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
async def test_no_other_call_fails_when_they_wait_in_c(seed):
    await share(partial(with_sockets, read=poll_and_read), 1000, seed)


@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.parametrize("seed", range(2))
async def test_no_other_redis_command_fails(redis_server, seed):
    await share(lambda _: with_redis(redis_server), 1000, seed)
