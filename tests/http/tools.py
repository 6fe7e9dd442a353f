"""A scripted transport for either library, and other tools of the transport's tests."""

import importlib

import trio

from trio_abandon import Hedger

URL = "http://service.invalid/"


def hedged(httpx, *args, **options):
    module = importlib.import_module(f"trio_abandon.{httpx.__name__}")
    return module.HedgedTransport(*args, **options)


async def ticks(count):
    for _ in range(count):
        await trio.lowlevel.checkpoint()


def in_a_wrapper(httpx, inner):
    """A user's own transport, which hides the pool."""

    class Wrapper(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            return await inner.handle_async_request(request)

        aclose = staticmethod(inner.aclose)

    return Wrapper()


def script(httpx, *steps):
    """A transport that takes one step for each request.

    A step is (seconds or an async function, result) and then any headers. A result is
    a status, an error, or the name of one of the library's errors.
    """

    class Body(httpx.AsyncByteStream):
        def __init__(self, text):
            self.text = text
            self.closed = 0

        async def __aiter__(self):
            assert not self.closed
            yield self.text.encode()

        async def aclose(self):
            await trio.lowlevel.checkpoint()
            self.closed += 1

    class Scripted(httpx.AsyncBaseTransport):
        def __init__(self):
            self.steps = [
                (wait, getattr(httpx, end)("no") if type(end) is str else end, *headers)
                for wait, end, *headers in steps
            ]
            self.requests, self.starts, self.bodies, self.life = [], [], [], []

        async def handle_async_request(self, request):
            number = len(self.requests)
            wait, result, *headers = self.steps[number]
            self.requests.append(request)
            self.starts.append(trio.current_time())
            await (wait(request) if callable(wait) else trio.sleep(wait))
            if isinstance(result, BaseException):
                raise result
            self.bodies.append(Body(f"attempt {number}"))
            return httpx.Response(result, headers=headers, stream=self.bodies[-1])

        async def __aenter__(self):
            self.life.append("entered")
            return self

        async def aclose(self):
            self.life.append("closed")

        def client(self, hedger=None, **options):
            transport = hedged(httpx, self, hedger=hedger or Hedger(delay=2), **options)
            return httpx.AsyncClient(transport=transport)

        def closed_each_once(self):
            return all(body.closed == 1 for body in self.bodies)

    return Scripted()
