"""What only the shared limiter has. `test_limiter_rules` has what both do.

A bucket with the rate `NEVER` does not refill, so a test can count its tokens exactly.
"""

import gc
import math
import weakref

import coredis
import pytest
import redis
import trio
import trio.testing

from trio_abandon import RateLimited, open_scope
from trio_abandon._redis import _limiter, _server
from trio_abandon.redis import SharedRateLimiter

from ..helpers import PATIENCE
from .server import MARKS, CountingClient, queue_of, until, until_queued

pytestmark = MARKS

NEVER = 1e-5


async def tokens_left(client, key, burst):
    """What a new call could take, or minus what it would wait for."""
    limiter = SharedRateLimiter(client, key, NEVER, burst=burst, max_wait=0)
    try:
        await limiter.acquire(burst)
    except RateLimited as refusal:
        return round(burst - refusal.retry_after * NEVER)
    await limiter.refund(burst)
    return burst


async def test_a_call_that_need_not_wait_is_one_round_trip(redis_server, key):
    async with CountingClient.from_url(redis_server) as client:
        limiter = SharedRateLimiter(client, key, 1, burst=50, also={"tokens": (1, 50)})
        for _ in range(50):
            await limiter.acquire(tokens=1)
        assert client.scripts == 50
        assert await client.pubsub_channels("trio_abandon:1:wake:*") == set()
        assert repr(limiter) == f"<SharedRateLimiter {key!r}, 1 a second>"


async def test_waiters_do_not_poll(redis_server, key):
    async with CountingClient.from_url(redis_server) as client:
        limiter = SharedRateLimiter(client, key, 10)
        async with open_scope(limiter=limiter) as scope:
            for _ in range(12):
                scope.fork(trio.sleep, 0)
        assert client.scripts <= 4 * 12

        await limiter.pause(1)
        client.scripts = 0
        await limiter.acquire()
        assert client.scripts <= 3


async def test_asking_again_does_not_read_a_long_queue(client, key):
    async def tickets_read():
        return (await client.info("commandstats"))["cmdstat_hget"]["calls"]

    limiter = SharedRateLimiter(client, key, 0.01)
    await limiter.acquire()
    for number in range(300):
        await limiter._call("acquire", id=f"other:{number}", costs={"cost": 1})
    await limiter.pause(5100)
    before = await tickets_read()
    _, wait, *_ = await limiter._call("acquire", id="other:250", costs={"cost": 1})
    assert await tickets_read() - before < 100
    assert float(wait) == pytest.approx(5100 + 250 / 0.01, abs=PATIENCE)


async def test_a_long_queue_of_uneven_costs_is_served_after_a_pause(client, key):
    limiter = SharedRateLimiter(client, key, NEVER, burst=1000)
    await limiter.acquire(1000)
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            for cost in [1] * 100 + [30] * 30:
                nursery.start_soon(limiter.acquire, cost)
            await until_queued(client, key, 130)
            await limiter.pause(0.3)
            await limiter.refund(1000)
            for alarm in _limiter._Inbox.of(client).alarms.values():
                alarm.set(0)  # as when a pause outlasts the wait that each was told
    assert await tokens_left(client, key, 1000) == 0


async def test_a_waiter_behind_a_dead_one_does_not_poll(redis_server, key):
    async with coredis.Redis.from_url(redis_server) as dying:
        limiter = SharedRateLimiter(dying, key, 1000, burst=1000)
        await limiter.acquire(1000)
        await limiter._call("acquire", id="dead:0", costs={"cost": 1000})
    async with CountingClient.from_url(redis_server) as client:
        await SharedRateLimiter(client, key, 1000, burst=1000).acquire(1)
        assert client.scripts <= 5


async def test_a_refund_reaches_a_waiter_behind_dead_ones(client, key, nursery):
    limiter = SharedRateLimiter(client, key, 100, burst=100)
    await limiter.refund(-1e6)
    for number in range(20):
        await limiter._call("acquire", id=f"dead:{number}", costs={"cost": 1})

    async def refund():
        await until_queued(client, key, 21)
        await until(lambda: client.pubsub_channels("trio_abandon:1:wake:*"))
        await trio.sleep(0.1)  # so that it is the refund's message that wakes it
        await limiter.refund(1e6 - 100)

    nursery.start_soon(refund)
    with trio.fail_after(PATIENCE):
        await limiter.acquire()


