"""A client for each scenario of Easy Racer, over the public API."""

import hashlib
import subprocess
import sys
from functools import partial

import httpx
import pytest
import trio

from trio_abandon import as_completed, hedge, open_scope, race, to_thread

from ..helpers import IS_WINE, ROOT
from . import load

pytestmark = pytest.mark.slow  # its server keeps real time

FILES = 10_200


@pytest.fixture(scope="module")
def enough_files():
    """Raise the limit on open files, which the server then inherits."""
    if sys.platform == "win32":
        yield True
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    enough = hard == resource.RLIM_INFINITY or hard >= FILES
    if enough and 0 <= soft < FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, hard))
    yield enough
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture(scope="module")
def port(enough_files):
    command = [sys.executable, "-m", "tests.easy_racer.server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as server:
        yield int(server.stdout.readline())
    assert server.returncode == 0


@pytest.fixture
async def client(port):
    url = f"http://127.0.0.1:{port}"
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        yield client


@pytest.fixture
async def get(client):
    async def get(path):
        return (await client.get(path)).raise_for_status().text

    return get


async def test_1_race_two(get):
    request = partial(get, "/1")
    assert await race(request, request) == "right"


async def test_2_one_connection_is_dropped(get):
    request = partial(get, "/2")
    assert await race(request, request) == "right"


@pytest.mark.skipif(IS_WINE, reason="under Wine, `accept` fails in such a crowd")
async def test_3_race_ten_thousand(port, enough_files):
    if not enough_files:
        pytest.skip(f"needs {FILES} open files")

    async def request():
        with trio.socket.socket() as sock:
            await sock.connect(("127.0.0.1", port))
            await sock.send(b"GET /3 HTTP/1.0\r\n\r\n")
            reply = b""
            while data := await sock.recv(256):
                reply += data
        return reply.partition(b"\r\n\r\n")[2]

    assert await race(*[request] * 10_000, tolerate=()) == b"right"


async def test_4_one_has_a_timeout(get):
    request = partial(get, "/4")
    assert await race(request, partial(race, request, timeout=1)) == "right"


async def test_5_an_error_status_loses(client):
    request = partial(client.get, "/5")
    response = await race(request, request, accept=lambda each: each.is_success)
    assert response.text == "right"


async def test_6_an_error_status_loses_among_three(get):
    assert await race(*[partial(get, "/6")] * 3) == "right"


async def test_7_hedge(get):
    request = partial(get, "/7")
    assert await hedge(request, request, delay=3) == "right"


async def test_8_each_racer_closes_its_resource(get):
    async def use():
        resource = await get("/8?open")
        try:
            return await get(f"/8?use={resource}")
        finally:
            with trio.move_on_after(30, shield=True):
                await get(f"/8?close={resource}")

    assert await race(use, use) == "right"


async def test_9_successes_in_finish_order(get):
    async with as_completed(get, ["/9"] * 10, limit=10) as done:
        letters = [each.result() async for each in done if not each.exception()]
    assert "".join(letters) == "right"


@pytest.mark.skipif(not load.AVAILABLE, reason="needs Linux's scheduler statistics")
async def test_10_a_busy_thread_is_cancelled(client):
    def burn():
        token, data = to_thread.current_token(), bytes(1 << 20)
        while not token.cancelled:
            hashlib.sha512(data)

    async def report():
        meter = load.LoadMeter()
        while True:
            await trio.sleep(1)
            response = await client.get(f"/10?load={meter.read()}")
            if response.status_code != 302:
                return response.text

    async with open_scope() as scope:
        scope.fork(race, partial(to_thread.run_sync, burn), partial(client.get, "/10"))
        answer = scope.fork(report)
    assert answer.result() == "right"


async def test_11_a_race_within_a_race(get):
    request = partial(get, "/11")
    assert await race(request, partial(race, request, request)) == "right"
