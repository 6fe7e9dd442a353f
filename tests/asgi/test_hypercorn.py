"""What Hypercorn in particular needs, seen on the wire."""

from contextlib import suppress

import h2.events
import httpx
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import CancelToken, cancel_reason
from trio_abandon.asgi import CancelMiddleware, current_token

from ..helpers import PATIENCE
from .exchange import body, start
from .serving import (
    CHANGED,
    ON_HYPERCORN,
    Http2,
    client,
    connect,
    serving,
    with_lifespan,
)

pytestmark = ON_HYPERCORN


class App:
    """Does what the path says. `go` lets a waiting handler cancel its own request."""

    def __init__(self):
        self.started, self.go, self.ended = trio.Event(), trio.Event(), trio.Event()
        self.reason = None

    async def __call__(self, scope, receive, send):
        try:
            for step in scope["path"].split("/")[1:]:
                await getattr(self, step)(send)
        except trio.Cancelled as exc:
            self.reason = cancel_reason(exc)
            raise
        finally:
            self.ended.set()

    async def ok(self, send):
        await send(start())
        await send(body(b"ok"))

    async def begin(self, send):
        await send(start())
        await send(body(b"part", more=True))

    async def flood(self, send):
        while True:
            await send(body(bytes(2**20), more=True))

    async def wait(self, send):
        self.started.set()
        await self.go.wait()

    async def cancel(self, send):
        current_token().cancel("test")

    async def settle(self, send):
        await wait_all_tasks_blocked()

    async def linger(self, send):
        with trio.CancelScope(shield=True):
            await self.go.wait()


def wrap(app, *, outermost=True, **options):
    middleware = with_lifespan(CancelMiddleware(app, **options))

    async def outer(scope, receive, send):
        await middleware(scope, receive, lambda message: send(message))

    return middleware if outermost else outer


async def test_http2_reset_cancels_that_request_alone():
    app = App()
    async with serving(wrap(app)) as port, await connect(port) as stream:
        peer = Http2(stream)
        number = peer.request("/wait")
        await peer.flush()
        await app.started.wait()
        peer.h2.reset_stream(number)
        await peer.flush()
        await app.ended.wait()
        assert app.reason == "client-disconnected"
        peer.request("/ok")
        events = await peer.until(h2.events.StreamEnded)
        assert events[h2.events.DataReceived].data == b"ok"


@pytest.mark.parametrize("is_running", [False, True])
async def test_http2_requests_that_are_reset_leave_nothing_behind(is_running):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            connections.append(send.__self__.send.__self__)
        await wrap(App())(scope, receive, send)

    connections = []
    async with serving(app) as port, await connect(port) as stream:
        peer = Http2(stream)
        for _ in range(10):
            number = peer.request("/wait")
            if is_running:
                peer.h2.ping(bytes(8))
                await peer.until(h2.events.PingAckReceived)
                await wait_all_tasks_blocked()
            peer.h2.reset_stream(number)
            peer.h2.ping(bytes(8))
            await peer.until(h2.events.PingAckReceived)
            await wait_all_tasks_blocked()
        # Hypercorn has room for 1,000 on a connection. One more ends the server.
        assert list(connections[0].stream_buffers) == [], CHANGED


async def test_http2_stream_is_reset_and_its_connection_lives_on():
    async def app(scope, receive, send):
        if scope["type"] == "http":
            connections.append(send.__self__.send.__self__)
        await wrap(App())(scope, receive, send)

    connections = []
    async with serving(app) as port, await connect(port) as stream:
        peer = Http2(stream)
        peer.request("/begin/settle/cancel")
        assert h2.events.StreamEnded not in await peer.until(h2.events.StreamReset)
        peer.request("/ok")
        events = await peer.until(h2.events.StreamEnded)
        assert events[h2.events.DataReceived].data == b"ok"
        assert 1 not in connections[0].stream_buffers, CHANGED


