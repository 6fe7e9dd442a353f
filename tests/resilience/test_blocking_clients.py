"""Blocking HTTP clients, hedged through `to_thread.run_sync`."""

import itertools
import urllib.request
from functools import partial

import httpx
import pytest
import requests
import trio

from trio_abandon import Hedger, to_thread

from ..helpers import PATIENCE
from ..http.http_server import serve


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
