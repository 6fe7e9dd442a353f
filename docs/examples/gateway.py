"""A gateway that stops all the work of a request as soon as nobody wants the answer.

Each request fans out to a streaming model, hedged over two replicas, and to a database
with a blocking, pooled client. This program starts them all on loopback, and then plays
four clients. Run it with ``python docs/examples/gateway.py``.
"""

import signal
import time
from contextlib import aclosing, contextmanager
from functools import partial

import httpx
import trio
from hypercorn.config import Config
from hypercorn.trio import serve
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from trio_abandon import CancelToken, Hedger, asgi, cancel_on_signals, gather, to_thread

# The gateway


def make_gateway(models, database, shutdown):
    hedger = Hedger(delay=0.2)

    async def stream_from(replica, question):
        async with models.stream("GET", f"/model/{replica}/{question}") as response:
            async for text in response.raise_for_status().aiter_text():
                yield text

    async def ask_model(question):
        replicas = [partial(stream_from, name, question) for name in "AB"]
        async with hedger.stream(*replicas) as texts:
            return "".join([text async for text in texts])

    def query(question):  # blocks its thread in a socket read
        with watch("worker thread"):
            return database.get(f"/database/{question}").raise_for_status().text

    async def look_up(question):
        return await to_thread.run_sync(query, question, interrupt_sockets=True)

    async def ask(request):
        question = request.path_params["question"]
        with watch("gateway"):
            answer, rows = await gather(
                partial(ask_model, question), partial(look_up, question)
            )
        return PlainTextResponse(f"{answer}, with {rows}")

    app = Starlette(routes=[Route("/ask/{question}", ask)])
    return asgi.CancelMiddleware(
        app, token=shutdown, grace=0.5, timeout=30, timeout_header="X-Timeout-Ms"
    )


# Its backends. They take a minute over a hard question, and replica A stalls on others.


def make_backends():
    async def words(replica, question):
        with watch(f"replica {replica}"):
            await trio.sleep(60 if replica == "A" and question != "hard" else 0)
            yield "an answer "
            await trio.sleep(60 if question == "hard" else 0)
            yield f"from replica {replica}"

    async def model(request):
        async def respond(scope, receive, send):
            # Starlette does not close a generator whose client leaves during a send.
            async with aclosing(words(**request.path_params)) as texts:
                await StreamingResponse(texts)(scope, receive, send)

        return respond

    async def database(request):
        with watch("database"):
            await trio.sleep(60 if request.path_params["question"] == "hard" else 0)
        return PlainTextResponse("3 rows")

    routes = [
        Route("/model/{replica}/{question}", model),
        Route("/database/{question}", database),
    ]
    return asgi.CancelMiddleware(Starlette(routes=routes))


# What each part saw

running, events = [], []


@contextmanager
def watch(part):
    running.append(part)
    try:
        yield
    finally:
        if reason := asgi.current_token().reason:
            why = getattr(reason, "name", reason)  # SIGTERM is an enum member
            events.append((time.monotonic(), f"{part} stopped: {why}"))
        running.remove(part)


async def scene(title, client):
    print(f"\n{title}")
    start = time.monotonic()
    outcome = await client()
    events.append((time.monotonic(), f"the client {outcome}"))
    with trio.move_on_after(2):
        while running:
            await trio.sleep(0.01)
    for when, what in sorted(events):
        print(f"  {when - start:.2f} s  {what}")
    events.clear()


# The clients


async def play(gateway, shutdown):
    async def ask(question, **options):
        response = await gateway.get(f"/ask/{question}", **options)
        return f"got {response.status_code}: {response.text.strip()}"

    async def hang_up():
        with trio.move_on_after(1):
            return await ask("hard")
        return "hung up"

    async def deploy():
        await trio.sleep(1)
        signal.raise_signal(signal.SIGTERM)

    async def ask_during_deploy():
        with cancel_on_signals(shutdown, signal.SIGTERM):
            return (await gather(partial(ask, "hard"), deploy))[0]

    await scene("Replica A stalls, so B is asked after 0.2 s", partial(ask, "easy"))
    await scene("The client hangs up after 1 s", hang_up)
    within_1_s = partial(ask, "hard", headers={"X-Timeout-Ms": "1000"})
    await scene("The client sends a deadline of 1 s", within_1_s)
    await scene("SIGTERM arrives after 1 s, with 0.5 s of grace", ask_during_deploy)


async def start(nursery, app, stop):
    """Serve `app` until `stop` is cancelled, and return a client's options for it."""
    config = Config.from_mapping(bind="127.0.0.1:0", loglevel="WARNING")
    server = partial(serve, app, config, shutdown_trigger=stop.wait_cancelled)
    [url] = await nursery.start(server)
    return {"base_url": url, "timeout": None, "trust_env": False}


async def main():
    tasks_before = trio.lowlevel.current_statistics().tasks_living
    shutdown, finished = CancelToken(), CancelToken()
    async with trio.open_nursery() as nursery:
        backends = await start(nursery, make_backends(), finished)
        with httpx.Client(**backends) as database:
            async with httpx.AsyncClient(**backends) as models:
                app = make_gateway(models, database, shutdown)
                options = await start(nursery, app, shutdown)
                async with httpx.AsyncClient(**options) as gateway:
                    await play(gateway, shutdown)
            with trio.move_on_after(2):
                await to_thread.wait_abandoned_done()
            parts, calls = len(running), to_thread.statistics()
        finished.cancel()
    tasks = trio.lowlevel.current_statistics().tasks_living - tasks_before
    threads = calls.running + calls.abandoned
    print(f"\nLeft running: {parts} handlers, {threads} worker threads, {tasks} tasks")


if __name__ == "__main__":
    trio.run(main)
