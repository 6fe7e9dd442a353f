import contextlib
import gc
import math
import threading
import weakref

import coredis
import pytest
import trio

from trio_abandon import CancelToken, TokenCancelled, map_concurrently, to_thread
from trio_abandon._redis import _server
from trio_abandon.redis import open_shared_tokens

from ..helpers import PATIENCE, logged, run_script
from .server import MARKS, Server, until

pytestmark = MARKS


@pytest.fixture
async def tokens(client, key):
    async with open_shared_tokens(client, key) as tokens:
        yield tokens


@pytest.fixture
async def elsewhere(other_client, key):
    async with open_shared_tokens(other_client, key) as tokens:
        yield tokens


async def reason_of(token):
    with trio.fail_after(PATIENCE):
        return await token.wait_cancelled()


async def test_a_cancel_reaches_every_token_of_its_key(tokens, elsewhere):
    async with (
        tokens.open("a") as first,
        tokens.open("a") as second,
        tokens.open("b") as other,
        elsewhere.open("a") as local,
    ):
        assert await elsewhere.cancel("a", "stop") is True
        assert local.reason == "stop"
        assert [await reason_of(first), await reason_of(second)] == ["stop", "stop"]
        assert first.origin.startswith("the shared cancel at trio_abandon:1:")
    assert not other.cancelled


async def test_another_process_cancels_a_worker_thread(tokens, redis_server, key):
    working = threading.Event()

    def work(token):
        working.set()
        token.wait_cancelled_sync(PATIENCE)
        token.raise_if_cancelled()

    def cancel_from_another_process():
        working.wait(PATIENCE)
        done = run_script(f"""
            import coredis, trio
            from trio_abandon.redis import open_shared_tokens

            async def main():
                async with coredis.Redis.from_url({redis_server!r}) as client:
                    async with open_shared_tokens(client, {key!r}) as tokens:
                        await tokens.cancel("job", "the user left")

            trio.run(main)
        """)
        assert (done.returncode, done.stderr) == (0, "")

    async with tokens.open("job") as token, trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, cancel_from_another_process)
        with pytest.raises(TokenCancelled, match="the user left"):
            await to_thread.run_sync(work, token)


async def test_a_cancel_before_the_open_is_seen_and_the_first_stays(tokens, elsewhere):
    assert await elsewhere.cancel("a") is True
    assert await tokens.cancel("a", "second") is False
    async with tokens.open("a") as token:
        assert token.reason == "unspecified"


async def test_no_cancel_is_lost_in_a_race_with_the_open(tokens, elsewhere):
    async def cancel(key, ticks):
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        await elsewhere.cancel(key, key)

    for ticks in range(40):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel, str(ticks), ticks)
            for _ in range(20):
                await trio.lowlevel.checkpoint()
            async with tokens.open(str(ticks)) as token:
                assert await reason_of(token) == str(ticks)


async def test_parents_cancel_only_here(tokens, elsewhere):
    parent = CancelToken()
    async with tokens.open("a", parent) as token:
        parent.cancel("shutdown")
        assert token.reason == "shutdown"
    async with elsewhere.open("a") as token:
        assert not token.cancelled


async def test_10000_tokens_use_one_subscription_and_catch_up(own_server):
    async with (
        coredis.Redis.from_url(own_server.url) as client,
        open_shared_tokens(client, "many") as tokens,
        contextlib.AsyncExitStack() as stack,
    ):
        opened = [None] * 10_000

        async def open_some(first):
            for n in range(first, 10_000, 100):
                opened[n] = await stack.enter_async_context(tokens.open(str(n)))

        await map_concurrently(open_some, range(100), limit=100)
        [subscriber] = await client.client_list(type_=coredis.PureToken.PUBSUB)
        assert (subscriber["sub"], subscriber["psub"]) == (1, 0)

        missed = range(0, 10_000, 499)
        for number in missed:  # stored, but not published
            record = '{"reason": "missed", "id": "0"}'
            await client.set(f"trio_abandon:1:{{cancel:many}}:{number}", record)
        await client.client_kill(type_=coredis.PureToken.PUBSUB)
        for number in missed:
            assert await reason_of(opened[number]) == "missed"
        assert [n for n, token in enumerate(opened) if token.cancelled] == list(missed)

        references = [weakref.ref(token) for token in opened]
        opened.clear()
        await stack.aclose()
        gc.collect()
        assert not any(reference() for reference in references)
        assert not tokens._open


