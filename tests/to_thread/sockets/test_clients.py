"""Real clients, each on a connection opened before the call, whose server goes silent.

Each client is a generator that yields a function to make one request with.
"""

import contextlib
import io
import socket
import ssl
import threading
import urllib.parse
from types import SimpleNamespace

import httpx
import pytest
import requests
import trio

from trio_abandon import to_thread
from trio_abandon.to_thread._sockets._linux import CAN_LOOK

from ...helpers import HAS_GIL, PATIENCE
from ..tools import counts, settle, until, wait_for
from .backends import Echo, Http2, Json, MySql, model_server, relay, running
from .tools import answer, blocked, cancel_in_vain, read_request, watched


def raw_socket(port, ca):
    idle = []

    def ask():
        sock = idle.pop() if idle else socket.create_connection(("127.0.0.1", port))
        try:
            sock.sendall(b"?\n")
            assert sock.recv(2)
        except BaseException:
            sock.close()
            raise
        idle.append(sock)

    yield ask
    idle.pop().close()


def with_requests(port, ca):
    with requests.Session() as session:
        yield lambda: session.get(f"http://127.0.0.1:{port}").json()


def with_httpx(port, ca):
    context = ssl.create_default_context(cafile=ca) if ca else False
    with httpx.Client(verify=context, timeout=None) as client:
        yield lambda: client.get(f"http{'s' if ca else ''}://127.0.0.1:{port}").json()


def with_openai(port, ca):
    import openai

    with openai.OpenAI(api_key="none", base_url=f"http://127.0.0.1:{port}") as client:
        assert client.max_retries > 0
        yield client.models.list


def with_boto3(port, ca):
    import boto3

    session = boto3.Session("none", "none", region_name="us-east-1")
    url = f"http://127.0.0.1:{port}"
    client = session.client("dynamodb", endpoint_url=url)
    with contextlib.closing(client):
        yield client.list_tables


def with_redis(port, ca):
    import redis

    with redis.Redis("127.0.0.1", port, socket_timeout=None) as client:
        yield client.ping


def with_psycopg(port, ca):
    from psycopg_pool import ConnectionPool

    def ask():
        with pool.connection() as conn:
            conn.execute("SELECT 1")

    url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
    with ConnectionPool(url, min_size=1, open=True) as pool:
        yield ask


def with_psycopg2(port, ca):
    if not HAS_GIL:
        pytest.skip("importing it would turn the GIL on for every later test")
    from psycopg2.pool import ThreadedConnectionPool

    def ask():
        conn = pool.getconn()
        try:
            conn.cursor().execute("SELECT 1")
        finally:
            pool.putconn(conn)

    pool = ThreadedConnectionPool(1, 1, host="127.0.0.1", port=port, user="postgres")
    yield ask
    pool.closeall()


def with_pymysql(port, ca):
    import pymysql

    def ask():
        if not conn.open:
            conn.connect()
        conn.cursor().execute("DO 1")

    with pymysql.connect(host="127.0.0.1", port=port, user="nobody") as conn:
        yield ask


slow, servers = pytest.mark.slow, pytest.mark.servers

CLIENTS = [
    pytest.param(raw_socket, Echo, id="socket"),
    pytest.param(with_requests, Json, id="requests"),
    pytest.param(with_httpx, Json, id="httpx"),
    pytest.param(with_httpx, "tls", id="httpx with TLS"),
    pytest.param(with_openai, Json, id="openai", marks=slow),
    pytest.param(with_boto3, Json, id="boto3", marks=slow),
    pytest.param(with_redis, "redis_server", id="redis", marks=[servers, slow]),
    pytest.param(with_psycopg, "postgres", id="psycopg", marks=[servers, slow]),
    pytest.param(with_psycopg2, "postgres", id="psycopg2", marks=[servers, slow]),
    pytest.param(with_pymysql, MySql, id="pymysql"),
]
#: They wait in C, on a descriptor that no Python socket has.
IN_C = [with_psycopg, with_psycopg2]


@pytest.mark.parametrize("proc", ["with /proc", "without"])
@pytest.mark.parametrize(("client", "backend"), CLIENTS)
def test_a_pooled_connection_is_freed(client, backend, proc, request):
    if proc == "without":
        request.getfixturevalue("no_proc")
    with contextlib.ExitStack() as stack:
        if backend == "tls":
            tls = request.getfixturevalue("tls")
            port = stack.enter_context(running(Json, tls[0])).port
        elif isinstance(backend, str):
            port = urllib.parse.urlsplit(request.getfixturevalue(backend)).port
        else:
            port = stack.enter_context(running(backend)).port
        server = stack.enter_context(relay(port))
        ca = tls[2] if backend == "tls" else None
        ask = stack.enter_context(contextlib.contextmanager(client)(server.port, ca))
        ask()
        server.silent.set()
        future = watched(ask)
        assert server.swallowed.wait(PATIENCE)
        if client in IN_C and (proc == "without" or not CAN_LOOK):
            cancel_in_vain(future)
            server.silenced.shutdown(socket.SHUT_RDWR)
        else:
            assert future.cancel()
        assert server.hung_up.wait(PATIENCE)
        settle()
        ask()


