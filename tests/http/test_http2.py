"""Losers on an HTTP/2 connection leave it fit for the requests that share it."""

import contextlib
import itertools
import random
from functools import partial

import hypercorn.config
import hypercorn.trio
import pytest
import trio
import trio.testing

from trio_abandon import Hedger
from trio_abandon._http import _httpcore
from trio_abandon._http._httpcore import GRACE

from ..helpers import PATIENCE, logged
from .tools import URL, hedged, in_a_wrapper, ticks


class Request:
    def __init__(self, scope, receive, send):
        self.path, self.query = scope["path"], scope["query_string"]
        self._receive, self._send = receive, send

    async def start(self, status=200):
        await self._send({"type": "http.response.start", "status": status})

    async def write(self, body, more=False):
        await self._send(
            {"type": "http.response.body", "body": body, "more_body": more}
        )

    async def respond(self, body=b"hello"):
        await self.start()
        await self.write(body)

    async def wait_for_disconnect(self):
        while (await self._receive())["type"] != "http.disconnect":
            pass


@contextlib.asynccontextmanager
async def connect(httpx, handler, delay=PATIENCE, wrap=lambda inner: inner):
    """A client of a real Hypercorn. At the end it must have used one connection."""
    peers, config = set(), hypercorn.config.Config()
    config.bind, config.loglevel = ["127.0.0.1:0"], "ERROR"
    config.keep_alive_max_requests, config.keep_alive_timeout = 10**6, 1000

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
        else:
            peers.add(tuple(scope["client"]))
            await handler(Request(scope, receive, send))

    stop, config.graceful_timeout = trio.Event(), 0
    inner = httpx.AsyncHTTPTransport(verify=False, http1=False, http2=True)
    transport = hedged(httpx, wrap(inner), hedger=Hedger(budget=1, delay=delay))
    async with trio.open_nursery() as nursery:
        server = partial(hypercorn.trio.serve, app, config, shutdown_trigger=stop.wait)
        [url] = await nursery.start(server)
        async with httpx.AsyncClient(
            transport=transport, base_url=url, timeout=PATIENCE
        ) as client:
            client.pool = inner._pool
            with trio.fail_after(3 * PATIENCE):
                yield client
        stop.set()
    assert len(peers) == 1


async def test_the_private_parts_of_httpcores_connection_are_there(httpx):
    async with connect(httpx, Request.respond) as client:
        await client.get("/")
        [connection] = [each._connection for each in client.pool.connections]
        missing = [x for x in _httpcore.HTTP2_PARTS if not hasattr(connection, x)]
        assert not missing, "httpcore has renamed these: see _http/_httpcore.py"
        assert isinstance(connection._network_stream, _httpcore._WholeWrites), (
            "httpcore's trace events no longer come from the connection's"
            " handle_async_request: see find_caller"
        )


async def test_winner_and_loser_share_the_connection(httpx):
    order = itertools.count()

    async def handler(request):
        await (request.respond if next(order) % 2 else request.wait_for_disconnect)()

    async with connect(httpx, handler, delay=0) as client:
        for _ in range(5):
            assert (await client.get("/")).text == "hello"
        [connection] = client.pool.connections
        assert connection.info().endswith("HTTP/2, IDLE, Request Count: 10")


async def test_the_server_hears_of_a_cancellation_with_no_further_traffic(httpx):
    scope, gone = trio.CancelScope(), trio.Event()

    async def handler(request):
        if request.path == "/":
            return await request.respond()
        scope.cancel()
        await request.wait_for_disconnect()
        return gone.set()

    async with connect(httpx, handler) as client:
        await client.get("/")
        with scope:
            await client.get("/stall")
        await gone.wait()


@pytest.mark.parametrize("point", ["init.started", "init.complete", "settings.started"])
async def test_a_cancellation_as_the_connection_is_set_up(httpx, point):
    async def trace(event, info):
        if event.endswith(point):
            scope.cancel()
            await ticks(1)

    async with connect(httpx, Request.respond) as client:
        with trio.CancelScope() as scope:
            await client.get("/", extensions={"trace": trace})
        assert scope.cancelled_caught
        [connection] = client.pool.connections
        assert (await client.get("/")).text == "hello"
        assert client.pool.connections == [connection]


