"""A real Hypercorn on loopback, in the test's own Trio run."""

import logging
from contextlib import asynccontextmanager
from functools import partial

import h2.connection
import h2.events
import httpx
import pytest
import trio
from hypercorn.config import Config
from hypercorn.trio import serve

from ..helpers import PATIENCE

CHANGED = "Hypercorn's internals have changed: see _asgi/_server.py"

ON_HYPERCORN = [
    pytest.mark.usefixtures("no_server_errors"),
    # httpx drops its generators unfinished when an upload is cut short.
    pytest.mark.filterwarnings(
        r"ignore:Async generator '(httpx|\S+\.body'):ResourceWarning"
    ),
]


def with_lifespan(app):
    async def checked(scope, receive, send):
        if scope["type"] != "lifespan":
            return await app(scope, receive, send)
        while True:  # Hypercorn crashes if this returns at once
            await send({"type": (await receive())["type"] + ".complete"})

    return checked


@asynccontextmanager
async def serving(app, *, stop=None, **settings):
    """Yield the port. On exit the server must stop by itself, with nothing stuck."""
    config = Config()
    config.bind = ["127.0.0.1:0"]
    config.errorlog = logging.getLogger("hypercorn.error")
    config.graceful_timeout = config.keep_alive_timeout = 10 * PATIENCE
    for name, value in settings.items():
        setattr(config, name, value)
    if stop is None:
        stop = trio.Event()
    with trio.fail_after(2 * PATIENCE):
        async with trio.open_nursery() as nursery:
            [url, *_] = await nursery.start(
                partial(serve, app, config, shutdown_trigger=stop.wait)
            )
            yield int(url.rpartition(":")[2])
            stop.set()


def client(port, version):
    return httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}",
        http1=version == "1.1",
        http2=version == "2",
        timeout=None,  # `serving` is the hang guard
        trust_env=False,
        verify=False,  # there is no TLS, and loading certificates is slow
    )


class Http2:
    def __init__(self, stream):
        self.stream = stream
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()

    def request(self, path, *, method="GET", end=True):
        number = self.h2.get_next_available_stream_id()
        headers = [(":method", method), (":scheme", "http"), (":authority", "x")]
        self.h2.send_headers(number, [*headers, (":path", path)], end_stream=end)
        return number

    async def flush(self):
        await self.stream.send_all(self.h2.data_to_send())

    async def until(self, kind, patience=PATIENCE):
        await self.flush()
        events = []
        with trio.move_on_after(patience):
            while not any(isinstance(each, kind) for each in events):
                events += self.h2.receive_data(await self.stream.receive_some())
            return {type(each): each for each in reversed(events)}
        pytest.fail(f"no {kind.__name__}. {CHANGED}")


def connect(port):
    return trio.open_tcp_stream("127.0.0.1", port)


async def get_status(stream, version, path):
    """Make one request on a new connection. This costs far less than httpx."""
    if version == "2":
        peer = Http2(stream)
        peer.request(path)
        events = await peer.until(h2.events.StreamEnded)
        return int(dict(events[h2.events.ResponseReceived].headers)[b":status"])
    request = f"GET {path} HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n"
    await stream.send_all(request.encode())
    return int(b"".join([data async for data in stream])[9:12])
