"""`HedgedTransport` over real sockets: no cancellation costs the pool anything."""

import contextlib
import gc
import itertools
import random
import weakref

import pytest
import trio
import trio.testing

from trio_abandon import Hedger
from trio_abandon._http import _httpcore

from ..helpers import PATIENCE
from .http_server import serve
from .tools import hedged, in_a_wrapper, ticks


@pytest.fixture
def connect(httpx, client_tls):
    """Opens a client that hedges after `delay`, and checks its pool at the end."""

    @contextlib.asynccontextmanager
    async def connect(server, size, delay=PATIENCE, max_attempts=2, retries=0):
        limits = httpx.Limits(max_connections=size, keepalive_expiry=None)
        inner = httpx.AsyncHTTPTransport(
            verify=client_tls, limits=limits, proxy=server.proxy, retries=retries
        )
        hedger = Hedger(budget=5, delay=delay)
        transport = hedged(httpx, inner, hedger=hedger, max_attempts=max_attempts)
        async with httpx.AsyncClient(
            transport=transport, base_url=server.url, timeout=PATIENCE
        ) as client:
            client.hedger, client.library, client.pool = hedger, httpx, inner._pool
            yield client
            pool = inner._pool
            assert [each for each in pool.connections if not each.is_idle()] == []
            assert "Requests: 0 active, 0 queued" in repr(pool)
            await server.wait_connections(len(pool.connections))

    # The collector would close a leaked socket before the server could tell.
    gc.disable()
    yield connect
    gc.enable()


@pytest.fixture(params=["plain", "TLS", "TLS through a proxy"])
def route(request, server_tls):
    """The options of `serve` for each way to reach a server."""
    return {
        "tls": server_tls if "TLS" in request.param else None,
        "tunnel": 200 if "proxy" in request.param else None,
    }


async def hello(exchange):
    await exchange.respond(200, "hello")


async def endless(exchange):
    await exchange.start()
    await trio.sleep_forever()


async def in_scope(scope, async_fn, *args):
    with scope:
        await async_fn(*args)


async def test_the_winner_streams_on_and_the_loser_is_disconnected(connect):
    order, more = itertools.count(), trio.Event()
    loser_gone = trio.Event()

    async def handler(exchange):
        if next(order) == 0:
            try:
                await trio.sleep_forever()
            finally:
                loser_gone.set()
        await exchange.start()
        await more.wait()
        await exchange.write(b"the body")
        await exchange.end()

    async with serve(handler) as server, connect(server, 2, delay=0) as client:
        async with client.stream("GET", "/") as response:
            await loser_gone.wait()
            more.set()
            assert await response.aread() == b"the body"


async def test_a_failover_gets_the_only_slot_from_a_503(connect):
    order = itertools.count()

    async def handler(exchange):
        await exchange.respond(503, f"busy {next(order)}")

    async with serve(handler) as server, connect(server, 1, max_attempts=3) as client:
        response = await client.get("/")
    assert (response.status_code, response.text) == (503, "busy 2")


async def test_a_dropped_connection_fails_over(connect):
    order = itertools.count()

    async def handler(exchange):
        if next(order):
            await hello(exchange)

    async with serve(handler) as server, connect(server, 1) as client:
        assert (await client.get("/")).text == "hello"


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_cancellation_at_every_tick(connect, route, method):
    async with serve(hello, **route) as server:
        for tick in itertools.count():
            scope = trio.CancelScope()
            async with connect(server, 1) as client, trio.open_nursery() as nursery:
                nursery.start_soon(in_scope, scope, client.request, method, "/")
                await ticks(tick)
                scope.cancel()
            if not scope.cancelled_caught:
                break
    assert tick > 5