async def test_a_busy_loop_does_not_let_a_cancellation_into_the_set_up(
    httpx, mock_clock
):
    """Or the next request fails with "semaphore released too many times"."""

    async def hog_the_loop():
        await ticks(10)
        mock_clock.jump(2 * GRACE)

    async def trace(event, info):
        if event.endswith("init.complete"):
            scope.cancel()
            nursery.start_soon(hog_the_loop)

    async with connect(httpx, Request.respond) as client:
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as scope:
                await client.get("/", extensions={"trace": trace})
        assert scope.cancelled_caught
        assert (await client.get("/")).text == "hello"


async def test_a_busy_loop_does_not_let_a_cancellation_cut_a_write(mock_clock):
    written = []

    class Tls:
        async def write(self, buffer, timeout):
            scope.cancel()
            for byte in buffer:
                await ticks(1)
                mock_clock.jump(2 * GRACE)
                written.append(byte)

    with trio.CancelScope() as scope:
        await _httpcore._WholeWrites(Tls()).write(b"frame")
    assert bytes(written) == b"frame"


async def test_a_request_that_starts_as_a_loser_leaves_keeps_the_connection_busy(httpx):
    """The pool closes a connection that has been idle for 5 s, even under a request."""
    arrived, idle = trio.Semaphore(0), []

    async def handler(request):
        if request.path == "/stall":
            arrived.release()
            await request.wait_for_disconnect()
        else:
            idle.append(client.pool.connections[0].is_idle())
            await request.respond()

    async with connect(httpx, handler) as client:
        for count in range(15):
            async with trio.open_nursery() as outer, trio.open_nursery() as loser:
                loser.start_soon(client.get, "/stall")
                await arrived.acquire()
                await trio.testing.wait_all_tasks_blocked()
                outer.start_soon(after, count, client.get, "/")
                await ticks(3)
                loser.cancel_scope.cancel()
        assert not any(idle)
        assert client.pool.connections[0].is_idle()


async def after(count, async_fn, *args):
    await ticks(count)
    await async_fn(*args)


@pytest.mark.slow
async def test_the_server_sees_each_loser_leave_and_requests_go_on(httpx):
    losers, seen, gone = 1000, set(), trio.Semaphore(0)

    async def handler(request):
        if request.query in seen:
            await request.respond()
        else:
            seen.add(request.query)
            await request.wait_for_disconnect()
            gone.release()

    async def worker():
        for number in numbers:
            assert (await client.get(f"/?{number}")).text == "hello"
            await gone.acquire()

    numbers, wrap = iter(range(losers)), partial(in_a_wrapper, httpx)
    async with connect(httpx, handler, 0, wrap) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(worker)
    assert len(seen) == losers


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 60_000])
async def test_1000_losers_that_answer_as_the_winner_does(httpx, size):
    """Their bodies come to more than the connection's window of 16 MiB."""
    pairs, body = {}, b"x" * size

    async def handler(request):
        if (both_here := pairs.setdefault(request.query, mine := trio.Event())) is mine:
            await both_here.wait()
        both_here.set()
        await request.respond(body)

    async def worker():
        for number in numbers:
            assert (await client.get(f"/?{number}")).content == body

    numbers = iter(range(1000))
    async with connect(httpx, handler, delay=0) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(worker)


@pytest.mark.slow
async def test_a_body_that_came_and_was_not_read_gives_its_window_back(httpx):
    sent = trio.Semaphore(0)

    async def handler(request):
        await request.respond(b"x" * 3_000_000 if request.path == "/big" else b"")
        if request.path == "/big":
            sent.release()

    async with connect(httpx, handler) as client:
        for _ in range(7):  # more than the connection's window of 16 MiB
            async with client.stream("GET", "/big"):
                while not sent.value:
                    await client.get("/")  # which reads for both streams
                await sent.acquire()
                await client.get("/")


