"""`SharedRateLimiter`: the process's half. `_limiter.lua` has the rules."""

from __future__ import annotations

import contextvars
import itertools
import json
import math
import secrets
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources
from types import TracebackType
from typing import Any, final
from weakref import WeakKeyDictionary

import coredis
import trio

from .._resilience._rate_limiter import Costs, Limits, RateLimited
from .._util._checks import check_finite, require_trio
from ._server import (
    LINGER,
    LONGEST_NAME,
    NAMESPACE,
    Client,
    Script,
    Subscription,
    check_client,
    check_text,
    escape,
    run_in_client,
)

_SCRIPT = Script(resources.files(__package__).joinpath("_limiter.lua").read_text())
_TAKEN, _REFUSED = 0, 1  # the script's answers; any other means "wait"

_INBOXES = f"{NAMESPACE}:wake:"

# Seconds for which the server remembers a call, so as to know a retry of it.
_RECEIPT_LIFE = 30

# Lua's parser takes any bytes in a string, but refuses the escape of a lone surrogate.
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def _to_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode(errors="surrogatepass")


class _Alarm:
    """When a waiter should ask the server again. A message can move it either way."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._scope = trio.CancelScope()

    def set(self, seconds: float) -> None:
        self._scope.deadline = trio.current_time() + seconds

    async def sleep(self, seconds: float) -> None:
        # The server's reply races with its messages, which come on another connection.
        # One that came while we were asking may be the newer, so take the earlier time.
        own_deadline = trio.current_time() + seconds
        self._scope.deadline = min(self._scope.deadline, own_deadline)
        with self._scope:
            await trio.sleep_forever()
        self._scope = trio.CancelScope()


class _Inbox:
    """A client's one subscription, by which the server wakes its waiters early.

    A waiter sleeps for as long as the server said. A refund or a cancellation in any
    process can make that too long, and without a message the quota would go unused.
    """

    def __init__(self) -> None:
        self.alarms: dict[str, _Alarm] = {}  # by the id of the call, oldest first
        self._name = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._listening = False

    @staticmethod
    def of(client: Client) -> _Inbox:
        # The pool's task group stands for one ``async with client`` block. Asking for
        # it outside of one raises coredis's own error, which says so.
        block = client.connection_pool.task_group
        if block not in _inboxes:
            _inboxes[block] = _Inbox()
        return _inboxes[block]

    def new_id(self) -> str:
        return f"{self._name}:{next(self._numbers)}"

    def listen(self, client: Client) -> None:
        """Subscribe, unless we have, until the client is closed."""
        if not self._listening:
            self._listening = True
            subscription = Subscription(
                client, _INBOXES + self._name, self._on_message, self._catch_up
            )
            # In an empty context, since it outlives the request that happened to wait.
            contextvars.Context().run(
                client.connection_pool.task_group.start_soon, subscription.run
            )

    def _on_message(self, message: bytes) -> None:
        call_id, seconds = message.decode().split()
        if call_id in self.alarms:
            self.alarms[call_id].set(float(seconds))

    async def _catch_up(self) -> None:
        """Have each limiter's oldest waiter ask again. Its grant will wake the next."""
        oldest = {alarm.key: alarm for alarm in reversed(self.alarms.values())}
        for alarm in oldest.values():
            alarm.set(0)


_inboxes: WeakKeyDictionary[object, _Inbox] = WeakKeyDictionary()


