"""Wherever the client leaves, the app finishes all that it would finish without us.

Each trial's app stops at one place until the server has noticed that the client left.
"""

from contextlib import suppress
from contextvars import ContextVar

import h2.events
import pytest
import trio
from trio.lowlevel import checkpoint
from trio.testing import wait_all_tasks_blocked

from trio_abandon.asgi import CancelMiddleware

from .serving import Http2, connect, serving

pytestmark = pytest.mark.slow

BEFORE_THE_RESPONSE = ["before the body", "after the body", "in the handler"]
MOMENTS = [*BEFORE_THE_RESPONSE, "in the response", "at the last event"]
FIRST, LAST = b"first", b"[DONE]"

current = ContextVar("trial")


class Trial:
    def __init__(self, kind, moment, version, folder):
        self.kind, self.moment, self.done = kind, moment, set()
        self.entered, self.handling = trio.Event(), trio.Event()
        self.left, self.ended = trio.Event(), trio.Event()
        self.scope = trio.CancelScope()
        self.path, self.upstream = folder / "export", None
        if kind == "file":
            with self.path.open("wb") as file:  # more than the buffers on the way hold
                file.write(FIRST)
                file.seek(2**17 if version == "2" else 2**23)
                file.write(LAST)

    async def pause(self, *moments):
        await (self.left.wait() if self.moment in moments else checkpoint())

    async def handle(self, read_body):
        try:
            await read_body()
        except Exception:
            await checkpoint()
            self.done.add("upload discarded")
            raise
        self.handling.set()
        await self.pause(*BEFORE_THE_RESPONSE)
        self.done.add("written")
        if self.kind == "relay":
            self.upstream, self.far_end = map(
                trio.SocketStream, trio.socket.socketpair()
            )

    def __aiter__(self):  # no generator, which Starlette would drop unfinished
        self.events = [FIRST, LAST]
        return self

    async def __anext__(self):
        if len(self.events) == 1:
            await self.pause("in the response")
        elif not self.events:
            await self.pause("at the last event")
            raise StopAsyncIteration
        event = self.events.pop(0)
        if self.kind == "relay":
            await self.far_end.send_all(event)
            return await self.upstream.receive_some()
        return event.decode()

    async def clean_up(self):
        await self.pause(*MOMENTS)
        if self.kind == "file":
            # Quart may be reading it still, and Windows deletes no open file.
            with suppress(PermissionError):
                await trio.Path(self.path).unlink()
        elif self.kind == "relay":
            await self.upstream.aclose()
        self.done.add("cleaned up")


def starlette_like(app):
    from sse_starlette import EventSourceResponse
    from starlette.background import BackgroundTask
    from starlette.requests import Request
    from starlette.responses import FileResponse, Response, StreamingResponse

    async def endpoint(request: Request):
        trial = current.get()
        await trial.handle(request.body)
        background = BackgroundTask(trial.clean_up)
        if trial.kind == "write":
            return Response(FIRST + LAST, background=background)
        if trial.kind == "file":
            return FileResponse(trial.path, background=background)
        if trial.kind == "sse":
            return EventSourceResponse(trial, background=background)
        return StreamingResponse(trial, background=background)

    add = getattr(app, "add_api_route", app.add_route)
    add("/", endpoint, methods=["GET", "POST"])
    return app


def starlette():
    from starlette.applications import Starlette

    return starlette_like(Starlette())


def fastapi():
    from fastapi import FastAPI

    return starlette_like(FastAPI())


def quart():
    from quart import request, send_file
    from quart_trio import QuartTrio

    app = QuartTrio(__name__)

    async def events(trial):  # Quart needs a generator, and closes it
        async for event in trial:
            yield event

    @app.route("/", methods=["GET", "POST"])
    async def endpoint():
        trial = current.get()
        await trial.handle(request.get_data)
        app.add_background_task(trial.clean_up)
        if trial.kind == "write":
            return FIRST + LAST
        if trial.kind == "file":
            response = await send_file(trial.path, mimetype="text/plain")
            response.response.buffer_size = 2**16  # as Starlette's; 8 KiB is slow
            return response
        return events(trial)

    return app


async def visit(trial, port, version, method):
    has_body = trial.moment != "before the body"
    async with await connect(port) as stream:
        if version == "2":
            peer = Http2(stream)
            peer.request("/", method=method, end=False)
            if has_body:
                peer.h2.send_data(1, b"body", end_stream=True)
            await peer.flush()
        else:
            head = f"{method} / HTTP/1.1\r\nhost: x\r\ncontent-length: 4\r\n\r\n"
            await stream.send_all(head.encode() + b"body" * has_body)
        await trial.entered.wait()
        if trial.moment == "in the handler":
            await trial.handling.wait()
        wanted = {"in the response": FIRST, "at the last event": LAST}.get(trial.moment)
        seen = b""
        while wanted and wanted not in seen:
            data = await stream.receive_some()
            assert data
            seen = seen[-10:] + data
            if version == "2":
                for event in peer.h2.receive_data(data):
                    if isinstance(event, h2.events.DataReceived):
                        peer.h2.acknowledge_received_data(len(event.data), 1)
                await peer.flush()


KINDS = ["write", "stream", "file", "sse", "relay"]


@pytest.mark.parametrize(
    ("framework", "kind"),
    [
        (framework, kind)
        for framework in [starlette, fastapi, quart]
        for kind in KINDS
        if (framework, kind) != (quart, "sse")  # sse-starlette needs Starlette
    ],
)
async def test_what_completes_unwrapped_completes_wrapped(
    framework, kind, version, tmp_path
):
    plain = framework()
    wrapped = CancelMiddleware(plain)
    trial = app = None

    async def server(scope, receive, send):
        if scope["type"] == "lifespan":
            return await plain(scope, receive, send)
        current.set(own := trial)
        own.stream = send.__self__
        own.entered.set()
        with own.scope, suppress(Exception):  # such as Starlette's `ClientDisconnect`
            await app(scope, receive, send)
        return own.ended.set()

    async def run(which, method, moment):
        nonlocal trial, app
        trial, app = Trial(kind, moment, version, tmp_path), which
        await visit(trial, port, version, method)
        while not trial.stream.closed:
            await wait_all_tasks_blocked(0.001)
        await wait_all_tasks_blocked()
        trial.left.set()
        if app is plain and version == "2":  # where its last send may wait for ever
            await wait_all_tasks_blocked(0.01)
            trial.scope.cancel()
        await trial.ended.wait()
        while framework is quart and plain.nursery.child_tasks:
            await wait_all_tasks_blocked(0.001)
        if trial.upstream is not None:
            trial.upstream.socket.close()
            trial.far_end.socket.close()
        return trial.done

    async with serving(server) as port:
        for method in "POST", "GET":
            for moment in MOMENTS:
                without = await run(plain, method, moment)
                with_ours = await run(wrapped, method, moment)
                if method == "GET" and moment in BEFORE_THE_RESPONSE:
                    assert with_ours == set(), moment
                    continue
                assert without <= with_ours, (method, moment)
                # Quart itself cancels a handler whose client has left.
                if framework is quart and moment in BEFORE_THE_RESPONSE:
                    assert with_ours == set(), moment
                elif moment == "before the body":
                    assert with_ours == {"upload discarded"}
                else:
                    assert with_ours == {"written", "cleaned up"}, (method, moment)
