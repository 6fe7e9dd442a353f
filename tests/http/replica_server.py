"""A Hypercorn server that answers with its port, and ends when its input is closed.

It is a program of its own, so that it starts without importing the tests.
"""

import socket
import sys

import hypercorn.trio
import trio


async def main(port):
    listener = socket.create_server(("127.0.0.1", port))
    name = b"%d" % listener.getsockname()[1]

    async def app(scope, receive, send):
        while scope["type"] == "lifespan":
            await send({"type": (await receive())["type"] + ".complete"})
        headers = [(b"content-length", b"%d" % len(name))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await trio.sleep(0.02)  # so that a kill cuts responses in half
        await send({"type": "http.response.body", "body": name})

    config = hypercorn.Config()
    config.bind, config.errorlog = [f"fd://{listener.detach()}"], None
    async with trio.open_nursery() as nursery:
        await nursery.start(hypercorn.trio.serve, app, config)
        print(name.decode(), flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]))
