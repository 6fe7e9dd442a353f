"""Scenarios for trio-websocket."""

from contextlib import asynccontextmanager, suppress

import trio
import trio.testing
from trio_websocket import (
    ConnectionClosed,
    connect_websocket,
    open_websocket,
    wrap_client_stream,
    wrap_server_stream,
)

from ..peers import HOST, serving


@asynccontextmanager
async def echo_server():
    async def echo(stream):
        async with trio.open_nursery() as nursery:
            request = await wrap_server_stream(nursery, stream)
            with suppress(ConnectionClosed):
                connection = await request.accept()
                while True:
                    await connection.send_message(await connection.get_message())

    async with serving(echo) as port:
        yield port


@asynccontextmanager
async def connected_pair():
    """Yield the client's and the server's end of a connection in memory."""

    async def accept():
        request = await wrap_server_stream(nursery, far)
        accepted.append(await request.accept())

    near, far = trio.testing.memory_stream_pair()
    accepted = []
    async with trio.open_nursery() as nursery:
        async with trio.open_nursery() as handshake:
            handshake.start_soon(accept)
            client = await wrap_client_stream(nursery, near, HOST, "/")
        yield client, accepted[0]
        nursery.cancel_scope.cancel()


async def close_after(seconds, connection):
    await trio.sleep(seconds)
    with trio.move_on_after(5):
        await connection.aclose()


async def closing_keeps_the_error(trial):
    caught = False
    async with echo_server() as port, trio.open_nursery() as nursery:
        connection = await connect_websocket(nursery, HOST, port, "/", use_ssl=False)
        with trial.cancellable():
            try:
                async with connection:
                    raise LookupError
            except LookupError:
                caught = True
        nursery.cancel_scope.cancel()
    assert caught, "the body's error was lost"


async def messages_are_not_lost(trial):
    received = []
    async with echo_server() as port:
        async with open_websocket(HOST, port, "/", use_ssl=False) as connection:
            await connection.send_message("first")
            with trial.cancellable():
                received.append(await connection.get_message())
            await connection.send_message("last")
            while "last" not in received:
                received.append(await connection.get_message())
    assert received == ["first", "last"]


async def client_closes(trial):
    async with echo_server() as port:
        with trial.cancellable():
            async with open_websocket(HOST, port, "/", use_ssl=False) as connection:
                await connection.send_message("hello")
                assert await connection.get_message() == "hello"


async def sending_meets_the_peers_close(trial):
    async with connected_pair() as (client, server), trio.open_nursery() as nursery:
        nursery.start_soon(close_after, 1, server)
        with trial.cancellable(), suppress(ConnectionClosed):
            await trio.sleep(0.9)
            for line in "first", "second", "third":
                await client.send_message(line)


async def sending_meets_our_own_close(trial):
    async with connected_pair() as (client, _), trio.open_nursery() as nursery:
        nursery.start_soon(close_after, 1, client)
        with trial.cancellable(), suppress(ConnectionClosed):
            await trio.sleep(0.9)
            await client.send_message("hello")


async def reader_learns_of_the_close(trial):
    async with connected_pair() as (client, server), trio.open_nursery() as nursery:
        nursery.start_soon(close_after, 1, server)
        with trio.move_on_after(60) as waited:
            with trial.cancellable(), suppress(ConnectionClosed):
                await client.get_message()
    assert not waited.cancelled_caught, "get_message() hangs on a closed connection"
