"""One app in each framework, whose handlers tell a `Probe` what happens to them."""

import hashlib
import math
from contextlib import asynccontextmanager

import pytest
import trio

from trio_abandon import TokenCancelled, asgi, cancel_reason, to_thread

from ..helpers import PATIENCE

CACHEABLE = {"cache-control": "max-age=600"}


class Probe:
    def __init__(self, release):
        self.release = release
        self.started = trio.Event()
        self.sync_endpoint_returned = False
        self._send, self._receive = trio.open_memory_channel(math.inf)
        self._run = trio.lowlevel.current_trio_token()

    def tell(self, **facts):
        self._run.run_sync_soon(self._send.send_nowait, facts)

    async def hear(self, count):
        facts = {}
        for _ in range(count):
            facts |= await self._receive.receive()
        return facts

    def _query(self):
        self.time_remaining = to_thread.time_remaining()
        self._run.run_sync_soon(self.started.set)
        to_thread.current_token().wait_cancelled_sync(PATIENCE)
        asgi.current_token().wait_cancelled_sync(PATIENCE)
        self.tell(
            worker=to_thread.current_token().reason,
            token_in_worker=asgi.current_token().reason,
        )

    async def work(self):
        token = asgi.current_token()
        try:
            await to_thread.run_sync(self._query)
        except trio.Cancelled as exc:
            self.tell(handler=cancel_reason(exc), token=token.reason)
            raise

    def sync_work(self):
        self._run.run_sync_soon(self.started.set)
        asgi.current_token().wait_cancelled_sync(PATIENCE)
        self.tell(token=asgi.current_token().reason)
        self.release.wait(PATIENCE)
        self.sync_endpoint_returned = True
        asgi.current_token().raise_if_cancelled()

    async def chunks(self):
        yield b"part"
        await self.work()

    async def push(self):
        self.token = asgi.current_token()
        self.started.set()
        try:
            await self.token.wait_cancelled()
        finally:
            self.tell(token=self.token.reason)

    async def afterwards(self):
        self.started.set()
        await trio.to_thread.run_sync(self.release.wait, PATIENCE)
        await trio.lowlevel.checkpoint()
        self.tell(token=asgi.current_token().reason)


async def digest(chunks):
    result = hashlib.sha256()
    async for chunk in chunks:
        result.update(chunk)
    return result.hexdigest()


def starlette_like(app, probe):
    from starlette.background import BackgroundTask
    from starlette.requests import Request
    from starlette.responses import PlainTextResponse, StreamingResponse
    from starlette.websockets import WebSocket

    async def work(request: Request):
        await probe.work()
        return PlainTextResponse("ok")

    def sync(request: Request):
        probe.sync_work()

    async def stream(request: Request):
        return StreamingResponse(probe.chunks(), headers=CACHEABLE)

    async def upload(request: Request):
        probe.started.set()
        try:
            return PlainTextResponse(await digest(request.stream()))
        except trio.Cancelled as exc:
            probe.tell(handler=cancel_reason(exc))
            raise

    async def background(request: Request):
        return PlainTextResponse("ok", background=BackgroundTask(probe.afterwards))

    async def echo(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(await websocket.receive_text())
        await websocket.receive()

    async def push(websocket: WebSocket):
        await websocket.accept()
        await probe.push()

    add = getattr(app, "add_api_route", app.add_route)
    for endpoint in work, sync, stream, upload, background:
        add(f"/{endpoint.__name__}", endpoint, methods=["GET", "POST"])
    app.router.add_websocket_route("/echo", echo)
    app.router.add_websocket_route("/push", push)
    return app


def lifespan_of(probe):
    @asynccontextmanager
    async def lifespan(app):
        probe.lifespan = "started"
        yield
        probe.lifespan = "stopped"

    return lifespan


def starlette(probe):
    from starlette.applications import Starlette

    return starlette_like(Starlette(lifespan=lifespan_of(probe)), probe)


def fastapi(probe):
    from fastapi import FastAPI

    return starlette_like(FastAPI(lifespan=lifespan_of(probe)), probe)


def quart(probe):
    from quart import request, websocket
    from quart_trio import QuartTrio

    app = QuartTrio(__name__)
    app.config["RESPONSE_TIMEOUT"] = app.config["BODY_TIMEOUT"] = None

    async def work():
        await probe.work()
        return "ok"

    def sync():
        probe.sync_work()

    async def stream():
        return probe.chunks(), CACHEABLE

    async def upload():
        probe.started.set()
        try:
            return hashlib.sha256(await request.get_data()).hexdigest()
        except trio.Cancelled as exc:
            probe.tell(handler=cancel_reason(exc))
            raise

    async def background():
        app.add_background_task(probe.afterwards)
        return "ok"

    for view in work, sync, stream, upload, background:
        app.add_url_rule(f"/{view.__name__}", view_func=view, methods=["GET", "POST"])

    @app.errorhandler(TokenCancelled)  # or Quart logs it before we see it
    async def cancelled(error):
        return "", 500

    @app.websocket("/echo")
    async def echo():
        await websocket.send(await websocket.receive())
        await trio.sleep_forever()  # Quart cancels this when the client leaves

    @app.websocket("/push")
    async def push():
        await websocket.accept()
        await probe.push()

    @app.before_serving
    async def start():
        probe.lifespan = "started"

    @app.after_serving
    async def stop():
        probe.lifespan = "stopped"

    return app


# Importing FastAPI takes a second.
FRAMEWORKS = [starlette, pytest.param(fastapi, marks=pytest.mark.slow), quart]
