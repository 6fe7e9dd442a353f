"""`open_shared_tokens`: cancel tokens that any process can cancel, by key.

A cancel is both stored and published, in one step. The message makes it quick, and the
stored copy makes it sure: whoever may have missed the message reads the copy.
"""

from __future__ import annotations

import json
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, final

import coredis
import trio

from .._cancel._token import CancelToken
from .._util._background_task import BackgroundTask
from .._util._checks import check_finite
from ._server import (
    NAMESPACE,
    Client,
    Script,
    Subscription,
    check_client,
    check_text,
    escape,
)

_LONGEST_REASON = 4096  # characters
_KEYS_AT_ONCE = 500  # in one read, so that catching up does not hold up the server

# ARGV: the record, its life in ms, the channel, the escaped key.
_CANCEL = Script("""
local record = redis.call('GET', KEYS[1]) or ARGV[1]
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[2]) then
    redis.call('SET', KEYS[1], record, 'PX', ARGV[2])
end
redis.call('PUBLISH', ARGV[3], ARGV[4] .. ' ' .. record)
return {record}
""")

# A client may answer a plain MGET from its cache or from a replica, which lag. A script
# always runs on the primary.
_READ = Script("return redis.call('MGET', unpack(KEYS))")


@asynccontextmanager
async def open_shared_tokens(
    client: coredis.Redis[Any] | coredis.RedisCluster[Any],
    prefix: str,
    *,
    remember: float = 3600,
) -> AsyncIterator[SharedTokens]:
    """Share cancels with every process that uses the same ``prefix`` and server.

    Open it once for the process, as it holds a connection for its subscription::

        async with client, open_shared_tokens(client, "chat") as tokens:
            ...

        async with tokens.open(reply_id) as token:  # in one process
            with token.move_on_cancel():
                await stream_the_reply()

        await tokens.cancel(reply_id, "the user pressed Stop")  # in any other

    Entering raises coredis's error if the server is down. If it goes down later, open
    tokens stay live, and catch up when it is back. The subscription lasts until the
    block has exited, also while that is being cancelled. Errors leave it ungrouped.

    Args:
        client: A coredis client that has been entered.
        prefix: Keeps these keys apart from other prefixes'. At most 512 characters.
        remember: The seconds for which a cancel is stored. Until then, a block that
            opens later sees it, and so does a process that was cut off.
    """
    tokens = SharedTokens(client, prefix, remember)
    # On a cluster, the node that stores a cancel passes its message on to ours. If the
    # link between them is down, the message is dropped while our own connection stays
    # healthy, and nothing tells us. Only reading the copies again finds that cancel.
    subscription = Subscription(
        client,
        tokens._channel,
        tokens._on_message,
        tokens._catch_up,
        recheck=isinstance(client, coredis.RedisCluster),
    )
    task = BackgroundTask("open_shared_tokens", shield=True)
    await task.start(subscription.run)
    try:
        await subscription.wait_subscribed()
        yield tokens
    finally:
        tokens._closed = True
        await task.stop()


@final
class SharedTokens:
    """What `open_shared_tokens` gives. Use it in the Trio run that opened it."""

    def __init__(self, client: Client, prefix: str, remember: float) -> None:
        check_client(client)
        check_finite("remember", remember, positive=True)
        prefix = escape("prefix", prefix)
        self._client = client
        self._remember_ms = math.ceil(min(remember, 1e12) * 1000)
        # The braces put a prefix's keys on one node of a cluster, to be read together.
        self._key_start = f"{NAMESPACE}:{{cancel:{prefix}}}:"
        # A server's databases have their own keys, but share their channels.
        database = client.connection_pool.connection_kwargs.get("db") or 0
        self._channel = f"{NAMESPACE}:cancel:{database}:{prefix}"
        self._open: dict[str, set[CancelToken]] = {}  # by escaped key
        self._closed = False

    @asynccontextmanager
    async def open(self, key: str, *parents: CancelToken) -> AsyncIterator[CancelToken]:
        """Give a block a token that `cancel` of ``key`` cancels, from any process.

        If that has happened already, the token is cancelled on entry. ``parents``
        cancel it too. Neither they nor the token's own ``cancel`` reach other
        processes. After the block, the token stays as it is, and hears no more.

        Entering is one round trip, and raises coredis's error if the server is down.
        Leaving never waits.
        """
        key = self._escape(key)
        token = CancelToken(*parents)
        # We race with a cancel in another process, which stores and publishes in one
        # step. We listen first and read second, so we get the message or the copy.
        self._open.setdefault(key, set()).add(token)
        try:
            await self._read([key])
            yield token
        finally:
            self._open[key].remove(token)
            if not self._open[key]:
                del self._open[key]

    async def cancel(self, key: str, reason: str = "unspecified") -> bool:
        """Cancel the tokens of ``key`` in every process, and those that open later.

        The first reason stays, and the call that gave it returns true. When this
        returns, the cancel is stored and this process's tokens are cancelled. After an
        error of coredis's, it may or may not have been stored, and is safe to repeat.

        It works in a task that is cancelled too, as in a ``finally``. There it waits at
        most a second for the server, and then raises `trio.Cancelled`.

        Args:
            key: At most 512 characters.
            reason: At most 4,096 characters.
        """
        key = self._escape(key)
        check_text("reason", reason, _LONGEST_REASON)
        # The id tells our own record from another's, when coredis has had to retry.
        ours = {"reason": reason, "id": secrets.token_hex(8)}
        [record] = await _CANCEL.run(
            self._client,
            [self._key_start + key],
            json.dumps(ours),
            self._remember_ms,
            self._channel,
            key,
            linger=True,
        )
        self._cancel_here(key, record)
        return bool(json.loads(record).get("id") == ours["id"])

    def _escape(self, key: str) -> str:
        if self._closed:
            raise trio.ClosedResourceError("the open_shared_tokens() block has exited")
        return escape("key", key)

    def _on_message(self, message: bytes) -> None:
        key, _, record = message.decode().partition(" ")
        self._cancel_here(key, record)

    async def _catch_up(self) -> None:
        keys = list(self._open)
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            await self._read(keys[start : start + _KEYS_AT_ONCE])

    async def _read(self, keys: list[str]) -> None:
        records = await _READ.run(self._client, [self._key_start + key for key in keys])
        for key, record in zip(keys, records, strict=True):
            if record is not None:
                self._cancel_here(key, record)

    def _cancel_here(self, key: str, record: str | bytes) -> None:
        for token in list(self._open.get(key, ())):
            reason = json.loads(record)["reason"]
            token._cancel(reason, f"the shared cancel at {self._key_start}{key}")