async def test_cuts_lose_no_cancel_and_no_connection(
    redis_server, elsewhere, key, other_client, caplog
):
    async with (
        coredis.Redis.from_url(redis_server, max_connections=1) as client,
        open_shared_tokens(client, key) as tokens,
    ):
        for number in map(str, range(5)):
            async with tokens.open(number) as token:
                await other_client.client_kill(type_=coredis.PureToken.PUBSUB)
                await elsewhere.cancel(number, "while away")
                assert await reason_of(token) == "while away"
    level, error = logged(caplog)[0]
    assert (level, type(error)) == ("WARNING", coredis.exceptions.ConnectionError)


async def test_a_subscription_that_goes_silent_is_replaced(
    proxy, elsewhere, key, monkeypatch
):
    monkeypatch.setattr(_server, "HEARTBEAT", 0.5)
    async with (
        coredis.Redis.from_url(proxy.url) as client,
        open_shared_tokens(client, key) as tokens,
        tokens.open("a") as token,
    ):
        proxy.silence_subscribers()
        await elsewhere.cancel("a", "unheard")
        assert await reason_of(token) == "unheard"


async def test_a_restart_with_its_data_loses_no_cancel(own_server, tmp_path, caplog):
    async with (
        coredis.Redis.from_url(own_server.url) as client,
        open_shared_tokens(client, "p") as tokens,
        tokens.open("during") as during,
        tokens.open("after") as after,
    ):
        await tokens.cancel("before", "1")
        own_server.stop()
        with pytest.raises(coredis.exceptions.ConnectionError):
            await tokens.cancel("after")
        with pytest.raises(coredis.exceptions.ConnectionError):
            await tokens.open("a").__aenter__()
        with pytest.raises(coredis.exceptions.ConnectionError):
            await open_shared_tokens(client, "p").__aenter__()
        assert set(tokens._open) == {"during", "after"}

        # The same data at another address, so that we cannot hear of this cancel.
        away = Server(tmp_path)
        away.start()
        try:
            async with coredis.Redis.from_url(away.url) as other_client:
                async with open_shared_tokens(other_client, "p") as elsewhere:
                    await elsewhere.cancel("during", "2")
        finally:
            away.stop()
        assert not during.cancelled

        own_server.start()
        assert await reason_of(during) == "2"
        async with tokens.open("before") as before:
            assert before.reason == "1"
        assert not after.cancelled
        assert await tokens.cancel("after", "3")
    assert len(logged(caplog)) == 1


async def test_a_retried_cancel_knows_that_it_was_the_first(proxy, key):
    async with (
        coredis.Redis.from_url(proxy.url) as client,
        open_shared_tokens(client, key) as tokens,
    ):
        await tokens.cancel("loads the script")
        proxy.lose_next_reply = True
        assert await tokens.cancel("a")
        assert not proxy.lose_next_reply


async def test_a_cancel_is_forgotten_after_its_time(client, tokens, key):
    async def is_forgotten():
        return not await client.keys(f"*{key}*:brief")

    async with open_shared_tokens(client, key, remember=0.2) as brief:
        await brief.cancel("long", "first")
        await tokens.cancel("long", "second")
        await brief.cancel("long", "third")
        await brief.cancel("brief")
        await until(is_forgotten)
        async with brief.open("brief") as forgotten, brief.open("long") as kept:
            assert not forgotten.cancelled
            assert kept.cancelled


