"""Each kind of cancellation, on a real Hypercorn, under each framework and protocol."""

import hashlib
import random
import signal
from contextlib import asynccontextmanager

import httpx
import pytest
import trio

from trio_abandon import CancelToken
from trio_abandon.asgi import CancelMiddleware
from trio_abandon.httpx import HedgedTransport

from . import apps
from .serving import ON_HYPERCORN, client, serving

pytestmark = ON_HYPERCORN

TIMEOUT, GRACE = 25, 5
STATUS = {"deadline": 504, "shutdown": 503}
REASON = {"deadline": "deadline", "shutdown": signal.SIGTERM}
REASON["disconnect"] = "client-disconnected"
TEXT = {**REASON, "shutdown": "SIGTERM"}

each_event = pytest.mark.parametrize("event", REASON)


@pytest.fixture(params=apps.FRAMEWORKS)
async def service(request, clock, release):
    return Service(request.param, clock, apps.Probe(release))


class Service:
    def __init__(self, make_app, clock, probe):
        self.probe, self.clock, self.shutdown = probe, clock, CancelToken()
        options = {"token": self.shutdown, "grace": GRACE, "timeout": TIMEOUT}
        self.app = CancelMiddleware(make_app(probe), methods=["POST"], **options)

    @asynccontextmanager
    async def client(self, version):
        async with serving(self.app) as port, client(port, version) as http:
            try:
                yield http
            finally:
                self.probe.release.set()

    async def interrupted(self, http, event, path, content=None):
        """Make a request, and let `event` happen once its handler is at work."""

        async def interrupt():
            await self.probe.started.wait()
            if event == "disconnect":
                nursery.cancel_scope.cancel()
            elif event == "deadline":
                self.clock.jump(TIMEOUT)
            else:
                self.shutdown.cancel(signal.SIGTERM)
                self.clock.jump(GRACE)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(interrupt)
            try:
                return (await http.post(path, content=content)).status_code
            except httpx.RemoteProtocolError:
                return "broken off"
        await http.aclose()  # which alone tells an HTTP/2 server
        return None


def everywhere(event):
    in_trio = dict.fromkeys(["handler", "worker"], TEXT[event])
    return in_trio | dict.fromkeys(["token", "token_in_worker"], REASON[event])


@each_event
async def test_reason_reaches_a_worker_past_an_unread_body(
    service, clock, version, event
):
    async with service.client(version) as http:
        status = await service.interrupted(http, event, "/work", b"x" * 1000)
        assert status == STATUS.get(event)
        assert await service.probe.hear(2) == everywhere(event)
    assert 0 < service.probe.time_remaining <= TIMEOUT


@pytest.mark.parametrize("event", ["deadline", "shutdown"])
async def test_streamed_response_is_broken_off(service, clock, version, event):
    async with service.client(version) as http:
        assert await service.interrupted(http, event, "/stream") == "broken off"
        assert await service.probe.hear(2) == everywhere(event)


@each_event
async def test_answer_does_not_wait_for_a_sync_endpoint(service, clock, version, event):
    async with service.client(version) as http:
        assert await service.interrupted(http, event, "/sync") == STATUS.get(event)
        assert await service.probe.hear(1) == {"token": REASON[event]}
        assert not service.probe.sync_endpoint_returned


@each_event
async def test_slow_upload(service, clock, version, event):
    heard = {}

    async def body():
        yield b"first"
        heard.update(await service.probe.hear(1))
        for _ in range(20):
            yield b"too late"

    async with service.client(version) as http:
        status = await service.interrupted(http, event, "/upload", body())
        assert status == STATUS.get(event)
        assert (heard or await service.probe.hear(1)) == {"handler": TEXT[event]}


async def test_upload_arrives_whole(service, clock, version):
    body = random.Random(0).randbytes(1_500_000)
    async with service.client(version) as http:
        response = await http.post("/upload", content=body)
    assert response.text == hashlib.sha256(body).hexdigest()