async def test_a_cancellation_at_every_step_of_httpcore(connect, route):
    async def cancelled_at(step):
        steps = itertools.count()

        async def trace(event, info):
            if next(steps) == step:
                scope.cancel()

        async with connect(server, 1) as client:
            with trio.CancelScope() as scope:
                await client.get("/", extensions={"trace": trace})
        return scope.cancel_called

    async with serve(hello, **route) as server:
        step = 0
        while await cancelled_at(step):
            step += 1
    assert step > 10


# Ticks from freeing a slot to cancelling the queue. Trio shuffles the tasks of a tick.
LEADS = [*range(-30, 10)] * 3


async def free_a_slot_and_cancel_the_queue(client, free_the_slot, lead):
    async def free():
        await ticks(-lead)
        await free_the_slot()

    async def wait_in_line(method):
        with contextlib.suppress(client.library.ProxyError):
            await client.request(method, "/")

    async with trio.open_nursery() as closer, trio.open_nursery() as queue:
        for method in ("GET", "POST"):
            queue.start_soon(wait_in_line, method)
        await ticks(10)
        closer.start_soon(free)
        await ticks(lead)
        queue.cancel_scope.cancel()


@pytest.mark.slow
async def test_a_queued_request_is_cancelled_as_a_response_closes(connect, route):
    async with serve(endless, **route) as server:
        for lead in LEADS:
            async with connect(server, 1) as client:
                async with client.stream("GET", "/") as holder:
                    await free_a_slot_and_cancel_the_queue(client, holder.aclose, lead)


# httpcore2 has mended its queue, so a race there is less likely to show anything.
queue_race = pytest.mark.parametrize(
    "httpx", ["httpx", pytest.param("httpx2", marks=pytest.mark.slow)], indirect=True
)


@pytest.mark.slow
@queue_race
@pytest.mark.parametrize(
    ("ending", "point"),
    [
        ("cancelled", "connect_tcp.started"),
        ("cancelled", "retry.started"),
        ("its trace raises", "connect_tcp.started"),
        ("the proxy refuses", "receive_response_headers.started"),
    ],
)
async def test_a_queued_request_is_cancelled_as_another_fails_to_connect(
    httpx, connect, server_tls, ending, point
):
    async def trial(client, lead):
        arrived, go, scope = trio.Event(), trio.Event(), trio.CancelScope()

        async def trace(event, info):
            if event.endswith(point):
                arrived.set()
                await go.wait()
                if ending == "its trace raises":
                    raise KeyError(event)
                if ending == "cancelled":
                    scope.cancel()
            elif point == "retry.started" and event.endswith("connect_tcp.started"):
                raise __import__(httpx.__name__.replace("x", "core")).ConnectError

        async def hold():
            with scope, contextlib.suppress(KeyError, httpx.ProxyError):
                await client.post("/", extensions={"trace": trace})

        async def release():
            go.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold)
            await arrived.wait()
            await free_a_slot_and_cancel_the_queue(client, release, lead)

    route = {"tls": server_tls, "tunnel": 503} if "proxy" in ending else {}
    async with serve(endless, **route) as server:
        for lead in LEADS:
            async with connect(server, 1, retries=1) as client:
                await trial(client, lead)


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
async def test_pool_timeouts_as_slots_come_free_lose_none(
    httpx, client_tls, mock_clock, http2, wrapped
):
    limits = httpx.Limits(max_connections=1)
    inner = httpx.AsyncHTTPTransport(verify=client_tls, limits=limits, http2=http2)
    transport = hedged(httpx, in_a_wrapper(httpx, inner) if wrapped else inner)

    async def wait_in_line():
        with contextlib.suppress(httpx.PoolTimeout):
            await client.post("/", timeout=httpx.Timeout(None, pool=1))

    async def time_out(count):
        await ticks(count)
        mock_clock.jump(1)

    async with (
        serve(endless) as server,
        httpx.AsyncClient(transport=transport, base_url=server.url) as client,
    ):
        for lead in [*range(4)] * 5:  # Trio shuffles the tasks of a tick
            async with trio.open_nursery() as nursery:
                async with client.stream("GET", "/"):
                    nursery.start_soon(wait_in_line)
                    await trio.testing.wait_all_tasks_blocked()
                    nursery.start_soon(time_out, lead)
                await ticks(20)
                nursery.cancel_scope.cancel()
            assert inner._pool.connections == []


