"""A WebSocket's token, its shutdown, and the bound on what is read ahead."""

from contextlib import asynccontextmanager, suppress

import h2.events
import pytest
import trio
from trio.testing import wait_all_tasks_blocked
from trio_websocket import ConnectionClosed, wrap_client_stream

from trio_abandon import CancelToken
from trio_abandon.asgi import CancelMiddleware, current_token, set_timeout

from . import apps
from .exchange import Exchange, stuck
from .serving import ON_HYPERCORN, Http2, connect, serving, with_lifespan

pytestmark = ON_HYPERCORN

CONNECT, ACCEPT = {"type": "websocket.connect"}, {"type": "websocket.accept"}
GONE = {"type": "websocket.disconnect", "code": 1001}
RESTART = {"type": "websocket.close", "code": 1012}
HANDSHAKE = (
    b"GET / HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
    b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def conversation(*messages, **scope):
    return Exchange(CONNECT, *messages, type="websocket", **scope)


async def test_hang_up_cancels_the_token_and_the_cleanup_runs(autojump_clock):
    hello = {"type": "websocket.receive", "text": "hello", "bytes": None}

    async def app(receive, send):
        await send(ACCEPT)
        set_timeout(1)
        assert await current_token().wait_cancelled() == "client-disconnected"
        assert [await receive() for _ in range(3)] == [CONNECT, hello, GONE]
        await trio.sleep(9)

    exchange = conversation(hello, GONE, headers=[(b"x", b"1")])
    await exchange.run(app, timeout=1, timeout_header="x")
    assert (exchange.sent, trio.current_time()) == ([ACCEPT], 9)


async def test_the_apps_own_close_is_no_hang_up(autojump_clock):
    exchange = conversation()

    async def app(receive, send):
        await send(ACCEPT)
        await send({"type": "websocket.close"})
        exchange.put(GONE)
        await trio.sleep(1)

    assert not (await exchange.run(app)).token.cancelled


@pytest.mark.parametrize("kind", ["text", "bytes"])
@pytest.mark.parametrize(("size", "held"), [(2**16, 17), (0, 4095)])
async def test_handler_that_never_receives_holds_little(
    autojump_clock, kind, size, held
):
    data = "x" * size if kind == "text" else bytes(size)
    flood = [{"type": "websocket.receive", kind: data}] * (held + 50)
    exchange, shutdown = conversation(*flood), CancelToken()

    async def app(receive, send):
        await send(ACCEPT)
        await trio.sleep(1)
        assert exchange.unread() == 50
        shutdown.cancel("deploy")
        await trio.sleep_forever()

    await exchange.run(app, token=shutdown, grace=2)
    assert (exchange.reason, exchange.cancelled_at) == ("deploy", 3)
    assert exchange.sent == [ACCEPT, RESTART]


async def test_handshake_at_shutdown_is_refused_where_no_status_can_be_sent():
    shutdown = CancelToken()
    shutdown.cancel()
    assert (await conversation().run(stuck, token=shutdown)).sent == [RESTART]


async def test_denial_is_left_as_the_app_made_it(autojump_clock):
    denial = [
        {"type": "websocket.http.response.start", "status": 401},
        {"type": "websocket.http.response.body", "more_body": True},
    ]

    async def app(receive, send):
        for message in denial:
            await send(message)
        current_token().cancel()

    assert (await conversation().run(app)).sent == denial


class Client:
    """A WebSocket over HTTP/2, as RFC 8441 has it. trio-websocket speaks HTTP/1.1."""

    def __init__(self, peer):
        self.peer = peer

    async def open(self, path):
        headers = {":method": "CONNECT", ":protocol": "websocket", ":scheme": "http"}
        headers |= {":authority": "x", ":path": path, "sec-websocket-version": "13"}
        self.peer.h2.send_headers(1, list(headers.items()))
        await self.peer.until(h2.events.ResponseReceived)

    async def close_code(self):
        frame = (await self.peer.until(h2.events.DataReceived))[h2.events.DataReceived]
        assert frame.data[0] == 0x88
        return int.from_bytes(frame.data[2:4])


@asynccontextmanager
async def open_websocket(port, path):
    async with await connect(port) as stream, trio.open_nursery() as nursery:
        yield await wrap_client_stream(nursery, stream, "x", path)
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def websocket(port, version, path):
    """Yield a function that waits for the server's close, and gives its code."""

    async def close_code():
        with pytest.raises(ConnectionClosed) as closed:
            await ws.get_message()
        return closed.value.reason.code

    if version == "2":
        async with await connect(port) as stream:
            client = Client(Http2(stream))
            await client.open(path)
            yield client.close_code
    else:
        async with open_websocket(port, path) as ws:
            yield close_code


@pytest.mark.parametrize("framework", apps.FRAMEWORKS)
async def test_hang_up_reaches_a_handler_that_never_receives(
    framework, version, release
):
    probe = apps.Probe(release)
    async with serving(CancelMiddleware(framework(probe))) as port:
        async with websocket(port, version, "/push"):
            await probe.started.wait()
        assert await probe.hear(1) == {"token": "client-disconnected"}


@pytest.mark.parametrize("framework", apps.FRAMEWORKS)
async def test_shutdown_closes_with_1012_after_the_grace(
    clock, framework, version, release
):
    probe, shutdown = apps.Probe(release), CancelToken()
    app = CancelMiddleware(framework(probe), token=shutdown, grace=25, max_requests=1)
    async with serving(app) as port, websocket(port, version, "/push") as close_code:
        await probe.started.wait()
        assert app.statistics().running == 0
        shutdown.cancel("deploy")
        async with await connect(port) as newcomer:
            await newcomer.send_all(HANDSHAKE)
            assert (await newcomer.receive_some()).startswith(b"HTTP/1.1 503")
        assert not probe.token.cancelled
        clock.jump(25)
        assert await close_code() == 1012
        assert await probe.hear(1) == {"token": "deploy"}


@pytest.mark.slow
async def test_1012_gets_out_while_the_server_stops_too(clock, version, release):
    probe, shutdown = apps.Probe(release), CancelToken()
    app = CancelMiddleware(apps.starlette(probe), token=shutdown, grace=25)
    async with serving(app, stop=(stop := trio.Event())) as port:
        async with websocket(port, version, "/push") as close_code:
            await probe.started.wait()
            shutdown.cancel("deploy")
            stop.set()
            await wait_all_tasks_blocked(0.01)
            assert not probe.token.cancelled
            clock.jump(25)
            assert await close_code() == 1012


@pytest.mark.slow
@pytest.mark.parametrize("framework", apps.FRAMEWORKS)
async def test_client_that_floods_is_held_back(framework, release):
    if framework is apps.quart:
        from quart.wrappers import Websocket

        if hasattr(Websocket, "buffer_class"):
            pytest.skip("Quart 0.23 takes every message into a queue with no bound")
    probe, shutdown, sent = apps.Probe(release), CancelToken(), 0

    async def flood():
        nonlocal sent
        with suppress(ConnectionClosed):
            while sent < 1000:
                await ws.send_message(b"x" * 2**17)
                sent += 1

    async with serving(CancelMiddleware(framework(probe), token=shutdown)) as port:
        async with open_websocket(port, "/push") as ws:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(flood)
                await wait_all_tasks_blocked(0.05)
                assert 8 < sent < 500  # most of that is in the kernel's buffers
                shutdown.cancel("deploy")
                assert await probe.hear(1) == {"token": "deploy"}
            assert sent < 1000


async def test_shutdown_frees_a_handler_whose_client_does_not_read(clock):
    shutdown, ended = CancelToken(), trio.Event()

    async def app(scope, receive, send):
        await send(ACCEPT)
        try:
            while True:
                await send({"type": "websocket.send", "bytes": bytes(2**20)})
        finally:
            ended.set()

    wrapped = with_lifespan(CancelMiddleware(app, token=shutdown))
    async with serving(wrapped) as port, await connect(port) as stream:
        await stream.send_all(HANDSHAKE)
        await stream.receive_some()
        await wait_all_tasks_blocked(0.01)
        shutdown.cancel()
        await wait_all_tasks_blocked()
        clock.jump(1)
        await ended.wait()
