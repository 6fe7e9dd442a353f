"""Blocking HTTP clients, hedged through `to_thread.run_sync`."""

import itertools
import threading
import urllib.request
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import requests
import trio
import trio.testing

from trio_abandon import Hedger, to_thread

from ..helpers import PATIENCE
from ..http.http_server import serve
from .test_model_recipes import recipe


def with_urllib(url):
    no_proxy = urllib.request.ProxyHandler({})
    with urllib.request.build_opener(no_proxy).open(url) as response:
        return response.read().decode()


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url).text


def with_httpx(url):
    return httpx.get(url, timeout=None, trust_env=False).text


@pytest.mark.parametrize("get", [with_urllib, with_requests, with_httpx])
async def test_the_losers_connection_closes_and_its_thread_ends(get):
    order, loser_gone = itertools.count(), trio.Event()

    async def handler(exchange):
        if next(order) == 0:
            try:
                await trio.sleep_forever()
            finally:
                loser_gone.set()
        await exchange.respond(200, "second")

    async with serve(handler) as server:
        attempt = partial(to_thread.run_sync, get, server.url, interrupt_sockets=True)
        assert await Hedger(delay=0.01).run(attempt, attempt) == "second"
        with trio.fail_after(PATIENCE):
            await loser_gone.wait()
            await to_thread.wait_abandoned_done()
        await server.wait_connections(0)


async def test_the_manuals_hedges_do_not_queue_behind_stalled_first_attempts():
    names = recipe("get", "hedging.md")
    names["hedger"] = Hedger(delay=0.01)
    hold, holding = threading.Event(), to_thread.current_default_limiter()
    names["requests"] = SimpleNamespace(get=str.upper)
    size, holding.max_running = holding.max_running, 1
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(to_thread.run_sync, hold.wait, PATIENCE)
            await trio.testing.wait_all_tasks_blocked()
            assert await names["get"]("a") == "A"
            hold.set()
    finally:
        holding.max_running = size
    assert names["hedger"].statistics().wins == 1
