"""`HedgedTransport(replicas=...)` in front of real servers."""

import collections
import contextlib
import socket
import ssl
import subprocess
import sys
from functools import partial

import pytest
import trio

from trio_abandon import Hedger, Replicas

from ..helpers import PATIENCE, ROOT
from .http_server import serve
from .tools import hedged


async def start_replica(nursery, port=0):
    run = partial(
        trio.run_process,
        [sys.executable, "-m", "tests.http.replica_server", str(port)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        check=False,
    )
    return await nursery.start(run)


async def port_of(process):
    return int(await process.stdout.receive_some())


@pytest.mark.slow
async def test_no_get_fails_while_a_server_is_killed_and_restarted(httpx, client_tls):
    answers, changed = collections.Counter(), trio.lowlevel.ParkingLot()

    async def user(client):
        while True:
            response = await client.get("/")
            answers[int(response.raise_for_status().text)] += 1
            changed.unpark_all()

    async def wait_for_answers(ports):
        answers.clear()
        while min(answers[port] for port in ports) < 20:
            await changed.park()

    with trio.fail_after(3 * PATIENCE):
        async with trio.open_nursery() as servers:
            processes = [await start_replica(servers) for _ in range(3)]
            ports = [await port_of(process) for process in processes]
            replicas = Replicas([f"http://127.0.0.1:{port}" for port in ports])
            inner = httpx.AsyncHTTPTransport(verify=client_tls)
            async with (
                httpx.AsyncClient(
                    transport=hedged(httpx, inner, replicas=replicas),
                    base_url=replicas.targets[0],
                    timeout=PATIENCE,
                ) as client,
                trio.open_nursery() as users,
            ):
                for _ in range(12):
                    users.start_soon(user, client)
                await wait_for_answers(ports)
                processes[0].kill()
                await processes[0].wait()
                await wait_for_answers(ports[1:])
                assert not replicas.statistics()[0].healthy
                await port_of(await start_replica(servers, ports[0]))
                await wait_for_answers(ports)
                users.cancel_scope.cancel()
            servers.cancel_scope.cancel()


async def test_each_replica_is_checked_against_its_own_tls_name(
    httpx, authority, server_tls, client_tls
):
    by_name = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(by_name)

    async def tell_host(exchange):
        await exchange.respond(200, exchange.headers[b"host"].decode())

    async with serve(tell_host, server_tls) as one, serve(tell_host, by_name) as two:
        hosts = [f"127.0.0.1:{one.port}", f"localhost:{two.port}"]
        replicas = Replicas([f"https://{host}" for host in hosts], max_attempts=1)
        # The local address keeps "localhost" to IPv4, where the server is.
        inner = httpx.AsyncHTTPTransport(verify=client_tls, local_address="127.0.0.1")
        transport = hedged(httpx, inner, replicas=replicas)
        async with httpx.AsyncClient(transport=transport, timeout=PATIENCE) as client:
            assert [(await client.get(one.url)).text for _ in hosts] == hosts


@pytest.mark.parametrize("trouble", ["cut", "stalled"])
async def test_a_short_body_that_does_not_come_is_fetched_from_another_replica(
    httpx, client_tls, trouble
):
    async def half(exchange):
        await exchange.start(headers=[("content-length", "5")])
        await exchange.write(b"wh")
        if trouble == "stalled":
            await trio.sleep_forever()

    async def whole(exchange):
        await exchange.respond(200, "whole")

    async with serve(half) as one, serve(whole) as two:
        hedger = Hedger(delay=0.05 if trouble == "stalled" else PATIENCE)
        replicas = Replicas([one.url, two.url], hedger=hedger, in_order=True)
        inner = httpx.AsyncHTTPTransport(verify=client_tls)
        transport = hedged(httpx, inner, replicas=replicas)
        async with httpx.AsyncClient(transport=transport, timeout=PATIENCE) as client:
            assert (await client.get(one.url)).text == "whole"
            await one.wait_connections(0)
            assert [each.is_idle() for each in inner._pool.connections] == [True]
    assert [row.failures for row in replicas.statistics()] == [1, 0]


@contextlib.contextmanager
def closed_port():
    """The URL of a port that is ours, and where nothing listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{sock.getsockname()[1]}"


@pytest.mark.parametrize("path", ["/", "/dropped"])
async def test_an_upload_passes_a_dead_replica_and_arrives_once_and_whole(
    httpx, client_tls, path
):
    bodies = []

    async def handler(exchange):
        bodies.append(exchange.body)
        if exchange.path != "/dropped":
            await exchange.respond(201)

    async def chunks():
        yield b"one, "
        yield b"two"

    async with serve(handler) as one, serve(handler) as two:
        with closed_port() as dead:
            origins = [dead, one.url, two.url]
            replicas = Replicas(origins, in_order=True, max_attempts=3)
            inner = httpx.AsyncHTTPTransport(verify=client_tls)
            transport = hedged(httpx, inner, replicas=replicas)
            async with httpx.AsyncClient(transport=transport) as client:
                post = client.post(dead + path, content=chunks(), timeout=PATIENCE)
                if path == "/":
                    assert (await post).status_code == 201
                else:
                    with pytest.raises(httpx.RemoteProtocolError):
                        await post
    assert bodies == [b"one, two"]
