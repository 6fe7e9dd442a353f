"""A booking assistant that fans out to slow backends, and stops cleanly.

It starts its own HTTP backends on loopback and its own SQLite database.
"""

import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import trio

from trio_abandon import (
    CancelToken,
    Joiner,
    ScopedValue,
    ScopeFailed,
    SubtaskState,
    TokenCancelled,
    cancel_reason,
    gather,
    open_scope,
    race,
    stall_watchdog,
    to_thread,
)

TENANT = ScopedValue[str]("tenant")

BOOKINGS = "SELECT count(*) FROM bookings WHERE tenant = ?"
RUNAWAY = """
    WITH RECURSIVE forever(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM forever)
    SELECT count(*) FROM forever WHERE n != ?
"""


async def backend(stream: trio.SocketStream) -> None:
    """Answer ``GET /<ok|error|stall>/<source>`` as the path says."""
    request = b""
    try:
        while b"\r\n\r\n" not in request:
            if not (chunk := await stream.receive_some()):
                return
            request += chunk
        lines = request.decode().splitlines()
        _, behaviour, source = lines[0].split()[1].split("/")
        if behaviour == "stall":
            await stream.receive_some()  # until the client hangs up
            return
        await trio.sleep(0.05)
        status = "200 OK" if behaviour == "ok" else "503 Service Unavailable"
        tenant = lines[1].removeprefix("Tenant: ")
        await stream.send_all(f"HTTP/1.0 {status}\r\n\r\n{source}:{tenant}".encode())
    except trio.BrokenResourceError:
        pass


@dataclass
class Request:
    """One question to the assistant, and how its sources will misbehave."""

    title: str
    tenant: str
    faults: dict[str, str]
    sql: str = BOOKINGS
    deadline: float = 10
    stall_after: float = 10
    token: CancelToken = field(default_factory=CancelToken)
    on_start: Callable[[CancelToken], object] | None = None


class Assistant:
    def __init__(self, port: int, db: sqlite3.Connection, request: Request) -> None:
        self.port = port
        self.db = db
        self.request = request
        self.cancelled: dict[str, object] = {}

    async def serve(self) -> None:
        request, started = self.request, time.perf_counter()
        print(f"{request.title} (tenant {request.tenant})")
        if request.on_start is not None:
            request.on_start(request.token)
        try:
            with TENANT.bind(request.tenant):
                print(f"  answer: {await self.answer()}")
        except ScopeFailed as failed:
            while isinstance(failed, ExceptionGroup):
                failed = failed.exceptions[0]
            print(f"  failed: {failed}")
        except trio.TooSlowError:
            print("  failed: too slow")
        except TokenCancelled as stopped:
            print(f"  stopped: {stopped.reason}, by {stopped.token.origin}")
        for source, reason in sorted(self.cancelled.items()):
            print(f"  cancelled {source}: {reason}")
        print(f"  took {time.perf_counter() - started:.2f} s")

    async def answer(self) -> str:
        request = self.request
        async with stall_watchdog(request.token, request.stall_after) as self.watchdog:
            required, optional = await gather(
                self.required,
                self.optional,
                timeout=request.deadline,
                token=request.token,
            )
        return ", ".join([*required, *optional])

    async def required(self) -> list[str]:
        """The first failure cancels the rest."""
        async with open_scope(Joiner.all_successful()) as scope:
            scope.fork(self.fetch, "flights", name="flights")
            scope.fork(self.fastest_replica, name="hotels")
            scope.fork(self.query, name="bookings")
        return scope.result()

    async def optional(self) -> list[str]:
        """Whatever has come when the time is up."""
        async with open_scope(Joiner.await_all(), timeout=1) as scope:
            scope.fork(self.fetch, "weather")
            scope.fork(self.fetch, "reviews")
        return [s.result() for s in scope.result() if s.state is SubtaskState.SUCCEEDED]

    async def fastest_replica(self) -> str:
        return await race(
            partial(self.fetch, "hotels-east"), partial(self.fetch, "hotels-west")
        )

    async def fetch(self, source: str) -> str:
        behaviour = self.request.faults.get(source, "ok")
        head = f"GET /{behaviour}/{source} HTTP/1.0\r\nTenant: {TENANT.get()}\r\n\r\n"
        try:
            async with await trio.open_tcp_stream("127.0.0.1", self.port) as stream:
                await stream.send_all(head.encode())
                reply = b"".join([chunk async for chunk in stream]).decode()
        except BaseException as exc:
            if (reason := cancel_reason(exc)) is not None:
                self.cancelled[source] = reason
            raise
        self.watchdog.feed()
        status, _, body = reply.partition("\r\n\r\n")
        if " 200 " not in status:
            raise ConnectionError(f"{source} answered {status}")
        return body

    async def query(self) -> str:
        def count() -> int:
            try:
                return self.db.execute(self.request.sql, [TENANT.get()]).fetchone()[0]
            except sqlite3.OperationalError as exc:
                self.cancelled["sql"] = f"{to_thread.current_token().reason} ({exc})"
                raise

        # Repeat the interrupt, which is lost if the query has not begun. Then wait for
        # it, so that it cannot hit the next request's query.
        rows = await to_thread.run_sync(
            count, on_abandon=self.db.interrupt, repeat_every=0.05, wait_on_abandon=5
        )
        return f"bookings:{rows}"


def press_stop_soon(token: CancelToken) -> None:
    def stop_key() -> None:
        time.sleep(0.2)
        token.cancel("user-esc")

    threading.Thread(target=stop_key, name="keyboard").start()


REQUESTS = [
    Request("slow extras", "acme", {"hotels-east": "stall", "reviews": "stall"}),
    Request("required source down", "acme", {"flights": "error", "reviews": "stall"}),
    Request("runaway query", "acme", {}, sql=RUNAWAY, deadline=0.5),
    Request("stop key", "globex", {"flights": "stall"}, on_start=press_stop_soon),
    Request("silent backend", "globex", {"flights": "stall"}, stall_after=0.5),
    Request("all well again", "globex", {"hotels-west": "stall"}),
]


async def main() -> None:
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        db.execute("CREATE TABLE bookings (tenant)")
        db.execute("INSERT INTO bookings VALUES ('acme'), ('acme'), ('globex')")
        async with trio.open_nursery() as nursery:
            serve = partial(trio.serve_tcp, backend, 0, host="127.0.0.1")
            [listener] = await nursery.start(serve)
            port = listener.socket.getsockname()[1]
            for request in REQUESTS:
                await Assistant(port, db, request).serve()
            nursery.cancel_scope.cancel()
    print(f"threads left behind: {to_thread.statistics().abandoned}")


if __name__ == "__main__":
    trio.run(main)
