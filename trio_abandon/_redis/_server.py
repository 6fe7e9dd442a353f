"""How we talk to Redis: the names of keys, scripts, and a subscription that lasts."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NoReturn, TypeAlias, TypeVar, cast
from urllib.parse import quote

import coredis
import outcome
import trio
from coredis.connection import TCPLocation
from coredis.exceptions import NoScriptError

from .._util._checks import check_type
from .._util._errors import log_error

T = TypeVar("T")

Client: TypeAlias = "coredis.Redis[Any] | coredis.RedisCluster[Any]"

# Every key and channel starts with this. The number is the version of the stored
# format, which docs/redis.md describes.
NAMESPACE = "trio_abandon:1"

# The most characters in a key, a prefix or a bucket's name.
LONGEST_NAME = 512

# Seconds between two pings on a subscription, and the most that an answer may take.
HEARTBEAT = 5.0

# The most seconds for which a cancelled task waits to tell the server what it must.
LINGER = 1


def check_client(client: object) -> None:
    if not isinstance(client, (coredis.Redis, coredis.RedisCluster)):
        kind = type(client)
        raise TypeError(
            "client must be a coredis.Redis or a coredis.RedisCluster,"
            f" not a {kind.__module__}.{kind.__qualname__}"
        )


def check_text(name: str, text: str, longest: int) -> None:
    check_type(name, text, str)
    if len(text) > longest:
        raise ValueError(
            f"{name} must be at most {longest} characters long, not {len(text)}"
        )


def escape(name: str, text: str) -> str:
    """Make a user's text one part of a key, by percent-encoding.

    The result has no colon, brace, space or wildcard. So it cannot pass for two parts,
    or move a key to another node of a cluster.
    """
    check_text(name, text, LONGEST_NAME)
    return quote(text, safe="", errors="surrogatepass")


async def run_in_client(
    client: Client, async_fn: Callable[[], Awaitable[T]], *, linger: bool = False
) -> T:
    """Run ``async_fn`` in a task of the client's, which our cancellation leaves alone.

    A command that is cancelled while it connects costs coredis 6.9 a slot of its pool
    for good. Cancellation is what our callers do all day, and once the pool is empty,
    every command of the program hangs.

    With ``linger``, it starts even if we are cancelled already, as in a ``finally``.
    And a cancellation waits a while for it, since we may close the client next.
    """
    if not linger:
        await trio.lowlevel.checkpoint_if_cancelled()
    done = trio.Event()
    results: list[outcome.Outcome[T]] = []

    async def run() -> None:
        try:
            results.append(outcome.Value(await async_fn()))
        except Exception as error:
            results.append(outcome.Error(error))
        finally:
            done.set()

    client.connection_pool.task_group.start_soon(run)
    try:
        await done.wait()
    except trio.Cancelled:
        if linger:
            with trio.move_on_after(LINGER, shield=True):
                await done.wait()
        raise
    if not results:
        raise coredis.exceptions.ConnectionError("the client was closed")
    return results.pop().unwrap()


class Script:
    """A Lua script. It may run twice for one call: coredis retries after a lost reply.

    coredis's own class loads a script onto every node of a cluster, so that one node
    that is down would fail the calls to all the others.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()

    async def run(
        self,
        client: Client,
        keys: Sequence[str],
        *args: str | bytes | int,
        linger: bool = False,
    ) -> list[Any]:
        """Return the script's list. The client picks `str` or `bytes` for its strings.

        If the caller is cancelled after the start, the script is still run.
        """

        async def call() -> Any:
            try:
                return await client.evalsha(self._digest, list(keys), args)
            except NoScriptError:
                return await client.eval(self._source, list(keys), args)

        return cast("list[Any]", await run_in_client(client, call, linger=linger))


class Subscription:
    """Listens to one channel, and subscribes again whenever it is cut off.

    Redis keeps no message for a subscriber that is away. So each time that it has
    subscribed, it calls ``catch_up``, which must find out what was missed. With
    ``recheck``, it does so at every heartbeat too.

    It has a connection of its own, outside the client's pool. coredis's ``pubsub()``
    holds one of the pool's, so that a small pool starves. In coredis 6.9 it also loses
    that slot of the pool at each cut, and waits for ever for a server that is silent.
    """

    def __init__(
        self,
        client: Client,
        channel: str,
        on_message: Callable[[bytes], None],
        catch_up: Callable[[], Awaitable[None]],
        *,
        recheck: bool = False,
    ) -> None:
        self._client = client
        self._channel = channel
        self._on_message = on_message
        self._catch_up = catch_up
        self._recheck = recheck
        self._first_try_ended = trio.Event()
        self._error: Exception | None = None  # why it is cut off, if it is

    async def wait_subscribed(self) -> None:
        """Wait for the first try of `run`, and raise its error if it failed."""
        await self._first_try_ended.wait()
        if self._error is not None:
            raise self._error

    async def run(self) -> NoReturn:
        delay = 0.0
        while True:
            try:
                await self._run_one_connection()
            except Exception as raised:
                # coredis turns a cancellation during its handshake into an error.
                await trio.lowlevel.checkpoint_if_cancelled()
                error = raised
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                if self._error is None and self._first_try_ended.is_set():
                    message = "lost the subscription to %r; trying again"
                    log_error(logging.WARNING, error, message, self._channel)
                    delay = 0
                self._error = error
                self._first_try_ended.set()
            delay = min(2 * delay + 0.01, 1)
            await trio.sleep(delay)

    async def _new_connection(self) -> coredis.BaseConnection:
        # Only the pool knows where to go: to a node of a cluster, say, or to the server
        # that a sentinel has chosen.
        pool = self._client.connection_pool
        async with pool.acquire() as borrowed:
            location = borrowed.location
        options: Any = {
            **pool.connection_kwargs,
            "decode_responses": False,
            "max_idle_time": None,
        }
        if isinstance(location, TCPLocation):
            return coredis.TCPConnection(location, **options)
        return type(borrowed)(location, **options)  # a Unix socket

    async def _run_one_connection(self) -> None:
        connection = await run_in_client(self._client, self._new_connection)
        async with trio.open_nursery() as nursery:
            with trio.fail_after(HEARTBEAT):
                await nursery.start(connection.run)
            # SUBSCRIBE is answered by a push, but refused by an ordinary reply. That is
            # then taken for the ping's, and raised.
            connection.send_command(b"SUBSCRIBE", self._channel)
            await _ping(connection)
            nursery.start_soon(self._read, connection)
            nursery.start_soon(_keep_pinging, connection)
            await self._catch_up()
            self._error = None
            self._first_try_ended.set()
            while self._recheck:
                await trio.sleep(HEARTBEAT)
                await self._catch_up()

    async def _read(self, connection: coredis.BaseConnection) -> None:
        async with aclosing(connection.push_messages) as pushes:
            async for push in pushes:
                if push[0] == b"message":
                    self._on_message(cast(bytes, push[2]))


async def _ping(connection: coredis.BaseConnection) -> None:
    await connection.create_request(b"PING", timeout=HEARTBEAT)


async def _keep_pinging(connection: coredis.BaseConnection) -> NoReturn:
    """Raise once the server is silent, as when a firewall has forgotten about us."""
    while True:
        await trio.sleep(HEARTBEAT)
        await _ping(connection)