async def test_a_long_queue_is_served_in_order_and_costs_httpcore_little(
    connect, monkeypatch
):
    served, lengths = [], []

    async def handler(exchange):
        served.append(int(exchange.query))
        await hello(exchange)

    async with serve(handler) as server, connect(server, 1) as client:
        pool_class = type(client.pool)
        assign = pool_class._assign_requests_to_connections

        def measure(pool):
            lengths.append(len(pool._requests))
            return assign(pool)

        monkeypatch.setattr(pool_class, assign.__name__, measure)
        async with trio.open_nursery() as nursery, client.stream("POST", "/?0"):
            for number in range(1, 20):
                nursery.start_soon(client.post, f"/?{number}")
                await trio.testing.wait_all_tasks_blocked()
    assert served == list(range(20))
    assert max(lengths) <= 2


@pytest.mark.parametrize("http2", [False, True])
async def test_cancelling_a_long_queue_costs_httpcore_little(
    httpx, client_tls, monkeypatch, http2
):
    lengths = []
    limits = httpx.Limits(max_connections=1)
    inner = httpx.AsyncHTTPTransport(verify=client_tls, limits=limits, http2=http2)
    pool_class = type(inner._pool)
    assign = pool_class._assign_requests_to_connections

    def measure(pool):
        lengths.append(len(pool._requests))
        return assign(pool)

    monkeypatch.setattr(pool_class, assign.__name__, measure)
    client = httpx.AsyncClient(transport=hedged(httpx, inner), timeout=PATIENCE)
    async with serve(endless) as server, client:
        async with client.stream("GET", server.url), trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(client.get, server.url)
            await trio.testing.wait_all_tasks_blocked()
            assert "1 active, 30 queued" in repr(inner._pool)
            nursery.cancel_scope.cancel()
        assert inner._pool.connections == []
    assert max(lengths) == 1


async def test_a_broken_response_that_is_never_closed_holds_no_slot(connect):
    async def handler(exchange):
        await (exchange.start() if exchange.path == "/broken" else hello(exchange))

    async with serve(handler) as server, connect(server, 1) as client:
        broken = await client.send(client.build_request("GET", "/broken"), stream=True)
        with pytest.raises(client.library.RemoteProtocolError):
            await anext(aiter(broken.stream))
        assert (await client.get("/")).text == "hello"
        await broken.aclose()


def test_a_mended_pool_is_freed_without_the_collector(httpx, client_tls, connect):
    inner = httpx.AsyncHTTPTransport(verify=client_tls)
    transports = [hedged(httpx, inner), hedged(httpx, inner)]
    pool = weakref.ref(inner._pool)
    del inner, transports
    assert pool() is None


async def test_a_flow_of_cancellations_cannot_keep_a_response_from_closing(connect):
    turns = iter(range(300))

    async def come_and_go(client, patience):
        for _ in turns:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.post, "/")
                await ticks(patience)
                nursery.cancel_scope.cancel()

    async with serve(endless) as server, connect(server, 1) as client:
        async with trio.open_nursery() as nursery:
            async with client.stream("GET", "/"):
                for patience in range(2, 12):
                    nursery.start_soon(come_and_go, client, patience)
                await ticks(40)
            assert list(turns)  # which also ends the flow


async def test_a_queued_request_leaves_without_waiting_for_a_slot(connect):
    async with serve(endless) as server, connect(server, 1) as client:
        async with client.stream("GET", "/"), trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(client.get, "/")
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
            await trio.testing.wait_all_tasks_blocked()
            assert not nursery.child_tasks


