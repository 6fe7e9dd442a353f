"""Scenarios for the server of the Model Context Protocol's SDK.

The client speaks plain JSON-RPC, as one in another language would.
"""

from contextlib import asynccontextmanager, suppress

import anyio
import pydantic
import trio
from mcp import types
from mcp.server import Server
from mcp.shared.memory import create_client_server_memory_streams
from mcp.shared.message import SessionMessage

MESSAGE = pydantic.TypeAdapter(types.JSONRPCMessage)
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


async def list_tools(*request):
    await trio.sleep(1)
    return types.ListToolsResult(tools=[])


def make_server():
    if not hasattr(Server, "list_tools"):  # 2.0 has no decorators
        return Server("test", on_list_tools=list_tools)
    server = Server("test")
    server.list_tools()(list_tools)
    return server


class Client:
    def __init__(self, incoming, outgoing):
        self.incoming, self.outgoing = incoming, outgoing

    async def send(self, method, **fields):
        message = MESSAGE.validate_python(dict(jsonrpc="2.0", method=method, **fields))
        await self.outgoing.send(SessionMessage(message))

    async def wait_for_answer(self, id):
        while (await self.incoming.receive()).message.model_dump().get("id") != id:
            pass

    async def ping(self):
        hung_up = anyio.EndOfStream, anyio.BrokenResourceError
        with trio.move_on_after(60), suppress(*hung_up):
            await self.send("ping", id="ping")
            await self.wait_for_answer("ping")
            return True
        return False


@asynccontextmanager
async def connected_client():
    server = make_server()
    async with create_client_server_memory_streams() as (near, far):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.run, *far, server.create_initialization_options())
            client = Client(*near)
            await client.send("initialize", id=0, params=HELLO)
            await client.wait_for_answer(0)
            await client.send("notifications/initialized")
            yield client
            nursery.cancel_scope.cancel()


async def server_outlives_a_cancelled_request(trial):
    async with connected_client() as client:
        await client.send("tools/list", id=1)
        with trial.cancellable() as block:
            await client.wait_for_answer(1)
        if block.cancelled_caught:
            await client.send("notifications/cancelled", params={"requestId": 1})
        assert await client.ping(), "the server has stopped answering"
