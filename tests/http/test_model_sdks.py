"""The transport under the real OpenAI and Anthropic SDKs, against a real server."""

import itertools
import json

import httpx2
import pytest
import trio

from trio_abandon import Hedger
from trio_abandon.httpx2 import HedgedTransport

from ..helpers import PATIENCE
from .http_server import serve

QUESTION = {"model": "m", "messages": [{"role": "user", "content": "Hello?"}]}

# Each SDK finds its own fields in this.
REPLY = {
    "choices": [{"message": {"role": "assistant", "content": "Hello."}}],
    "content": [{"type": "text", "text": "Hello."}],
}


class OpenAI:
    def __init__(self):
        import openai

        self.sdk, self.client = openai, openai.AsyncOpenAI

    async def ask(self, client):
        reply = await client.chat.completions.create(**QUESTION)
        return reply.choices[0].message.content


class Anthropic:
    def __init__(self):
        import anthropic

        self.sdk, self.client = anthropic, anthropic.AsyncAnthropic

    async def ask(self, client):
        return (await client.messages.create(max_tokens=9, **QUESTION)).content[0].text


@pytest.fixture(params=[OpenAI, Anthropic])
def provider(request):
    return request.param()


def connect(provider, server, transport, **options):
    http_client = provider.sdk.DefaultAsyncHttpxClient(transport=transport)
    return provider.client(
        api_key="dummy", base_url=server.url, http_client=http_client, **options
    )


async def reply(exchange):
    await exchange.respond(200, json.dumps(REPLY), {"content-type": "application/json"})


async def test_a_stalled_request_is_rescued_and_the_server_sees_it_leave(provider):
    bodies, loser_gone = [], trio.Event()

    async def handler(exchange):
        bodies.append(json.loads(exchange.body))
        if len(bodies) == 1:
            try:
                await trio.sleep_forever()
            finally:
                loser_gone.set()
        await reply(exchange)

    transport = HedgedTransport(methods=["POST"], hedger=Hedger(delay=0.01))
    async with (
        serve(handler) as server,
        connect(provider, server, transport, max_retries=0) as client,
    ):
        with trio.fail_after(PATIENCE):
            assert await provider.ask(client) == "Hello."
            await loser_gone.wait()
    assert [each["messages"] for each in bodies] == [QUESTION["messages"]] * 2


async def test_the_sdk_retries_a_refusal_and_keeps_its_timeouts(provider, client_tls):
    order, hedger, timeouts = itertools.count(), Hedger(), []

    class Inner(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            timeouts.append(request.extensions["timeout"]["read"])
            return await super().handle_async_request(request)

    async def handler(exchange):
        if next(order):
            await reply(exchange)
        else:
            headers = {"retry-after": "30", "retry-after-ms": "1"}
            await exchange.respond(503, "{}", headers)

    inner = Inner(verify=client_tls, limits=provider.sdk.DEFAULT_CONNECTION_LIMITS)
    transport = HedgedTransport(inner, methods=["POST"], hedger=hedger)
    async with serve(handler) as server, connect(provider, server, transport) as client:
        assert await provider.ask(client) == "Hello."
    assert timeouts == [600, 600]
    assert (hedger.statistics().calls, hedger.statistics().failovers) == (2, 0)
