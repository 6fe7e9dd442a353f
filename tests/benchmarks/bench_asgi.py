"""What `CancelMiddleware` adds to a trivial request through Hypercorn.

The client is in the same process. With a bare socket, nearly all the time is the
server's, which is the hardest case. Last comes a service at four times its capacity.
"""

import statistics
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import h2.connection
import h2.events
import trio
from fastapi import FastAPI
from quart_trio import QuartTrio
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from trio_abandon import CancelToken
from trio_abandon.asgi import CancelMiddleware

from ..asgi import apps
from ..asgi.serving import client, connect, serving, with_lifespan
from ..asgi.test_load import overload
from .harness import measure, ratio, report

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


def fastapi():
    app = FastAPI()

    @app.get("/", response_class=PlainTextResponse)
    async def index():
        return "ok"

    return app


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


class ByHand(BaseHTTPMiddleware):
    """The usual way without us: a task that cancels the handler on a disconnect."""

    async def dispatch(self, request, call_next):
        async def watch():
            while (await request.receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        await request.body()  # or the watcher would take it from the handler
        response = Response(status_code=499)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            response = await call_next(request)
            nursery.cancel_scope.cancel()
        return response


async def one(work, app, open_client):
    wrapped = CancelMiddleware(
        app,
        token=CancelToken(),
        grace=10,
        timeout=30,
        timeout_header="X-Timeout-Ms",
        max_requests=100,
    )
    options = {"keep_alive_max_requests": 10**9, "loglevel": "ERROR", "errorlog": None}
    rivals = {"ours": wrapped, "without": app, "by hand": ByHand(app)}
    async with AsyncExitStack() as stack:
        gets = {}
        for name, each in rivals.items():
            server = serving(with_lifespan(each), **options)
            port = await stack.enter_async_context(server)
            gets[name] = await stack.enter_async_context(open_client(port))
        times = await measure(gets, calls=50, rounds=15)
    note = f"against {statistics.median(times['without']) * 1e6:,.0f} us"
    report(work, ratio(times, "ours", "without"), 1.4, note=note)
    report("  with a BaseHTTPMiddleware instead", ratio(times, "by hand", "without"))


async def overloaded(work, **options):
    answers = await overload(apps.starlette, "1.1", **options)
    # The last two seconds of the load, when the queue has had time to build up.
    served = sum(status == 200 and 1 < at + took <= 3 for at, status, took in answers)
    refusals = [took for _, status, took in answers if status == 503]
    note = f"slowest 503: {max(refusals) * 1000:.0f} ms" if refusals else ""
    report(
        f"share of capacity answered, {work}", served / 40 * 100, unit="%", note=note
    )


async def run():
    await one("Starlette, from httpx", starlette(at_once), with_httpx)
    await one("Starlette, from a socket", starlette(at_once), http1)
    await one("Starlette, from a socket, HTTP/2", starlette(at_once), http2)
    await one("a handler that waits, from a socket", starlette(waits), http1)
    await one("FastAPI, from a socket", fastapi(), http1)
    await one("Quart-Trio, from a socket", quart(), http1)
    await one("plain ASGI, from a socket", plain, http1)
    await one("plain ASGI, from a socket, HTTP/2", plain, http2)
    await overloaded("max_requests=8", max_requests=8)
    await overloaded("no limit")


def main():
    trio.run(run)