async def test_a_refund_and_a_cancel_wake_another_process(client, other_client, key):
    ours = SharedRateLimiter(client, key, NEVER, burst=10)
    theirs = SharedRateLimiter(other_client, key, NEVER, burst=10)
    await ours.acquire(8)
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as small:
            async with trio.open_nursery() as large:
                large.start_soon(ours.acquire, 10)
                await until_queued(client, key, 1)
                small.start_soon(theirs.acquire, 2)
                await until_queued(client, key, 2)
                large.cancel_scope.cancel()
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(theirs.acquire)
            await until_queued(client, key, 10)
            await ours.refund(10)
    assert await tokens_left(client, key, 10) == 0


async def test_a_refund_while_the_subscription_is_cut(client, other_client, key):
    limiter = SharedRateLimiter(client, key, NEVER)
    await limiter.acquire()
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(limiter.acquire)
            await until(lambda: client.pubsub_channels("trio_abandon:1:wake:*"))
            assert await other_client.client_kill(type_=coredis.PureToken.PUBSUB) == 1
            await limiter.refund(1)


async def test_a_far_process_is_not_starved_by_a_near_one(client, proxy, key, nursery):
    async def keep_taking():
        while True:
            await SharedRateLimiter(client, key, 200).acquire()

    for _ in range(10):
        nursery.start_soon(keep_taking)
    async with coredis.Redis.from_url(proxy.url) as far:
        proxy.delay = 0.05
        with trio.fail_after(PATIENCE):
            for _ in range(3):
                await SharedRateLimiter(far, key, 200).acquire()
    nursery.cancel_scope.cancel()


async def test_a_retried_script_has_its_effect_once(client, proxy, key):
    async with coredis.Redis.from_url(proxy.url) as unlucky:
        limiter = SharedRateLimiter(unlucky, key, NEVER, burst=10)
        await limiter.acquire(1)
        for call, amount, left in [(limiter.acquire, 4, 5), (limiter.refund, 2, 7)]:
            proxy.lose_next_reply = True
            await call(amount)
            assert not proxy.lose_next_reply
            assert await tokens_left(client, key, 10) == left

        async with trio.open_nursery() as nursery:
            proxy.lose_next_reply = True
            nursery.start_soon(limiter.acquire, 9)
            await until(lambda: client.pubsub_channels("trio_abandon:1:wake:*"))
            assert await tokens_left(client, key, 10) == -2
            await limiter.refund(2)


@pytest.mark.parametrize("held", ["requests_pass", "replies_pass"])
async def test_a_call_cancelled_in_flight_spends_nothing(
    client, proxy, key, held, monkeypatch
):
    monkeypatch.setattr(_limiter, "LINGER", 0.1)
    async with coredis.Redis.from_url(proxy.url) as slow:
        limiter = SharedRateLimiter(slow, key, NEVER, burst=10)
        await limiter.acquire(1)
        setattr(proxy, held, gate := trio.Event())
        with trio.move_on_after(0.1) as scope:
            await limiter.acquire(5)
        assert scope.cancelled_caught  # although the server is silent
        gate.set()
        await slow.ping()
        assert await tokens_left(client, key, 10) == 9


async def test_cancelled_waiters_leave_even_if_the_server_is_slow(
    client, proxy, key, monkeypatch
):
    monkeypatch.setattr(_limiter, "LINGER", 0.05)
    async with coredis.Redis.from_url(proxy.url) as slow:
        limiter = SharedRateLimiter(slow, key, NEVER)
        await limiter.acquire()
        async with trio.open_nursery() as second:
            second.start_soon(limiter.acquire)
            async with trio.open_nursery() as first:
                first.start_soon(limiter.acquire)
                await until_queued(client, key, 2)
                proxy.requests_pass = gate = trio.Event()
                first.cancel_scope.cancel()
            second.cancel_scope.cancel()
        gate.set()
        await until_queued(client, key, 0)


async def test_a_call_that_its_own_cancel_overtakes_spends_nothing(client, key):
    limiter = SharedRateLimiter(client, key, NEVER, burst=10)
    await limiter._call("leave", calls={"late:0": {"cost": 5}})
    await limiter._call("acquire", id="late:0", costs={"cost": 5})
    assert await tokens_left(client, key, 10) == 10


