"""What `HedgedTransport` costs a request that ends before its hedge is due."""

import contextlib
import importlib
import subprocess
import sys
from functools import partial

import trio

from trio_abandon import Hedger, Replicas

from ..http.http_server import serve
from ..http.tools import URL, hedged
from .harness import compare


async def compare_clients(httpx, work, make_inner, method, url, target, others=()):
    """A hedger that learns its delay, as the default does, but never has to hedge."""
    options = {"hedger": Hedger(min_delay=60, max_delay=120)}
    if others:
        options = {"replicas": Replicas([url, *others], **options)}
    transport = hedged(httpx, make_inner(), **options)
    async with (
        httpx.AsyncClient(transport=transport) as ours,
        httpx.AsyncClient(transport=make_inner()) as plain,
    ):
        rivals = {httpx.__name__: (partial(plain.request, method, url), target)}
        await compare(work, partial(ours.request, method, url), rivals, calls=30)


async def report_costs(httpx, url):
    async def answer(request):
        await trio.lowlevel.checkpoint()
        return httpx.Response(200)

    mock, real = partial(httpx.MockTransport, answer), httpx.AsyncHTTPTransport
    await compare_clients(httpx, "a GET with no I/O", mock, "GET", URL, 2.3)
    await compare_clients(httpx, "a POST with no I/O", mock, "POST", URL, None)
    others = ["http://second.invalid", "http://third.invalid"]
    await compare_clients(httpx, "a GET to 3 replicas", mock, "GET", URL, None, others)
    await compare_clients(httpx, "a GET on loopback", real, "GET", url, 1.15)


async def run_server():
    async with serve(lambda exchange: exchange.respond(200, "hello")) as server:
        print(server.url, flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


@contextlib.contextmanager
def server_process():
    """Gives the URL of a server that ends when its input is closed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __spec__.name], **pipes) as process:
        yield process.stdout.readline().strip()


def main():
    with server_process() as url:
        for name in ("httpx", "httpx2"):
            trio.run(report_costs, importlib.import_module(name), url)


if __name__ == "__main__":
    trio.run(run_server)
