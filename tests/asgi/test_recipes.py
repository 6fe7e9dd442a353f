"""The manual's recipes, in the cases that its examples do not show."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from ..helpers import ROOT
from ..test_docs import BLOCK
from .exchange import Exchange, body, upload
from .serving import ON_HYPERCORN, client, serving

pytestmark = ON_HYPERCORN


def recipe(containing):
    page = (ROOT / "docs" / "services.md").read_text(encoding="utf-8")
    [code] = [
        each["code"] for each in BLOCK.finditer(page) if containing in each["code"]
    ]
    names = {"__name__": "recipe"}
    exec(code, names)
    return names


@pytest.mark.parametrize("stalls", [False, True])
async def test_watchdog_tells_a_slow_reader_from_a_stall(autojump_clock, stalls):
    async def model():
        for number in range(5):
            await trio.sleep(0.9)
            yield str(number)
        await trio.sleep(1.1 if stalls else 0)

    async def read_slowly(message):
        await exchange.send(message)
        if message.get("body"):
            await trio.sleep(20)

    names = recipe("watchdog.paused()")
    names["model"] = model
    exchange = Exchange(upload(), path="/", http_version="1.1")
    await names["app"](exchange.scope, exchange.receive, read_slowly)
    items = [body(b"%d" % number, more=True) for number in range(5)]
    cancelled = names["app"].statistics().cancelled
    if stalls:
        assert (exchange.sent[1:], cancelled) == (items, {"stall-watchdog": 1})
    else:
        assert (exchange.sent[1:], cancelled) == ([*items, body()], {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reason", "status"), [("deadline", 504), ("client-disconnected", None)]
)
async def test_span_has_the_reason_and_the_status(mock_clock, version, reason, status):
    names = recipe("OpenTelemetryMiddleware")
    async with serving(names["app"]) as port:
        async with client(port, version) as http, trio.open_nursery() as nursery:
            nursery.start_soon(http.get, "/report")
            while not names["app"].app.statistics().running:
                await wait_all_tasks_blocked(0.001)
            if reason == "deadline":
                mock_clock.jump(1)
            else:
                nursery.cancel_scope.cancel()
    [span] = names["exporter"].get_finished_spans()
    assert span.attributes["cancel.reason"] == reason
    assert span.attributes.get("http.status_code") == status
