"""Scenarios for trio-websocket."""

from contextlib import asynccontextmanager, suppress

import trio
from trio_websocket import (
    ConnectionClosed,
    connect_websocket,
    open_websocket,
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
