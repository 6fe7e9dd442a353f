"""The recipes of docs/models.md, as printed there, with the real SDKs on loopback."""

from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

from trio_abandon import Hedger, RateLimiter, map_concurrently
from trio_abandon.httpx2 import HedgedTransport

from ..helpers import ROOT
from ..http.http_server import serve
from ..test_docs import BLOCK
from .model_server import (
    REQUEST,
    Reply,
    answer,
    anthropic_client,
    ignore_client_generators,
    openai_client,
    serve_model,
)

pytestmark = [ignore_client_generators, pytest.mark.slow]


def recipe(name, page="models.md"):
    """The globals of the block that defines the function `name`."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    [code] = [
        m["code"] for m in BLOCK.finditer(text) if f"\nasync def {name}(" in m["code"]
    ]
    exec(code, names := {})
    return names


@pytest.mark.parametrize(
    ("name", "connect"),
    [("print_openai", openai_client), ("print_anthropic", anthropic_client)],
)
async def test_the_first_token(name, connect, capsys):
    names = recipe(name)
    names["hedger"] = Hedger(delay=0.01)
    async with serve_model(Reply(stall="token"), Reply("a b c")) as server:
        async with connect(server) as client:
            await names[name](client, REQUEST)
    assert capsys.readouterr().out == "a b c"


async def test_fan_out_waits_out_a_429_and_loses_no_call(mock_clock):
    names, arrivals = recipe("complete_all"), []
    mock_clock.rate = 20

    async def provider(exchange):
        arrivals.append(trio.current_time())
        await answer(exchange, Reply(status=429) if len(arrivals) == 1 else Reply("a"))

    async with serve(provider) as server, openai_client(server, timeout=None) as client:
        assert await names["complete_all"](client, [REQUEST]) == ["a"]
    first, second = arrivals
    assert second - first >= 10


async def test_every_request_of_a_fan_out_takes_a_token(mock_clock):
    names = recipe("complete_all")
    mock_clock.rate = 5
    replies = [Reply("a")] * 24 + [Reply(stall="headers"), Reply("a")]
    async with serve_model(Reply("a")) as server, openai_client(server) as client:
        await names["complete_all"](client, [REQUEST] * 20)  # it learns its delay
    async with serve_model(Reply(status=500), *replies) as server:
        async with openai_client(server, max_retries=2, timeout=None) as client:
            assert await names["complete_all"](client, [REQUEST] * 30) == ["a"] * 30
    assert names["hedger"].statistics().hedges > 0
    assert 32 <= server.requests <= names["limiter"].statistics().acquired - 20


@asynccontextmanager
async def fallback_recipe(primary, fallback, with_transport=False):
    """The recipe, with its two clients pointed at our servers."""
    import anthropic
    import openai

    names = recipe("answer")
    async with AsyncExitStack() as stack:
        for sdk, connect, server in [
            (openai, openai_client, primary),
            (anthropic, anthropic_client, fallback),
        ]:
            printed = names[connect.__name__]
            await printed.close()
            options = {"max_retries": printed.max_retries, "timeout": None}
            if with_transport:
                transport = HedgedTransport(methods=(), hedger=names["hedger"])
                options["http_client"] = sdk.DefaultAsyncHttpxClient(
                    transport=transport
                )
            client = connect(server, **options)
            names[connect.__name__] = await stack.enter_async_context(client)
        yield SimpleNamespace(**names)


@pytest.mark.parametrize("with_transport", [False, True])
@pytest.mark.parametrize("outage", ["refused", "429", "silent"])
async def test_every_call_is_answered_through_an_outage(
    mock_clock, outage, with_transport
):
    async def sick(exchange):
        if outage == "silent":
            mock_clock.jump(3.1)  # the recipe's delay passes
            await trio.sleep_forever()
        await answer(exchange, Reply(status=429, retry_after=60))

    async def well(exchange):
        await answer(exchange, Reply("the primary"))

    async with serve_model(Reply("the fallback")) as spare:
        async with serve(well) as primary:
            pass  # from here on its port refuses connections
        async with fallback_recipe(primary, spare, with_transport) as app:

            async def answers(count, limit):
                conversations = [REQUEST["messages"]] * count
                return set(
                    await map_concurrently(app.answer, conversations, limit=limit)
                )

            async with AsyncExitStack() as stack:
                if outage != "refused":
                    await stack.enter_async_context(serve(sick, port=primary.port))
                assert await answers(12, limit=4) == {"the fallback"}
                for _ in range(3):  # each of these tries the primary again
                    mock_clock.jump(30)
                    assert await answers(1, limit=1) == {"the fallback"}
            assert 6 <= app.providers.statistics()[0].attempts <= 12

            async with serve(well, port=primary.port):
                mock_clock.jump(30)
                assert await answers(3, limit=1) == {"the primary"}


async def test_a_fan_out_spills_over_from_the_primarys_own_limiter(mock_clock):
    limiter = RateLimiter(0.001, burst=2)

    async with serve_model(Reply("a")) as first, serve_model(Reply("b")) as second:
        async with fallback_recipe(first, second) as app:

            async def limited(messages):
                if first.requests == 2:
                    trio.lowlevel.current_trio_token().run_sync_soon(mock_clock.jump, 4)
                await limiter.acquire()
                async with aclosing(app.openai_text(messages)) as texts:
                    async for text in texts:
                        yield text

            app.providers.targets = [limited, app.anthropic_text]
            conversations = [REQUEST["messages"]] * 14
            answers = await map_concurrently(app.answer, conversations, limit=1)
    assert answers == ["a"] * 2 + ["b"] * 12
    assert first.requests == 2


@pytest.mark.parametrize("name", ["with_stamina", "with_tenacity"])
async def test_retries_go_around_the_hedged_call(name, mock_clock):
    complete = recipe("complete")[name]
    mock_clock.rate = 10  # shortens the back-off
    replies = Reply(status=500), Reply(status=429), Reply("a"), Reply(status=400)
    async with serve_model(*replies) as server:
        async with openai_client(server, max_retries=2, timeout=None) as client:
            reply = await complete(client, REQUEST)
            assert (reply.choices[0].message.content, server.requests) == ("a", 3)
            with pytest.raises(Exception, match="Error code: 400"):
                await complete(client, REQUEST)
            assert server.requests == 5
