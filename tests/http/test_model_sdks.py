"""The transport under the real OpenAI and Anthropic SDKs, against a real server."""

import importlib

import httpx2
import pytest

from trio_abandon import Hedger
from trio_abandon.httpx2 import HedgedTransport

from ..resilience.model_server import (
    REQUEST,
    Reply,
    anthropic_client,
    openai_client,
    serve_model,
)

pytestmark = pytest.mark.slow  # an SDK takes seconds to import


@pytest.fixture(params=["openai", "anthropic"])
def sdk(request):
    return importlib.import_module(request.param)


async def ask(sdk, server, transport, **options):
    options["http_client"] = sdk.DefaultAsyncHttpxClient(transport=transport)
    if sdk.__name__ == "openai":
        async with openai_client(server, **options) as client:
            reply = await client.chat.completions.create(**REQUEST)
            return reply.choices[0].message.content
    async with anthropic_client(server, **options) as client:
        return (await client.messages.create(**REQUEST)).content[0].text


async def test_a_stalled_request_is_rescued_and_the_server_sees_it_leave(sdk):
    class Inner(httpx2.AsyncHTTPTransport):
        async def aclose(self):  # the loser must leave before the pool is closed
            await server.wait_for(lambda: server.left == [0])
            await super().aclose()

    inner = Inner(verify=False, limits=sdk.DEFAULT_CONNECTION_LIMITS)
    transport = HedgedTransport(inner, methods=["POST"], hedger=Hedger(delay=0.01))
    async with serve_model(Reply(stall="headers"), Reply("rescued")) as server:
        assert await ask(sdk, server, transport) == "rescued"
        assert (server.requests, server.left) == (2, [0])


async def test_the_sdk_retries_a_refusal_and_keeps_its_timeouts(sdk):
    hedger, timeouts = Hedger(), []

    class Inner(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            timeouts.append(request.extensions["timeout"]["read"])
            response = await super().handle_async_request(request)
            response.headers["retry-after-ms"] = "1"
            return response

    transport = HedgedTransport(Inner(verify=False), methods=["POST"], hedger=hedger)
    async with serve_model(Reply(status=429), Reply("again")) as server:
        assert await ask(sdk, server, transport, max_retries=1) == "again"
    assert timeouts == [600, 600]
    assert (hedger.statistics().calls, hedger.statistics().failovers) == (2, 0)


async def test_the_default_inner_transport_will_do(sdk):
    async with serve_model(Reply(status=503), Reply("failed over")) as server:
        transport = HedgedTransport(methods=["POST"])
        assert await ask(sdk, server, transport) == "failed over"
