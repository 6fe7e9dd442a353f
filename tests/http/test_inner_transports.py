"""The pool loses no slot when it is wrapped, or shared by hedged transports."""

import contextlib
import weakref

import pytest
import trio

from trio_abandon import Hedger

from ..helpers import PATIENCE
from .http_server import serve
from .tools import hedged, ticks

# httpcore2 has mended its queue.
pytestmark = pytest.mark.parametrize("httpx", ["httpx"], indirect=True)

# Ticks from freeing a slot to cancelling the queue. Trio shuffles the tasks of a tick.
LEADS = [*range(-8, 8)] * 2


async def endless(exchange):
    if exchange.path != "/dropped":
        await exchange.start()
        await trio.sleep_forever()


@contextlib.asynccontextmanager
async def pool_of(httpx, client_tls, size):
    limits = httpx.Limits(max_connections=size)
    async with httpx.AsyncHTTPTransport(verify=client_tls, limits=limits) as inner:
        with trio.fail_after(PATIENCE):
            yield inner
        assert inner._pool.connections == []


def client_of(httpx, inner, **options):
    transport = hedged(httpx, inner, hedger=Hedger(delay=PATIENCE), **options)
    return httpx.AsyncClient(transport=transport, timeout=PATIENCE)


async def close_and_cancel(holder, queue, lead):
    async def close():
        await ticks(-lead)
        await holder.aclose()

    await ticks(10)
    with trio.CancelScope(shield=True):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(close)
            await ticks(lead)
            queue.cancel_scope.cancel()


async def test_hedged_transports_can_share_an_inner_one(httpx, client_tls):
    async with serve(endless) as server:
        for lead in LEADS:
            async with pool_of(httpx, client_tls, 1) as inner:
                unhedged = client_of(httpx, inner, methods=())
                async with (
                    unhedged.stream("GET", server.url) as holder,
                    trio.open_nursery() as queue,
                ):
                    queue.start_soon(client_of(httpx, inner).get, server.url)
                    await close_and_cancel(holder, queue, lead)


@pytest.mark.parametrize("first_try", ["/", "/dropped"])
async def test_an_inner_transport_that_retries_can_queue_again(
    httpx, client_tls, first_try
):
    class Retrying(httpx.AsyncBaseTransport):
        def __init__(self, inner):
            self.send = inner.handle_async_request
            self.tried, self.again = trio.Event(), trio.Event()

        async def handle_async_request(self, request):
            if not self.tried.is_set():
                with contextlib.suppress(httpx.RemoteProtocolError):
                    await (await self.send(request)).aclose()
                self.tried.set()
                await self.again.wait()
            return await self.send(request)

    async with serve(endless) as server:
        for lead in LEADS:
            async with (
                pool_of(httpx, client_tls, 1) as inner,
                trio.open_nursery() as queue,
            ):
                client = client_of(httpx, retrying := Retrying(inner))
                queue.start_soon(client.get, server.url + first_try)
                await retrying.tried.wait()
                async with client.stream("GET", server.url) as holder:
                    retrying.again.set()
                    await close_and_cancel(holder, queue, lead)


def test_an_inner_transport_may_be_unhashable_and_is_not_kept(httpx):
    class Unhashable(httpx.AsyncBaseTransport):
        __hash__ = None

    transport = hedged(httpx, Unhashable())
    inner = weakref.ref(transport._transport)
    del transport
    assert inner() is None