@final
class SharedRateLimiter:
    """A `~trio_abandon.RateLimiter` whose buckets and queue are in Redis.

    All limiters with the same ``key`` and server are one, in whatever process::

        async with coredis.Redis.from_url(url) as client:
            quota = SharedRateLimiter(
                client, "openai", 50, burst=10, also={"tokens": (20_000, 100_000)}
            )
            await quota.acquire(tokens=estimate)
            reply = await ask_the_model()
            await quota.refund(tokens=estimate - reply.usage.total_tokens)

    A call that is cancelled while it waits gives up its place in the queue. It may take
    up to a second to tell the server so; see `acquire`.

    Only the server's clock counts. ``async with`` is ``acquire()`` on entry, and gives
    nothing back. If the server is down, every method raises coredis's error.

    Args:
        client: A coredis client. It must have been entered by the time of the first
            call. Once a call has had to wait, it keeps one more connection open.
        key: The name of the limit, of at most 512 characters. Give every limiter with
            that name the same buckets.
        rate: Tokens a second for the first bucket, for all processes together.
        burst: The size of that bucket. Every bucket starts full.
        max_wait: A call that would wait longer than this many seconds is refused.
        also: More buckets, as ``{name: (rate, burst)}``.
    """

    # So that ``limiter.rate = 5``, which works on a `RateLimiter`, fails here instead
    # of doing nothing.
    __slots__ = (
        "__weakref__",
        "_client",
        "_key",
        "_keys",
        "_leaving",
        "_leaving_lock",
        "_limits",
        "_settings",
    )

    def __init__(
        self,
        client: coredis.Redis[Any] | coredis.RedisCluster[Any],
        key: str,
        rate: float,
        *,
        burst: float = 1,
        max_wait: float = math.inf,
        also: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        check_client(client)
        self._client = client
        self._key = key
        # The braces put the three keys on one node of a cluster.
        start = f"{NAMESPACE}:{{limit:{escape('key', key)}}}"
        self._keys = [f"{start}:state", f"{start}:queue", f"{start}:receipts"]
        self._limits = Limits(rate, burst, max_wait, also)
        for name in self._limits.buckets:
            check_text("each name in also", name, LONGEST_NAME)
        settings = {
            "buckets": self._limits.buckets,
            "inboxes": _INBOXES,
            "receipts": _RECEIPT_LIFE,
        }
        if self._limits.longest_wait != math.inf:
            settings["max_wait"] = max_wait
            settings["longest_wait"] = self._limits.longest_wait
        self._settings = _to_json(settings)
        self._leaving: dict[str, Costs] = {}  # cancelled calls, by id
        self._leaving_lock = trio.Lock()

    def __repr__(self) -> str:
        rate, _ = self._limits.buckets["cost"]
        return f"<SharedRateLimiter {self._key!r}, {rate:g} a second>"

    async def acquire(self, /, cost: float = 1, **costs: float) -> None:
        """Wait until every bucket can pay, and take from them all at one moment.

        ``cost`` comes from the first bucket, and ``costs`` from those that they name.
        A call that need not wait is one round trip.

        A cancelled call spends nothing, and those behind it move up. To tell the
        server so, it takes one more round trip, and waits at most a second for it. If
        the server had just let it through, its tokens come back only as far as the
        limit surely allows.

        Raises:
            ~trio_abandon.RateLimited: The wait would be longer than ``max_wait``.
            ValueError: A cost is above its bucket's ``burst``, so could never be met.
        """
        costs["cost"] = cost
        self._limits.check_costs(costs)
        require_trio("SharedRateLimiter.acquire()")
        await trio.lowlevel.checkpoint_if_cancelled()
        inbox = _Inbox.of(self._client)
        call_id = inbox.new_id()
        alarm = inbox.alarms[call_id] = _Alarm(self._keys[0])
        place: dict[str, Any] = {}
        try:
            while True:
                answer, *details = await self._call(
                    "acquire", id=call_id, costs=costs, **place
                )
                if answer == _TAKEN:
                    return
                if answer == _REFUSED:
                    break
                wait, arrived, hold = map(float, details)
                place = {"arrived": arrived, "hold": hold}
                inbox.listen(self._client)
                await alarm.sleep(wait)
        except (trio.Cancelled, KeyboardInterrupt, Exception):
            await self._leave(call_id, costs)
            raise
        finally:
            del inbox.alarms[call_id]
        raise RateLimited(float(details[0]))

    async def refund(self, /, cost: float = 0, **costs: float) -> None:
        """Give tokens back: ``cost`` to the first bucket, and ``costs`` by name.

        A bucket fills no further than its ``burst``. A negative amount is a debt, which
        later calls in every process wait out.

        It works in a task that is cancelled too, as in a ``finally``. There it waits at
        most a second for the server, and then raises `trio.Cancelled`.
        """
        costs["cost"] = cost
        self._limits.check_refunds(costs)
        require_trio("SharedRateLimiter.refund()")
        call_id = _Inbox.of(self._client).new_id()
        await self._call("refund", linger=True, id=call_id, costs=costs)

    async def pause(self, seconds: float) -> None:
        """Hand out nothing for ``seconds`` in any process, as ``Retry-After`` asks.

        It holds those who are waiting already too. A shorter pause never cuts a longer
        one short. Like `refund`, it works in a task that is cancelled too.
        """
        check_finite("seconds", seconds)
        require_trio("SharedRateLimiter.pause()")
        await self._call("pause", linger=True, seconds=seconds)

    async def _call(
        self, action: str, *, linger: bool = False, **arguments: object
    ) -> list[Any]:
        call = _to_json({"action": action, **arguments})
        return await _SCRIPT.run(
            self._client, self._keys, self._settings, call, linger=linger
        )

    async def _leave(self, call_id: str, costs: Costs) -> None:
        """Give up a call's place, or its tokens if it was let through unbeknown to us.

        Thousands may be cancelled at once, so whoever gets the lock speaks for all so
        far. That goes on in a task of the client's, even if our caller has run out of
        time to wait for it: a slow server or a busy loop must not cost it its tokens.
        """

        async def tell_the_server() -> None:
            self._leaving[call_id] = costs
            async with self._leaving_lock:
                if call_id in self._leaving:
                    calls, self._leaving = self._leaving, {}
                    await self._call("leave", calls=calls)

        # If this fails, the caller must still get its own error. The server drops the
        # ticket when its turn goes unused, as it does a killed process's.
        with suppress(Exception), trio.move_on_after(LINGER, shield=True):
            await run_in_client(self._client, tell_the_server)

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        pass
