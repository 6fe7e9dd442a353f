"""A model server on loopback that speaks OpenAI's and Anthropic's wire formats.

    async with serve_model(Reply(stall="token"), Reply("b")) as server:
        async with openai_client(server) as client: ...

Request n gets the n-th reply, and any further request gets the last.
"""

import contextlib
import json
from dataclasses import dataclass

import h11
import pytest
import trio

from ..helpers import PATIENCE
from ..http.http_server import serve

# These clients leave their own inner generators to the collector, hedged or not.
ignore_client_generators = pytest.mark.filterwarnings(
    r"ignore:Async generator '(anthropic|httpcore2?|httpx2?)\.:ResourceWarning"
)

REQUEST = {
    "model": "fake",
    "max_tokens": 100,
    "messages": [{"role": "user", "content": "Hello"}],
}


@dataclass
class Reply:
    """With `stall`, it goes silent before "headers", the first "token" or the "end"."""

    text: str = "one two three"
    status: int = 200
    stall: str | None = None
    retry_after: int | None = None

    @property
    def tokens(self):
        first, *rest = self.text.split(" ")
        return [first, *(f" {word}" for word in rest)]

    async def reach(self, point):
        if self.stall == point:
            await trio.sleep_forever()


def event(data, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data)}\n\n".encode()


def openai_events(reply):
    """The events before the tokens, the tokens, and the events after them."""

    def chunk(*choices, **more):
        head = {"id": "1", "object": "chat.completion.chunk", "created": 0}
        return event({**head, "model": "fake", "choices": choices, **more})

    def delta(finish_reason=None, **delta):
        return chunk({"index": 0, "delta": delta, "finish_reason": finish_reason})

    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return (
        [chunk(), delta(role="assistant", content="")],
        [delta(content=token) for token in reply.tokens],
        [delta("stop"), chunk(usage=usage), b"data: [DONE]\n\n"],
    )


def openai_body(reply):
    message = {"role": "assistant", "content": reply.text}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    head = {"id": "1", "object": "chat.completion", "created": 0, "model": "fake"}
    return {**head, "choices": choices}


def anthropic_events(reply):
    def named(name, **fields):
        return event({"type": name, **fields}, name)

    def delta(text):
        delta = {"type": "text_delta", "text": text}
        return named("content_block_delta", index=0, delta=delta)

    empty = {**anthropic_body(reply), "content": [], "stop_reason": None}
    block = {"type": "text", "text": ""}
    end = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}}
    return (
        [
            named("message_start", message=empty),
            named("content_block_start", index=0, content_block=block),
            named("ping"),
        ],
        [delta(token) for token in reply.tokens],
        [
            named("content_block_stop", index=0),
            named("message_delta", **end),
            named("message_stop"),
        ],
    )


def anthropic_body(reply):
    return {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "fake",
        "content": [{"type": "text", "text": reply.text}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


async def answer(exchange, reply):
    """Send `reply` in the format that the request's path and body ask for."""
    is_anthropic = exchange.path.endswith("/messages")
    await reply.reach("headers")
    if reply.status != 200:
        error = {"type": "error", "error": {"type": "api_error", "message": reply.text}}
        headers = [("retry-after", str(reply.retry_after))] if reply.retry_after else []
        await exchange._send(h11.Response(status_code=reply.status, headers=headers))
        await exchange.write(json.dumps(error).encode())
        await exchange.end()
    elif not json.loads(exchange.body).get("stream"):
        body = (anthropic_body if is_anthropic else openai_body)(reply)
        await exchange.respond(200, json.dumps(body))
    else:
        parts = (anthropic_events if is_anthropic else openai_events)(reply)
        await exchange.start()
        for point, events in zip(["start", "token", "end"], parts, strict=True):
            await reply.reach(point)
            for each in events:
                await exchange.write(each)
        await exchange.end()


class ModelServer:
    """`requests` counts arrivals; `left` has the numbers of those that hung up."""

    def __init__(self, replies):
        self._replies = replies
        self._changed = trio.Event()
        self.requests = 0
        self.left = []

    async def wait_for(self, condition):
        with trio.fail_after(PATIENCE):
            while not condition():
                await self._changed.wait()

    async def handle(self, exchange):
        number = self.requests
        self.requests += 1
        reply = self._replies[min(number, len(self._replies) - 1)]
        self._notify()
        try:
            await answer(exchange, reply)
        except (trio.Cancelled, trio.BrokenResourceError):
            if reply.stall is not None:
                self.left.append(number)
                self._notify()
            raise

    def _notify(self):
        self._changed.set()
        self._changed = trio.Event()


@contextlib.asynccontextmanager
async def serve_model(*replies):
    model = ModelServer(replies or [Reply()])
    async with serve(model.handle) as server:
        model.url = server.url
        yield model


def openai_client(server, **options):
    from openai import AsyncOpenAI

    options = {"max_retries": 0, **options}
    return AsyncOpenAI(api_key="dummy", base_url=f"{server.url}/v1", **options)


def anthropic_client(server, **options):
    from anthropic import AsyncAnthropic

    options = {"max_retries": 0, **options}
    return AsyncAnthropic(api_key="dummy", base_url=server.url, **options)
