"""One request with no server, to place an event exactly on a virtual clock."""

import math

import trio

from trio_abandon import cancel_reason
from trio_abandon.asgi import CancelMiddleware, current_token

DISCONNECT = {"type": "http.disconnect"}


def start(status=200, **fields):
    return {"type": "http.response.start", "status": status, **fields}


def body(data=b"", more=False):
    return {"type": "http.response.body", "body": data, "more_body": more}


def upload(data=b"", more=False):
    return {"type": "http.request", "body": data, "more_body": more}


class Exchange:
    def __init__(self, *messages, **scope):
        self.scope = {"type": "http", "method": "GET", "headers": [], **scope}
        self._put, self._get = trio.open_memory_channel(math.inf)
        self.sent, self.times = [], []
        self.reason = self.cancelled_at = None
        self.put(*messages)

    def put(self, *messages):
        for message in messages:
            self._put.send_nowait(message)

    def unread(self):
        return self._get.statistics().current_buffer_used

    async def receive(self):
        message = await self._get.receive()
        if isinstance(message, Exception):
            raise message
        return message

    async def send(self, message):
        await trio.lowlevel.checkpoint()
        self.sent.append(message)
        self.times.append(trio.current_time())

    def statuses(self):
        return [each["status"] for each in self.sent if "status" in each]

    async def run(self, app, **options):
        async def observed(scope, receive, send):
            self.token = current_token()
            try:
                await app(receive, send)
            except trio.Cancelled as exc:
                self.reason, self.cancelled_at = cancel_reason(exc), trio.current_time()
                raise

        await CancelMiddleware(observed, **options)(self.scope, self.receive, self.send)
        return self


async def stuck(receive, send):
    await trio.sleep_forever()


async def respond(receive, send):
    await send(start())
    await send(body(b"ok"))
