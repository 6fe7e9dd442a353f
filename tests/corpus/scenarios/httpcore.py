"""Scenarios for httpcore and for its fork httpcore2, whichever is being swept."""

import importlib
import os
from contextlib import suppress

import trio

from ..peers import HOST, answer_http, answer_http2, serving, tls_contexts

httpcore = importlib.import_module(os.environ["CORPUS_LIBRARY"])

URL = f"http://{HOST}"


def open_pool(**options):
    # A default context would load every certificate of the system, in each run.
    return httpcore.AsyncConnectionPool(ssl_context=tls_contexts()[1], **options)


async def assert_usable(pool, url):
    with trio.move_on_after(60) as waited:
        assert (await pool.request("GET", url)).content == b"ok"
    assert not waited.cancelled_caught, "the pool has lost its connection"


async def pool_closes_quietly(trial):
    async with serving(answer_http) as port, open_pool() as pool:
        with trial.cancellable():
            await pool.request("GET", f"http://{HOST}:{port}")


async def pool_survives_a_response(trial):
    async with serving(answer_http) as port, open_pool(max_connections=1) as pool:
        url = f"http://{HOST}:{port}"
        async with pool.stream("GET", url) as response:
            with trial.cancellable():  # only the read: closing was mended later
                await response.aread()
        await assert_usable(pool, url)


async def pool_survives_a_request(trial):
    async with serving(answer_http) as port, open_pool(max_connections=1) as pool:
        url = f"http://{HOST}:{port}"
        with trial.cancellable():
            await pool.request("GET", url)
        await assert_usable(pool, url)


async def pool_survives_a_queue(trial):
    async with serving(answer_http) as port, open_pool(max_connections=1) as pool:
        url = f"http://{HOST}:{port}"

        async def occupy(task_status):
            async with pool.stream("GET", url):
                task_status.started()
                await trio.sleep(1)

        async with trio.open_nursery() as nursery:
            await nursery.start(occupy)
            with trial.cancellable():
                await pool.request("GET", url)
        await assert_usable(pool, url)


async def http2_survives_a_request(trial):
    pool = open_pool(http1=False, http2=True)
    async with serving(answer_http2) as port, pool:
        url = f"http://{HOST}:{port}"
        with trial.cancellable():
            await pool.request("GET", url)
        await assert_usable(pool, url)


async def http2_goes_idle(trial):
    pool = open_pool(http1=False, http2=True)
    async with serving(answer_http2) as port, pool:
        url = f"http://{HOST}:{port}"
        await pool.request("GET", url)
        with trial.cancellable():
            await pool.request("GET", url)
        assert all(each.is_idle() for each in pool.connections), "it is still active"


async def handshake_closes_its_socket(trial):
    server_context, client_context = tls_contexts()

    async def shake_hands(stream):
        await trio.SSLStream(stream, server_context, server_side=True).do_handshake()

    async with serving(shake_hands) as port:
        stream = await httpcore.TrioBackend().connect_tcp(HOST, port)
        with trial.cancellable():
            secure = await stream.start_tls(client_context, HOST)
            await secure.aclose()


class Wire:
    """A network in memory, whose server answers each request with "ok"."""

    async def connect_tcp(self, *address, **options):
        return self

    async def write(self, data, timeout=None):
        pass

    async def read(self, size, timeout=None):
        await trio.sleep(1)
        return b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"

    async def aclose(self):
        pass

    def get_extra_info(self, name):
        return None


# The next two shield their work, since releases of their time had other bugs that any
# cancellation shows.


async def pool_survives_its_timeout(trial):
    async with open_pool(max_connections=1, network_backend=Wire()) as pool:
        with trial.cancellable(), trio.CancelScope(shield=True):
            with suppress(httpcore.PoolTimeout):
                await pool.request("GET", URL, extensions={"timeout": {"pool": 5}})
        await assert_usable(pool, URL)


async def request_meets_a_closing_response(trial):
    async def request_after(seconds):
        await trio.sleep(seconds)
        await pool.request("GET", URL)

    pool = open_pool(network_backend=Wire())
    with trial.cancellable(), trio.CancelScope(shield=True):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(request_after, 0)
            nursery.start_soon(request_after, 1.1)
