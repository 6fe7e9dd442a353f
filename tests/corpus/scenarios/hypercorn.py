"""Scenarios for Hypercorn's Trio worker."""

import math
from functools import partial

import trio
import wsproto
import wsproto.events
from hypercorn.config import Config
from hypercorn.logging import Logger
from hypercorn.trio import serve

from ..peers import HOST


def configure(logged):
    class ListLogger(Logger):
        async def access(self, request, response, request_time):
            logged.append(request["path"])

    config = Config()
    config.bind, config.errorlog, config.logger_class = f"{HOST}:0", None, ListLogger
    config.shutdown_timeout = math.inf  # a stall would fire it, which is no bug
    return config


async def answer_lifespan(receive, send):
    for _ in ("startup", "shutdown"):
        await send({"type": (await receive())["type"] + ".complete"})


async def lifespan_passes_cancellation_on(trial):
    async def app(scope, receive, send):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            await answer_lifespan(receive, send)
            nursery.cancel_scope.cancel()

    with trial.cancellable():
        await serve(app, configure([]), shutdown_trigger=partial(trio.sleep, 1))


async def request_is_logged(trial):
    seen, logged, stop = [], [], trio.Event()

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            return await answer_lifespan(receive, send)
        seen.append(scope["path"])
        with trio.move_on_after(1):
            while (await receive())["type"] != "http.disconnect":
                pass
            return None
        await send({"type": "http.response.start", "status": 204})
        return await send({"type": "http.response.body"})

    async with trio.open_nursery() as nursery:
        server = partial(serve, app, configure(logged), shutdown_trigger=stop.wait)
        [url] = await nursery.start(server)
        port = int(url.rpartition(":")[2])
        async with await trio.open_tcp_stream(HOST, port) as stream:
            with trial.cancellable():
                await stream.send_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
                await stream.receive_some()
        await trio.sleep(2)
        stop.set()
    assert set(seen) <= set(logged), "a request was not logged"


async def sending_meets_the_clients_close(trial):
    stop, errors = trio.Event(), []

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            return await answer_lifespan(receive, send)
        await receive()
        await send({"type": "websocket.accept"})
        await trio.sleep(0.9)
        try:
            for line in "first", "second":
                await send({"type": "websocket.send", "text": line})
        except Exception as error:
            errors.append(error)
        return await receive()

    client = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
    async with trio.open_nursery() as nursery:
        server = partial(serve, app, configure([]), shutdown_trigger=stop.wait)
        [url] = await nursery.start(server)
        port = int(url.rpartition(":")[2])
        async with await trio.open_tcp_stream(HOST, port) as stream:
            await stream.send_all(client.send(wsproto.events.Request(HOST, "/")))
            client.receive_data(await stream.receive_some())
            with trial.cancellable():
                await trio.sleep(1)
                await stream.send_all(client.send(wsproto.events.CloseConnection(1000)))
            await trio.sleep(1)
        stop.set()
    assert not errors, f"send() raised {errors[0]!r}"
