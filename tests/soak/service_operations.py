"""What a service does: pooled clients, worker hooks, hedged streams and requests."""

import threading
import time
from functools import partial

import httpx
import trio

from trio_abandon import CancelToken, asgi, to_thread

from .operations import Client
from .processes import protected


class Connection:
    """Stands for a pooled one, whose cancel must never reach its next borrower."""

    def __init__(self, problems):
        self.problems = problems
        self.borrower = None

    def cancel(self, borrower, freed):
        freed.set()
        time.sleep(0.0005)  # the borrower is awake by now, and must wait for us
        if self.borrower is not borrower:
            self.problems.append("a worker's hook outlived its block")


@protected
class ServiceClient(Client):
    def __init__(self, rng, ledger, http):
        super().__init__(rng, ledger)
        self.http = http
        self.operations += [
            self.pooled,
            self.worker_hook,
            self.hedged_stream,
            self.paused,
            self.request,
        ]

    def get(self, path):
        try:
            return self.http.get(path).text
        except httpx.TransportError as error:
            if not to_thread.current_token().cancelled:
                self.ledger.problems.append(f"a bystander was hurt: {error!r}")
            return None

    async def pooled(self, token):
        text, delay = str(self.rng.random()), self.rng.choice([0, 0, 20])
        path = f"/{delay}/{text}"
        if await to_thread.run_sync(self.get, path, interrupt_sockets=True) != text:
            self.ledger.problems.append("a pooled request got the wrong answer")

    def query(self, seconds):
        connection, freed = Connection(self.ledger.problems), threading.Event()
        connection.borrower = me = object()
        with to_thread.on_abandon(partial(connection.cancel, me, freed)):
            freed.wait(seconds)
        connection.borrower = None
        return self.ledger.value()

    async def worker_hook(self, token):
        seconds, discard = self.rng.choice([0, 0.002]), self.ledger.discard
        self.ledger.settle(
            await to_thread.run_sync(self.query, seconds, discard=discard)
        )

    async def chunks(self, name):
        opened = self.ledger.value()
        try:
            for index in range(4):
                await trio.sleep(self.rng.choice([0, 0, 0, 0.001]))
                if self.rng.random() < 0.03:
                    self.ledger.fail()
                yield name, index
        finally:
            self.ledger.settle(opened)

    async def hedged_stream(self, token):
        async with self.hedger.stream(
            partial(self.chunks, "first"),
            partial(self.chunks, "second"),
            ready=lambda chunk: chunk[1] > 0,
            token=self.rng.choice([None, token]),
        ) as stream:
            got = [chunk async for chunk in stream]
        if got != [(got[0][0], index) for index in range(4)]:
            self.ledger.problems.append(f"a hedged stream gave {got}")

    async def paused(self, token):
        start = trio.current_time()
        self.rate.pause(0.001)
        await self.rate.acquire()
        if trio.current_time() - start < 0.00099:
            self.ledger.problems.append("a paused limiter handed out a token")
        before = self.hedger.statistics()
        self.hedger.pause(0.005)
        await self.hedged(token)
        after = self.hedger.statistics()
        extra = after.hedges + after.failovers - before.hedges - before.failovers
        if extra and trio.current_time() - start < 0.005:
            self.ledger.problems.append("a paused hedger started an extra attempt")

    async def app(self, scope, receive, send):
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        self.ledger.settle(await self.work())
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body})

    async def request(self, token):
        shutdown = CancelToken(token)
        if self.rng.random() < 0.2:
            trio.lowlevel.current_trio_token().run_sync_soon(shutdown.cancel)
        middleware = asgi.CancelMiddleware(
            self.app,
            token=shutdown,
            grace=self.rng.choice([0, 0.001]),
            timeout=self.rng.choice([None, 0.002]),
            timeout_header="X-Timeout-Ms",
            max_requests=1,
            max_wait=self.rng.choice([0, 0.001]),
        )
        async with trio.open_nursery() as nursery:
            if self.rng.random() < 0.3:  # one of the two has to wait, or is shed
                nursery.start_soon(self.serve, middleware)
            await self.serve(middleware)
        load = middleware.statistics()
        if load.running or load.waiting:
            self.ledger.problems.append(f"an idle middleware has {load}")

    async def serve(self, middleware):
        exchange = Exchange(self)
        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": self.rng.choice(["GET", "POST"]),
            "headers": self.rng.choice([[], [(b"x-timeout-ms", b"2")]]),
        }
        try:
            await middleware(scope, exchange.receive, exchange.send)
        except Exception as error:
            self.ledger.see(error)
            return
        await trio.lowlevel.checkpoint()  # a server that is cancelled owes no answer
        exchange.check()


@protected
class Exchange:
    """The server's end of one request through the middleware."""

    def __init__(self, client):
        self.client = client
        self.parts = [b"a", b"b", b"c"]
        self.hangs_up = client.rng.random() < 0.2
        self.sent = []
        self.answered = trio.Event()

    async def receive(self):
        await trio.lowlevel.checkpoint()
        if self.parts:
            body = self.parts.pop(0)
            return {"type": "http.request", "body": body, "more_body": bool(self.parts)}
        if not self.hangs_up:
            await self.answered.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        self.sent.append(message.get("status") or message["body"])
        if "status" not in message and not message.get("more_body"):
            self.answered.set()
        await trio.lowlevel.checkpoint()

    def check(self):
        whole = self.sent == [200, b"abc"]
        refused = self.sent[:1] in ([503], [504]) and self.answered.is_set()
        # A client that has hung up is sent nothing more, even after a status.
        broken_off = self.sent == [200] or (self.hangs_up and len(self.sent) < 2)
        if not (whole or refused or broken_off):
            self.client.ledger.problems.append(f"a request was answered {self.sent}")
