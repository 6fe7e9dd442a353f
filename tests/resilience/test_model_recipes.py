"""The recipes of docs/models.md, as printed there, with the real SDKs on loopback."""

from functools import partial

import pytest
import trio

from trio_abandon import Hedger, ScopeFailed

from ..helpers import ROOT
from ..test_docs import BLOCK
from .model_server import (
    REQUEST,
    Reply,
    anthropic_client,
    ignore_client_generators,
    openai_client,
    serve_model,
)

pytestmark = [ignore_client_generators, pytest.mark.slow]


def recipe(name):
    """The globals of the block that defines the function `name`."""
    page = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    [code] = [
        m["code"] for m in BLOCK.finditer(page) if f"\nasync def {name}(" in m["code"]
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


async def test_fan_out_pauses_on_a_429(mock_clock):
    names = recipe("complete_all")
    async with serve_model(Reply(status=429), Reply("a")) as server:
        async with openai_client(server) as client:
            with pytest.raises(ScopeFailed):
                await names["complete_all"](client, [REQUEST])
            assert server.requests == 1
            with pytest.raises(trio.TooSlowError), trio.fail_after(9):
                mock_clock.autojump_threshold = 0
                await names["limiter"].acquire()
            mock_clock.autojump_threshold = float("inf")
            mock_clock.jump(1)
            assert await names["complete_all"](client, [REQUEST] * 3) == ["a"] * 3


async def test_every_call_reaches_the_fallback_in_an_outage():
    names = recipe("answer")
    async with serve_model(Reply(status=503)) as down, serve_model(Reply("a b")) as up:
        async with openai_client(down) as first, anthropic_client(up) as second:
            primary = partial(names["openai_text"], first, REQUEST)
            fallback = partial(names["anthropic_text"], second, REQUEST)
            for _ in range(12):  # more than the burst
                assert await names["answer"](primary, fallback) == "a b"
    async with serve_model(Reply("c d")) as up, openai_client(up) as first:
        primary = partial(names["openai_text"], first, REQUEST)
        assert await names["answer"](primary, primary) == "c d"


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
