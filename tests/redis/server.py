"""A Redis that restarts, a network that fails, and a client that counts its scripts."""

import contextlib
import signal
import subprocess
import time
from urllib.parse import urlsplit

import coredis
import pytest
import trio

from ..helpers import PATIENCE
from ..servers import find_program, free_port

MARKS = [
    pytest.mark.slow,
    pytest.mark.servers,
    # coredis does not close the buffers of a connection that it failed to make.
    pytest.mark.filterwarnings("ignore:Unclosed <MemoryObject:ResourceWarning"),
]


async def until(condition):
    """Wait for an async function to return something true."""
    with trio.fail_after(PATIENCE):
        while not await condition():
            await trio.sleep(0.005)


def queue_of(key):
    return f"trio_abandon:1:{{limit:{key}}}:queue"


async def until_queued(client, key, count):
    async def is_queued():
        return await client.zcard(queue_of(key)) == count

    await until(is_queued)


class CountingClient(coredis.Redis):
    scripts = 0

    def evalsha(self, *args):
        self.scripts += 1
        return super().evalsha(*args)


class Server:
    """It keeps its port and its data from one start to the next."""

    def __init__(self, folder, *options):
        find_program("redis-server", "redis-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._folder, self._options = folder, options

    def start(self):
        log = self._folder / "server.log"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "--save", "", "--appendonly", "yes", *self._options],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
            )
        deadline = time.monotonic() + PATIENCE
        while b"eady to accept connections" not in log.read_bytes():
            assert self._process.poll() is None, log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def stop(self):
        self._process.send_signal(signal.SIGTERM)
        self._process.wait(PATIENCE)


class Proxy:
    """Stands between a client and the server."""

    def __init__(self, url):
        self._server_port = urlsplit(url).port
        #: Close the connection in place of the next reply.
        self.lose_next_reply = False
        #: Seconds by which each request is late.
        self.delay = 0
        #: While this is not set, nothing passes in that direction.
        self.requests_pass, self.replies_pass = trio.Event(), trio.Event()
        self.requests_pass.set()
        self.replies_pass.set()
        self._subscribers, self._silenced = set(), set()

    def silence_subscribers(self):
        """Drop all that goes over today's subscriptions, but leave them open."""
        self._silenced |= self._subscribers

    async def serve(self, task_status):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.url = f"redis://127.0.0.1:{listener.socket.getsockname()[1]}"
        await trio.serve_listeners(self._connect, [listener], task_status=task_status)

    async def _connect(self, client):
        server = await trio.open_tcp_stream("127.0.0.1", self._server_port)
        async with server, trio.open_nursery() as nursery:
            nursery.start_soon(self._pass_requests, client, server, nursery)
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in server:
                    if self.lose_next_reply:
                        self.lose_next_reply = False
                        break
                    await self.replies_pass.wait()
                    if client not in self._silenced:
                        await client.send_all(data)
            nursery.cancel_scope.cancel()

    async def _pass_requests(self, client, server, nursery):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in client:
                if b"SUBSCRIBE" in data:
                    self._subscribers.add(client)
                await self.requests_pass.wait()
                await trio.sleep(self.delay)
                await server.send_all(data)
        nursery.cancel_scope.cancel()
