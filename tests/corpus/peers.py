"""Servers on loopback, which run beside a scenario's block and are not cancelled."""

import ssl
from contextlib import asynccontextmanager, suppress
from functools import cache

import trio

HOST = "127.0.0.1"


@asynccontextmanager
async def serving(handler):
    """Yield the port of a TCP server that runs `handler` for each connection."""

    async def handle(stream):
        with suppress(trio.BrokenResourceError):  # a cancelled client hangs up
            await handler(stream)

    async def accept(listener):
        while True:
            stream = await listener.accept()
            streams.append(stream)
            nursery.start_soon(handle, stream)

    streams = []
    with trio.socket.socket() as socket:
        await socket.bind((HOST, 0))
        socket.listen()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(accept, trio.SocketListener(socket))
                yield socket.getsockname()[1]
                nursery.cancel_scope.cancel()
        finally:
            for stream in streams:
                stream.socket.close()


async def answer_http(stream):
    """Answer each HTTP/1.1 request, which must have no body, with "ok"."""
    head = b""
    async for data in stream:
        head += data
        if head.endswith(b"\r\n\r\n"):
            head = b""
            await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")
            await stream.send_all(b"ok")


async def answer_http2(stream):
    """Answer each HTTP/2 request with "ok"."""
    import h2.config  # only the scenarios that need it pay for the import
    import h2.connection
    import h2.events

    config = h2.config.H2Configuration(client_side=False)
    connection = h2.connection.H2Connection(config)
    connection.initiate_connection()
    async for data in stream:
        for event in connection.receive_data(data):
            if isinstance(event, h2.events.RequestReceived):
                connection.send_headers(event.stream_id, [(":status", "200")])
                connection.send_data(event.stream_id, b"ok", end_stream=True)
        await stream.send_all(connection.data_to_send())


@cache
def tls_contexts():
    """A server's context for `HOST`, and a client's that trusts it."""
    import trustme  # only the scenarios that need it pay for the import

    authority = trustme.CA()
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert(HOST).configure_cert(server)
    authority.configure_trust(client)
    return server, client