@pytest.mark.parametrize("how", ["returns", "raises", "is cancelled further in"])
async def test_http2_stream_that_the_app_leaves_unfinished_is_reset(how):
    async def app(scope, receive, send):
        if how == "is cancelled further in" and scope["path"] != "/ok":
            mounted = CancelMiddleware(App())
            cut = {**scope, "path": "/begin/settle/cancel"}
            await mounted(cut, receive, send)
        else:
            await App()(scope, receive, send)
        if how == "raises":
            raise KeyError

    async def server(scope, receive, send):
        with suppress(KeyError):  # Hypercorn would log it
            await wrap(app)(scope, receive, send)

    async with serving(server) as port, await connect(port) as stream:
        peer = Http2(stream)
        peer.request("/begin")
        events = await peer.until(h2.events.StreamReset)
        assert events[h2.events.DataReceived].data == b"part"
        assert h2.events.StreamEnded not in events
        peer.request("/ok")
        await peer.until(h2.events.StreamEnded)


@pytest.mark.parametrize("outermost", [True, False])
async def test_http2_upload_that_goes_on_after_our_answer(outermost):
    app = wrap(App(), outermost=outermost)
    async with serving(app) as port, await connect(port) as stream:
        peer = Http2(stream)
        number = peer.request("/cancel", method="POST", end=False)
        events = await peer.until(h2.events.StreamEnded)
        assert events[h2.events.DataReceived].data == b"Service Unavailable\n"
        await wait_all_tasks_blocked()
        peer.h2.send_data(number, b"late", end_stream=True)
        peer.request("/ok")
        await peer.until(h2.events.StreamEnded)


@pytest.mark.parametrize("outermost", [True, False])
async def test_break_off_does_not_wait_for_the_app(version, outermost):
    app = App()
    wrapped = wrap(app, outermost=outermost)
    async with serving(wrapped) as port, client(port, version) as http:
        with trio.move_on_after(20) as waited, pytest.raises(httpx.RemoteProtocolError):
            await http.get("/begin/cancel/linger")
        app.go.set()
    assert not waited.cancelled_caught, CHANGED


async def test_deadline_frees_a_handler_whose_client_does_not_read(clock):
    app = App()
    async with serving(wrap(app, timeout=25)) as port, await connect(port) as stream:
        await stream.send_all(b"GET /begin/flood HTTP/1.1\r\nhost: x\r\n\r\n")
        await stream.receive_some()
        await wait_all_tasks_blocked()
        clock.jump(25)
        await app.ended.wait()
    assert app.reason == "deadline"


@pytest.mark.parametrize(
    ("path", "status"), [("/ok", 200), ("/wait/ok", 200), ("/wait/cancel", 503)]
)
async def test_large_upload_that_nobody_reads(version, path, status):
    app = App()

    async def go_when_the_buffers_are_full():
        await wait_all_tasks_blocked(0.02)
        app.go.set()

    async with serving(wrap(app)) as port, client(port, version) as http:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(go_when_the_buffers_are_full)
            response = await http.post(path, content=bytes(3 * 2**20))
        assert response.status_code == status
        await app.ended.wait()


async def test_expect_100_continue_and_then_a_disconnect():
    app = App()
    async with serving(wrap(app, methods=["POST"])) as port:
        async with await connect(port) as stream:
            await stream.send_all(
                b"POST /wait HTTP/1.1\r\nhost: x\r\ncontent-length: 4\r\n"
                b"expect: 100-continue\r\n\r\n"
            )
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 100 ")
            await stream.send_all(b"body")
        await app.ended.wait()
    assert app.reason == "client-disconnected"


async def test_connection_serves_on_after_a_504_and_a_hostile_header(version):
    app = wrap(App(), timeout=50, timeout_header="X-Timeout-Ms")
    async with serving(app) as port, client(port, version) as http:
        for value in "nan", "-1", "7" * 5000:
            late = await http.get("/wait", headers={"X-Timeout-Ms": "1"})
            good = await http.get("/ok", headers={"X-Timeout-Ms": value})
            assert (late.status_code, good.text) == (504, "ok")
            assert value not in good.headers.values()
        assert late.extensions["network_stream"] is good.extensions["network_stream"]


