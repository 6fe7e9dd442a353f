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

from . import apps
from .serving import ON_HYPERCORN, client, serving

pytestmark = ON_HYPERCORN

TIMEOUT, GRACE = 25, 5
STATUS = {"deadline": 504, "shutdown": 503}
REASON = {"deadline": "deadline", "shutdown": signal.SIGTERM}
REASON["disconnect"] = "client-disconnected"
TEXT = {**REASON, "shutdown": "SIGTERM"}

each_event = pytest.mark.parametrize("event", REASON)


@pytest.fixture(
    params=[
        apps.starlette,
        pytest.param(apps.fastapi, marks=pytest.mark.slow),
        apps.quart,
    ]
)
async def service(request, clock, release):
    return Service(request.param, clock, apps.Probe(release))


class Service:
    def __init__(self, make_app, clock, probe):
        self.probe, self.clock, self.shutdown = probe, clock, CancelToken()
        self.app = CancelMiddleware(
            make_app(probe), token=self.shutdown, grace=GRACE, timeout=TIMEOUT
        )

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


@each_event
async def test_streamed_response_is_broken_off(service, clock, version, event):
    async with service.client(version) as http:
        status = await service.interrupted(http, event, "/stream")
        assert status == (None if event == "disconnect" else "broken off")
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


async def test_websocket_and_lifespan_pass_through(service, clock):
    from trio_websocket import open_websocket

    async with serving(service.app) as port:
        async with open_websocket("127.0.0.1", port, "/echo", use_ssl=False) as ws:
            service.shutdown.cancel()
            service.clock.jump(TIMEOUT)
            await ws.send_message("hello")
            assert await ws.get_message() == "hello"
        assert service.probe.lifespan == "started"
    assert service.probe.lifespan == "stopped"