@pytest.mark.slow
async def test_cancellations_at_any_tick_hurt_no_other_request(httpx):
    rng, numbers, answered = random.Random(0), iter(range(150)), []

    async def get(number):
        response = await client.get(f"/?{number}", headers={f"x-{number}": "new"})
        assert response.text == str(number)
        answered.append(number)

    async def worker():
        for number in numbers:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(get, number)
                if number % 3:
                    await ticks(rng.randrange(60))
                    nursery.cancel_scope.cancel()

    async with connect(httpx, lambda request: request.respond(request.query)) as client:
        await client.get("/")
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(worker)
    assert 50 <= len(answered) < 150


@contextlib.asynccontextmanager
async def mute_server(httpx, greeting):
    """A client of a server that sends `greeting`, and reads and says no more."""

    async def greet(stream):
        await stream.send_all(greeting)
        await trio.sleep_forever()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    url = "http://{}:{}".format(*listeners[0].socket.getsockname())
    inner = httpx.AsyncHTTPTransport(verify=False, http1=False, http2=True)
    transport = hedged(httpx, inner, hedger=Hedger(delay=0))
    async with (
        trio.open_nursery() as nursery,
        httpx.AsyncClient(transport=transport, base_url=url, timeout=None) as client,
    ):
        await nursery.start(trio.serve_listeners, greet, listeners)
        client.pool = inner._pool
        yield client
        nursery.cancel_scope.cancel()


def frame(kind, payload):
    return len(payload).to_bytes(3) + bytes([kind]) + bytes(5) + payload


SETTINGS = frame(4, b"\x00\x03" + (100).to_bytes(4))
WIDE_WINDOWS = frame(4, b"\x00\x04" + (2**30).to_bytes(4)) + frame(
    8, (2**30).to_bytes(4)
)


# httpcore 1.0 leaves the body's generator to the collector when an upload is cancelled.
cancels_an_upload = pytest.mark.filterwarnings(
    "ignore:Async generator 'httpx._content:ResourceWarning"
)


@cancels_an_upload
@pytest.mark.parametrize("greeting", [b"", SETTINGS], ids=["no settings", "settings"])
@pytest.mark.parametrize("body", [None, b"x" * 100_000], ids=["GET", "an upload"])
async def test_a_silent_server_does_not_hold_a_cancellation_off(
    httpx, mock_clock, greeting, body
):
    async with mute_server(httpx, greeting) as client, trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(partial(client.request, "GET", "/", content=body))
        await trio.testing.wait_all_tasks_blocked(0.02)
        nursery.cancel_scope.cancel()
        mock_clock.autojump_threshold = 0.05
    assert trio.current_time() == 0


@cancels_an_upload
async def test_a_write_that_cannot_finish_is_cut_and_retires_the_connection(
    httpx, mock_clock
):
    async def endless():
        while True:
            yield b"x" * 16_000

    async def upload():
        await client.post("/", content=body)

    async with mute_server(httpx, WIDE_WINDOWS) as client:
        async with contextlib.aclosing(endless()) as body:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(upload)
                await trio.testing.wait_all_tasks_blocked(0.05)
                nursery.cancel_scope.cancel()
                mock_clock.autojump_threshold = 0.05
        assert trio.current_time() == 1
        assert not any(each.is_available() for each in client.pool.connections)


async def test_where_a_stream_cannot_be_reset_hedging_stops_and_says_so_once(
    scripted, autojump_clock, caplog
):
    async def unknown_http2(request):
        await request.extensions["trace"]("http2.send_request_headers.started", {})
        await request.extensions["trace"]("http2.send_request_headers.complete", {})
        await trio.sleep(len(inner.starts) ** 2)

    inner = scripted(*[(unknown_http2, 200)] * 3)
    client = inner.client()
    for _ in range(3):
        await client.get(URL)
    assert inner.starts == [0, 1, 5]
    assert logged(caplog) == [("WARNING", None)]
