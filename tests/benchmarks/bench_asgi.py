"""What `CancelMiddleware` adds to a trivial request through Hypercorn.

The client is in the same process. With a bare socket, nearly all the time is the
server's, which is the hardest case.
"""

from contextlib import asynccontextmanager
from functools import partial

import h2.connection
import h2.events
import trio
from quart_trio import QuartTrio
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from trio_abandon import CancelToken
from trio_abandon.asgi import CancelMiddleware

from ..asgi.serving import client, connect, serving, with_lifespan
from .harness import compare

HEADERS = [("host", "localhost"), ("x-timeout-ms", "20000")]


async def plain(scope, receive, send):
    headers = [(b"content-length", b"2")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"ok"})


async def at_once(request):
    return PlainTextResponse("ok")


async def waits(request):
    await trio.sleep(1e-9)
    return PlainTextResponse("ok")


def starlette(endpoint):
    return Starlette(routes=[Route("/", endpoint)])


def quart():
    app = QuartTrio(__name__)

    @app.route("/")
    async def index():
        return "ok"

    return app


@asynccontextmanager
async def with_httpx(port):
    async with client(port, "1.1") as http:
        yield partial(http.get, "/", headers=HEADERS)


@asynccontextmanager
async def http1(port):
    lines = ["GET / HTTP/1.1", *map(": ".join, HEADERS), "", ""]
    request = "\r\n".join(lines).encode()

    async def get():
        await stream.send_all(request)
        while not (await stream.receive_some()).endswith(b"ok"):
            pass

    async with await connect(port) as stream:
        yield get


@asynccontextmanager
async def http2(port):
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    target = [(":method", "GET"), (":scheme", "http"), (":path", "/")]

    async def get():
        number = connection.get_next_available_stream_id()
        connection.send_headers(number, target + HEADERS, end_stream=True)
        await stream.send_all(connection.data_to_send())
        events = []
        while not any(isinstance(each, h2.events.StreamEnded) for each in events):
            events = connection.receive_data(await stream.receive_some())

    async with await connect(port) as stream:
        yield get


async def one(work, app, open_client, target):
    wrapped = CancelMiddleware(
        app, token=CancelToken(), grace=10, timeout=30, timeout_header="X-Timeout-Ms"
    )
    options = {"keep_alive_max_requests": 10**9, "loglevel": "ERROR", "errorlog": None}
    async with (
        serving(with_lifespan(wrapped), **options) as ours,
        serving(with_lifespan(app), **options) as bare,
        open_client(ours) as get_ours,
        open_client(bare) as get_bare,
    ):
        rivals = {"without": (get_bare, target)}
        await compare(work, get_ours, rivals, calls=70, rounds=13)


async def run():
    await one("Starlette, from httpx", starlette(at_once), with_httpx, 1.1)
    await one("Starlette, from a socket", starlette(at_once), http1, 1.1)
    await one("plain ASGI, from a socket", plain, http1, 1.1)
    await one("plain ASGI, from a socket, HTTP/2", plain, http2, 1.1)
    await one("Quart-Trio, from a socket", quart(), http1, 1.1)
    await one("a handler that waits, from a socket", starlette(waits), http1, 1.1)


def main():
    trio.run(run)
