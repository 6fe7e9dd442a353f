"""Scenarios for sse-starlette."""

import trio
from sse_starlette import sse


async def nothing_follows_the_end(trial):
    sse.AppStatus.should_exit_event = None  # old releases keep one for all event loops
    ended = False

    async def events():
        await trio.sleep(1)
        yield "done"

    async def send(message):
        nonlocal ended
        assert not ended, "a message was sent after the response had ended"
        if message["type"] == "http.response.body":
            ended = not message["more_body"]
        await trio.lowlevel.checkpoint()

    response = sse.EventSourceResponse(events())
    with trial.cancellable():
        await response({"type": "http", "method": "GET"}, trio.sleep_forever, send)
