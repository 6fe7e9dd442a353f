"""What `CancelMiddleware` adds to a trivial request through Hypercorn.

The client is a bare socket in the same process, so nearly all the time is the server's.
"""

import h2.connection
import h2.events
import trio
from quart_trio import QuartTrio
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from trio_abandon import CancelToken
from trio_abandon.asgi import CancelMiddleware

from ..http.asgi.serving import serving, with_lifespan
from .harness import compare

HEADERS = [("host", "localhost"), ("x-timeout-ms", "20000")]


async def plain(scope, receive, send):
    headers = [(b"content-length", b"2")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"ok"})


async def at_once(request):
    return PlainTextResponse("ok")


async def after_a_wait(request):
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


async def http1(stream):
    lines = ["GET / HTTP/1.1", *map(": ".join, HEADERS), "", ""]
    request = "\r\n".join(lines).encode()

    async def get():
        await stream.send_all(request)
        while not (await stream.receive_some()).endswith(b"ok"):
            pass

    return get


async def http2(stream):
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

    return get


async def one(work, app, connect, target):
    wrapped = CancelMiddleware(
        app, token=CancelToken(), grace=10, timeout=30, timeout_header="X-Timeout-Ms"
    )
    options = {"keep_alive_max_requests": 10**9, "loglevel": "ERROR", "errorlog": None}
    async with (
        serving(with_lifespan(wrapped), **options) as ours,
        serving(with_lifespan(app), **options) as bare,
        await trio.open_tcp_stream("127.0.0.1", ours) as to_ours,
        await trio.open_tcp_stream("127.0.0.1", bare) as to_bare,
    ):
        rivals = {"without": (await connect(to_bare), target)}
        await compare(work, await connect(to_ours), rivals, calls=40)


async def run():
    await one("plain ASGI, HTTP/1.1", plain, http1, 1.1)
    await one("plain ASGI, HTTP/2", plain, http2, 1.1)
    await one("Starlette, HTTP/1.1", starlette(at_once), http1, 1.1)
    await one("Quart-Trio, HTTP/1.1", quart(), http1, 1.1)
    await one("Starlette, a handler that waits", starlette(after_a_wait), http1, None)


def main():
    trio.run(run)


if __name__ == "__main__":
    main()