@pytest.mark.parametrize(
    "point",
    [
        "connect_tcp.complete",
        "start_tls.started",
        "start_tls.complete",
        "headers.started",
    ],
)
async def test_an_error_in_the_callers_trace_leaks_no_socket(
    connect, server_tls, point
):
    async def trace(event, info):
        if event.endswith(point):
            raise KeyError(event)

    async with serve(hello, server_tls) as server, connect(server, 1) as client:
        with pytest.raises(KeyError):
            await client.get("/", extensions={"trace": trace})


def test_the_private_parts_of_httpcores_pool_are_there(httpx, client_tls):
    pool = httpx.AsyncHTTPTransport(verify=client_tls)._pool
    missing = [name for name in _httpcore.POOL_PARTS if not hasattr(pool, name)]
    assert not missing, "httpcore has renamed these: see _http/_httpcore.py"


@pytest.mark.slow
@queue_race
async def test_a_request_that_came_in_time_and_lost_its_place_is_cancelled(connect):
    """httpcore 1.0 promises one idle connection to all who come in the same tick."""

    async def handler(exchange):
        await (hello if exchange.path == "/hello" else endless)(exchange)

    async def hold(client, scope, queued, holders):
        async def trace(event, info):
            queued.discard(scope)

        with scope:
            async with client.stream("POST", "/", extensions={"trace": trace}) as got:
                holders.send_nowait(got)
                await trio.sleep_forever()

    async def trial(client, lead):
        await client.get("/hello")
        scopes = [trio.CancelScope() for _ in range(6)]
        queued, (holders, responses) = set(scopes), trio.open_memory_channel(6)
        async with trio.open_nursery() as nursery:
            for scope in scopes:
                nursery.start_soon(hold, client, scope, queued, holders)
            held = [await responses.receive() for _ in range(5)]
            [last] = queued
            nursery.start_soon(held[0].aclose)
            await ticks(lead)
            last.cancel()
            await ticks(50)
            nursery.cancel_scope.cancel()

    async with serve(handler) as server:
        for lead in [*range(1, 5)] * 6:
            async with connect(server, 5) as client:
                await trial(client, lead)


async def test_a_request_is_cancelled_just_as_another_fills_the_pool(connect):
    async def post_after(count):
        await ticks(count)
        await client.post("/")

    async with serve(hello) as server, connect(server, 1) as client:
        for cancel, arrive in [*itertools.product(range(4), range(4))] * 3:
            await client.post("/")
            scope = trio.CancelScope()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(in_scope, scope, client.post, "/")
                nursery.start_soon(post_after, arrive)
                await ticks(cancel)
                scope.cancel()
            assert scope.cancelled_caught


@pytest.mark.slow
async def test_2000_streaming_calls_with_random_cancellation(connect):
    rng, numbers = random.Random(0), iter(range(2000))
    ends = {"read": 0, "closed unread": 0, "cancelled": 0}

    async def handler(exchange):
        await ticks(rng.choice([0, 0, 5, 60]))
        await exchange.start(503 if rng.random() < 0.1 else 200)
        for part in (b"a", b"b", b"c"):
            await exchange.write(part)
        await exchange.end()

    async def call(client, cancel_scope):
        end = "cancelled"
        try:
            async with client.stream("GET", "/") as response:
                if rng.random() < 0.2:
                    end = "closed unread"
                else:
                    assert await response.aread() == b"abc"
                    end = "read"
        finally:
            ends[end] += 1
        cancel_scope.cancel()

    async def worker(client):
        for _ in numbers:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call, client, nursery.cancel_scope)
                await ticks(rng.randrange(150))
                nursery.cancel_scope.cancel()

    async with serve(handler) as server, connect(server, 4, delay=0) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(worker, client)
    assert sum(ends.values()) == 2000
    assert min(ends.values()) > 20, ends
    assert client.hedger.statistics().hedges > 1000
