"""A chat service whose workers share a quota, and whose Stop may reach any of them.

pip install 'trio_abandon[gateway,redis]'
export REDIS_URL=redis://...
hypercorn --worker-class trio --workers 2 stop_endpoint:app

curl -N -X POST localhost:8000/replies/42    # streams a reply
curl -X POST localhost:8000/replies/42/stop  # stops it
"""

import contextlib
import json
import os

import coredis
import trio
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from trio_abandon.asgi import CancelMiddleware, current_token
from trio_abandon.redis import SharedRateLimiter, open_shared_tokens

MOST_TOKENS = 1000  # in one reply
WORKER = {"x-worker": str(os.getpid())}  # to show which process has answered


@contextlib.asynccontextmanager
async def lifespan(app):
    """Each worker opens one client and one subscription."""
    async with (
        coredis.Redis.from_url(os.environ["REDIS_URL"]) as client,
        open_shared_tokens(client, "replies") as tokens,
    ):
        also = {"tokens": (20_000, 100_000)}
        quota = SharedRateLimiter(client, "model", 50, burst=10, also=also)
        yield {"tokens": tokens, "quota": quota}


async def ask_the_model():
    """Stands in for a provider's stream."""
    for number in range(MOST_TOKENS):
        await trio.sleep(0.05)
        yield f"word{number}"


async def write_reply(quota, emit):
    await quota.acquire(tokens=MOST_TOKENS)
    used = 0
    try:
        async with contextlib.aclosing(ask_the_model()) as words:
            async for word in words:
                used += 1
                await emit({"text": word})
    finally:
        await quota.refund(tokens=MOST_TOKENS - used)  # also after a Stop


async def reply(request):
    # A real service checks here, and in `stop`, that the reply is this user's.
    reply_id = request.path_params["id"]

    async def respond(scope, receive, send):
        async def emit(event, more=True):
            body = f"data: {json.dumps(event)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        # A hang-up cancels the request's token, but not a POST's handler. With that
        # token as a parent, a hang-up stops the reply just as a Stop request does.
        async with request.state.tokens.open(reply_id, current_token()) as token:
            headers = {"content-type": "text/event-stream", **WORKER}
            pairs = [(name.encode(), text.encode()) for name, text in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": pairs})
            with token.move_on_cancel() as work:
                await write_reply(request.state.quota, emit)
            if work.cancelled_caught:
                print(f"reply {reply_id!r} stopped: {token.reason}", flush=True)
                await emit({"stopped": str(token.reason)}, more=False)
            else:
                await emit({"done": True}, more=False)

    return respond


async def stop(request):
    await request.state.tokens.cancel(
        request.path_params["id"], "the user pressed Stop"
    )
    return Response(status_code=204, headers=WORKER)


routes = [
    Route("/replies/{id}", reply, methods=["POST"]),
    Route("/replies/{id}/stop", stop, methods=["POST"]),
]
app = CancelMiddleware(Starlette(routes=routes, lifespan=lifespan))