async def test_cancel_at_each_step_of_a_response_harms_nobody(version):
    outcomes = set()

    async def app(scope, receive, send):
        async def expire():
            for _ in range(int(scope["path"][1:])):
                await trio.lowlevel.checkpoint()
            token.cancel()

        token = current_token()
        trio.lowlevel.spawn_system_task(expire)
        await trio.sleep(1e-9)
        for _ in range(3):
            await trio.lowlevel.checkpoint()
        await App().begin(send)
        await send(body(b" and rest"))

    async with serving(wrap(app)) as port, client(port, version) as http:
        for steps in [*range(20), 200]:
            try:
                outcomes.add((await http.get(f"/{steps}")).text)
            except httpx.RemoteProtocolError:
                outcomes.add("broken off")
    assert outcomes == {"Service Unavailable\n", "broken off", "part and rest"}


async def test_new_request_gets_503_at_once(version):
    shutdown = CancelToken()
    shutdown.cancel()
    app = wrap(App(), token=shutdown, grace=1000)
    async with serving(app) as port, client(port, version) as http:
        assert (await http.post("/ok", content=bytes(2**21))).status_code == 503


async def test_trailers_end_the_response():
    async def app(scope, receive, send):
        await send(start(trailers=True))
        await send(body(b"ok"))
        await send({"type": "http.response.trailers", "headers": [(b"sum", b"1")]})
        await trio.sleep(1e-9)
        reasons.append(current_token().reason)

    reasons = []
    async with serving(wrap(app)) as port, client(port, "2") as http:
        assert (await http.get("/", headers={"te": "trailers"})).text == "ok"
    assert reasons == [None]


async def test_headers_that_hypercorn_refuses_and_then_a_cancel():
    async def app(scope, receive, send):
        with pytest.raises(ValueError, match="Pseudo"):
            await send(start(headers=[(b":bad", b"")]))
        current_token().cancel()

    async with serving(wrap(app)) as port, client(port, "1.1") as http:
        assert (await http.get("/")).status_code == 500


@pytest.mark.parametrize("how", ["closes", "resets"])
async def test_http2_client_that_leaves_during_the_last_send(how):
    ended = trio.Event()

    async def app(scope, receive, send):
        await send(start())
        await send(body(bytes(2**20)))  # more than the client's window
        ended.set()

    async with serving(wrap(app)) as port:
        async with await connect(port) as stream:
            peer = Http2(stream)
            peer.request("/", method="GET")
            await peer.until(h2.events.DataReceived)
            await wait_all_tasks_blocked()
            if how == "resets":
                peer.h2.reset_stream(1)
                await peer.flush()
            else:
                await stream.aclose()
            with trio.move_on_after(PATIENCE):
                await ended.wait()
        assert ended.is_set(), CHANGED


@pytest.mark.parametrize("leaves", [False, True])
async def test_read_timeout_is_no_hang_up(clock, leaves):
    app = App()
    async with serving(wrap(app), read_timeout=25) as port:
        async with await connect(port) as stream:
            await stream.send_all(b"GET /wait/ok HTTP/1.1\r\nhost: x\r\n\r\n")
            await app.started.wait()
            if not leaves:
                await wait_all_tasks_blocked()
                clock.jump(25)
                await wait_all_tasks_blocked()
                app.go.set()
                assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")
        await app.ended.wait()
    assert app.reason == ("client-disconnected" if leaves else None)


async def test_app_that_floods_a_client_that_has_left_lets_others_run(clock, version):
    app = App()
    async with serving(wrap(app, timeout=25)) as port:
        async with await connect(port) as stream:
            if version == "2":
                peer = Http2(stream)
                peer.request("/begin/wait/flood")
                await peer.flush()
            else:
                line = b"GET /begin/wait/flood HTTP/1.1\r\nhost: x\r\n\r\n"
                await stream.send_all(line)
            await app.started.wait()
        await wait_all_tasks_blocked(0.01)
        app.go.set()
        for _ in range(50):
            await trio.lowlevel.checkpoint()
        clock.jump(25)
        await app.ended.wait()
    assert app.reason == "deadline"