async def test_background_task_outlives_client_and_deadline(service, clock, version):
    async with service.client(version) as http:
        assert (await http.get("/background")).text == "ok"
        await service.probe.started.wait()
        await http.aclose()
        service.clock.jump(TIMEOUT)
        await trio.testing.wait_all_tasks_blocked()
        service.probe.release.set()
        assert await service.probe.hear(1) == {"token": None}


async def test_lifespan_passes_through_and_a_websocket_has_no_timeout(service, clock):
    from trio_websocket import open_websocket

    async with serving(service.app) as port:
        async with open_websocket("127.0.0.1", port, "/echo", use_ssl=False) as ws:
            service.clock.jump(TIMEOUT)
            await ws.send_message("hello")
            assert await ws.get_message() == "hello"
        assert service.probe.lifespan == "started"
    assert service.probe.lifespan == "stopped"


class Write:
    def __init__(self):
        self.started, self.go, self.done = trio.Event(), trio.Event(), trio.Event()

    async def work(self):
        self.started.set()
        await self.go.wait()
        self.done.set()


@pytest.mark.slow
@pytest.mark.parametrize("framework", apps.FRAMEWORKS)
async def test_header_gets_its_504_and_the_write_goes_on(clock, framework, version):
    async def expire():
        await write.started.wait()
        clock.jump(TIMEOUT)

    write = Write()
    app = CancelMiddleware(framework(write), timeout_header="X-Timeout-Ms")
    async with serving(app) as port, client(port, version) as http:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(expire)
            response = await http.post("/work", headers={"X-Timeout-Ms": "25000"})
        assert response.status_code == 504
        await http.aclose()
        await trio.testing.wait_all_tasks_blocked(0.01)
        write.go.set()
        await write.done.wait()


@pytest.mark.slow
@pytest.mark.parametrize("framework", apps.FRAMEWORKS)
async def test_deadline_reaches_a_worker_of_the_next_service(
    mock_clock, framework, version, release
):
    class Front:
        async def work(self):
            await backend.get(f"http://127.0.0.1:{back_port}/work")

    async def far_away(scope, receive, send):
        if scope["type"] == "http":
            mock_clock.jump(1 / 16)  # so its deadline comes after the caller's hang-up
        await back(scope, receive, send)

    async def expire():
        await probe.started.wait()
        mock_clock.jump(TIMEOUT - 1 / 16)

    probe = apps.Probe(release)
    back = CancelMiddleware(framework(probe), timeout_header="X-Timeout-Ms")
    front = CancelMiddleware(framework(Front()), timeout=TIMEOUT)
    inner = httpx.AsyncHTTPTransport(
        http1=version == "1.1", http2=version == "2", verify=False
    )
    transport = HedgedTransport(inner, methods=(), timeout_header="X-Timeout-Ms")
    async with (
        serving(far_away) as back_port,
        httpx.AsyncClient(transport=transport, timeout=None) as backend,
        serving(front) as port,
        client(port, version) as http,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(expire)
        assert (await http.get("/work")).status_code == 504
        if version == "2":  # where the caller need not hang up
            mock_clock.jump(1 / 16)
        assert await probe.hear(2) == everywhere("deadline")
    assert probe.time_remaining <= TIMEOUT


@pytest.mark.slow
async def test_fastapi_dependency_is_cleaned_up_when_a_handler_is_cancelled(version):
    from fastapi import Depends, FastAPI

    app, closed = FastAPI(), trio.Event()

    async def session():
        try:
            yield
        finally:
            closed.set()

    @app.get("/", dependencies=[Depends(session)])
    async def index():
        nursery.cancel_scope.cancel()
        await trio.sleep_forever()

    async with serving(CancelMiddleware(app)) as port:
        async with client(port, version) as http, trio.open_nursery() as nursery:
            nursery.start_soon(http.get, "/")
        await closed.wait()
