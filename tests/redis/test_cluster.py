"""Limits and cancels on a Redis Cluster of three nodes."""

import contextlib
import time

import coredis
import pytest
import redis
import trio

from trio_abandon import RateLimited
from trio_abandon._redis import _server
from trio_abandon.redis import SharedRateLimiter, open_shared_tokens

from ..helpers import PATIENCE
from ..servers import free_port
from .server import MARKS, Server, until_queued

pytestmark = MARKS

NAMES = [f"name{number}" for number in range(12)]  # enough to reach every node


def connect(node):
    return redis.Redis("127.0.0.1", node.port)


def wait_until_formed(nodes):
    deadline = time.monotonic() + PATIENCE
    for node in nodes:
        with connect(node) as admin:
            while admin.cluster("info")["cluster_state"] != "ok":
                assert time.monotonic() < deadline
                time.sleep(0.05)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    nodes, addresses = [], []
    with contextlib.ExitStack() as stack:
        for first, last in [(0, 5460), (5461, 10922), (10923, 16383)]:
            bus = str(free_port())
            options = ["--cluster-enabled", "yes", "--cluster-port", bus]
            node = Server(tmp_path_factory.mktemp("node"), *options)
            node.start()
            stack.callback(node.stop)
            with connect(node) as admin:
                admin.cluster("addslotsrange", first, last)
                for address in addresses:
                    admin.cluster("meet", *address)
            nodes.append(node)
            addresses.append(("127.0.0.1", node.port, bus))
        wait_until_formed(nodes)
        yield nodes


@pytest.fixture
async def clients(nodes):
    async with (
        coredis.RedisCluster("127.0.0.1", nodes[0].port) as one,
        coredis.RedisCluster("127.0.0.1", nodes[1].port) as other,
    ):
        yield one, other


def assert_every_node_has(nodes, pattern):
    for node in nodes:
        with connect(node) as admin:
            assert admin.keys(pattern)


async def test_limits_are_kept_and_refunds_wake_waiters(nodes, clients):
    limits = {"rate": 1e-5, "burst": 2, "also": {"tokens": (1e-5, 100)}}
    for name in NAMES:
        ours = SharedRateLimiter(clients[0], name, **limits, max_wait=0)
        theirs = SharedRateLimiter(clients[1], name, **limits)
        await ours.acquire(tokens=100)
        with trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(theirs.acquire, 2)
                await until_queued(clients[0], name, 1)
                nursery.cancel_scope.cancel()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(lambda limiter: limiter.acquire(tokens=40), theirs)
                await until_queued(clients[0], name, 1)
                await ours.refund(tokens=40)
        await ours.acquire(0)
        with pytest.raises(RateLimited):
            await ours.acquire()
        await theirs.pause(100)
        with pytest.raises(RateLimited):
            await ours.acquire(0)
    assert_every_node_has(nodes, "*limit:*")


async def test_no_cancel_is_lost_even_when_a_node_restarts(nodes, clients):
    async with contextlib.AsyncExitStack() as stack:
        enter, senders, opened = stack.enter_async_context, {}, {}
        for prefix in NAMES:
            tokens = await enter(open_shared_tokens(clients[0], prefix))
            senders[prefix] = await enter(open_shared_tokens(clients[1], prefix))
            await senders[prefix].cancel("before", "before")
            for key in ["before", "during", "after"]:
                opened[prefix, key] = await enter(tokens.open(key))

        async def cancel_all(key):
            for prefix in NAMES:
                await senders[prefix].cancel(key, key)
            with trio.fail_after(PATIENCE):
                for prefix in NAMES:
                    assert await opened[prefix, key].wait_cancelled() == key

        assert all(opened[prefix, "before"].cancelled for prefix in NAMES)
        await cancel_all("during")
        nodes[2].stop()
        nodes[2].start()
        await trio.to_thread.run_sync(wait_until_formed, nodes)
        await cancel_all("after")
    assert_every_node_has(nodes, "*cancel:*")


async def test_a_cancel_whose_message_the_nodes_drop_is_not_lost(
    clients, key, monkeypatch
):
    monkeypatch.setattr(_server, "HEARTBEAT", 0.5)
    async with open_shared_tokens(clients[0], key) as tokens:
        for name in ["first", "second"]:
            async with tokens.open(name) as token:
                # What a cancel leaves if the link to the subscriber's node is down.
                await clients[1].set(
                    f"trio_abandon:1:{{cancel:{key}}}:{name}",
                    '{"reason": "unheard", "id": "0"}',
                )
                with trio.fail_after(PATIENCE):
                    assert await token.wait_cancelled() == "unheard"
