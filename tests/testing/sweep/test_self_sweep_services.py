"""Streams, pauses, transports and the middleware under every kind of point."""

import importlib
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

from trio_abandon import (
    CancelToken,
    Hedger,
    RateLimiter,
    ScopeFailed,
    gather,
    unwrap_failure,
)
from trio_abandon.asgi import CancelMiddleware

pytestmark = [pytest.mark.sweep(keep_going=True), pytest.mark.slow]


@pytest.fixture
def opened():
    """The things that are open now. None may be when a run is over."""
    yield (opened := [])
    assert not opened


@pytest.mark.parametrize("pause", [0, 1.5])
async def test_a_hedged_stream_closes_every_attempt(trial, opened, pause):
    async def chunks(name, stall):
        yield ""
        await trio.sleep(stall)
        trial.maybe_fail(OSError)
        yield name
        await trio.sleep(1)
        yield name

    @asynccontextmanager
    async def ask(name, stall):
        await trio.lowlevel.checkpoint()
        opened.append(source := chunks(name, stall))
        try:
            yield source
        finally:
            opened.remove(source)
            await source.aclose()

    hedger, got = Hedger(delay=1), []
    hedger.pause(pause)
    asks = partial(ask, "a", 2), partial(ask, "b", 1)
    with suppress(ScopeFailed), trial.cancellable():
        async with hedger.stream(*asks, ready=bool) as winner:
            async for chunk in winner:
                got.append(chunk)
    assert got in ([], [""], *(["", x] for x in "ab"), *(["", x, x] for x in "ab"))
    assert hedger.statistics().running == 0


async def test_a_paused_rate_limiter_serves_whoever_is_left(trial):
    limiter, served = RateLimiter(1), []

    async def take():
        async with limiter:
            served.append(trio.current_time())

    async def pause():
        await trio.sleep(0.5)
        limiter.pause(2)
        await take()

    async with trio.open_nursery() as outside:
        outside.start_soon(pause)
        with trial.cancellable():
            await gather(take, take)
    assert [time for time in served if time] in ([2.5], [2.5, 3.5])
    assert limiter.statistics().tasks_waiting == 0


@pytest.mark.parametrize(("library", "status"), [("httpx", 200), ("httpx2", 429)])
async def test_a_transport_closes_every_response(trial, opened, library, status):
    httpx = importlib.import_module(library)
    transport = importlib.import_module(f"trio_abandon.{library}").HedgedTransport
    answers = iter([(2, 200), (1, status)])

    class Body(httpx.AsyncByteStream):
        async def __aiter__(self):
            await trio.lowlevel.checkpoint()
            yield b"ok"

        async def aclose(self):
            opened.remove(self)

    async def answer(request):
        delay, code = next(answers)
        await trio.sleep(delay)
        trial.maybe_fail(httpx.ConnectError("refused"))
        opened.append(body := Body())
        return httpx.Response(code, headers={"retry-after": "1"}, stream=body)

    hedged = transport(httpx.MockTransport(answer), hedger=Hedger(delay=1))
    async with httpx.AsyncClient(transport=hedged, trust_env=False) as client:
        with suppress(httpx.ConnectError), trial.cancellable():
            assert (await client.get("http://127.0.0.1/")).text == "ok"


@pytest.mark.parametrize("event", ["nothing", "disconnect", "deadline", "shutdown"])
async def test_the_middleware_answers_once_and_leaves_no_handler(trial, opened, event):
    send_in, receive = trio.open_memory_channel(2)
    shutdown, sent = CancelToken(), []

    async def app(scope, receive, send):
        opened.append("handler")
        try:
            assert (await receive())["body"] == b"question"
            await trio.sleep(1)
            trial.maybe_fail(OSError)
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": b"answer"})
        finally:
            opened.remove("handler")

    async def send(message):
        await trio.lowlevel.checkpoint()
        sent.append(message["type"])

    async def client():
        send_in.send_nowait({"type": "http.request", "body": b"question"})
        await trio.sleep(0.5)
        if event == "disconnect":
            await send_in.send({"type": "http.disconnect"})
        elif event == "shutdown":
            shutdown.cancel("deploy")

    timeout = 0.5 if event == "deadline" else None
    middleware = CancelMiddleware(app, token=shutdown, grace=0.25, timeout=timeout)
    async with trio.open_nursery() as outside:
        outside.start_soon(client)
        with suppress(OSError), trial.cancellable() as block:
            await middleware(
                {"type": "http", "method": "GET", "headers": []}, receive.receive, send
            )
            assert block.cancel_called or len(sent) == 2 * (event != "disconnect")
    assert sent == ["http.response.start", "http.response.body"][: len(sent)]


async def test_unwrap_failure_lets_a_cancellation_through(trial):
    async def fail():
        await trio.sleep(1)
        raise KeyError

    with suppress(KeyError), trial.cancellable() as block, unwrap_failure():
        await gather(partial(gather, fail), partial(trio.sleep, 2))
    assert block.cancelled_caught or trio.current_time() == 1