async def test_texts_stay_data_and_prefixes_apart(client, other_client, key):
    texts = ["", "a", ":", "a:", "}:a", "{a}", "%3A", "*", "a b", "'\"]]\r\n\0é\ud800"]
    async with contextlib.AsyncExitStack() as stack:
        enter, opened, senders = stack.enter_async_context, {}, {}
        for prefix in texts:
            tokens = await enter(open_shared_tokens(client, key + prefix))
            senders[prefix] = await enter(
                open_shared_tokens(other_client, key + prefix)
            )
            for name in texts:
                opened[prefix, name] = await enter(tokens.open(name))
        for prefix, name in opened:
            assert await senders[prefix].cancel(name, f"{prefix}|{name}")
        for (prefix, name), token in opened.items():
            assert await reason_of(token) == f"{prefix}|{name}"


async def test_databases_are_apart(tokens, elsewhere, redis_server, key):
    async with (
        coredis.Redis.from_url(f"{redis_server}/1") as client,
        open_shared_tokens(client, key) as other_database,
        tokens.open("a") as token,
    ):
        await other_database.cancel("a", "not for us")
        await elsewhere.cancel("a", "for us")
        assert await reason_of(token) == "for us"


async def test_over_a_unix_socket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    server = Server(folder, "--unixsocket", "socket")
    server.start()
    try:
        async with (
            coredis.Redis(unix_socket_path=str(folder / "socket")) as client,
            open_shared_tokens(client, "p") as tokens,
            open_shared_tokens(client, "p") as elsewhere,
            tokens.open("a") as token,
        ):
            await elsewhere.cancel("a", "stop")
            assert await reason_of(token) == "stop"
    finally:
        server.stop()


async def test_a_user_who_may_not_subscribe_gets_the_servers_error(own_server):
    async with coredis.Redis.from_url(own_server.url) as client:
        await client.acl_setuser("default", "resetchannels")
        with pytest.raises(coredis.exceptions.AuthorizationError, match="channel"):
            await open_shared_tokens(client, "p").__aenter__()


async def test_it_listens_while_its_block_is_being_cancelled(client, elsewhere, key):
    with trio.CancelScope() as scope:
        async with open_shared_tokens(client, key) as tokens, tokens.open("a") as token:
            scope.cancel()
            with trio.CancelScope(shield=True):
                await elsewhere.cancel("a", "stop")
                assert await reason_of(token) == "stop"


async def test_a_cancelled_task_can_still_cancel(tokens, elsewhere):
    async with elsewhere.open("job") as token:
        with trio.move_on_after(0) as scope:
            try:
                await trio.sleep_forever()
            finally:
                await tokens.cancel("job", "the caller has left")
        assert scope.cancelled_caught
        assert await reason_of(token) == "the caller has left"


async def test_errors_leave_ungrouped_and_it_is_closed_then(client, key):
    with pytest.raises(KeyError):
        async with open_shared_tokens(client, key) as tokens, tokens.open("a"):
            raise KeyError
    with pytest.raises(trio.ClosedResourceError):
        await tokens.cancel("a")

    async def is_unsubscribed():
        return not await client.pubsub_channels(f"*{key}")

    await until(is_unsubscribed)


async def test_bad_arguments(client, tokens):
    for error, message, manager in [
        (TypeError, "client must be", open_shared_tokens(None, "p")),
        (ValueError, "prefix .* at most 512", open_shared_tokens(client, "p" * 513)),
        (ValueError, "remember", open_shared_tokens(client, "p", remember=0)),
        (ValueError, "remember", open_shared_tokens(client, "p", remember=math.inf)),
        (ValueError, "key .* at most 512", tokens.open("k" * 513)),
        (TypeError, "key must be a str", tokens.open(7)),
        (TypeError, "parents", tokens.open("a", "b")),
    ]:
        with pytest.raises(error, match=message):
            await manager.__aenter__()
    with pytest.raises(TypeError, match="reason must be a str"):
        await tokens.cancel("a", None)
    with pytest.raises(ValueError, match="reason must be at most 4096"):
        await tokens.cancel("a", "r" * 4097)
    assert await tokens.cancel("k" * 512, "r" * 4096)


def test_without_coredis_the_error_names_the_extra():
    done = run_script("""
        import sys
        sys.modules["coredis"] = None
        import trio_abandon
        import trio_abandon.redis
    """)
    assert done.stderr.endswith("pip install 'trio_abandon[redis]'\n")