async def test_a_cancelled_call_gets_back_only_what_the_bucket_still_lacks(client, key):
    """Without that call, the bucket would have been full, and held no more."""
    limiter = SharedRateLimiter(client, key, 1, burst=10, max_wait=0)
    await limiter._call("acquire", id="late:0", costs={"cost": 10})
    state = f"trio_abandon:1:{{limit:{key}}}:state"
    receipts = f"trio_abandon:1:{{limit:{key}}}:receipts"
    # As if 8 seconds had passed, in which 8 tokens have come.
    await client.hincrbyfloat(state, "counted:cost", -8)
    await client.zincrby(receipts, "late:0", -8)
    start = trio.current_time()
    await limiter.acquire(7)
    await limiter._call("leave", calls={"late:0": {"cost": 10}})
    await limiter.acquire(2.9)
    with pytest.raises(RateLimited) as caught:
        await limiter.acquire(10)
    assert caught.value.retry_after > 9.8 - (trio.current_time() - start)


async def test_a_cancelled_call_gets_nothing_back_that_a_refund_has_replaced(
    client, key
):
    limiter = SharedRateLimiter(client, key, NEVER, burst=10)
    await limiter._call("acquire", id="late:0", costs={"cost": 10})
    await limiter.refund(10)
    await limiter.acquire(10)
    await limiter._call("leave", calls={"late:0": {"cost": 10}})
    assert await tokens_left(client, key, 10) == 0


@pytest.mark.parametrize(("method", "amount"), [("refund", -3), ("pause", 3 / NEVER)])
async def test_a_cancelled_task_settles_even_as_its_client_closes(
    client, proxy, key, method, amount, monkeypatch
):
    monkeypatch.setattr(_server, "LINGER", PATIENCE)
    proxy.delay = 0.02
    async with coredis.Redis.from_url(proxy.url) as closing:
        limiter = SharedRateLimiter(closing, key, NEVER, burst=10)
        with trio.CancelScope() as scope:
            scope.cancel()
            await getattr(limiter, method)(amount)
        assert scope.cancelled_caught
    assert await tokens_left(client, key, 10) == 7


async def test_a_cancelled_refund_outlasts_a_silent_server(
    client, proxy, key, monkeypatch
):
    monkeypatch.setattr(_server, "LINGER", 0.05)
    async with coredis.Redis.from_url(proxy.url) as slow:
        limiter = SharedRateLimiter(slow, key, NEVER, burst=10)
        await limiter.acquire(5)
        proxy.requests_pass = gate = trio.Event()
        with trio.move_on_after(0) as scope:
            await limiter.refund(2)
        assert scope.cancelled_caught
        gate.set()

        async def has_arrived():
            return await tokens_left(client, key, 10) == 7

        await until(has_arrived)


async def test_a_cancel_at_any_point_costs_no_token_and_no_connection(
    redis_server, key
):
    taken = 0
    for ticks in range(60):
        async with coredis.Redis.from_url(redis_server, max_connections=1) as client:
            limiter = SharedRateLimiter(client, key, NEVER, burst=100)
            async with trio.open_nursery() as nursery:

                async def take(limiter=limiter):
                    nonlocal taken
                    await limiter.acquire()
                    taken += 1

                nursery.start_soon(take)
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            with trio.fail_after(PATIENCE):
                assert await tokens_left(client, key, 100) == 100 - taken


async def test_many_waiters_are_cancelled_in_few_round_trips(redis_server, key):
    async with CountingClient.from_url(redis_server, max_connections=1) as client:
        limiter = SharedRateLimiter(client, key, NEVER)
        await limiter.acquire()
        async with trio.open_nursery() as nursery:
            for _ in range(1000):
                nursery.start_soon(limiter.acquire)
            await until_queued(client, key, 1000)
            client.scripts = 0
            nursery.cancel_scope.cancel()
        await until_queued(client, key, 0)
        assert client.scripts < 10
        assert await tokens_left(client, key, 1) == 0


async def test_an_idle_limiter_leaves_nothing(client, key, monkeypatch):
    monkeypatch.setattr(_limiter, "_RECEIPT_LIFE", 0.2)
    limiter = SharedRateLimiter(client, key, 20)
    await limiter.pause(0.1)
    await limiter.acquire()
    await limiter._call("acquire", id="dead:0", costs={"cost": 1})
    assert not _limiter._Inbox.of(client).alarms
    reference = weakref.ref(limiter)
    del limiter
    gc.collect()
    assert reference() is None

    async def has_no_keys():
        return not await client.keys(f"*{key}*")

    await until(has_no_keys)