@slow
async def test_a_stalled_openai_stream():
    import openai

    with model_server() as server:
        url = f"http://127.0.0.1:{server.port}"
        with openai.OpenAI(api_key="none", base_url=url) as client:
            client.models.list()
            stream = client.chat.completions.create(model="m", messages=[], stream=True)
            async with to_thread.wrap_iterator(
                stream, interrupt_sockets=True
            ) as chunks:
                assert (await chunks.receive()).choices[0].delta.content == "Once"
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(chunks.receive)
                    await until(lambda: counts() == (1, 0, 0))
                    await trio.sleep(0.05)
                    nursery.cancel_scope.cancel()
                await until(server.hung_up.is_set)
                await until(lambda: counts() == (0, 0, 0))
            assert client.models.list().data == []


@slow
def test_an_s3_transfer_without_threads():
    import boto3
    from boto3.s3.transfer import TransferConfig

    session = boto3.Session("none", "none", region_name="us-east-1")
    with running(Json) as backend, relay(backend.port) as server:
        url = f"http://127.0.0.1:{server.port}"
        client = session.client("s3", endpoint_url=url)
        with contextlib.closing(client):
            server.silent.set()
            inline = TransferConfig(use_threads=False)
            future = watched(
                lambda: client.download_fileobj("b", "k", io.BytesIO(), Config=inline)
            )
            assert server.swallowed.wait(PATIENCE)
            assert future.cancel()
            assert server.hung_up.wait(PATIENCE)
            settle()


@pytest.mark.parametrize("library", ["httpx", pytest.param("httpx2", marks=slow)])
def test_an_abandoned_http2_request_is_reset_and_its_connection_kept(library):
    """A stream that stayed open would use up the connection's window in the end."""
    answers = {"/never": None, "/now": b"ok"}
    with running(Http2, paths=[], resets=[], answer=answers.get) as server:
        options = {"base_url": f"http://127.0.0.1:{server.port}", "verify": False}
        make = __import__(library).Client
        with make(http1=False, http2=True, timeout=None, **options) as client:
            connection = client.get("/now").extensions["network_stream"]
            future = watched(client.get, "/never")
            wait_for(lambda: "/never" in server.paths)
            assert future.cancel()
            settle()
            assert client.get("/now").extensions["network_stream"] is connection
    message = "httpcore's private parts have changed: see `reset_http2_stream`"
    assert server.resets == ["/never"], message


@slow
def test_libcurl_is_left_alone_since_it_would_send_again(server):
    pycurl = pytest.importorskip("pycurl")
    with contextlib.closing(pycurl.Curl()) as curl:
        curl.setopt(curl.URL, server.url())
        future = blocked(curl.perform_rb)
        read_request(peer := server.accept())
        cancel_in_vain(future)
        answer(peer)
        settle()


@slow
@servers
@pytest.mark.parametrize("stuck_in", ["redis", "another client", "a sleep"])
def test_a_redis_lock_is_released(stuck_in, redis_server, server):
    import redis

    (ours, _), has_lock = server.pair(), threading.Event()
    waits = {
        "redis": lambda: client.blpop("nothing"),
        "another client": lambda: ours.recv(1),
        "a sleep": lambda: to_thread.sleep(PATIENCE),
    }

    def work():
        with client.lock("job"):
            has_lock.set()
            waits[stuck_in]()

    with redis.Redis.from_url(redis_server, socket_timeout=None) as client:
        client.script_flush()  # so that the release takes three round trips
        future = watched(work)
        assert has_lock.wait(PATIENCE)
        assert future.cancel()
        settle()
        assert not client.exists("job")


def test_a_retry_loop_ends(server):
    import tenacity

    tries = []
    future = watched(tenacity.retry(lambda: tries.append(1) or server.receive()))
    assert server.accept().recv(1) == b"?"
    assert future.cancel()
    settle()
    assert tries == [1]


@pytest.mark.parametrize("kind", ["reader", "iterator"])
async def test_a_stream_wrappers_option_means_the_same(kind, server, no_proc):
    (ours, _), (other, peer), seen = server.pair(), server.pair(), []

    def read(size=1):
        seen.append(threading.current_thread())
        try:
            return ours.recv(size)
        except to_thread.Interrupted as exc:
            seen.extend([exc.reason, other.recv(1)])
            raise

    if kind == "reader":
        stream = to_thread.wrap_reader(
            SimpleNamespace(read=read), interrupt_sockets=True
        )
    else:
        stream = to_thread.wrap_iterator(iter(read, b""), interrupt_sockets=True)
    peer.send(b"x")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(stream.__anext__)
        await until(lambda: seen)
        nursery.cancel_scope.cancel("bored")
    settle()
    assert seen[1:] == ["bored", b"x"]
    seen[0].join(trio._core._thread_cache.IDLE_TIMEOUT / 2)
    assert not seen[0].is_alive()
    with pytest.raises(trio.ClosedResourceError):
        await anext(stream)
