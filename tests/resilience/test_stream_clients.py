"""`Hedger.stream` with the real SDKs and httpx, against a server on loopback."""

import json
from contextlib import aclosing
from functools import partial

import httpx
import pytest
import trio

from trio_abandon import CancelToken, Hedger, TokenCancelled

from ..helpers import PATIENCE
from .model_server import (
    REQUEST,
    Reply,
    anthropic_client,
    ignore_client_generators,
    openai_client,
    serve_model,
)

pytestmark = ignore_client_generators


class OpenAI:
    connect = staticmethod(openai_client)
    items = 7

    @staticmethod
    def open(client):
        return client.chat.completions.create(stream=True, **REQUEST)

    @staticmethod
    def text(chunk):
        return (chunk.choices and chunk.choices[0].delta.content) or ""


class Anthropic:
    connect = staticmethod(anthropic_client)
    items = 11  # the SDK adds a "text" event for each token

    @staticmethod
    def open(client):
        return client.messages.stream(**REQUEST)

    @staticmethod
    def text(event):
        return event.delta.text if event.type == "content_block_delta" else ""


class AnthropicRaw(Anthropic):
    """Its stream has ``close`` and no ``aclose``."""

    items = 8

    @staticmethod
    def open(client):
        return client.messages.create(stream=True, **REQUEST)


class Httpx:
    items = 7

    @staticmethod
    def connect(server):
        return httpx.AsyncClient(
            base_url=server.url, timeout=None, trust_env=False, verify=False
        )

    @staticmethod
    async def open(client):
        body = {"stream": True, **REQUEST}
        async with client.stream("POST", "/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            async with aclosing(response.aiter_lines()) as lines:
                async for line in lines:
                    if line.startswith("data: {"):
                        yield json.loads(line.removeprefix("data: "))

    @staticmethod
    def text(chunk):
        return "".join(each["delta"].get("content", "") for each in chunk["choices"])


# An SDK takes seconds to import.
SDKS = [
    pytest.param(x, marks=pytest.mark.slow) for x in (OpenAI, Anthropic, AnthropicRaw)
]


@pytest.fixture(params=[*SDKS, Httpx])
def api(request):
    return request.param


@pytest.mark.parametrize("stall", ["headers", "token"])
async def test_a_stalled_stream_is_rescued_and_the_server_sees_it_leave(api, stall):
    hedger = Hedger(delay=0.01)
    async with serve_model(Reply(stall=stall), Reply("a b c")) as server:
        async with api.connect(server) as client:
            ask = partial(api.open, client)
            async with hedger.stream(
                ask, ask, ready=api.text, timeout=PATIENCE
            ) as items:
                await server.wait_for(lambda: server.left == [0])
                got = [api.text(item) async for item in items]
    assert (list(filter(None, got)), len(got)) == (["a", " b", " c"], api.items)
    assert (hedger.statistics().hedges, server.requests) == (1, 2)


async def test_an_error_status_fails_over(api):
    async with serve_model(Reply(status=500), Reply("a b")) as server:
        async with api.connect(server) as client:
            ask = partial(api.open, client)
            async with Hedger().stream(ask, ask, ready=api.text) as items:
                assert "".join([api.text(item) async for item in items]) == "a b"


async def test_a_timeout_closes_every_attempt(api, mock_clock):
    async def expire(server):
        await server.wait_for(lambda: server.requests == 2)
        mock_clock.jump(1)

    async with serve_model(Reply(stall="token")) as server:
        async with api.connect(server) as client, trio.open_nursery() as nursery:
            nursery.start_soon(expire, server)
            ask = partial(api.open, client)
            with pytest.raises(trio.TooSlowError):
                async with Hedger(delay=0).stream(ask, ask, ready=api.text, timeout=1):
                    pytest.fail("no attempt was ready")
            mock_clock.rate = 1
            await server.wait_for(lambda: len(server.left) == 2)


@pytest.mark.parametrize("how", ["break", "token", "cancel scope"])
async def test_leaving_early_closes_the_winner(api, how):
    token, ended = CancelToken(), "break"
    async with serve_model(Reply(stall="end")) as server:
        async with api.connect(server) as client:
            ask = partial(api.open, client)
            with trio.CancelScope() as scope:
                try:
                    async with Hedger().stream(
                        ask, ready=api.text, token=token
                    ) as items:
                        async for _ in items:
                            if how == "break":
                                break
                            (token if how == "token" else scope).cancel()
                except TokenCancelled:
                    ended = "token"
            await server.wait_for(lambda: server.left == [0])
    assert how == ("cancel scope" if scope.cancelled_caught else ended)


async def test_a_bare_response_is_refused_and_closed():
    async with serve_model(Reply(stall="end")) as server:
        async with Httpx.connect(server) as client:
            ask = partial(client.stream, "POST", "/", json={"stream": True})
            with pytest.raises(TypeError, match=r"'Response'.*lines or bytes"):
                async with Hedger().stream(ask):
                    pytest.fail("a response is not iterable")
            await server.wait_for(lambda: server.left == [0])
