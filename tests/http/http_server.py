"""A small HTTP/1.1 server on loopback, which notices when a client goes away."""

import contextlib
from functools import partial
from urllib.parse import urlsplit

import h11
import trio

from ..helpers import PATIENCE


class Exchange:
    """One request. A handler that returns without an answer drops the connection."""

    def __init__(self, stream, http, request, body):
        self._stream = stream
        self._http = http
        self.method = request.method.decode()
        self.path, self.query = urlsplit(request.target.decode())[2:4]
        self.headers = dict(request.headers)
        self.body = body

    async def start(self, status=200, headers=()):
        await self._send(h11.Response(status_code=status, headers=list(headers)))

    async def write(self, data):
        await self._send(h11.Data(data))

    async def end(self):
        await self._send(h11.EndOfMessage())

    async def respond(self, status=200, text=""):
        headers = [("content-length", str(len(text)))]
        head = h11.Response(status_code=status, headers=headers)
        await self._send(head, h11.Data(text.encode()), h11.EndOfMessage())

    async def _send(self, *events):
        await self._stream.send_all(b"".join(map(self._http.send, events)))


class Server:
    """Runs ``handler(exchange)`` for each request; a disconnect cancels it."""

    def __init__(self, handler):
        self._handler = handler
        self.connections = 0
        self._changed = trio.Event()

    async def wait_connections(self, most):
        with trio.fail_after(PATIENCE):
            while self.connections > most:
                await self._changed.wait()

    async def _serve(self, tls, tunnel, stream):
        self.connections += 1
        try:
            if tunnel is not None and await stream.receive_some():
                await stream.send_all(b"HTTP/1.1 %d \r\n\r\n" % tunnel)
            if tls is not None:
                stream = trio.SSLStream(
                    stream, tls, server_side=True, https_compatible=True
                )
            await self._converse(stream)
        except* (trio.BrokenResourceError, h11.RemoteProtocolError):
            pass
        finally:
            self.connections -= 1
            self._changed.set()
            self._changed = trio.Event()

    async def _converse(self, stream):
        http = h11.Connection(h11.SERVER)

        async def receive():
            while (event := http.next_event()) is h11.NEED_DATA:
                http.receive_data(await stream.receive_some())
            return event

        async def watch(cancel_scope):
            while data := await stream.receive_some():
                http.receive_data(data)
            cancel_scope.cancel()

        while isinstance(request := await receive(), h11.Request):
            body = b""
            while isinstance(event := await receive(), h11.Data):
                body += event.data
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch, nursery.cancel_scope)
                await self._handler(Exchange(stream, http, request, body))
                nursery.cancel_scope.cancel()
            if (http.our_state, http.their_state) != (h11.DONE, h11.DONE):
                return
            http.start_next_cycle()


@contextlib.asynccontextmanager
async def serve(handler, tls=None, tunnel=None, port=0):
    """With `tunnel`, it is its own proxy, and answers CONNECT with that status."""
    server = Server(handler)
    listeners = await trio.open_tcp_listeners(port, host="127.0.0.1")
    server.port = listeners[0].socket.getsockname()[1]
    server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.port}"
    server.proxy = tunnel and f"http://127.0.0.1:{server.port}"
    async with trio.open_nursery() as nursery:
        await nursery.start(
            trio.serve_listeners, partial(server._serve, tls, tunnel), listeners
        )
        yield server
        nursery.cancel_scope.cancel()