async def test_a_closed_client_leaves_nothing(redis_server, key):
    async with coredis.Redis.from_url(redis_server) as client:
        limiter = SharedRateLimiter(client, key, 20)
        await limiter.pause(0.1)
        await limiter.acquire()
        inbox = weakref.ref(_limiter._Inbox.of(client))
    await trio.lowlevel.checkpoint()
    gc.collect()
    assert inbox() is None
    with pytest.raises(RuntimeError, match="not initialized"):
        await limiter.acquire()


async def test_the_keys_outlast_a_pause_and_a_debt(client, key):
    limiter = SharedRateLimiter(client, key, 1)
    state = f"trio_abandon:1:{{limit:{key}}}:state"
    await limiter.pause(1000)
    assert await client.ttl(state) > 900
    await limiter.refund(-5000)
    assert await client.ttl(state) > 4900


async def test_the_stored_format_of_version_1(client, key):
    start = f"trio_abandon:1:{{limit:{key}%20%C3%A9}}"
    now = int(await client.eval("return redis.call('TIME')[1]"))
    await client.hset(
        f"{start}:state",
        {
            "paused_until": 0,
            "turn_since": now,
            "tokens:cost": 3,
            "counted:cost": now,
            "queued:cost": 5,
            "ticket:abc:0": '{"costs": {"cost": 5}, "hold": 500000}',
        },
    )
    await client.zadd(f"{start}:queue", {"abc:0": now})
    assert await tokens_left(client, f"{key} é", 10) == -2


async def test_it_recovers_when_one_of_its_keys_is_evicted(client, key):
    limiter = SharedRateLimiter(client, key, 10)
    await limiter.pause(100)
    await limiter._call("acquire", id="dead:0", costs={"cost": 1})
    await client.delete([f"trio_abandon:1:{{limit:{key}}}:state"])
    with trio.fail_after(PATIENCE):
        await limiter.acquire()
    assert not await client.exists([queue_of(key)])


async def test_keys_and_names_stay_data(client, key):
    texts = [
        "",
        "a",
        "a}:state",
        "{a}",
        "a:b",
        "a%3Ab",
        "*",
        "'\"]]\r\n\0",
        "é",
        "\ud800",
        "self",
    ]
    for name in texts:
        limiter = SharedRateLimiter(
            client, key + name, NEVER, burst=2, max_wait=0, also={name: (NEVER, 5)}
        )
        await limiter.acquire(**{name: 5})
        with pytest.raises(RateLimited):
            await limiter.acquire(**{name: 1})
        await limiter.acquire()
    assert len(await client.keys(f"*{key}*:state")) == len(texts)


async def test_bad_arguments(client, redis_server):
    with pytest.raises(TypeError, match=r"coredis\.Redis.*not a redis\.client\.Redis"):
        SharedRateLimiter(redis.Redis.from_url(redis_server), "key", 1)
    with pytest.raises(TypeError, match="key must be a str"):
        SharedRateLimiter(client, b"key", 1)
    with pytest.raises(ValueError, match="key must be at most 512 characters"):
        SharedRateLimiter(client, "k" * 513, 1)
    with pytest.raises(ValueError, match="name in also must be at most 512"):
        SharedRateLimiter(client, "k" * 512, 1, also={"n" * 513: (1, 1)})
    with pytest.raises(ValueError, match="seconds must be finite"):
        await SharedRateLimiter(client, "key", 1).pause(math.inf)


async def test_setting_the_rate_is_an_error(client, key):
    with pytest.raises(AttributeError, match="rate"):
        SharedRateLimiter(client, key, 1).rate = 5


async def test_with_the_server_down_calls_raise_and_then_go_on(own_server):
    async with coredis.Redis.from_url(own_server.url) as client:
        limiter = SharedRateLimiter(client, "key", NEVER, burst=10)
        await limiter.acquire(3)
        own_server.stop()
        for call in limiter.acquire, limiter.refund, limiter.pause:
            with pytest.raises(coredis.exceptions.ConnectionError):
                await call(1)
        own_server.start()
        assert await tokens_left(client, "key", 10) == 7


async def test_closing_the_client_fails_a_call_in_flight(proxy, key, nursery):
    failed = trio.Event()

    async def take():
        with pytest.raises(coredis.exceptions.ConnectionError):
            await limiter.acquire()
        failed.set()

    async with coredis.Redis.from_url(proxy.url) as client:
        limiter = SharedRateLimiter(client, key, 1)
        await client.ping()
        proxy.requests_pass = trio.Event()
        nursery.start_soon(take)
        await trio.testing.wait_all_tasks_blocked()
    with trio.fail_after(PATIENCE):
        await failed.wait()
