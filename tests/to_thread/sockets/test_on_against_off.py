"""Never worse than off: real clients, abandoned at each stage, with and without.

A relay between the client and its server freezes at the stage. Another call then starts
on the same client, the first is abandoned, and the relay thaws.

Each client is a generator that yields ``ask(name, payload)``, which makes one request
and returns its answer, `WHOLE`. Each backend yields its port, and ``count(name)``.
"""

import contextlib
import gc
import json
import select
import shutil
import socket
import ssl
import sys
import threading
import urllib.parse
import urllib.request
import warnings
from dataclasses import dataclass
from functools import partial
from io import BytesIO

import httpx
import pytest
import requests

from trio_abandon import to_thread
from trio_abandon.to_thread._sockets import _watch

from ...helpers import HAS_GIL, PATIENCE
from ..tools import settle, wait_for
from .backends import Http2, Json, running
from .tools import blocked, fill_backlog, is_asleep, needs_proc

pytestmark = pytest.mark.slow

WHOLE = "x" * 200_000
BODY = json.dumps({"id": WHOLE}).encode()
#: After this many bytes, an upload or a body is under way.
PART = 50_000
STAGES = ["connect", "handshake", "upload", "headers", "body"]


class Relay:
    def __init__(self, stack, upstream, stage, payload_size):
        self.frozen, self.thawed = threading.Event(), threading.Event()
        self._stack, self._upstream = stack, upstream
        self._stage, self._payload_size = stage, payload_size
        self._is_closed, self._threads = False, []
        if stage == "connect":
            self._listener = fill_backlog(stack)
            self.frozen.set()
        else:
            self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            self._start(self._serve)
        self.port = self._listener.getsockname()[1]
        stack.callback(self._close)

    def thaw(self):
        if self._stage == "connect":
            self._listener.listen(100)
            self._start(self._serve)
        self.thawed.set()

    def _start(self, fn, *args):
        (thread := threading.Thread(target=fn, args=args)).start()
        self._threads.append(thread)

    def _close(self):
        self._is_closed = True
        self.thawed.set()
        for thread in self._threads:
            thread.join()

    def _is_readable(self, sock):
        while not self._is_closed:
            if select.select([sock], [], [], 0.02)[0]:
                return True
        return False

    def _serve(self):
        while self._is_readable(self._listener):
            with contextlib.suppress(ConnectionError):
                self._start(self._relay, self._listener.accept()[0])

    def _relay(self, client):
        with client, socket.create_connection(("127.0.0.1", self._upstream)) as server:
            sizes = {"up": 0, "down": 0}
            down = threading.Thread(
                target=self._pump, args=[server, client, sizes, "down"]
            )
            down.start()
            self._pump(client, server, sizes, "up")
            down.join()

    def _pump(self, source, sink, sizes, way):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._is_readable(source) and (data := source.recv(32768)):
                sizes[way] += len(data)
                if self._is_at_stage(way, **sizes):
                    self.frozen.set()
                if self.frozen.is_set():
                    self.thawed.wait()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def _is_at_stage(self, way, up, down):
        return {
            "connect": True,
            "handshake": True,
            "upload": up > PART,
            "headers": way == "down" and up >= self._payload_size,
            "body": down > 2 * PART,
        }[self._stage]


# The backends.


class Counting(Json):
    def do_POST(self):
        self.server.paths.append(self.path)
        size = int(self.headers["Content-Length"])
        if len(self.rfile.read(size)) == size:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(BODY)


def web(handler, request, tls):
    attributes = {"paths": [], "resets": [], "answer": lambda path: BODY}
    with running(handler, tls and tls[0], **attributes) as server:
        yield server.port, lambda name: sum(name in path for path in server.paths)


http1, http2 = partial(web, Counting), partial(web, Http2)


def redis_backend(request, tls):
    import redis

    url = request.getfixturevalue("redis_server")
    with redis.Redis.from_url(url) as admin:
        admin.delete("asked")
        yield (
            urllib.parse.urlsplit(url).port,
            lambda name: int(admin.hget("asked", name) or 0),
        )


def postgres_backend(request, tls):
    import psycopg

    url = request.getfixturevalue("postgres")
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE TABLE IF NOT EXISTS asked (name text, size int)")
        admin.execute("DELETE FROM asked")
        sql = "SELECT count(*) FROM asked WHERE name = %s"
        yield (
            urllib.parse.urlsplit(url).port,
            lambda name: admin.execute(sql, [name]).fetchone()[0],
        )


# The clients, all with their default retries.


def url_of(port, ca):
    return f"{'https' if ca else 'http'}://127.0.0.1:{port}"


def with_urllib(port, ca):
    context = ssl.create_default_context(cafile=ca)

    def ask(name, payload):
        url, copy = f"{url_of(port, ca)}/{name}", BytesIO()
        with urllib.request.urlopen(url, payload.encode(), context=context) as reply:
            shutil.copyfileobj(reply, copy)  # which takes a hang-up for the end
        return copy.getvalue().decode()[8:-2]

    yield ask


def with_requests(port, ca):
    def ask(name, payload):
        return session.post(f"{url_of(port, ca)}/{name}", payload, verify=ca).json()[
            "id"
        ]

    with requests.Session() as session:
        yield ask


def with_httpx(port, ca, **options):
    verify = ssl.create_default_context(cafile=ca) if ca else False
    url = url_of(port, ca)
    with httpx.Client(base_url=url, verify=verify, timeout=None, **options) as client:
        yield lambda name, payload: client.post(name, content=payload).json()["id"]


def with_http2(port, ca):
    # httpcore's threads share one h2 state machine with no lock around it. A switch of
    # threads inside that garbles the connection, with or without the option.
    if not HAS_GIL:
        pytest.skip("httpcore's HTTP/2 is not safe for threads without a GIL")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE)
    try:
        yield from with_httpx(port, ca, http1=False, http2=True)
    finally:
        sys.setswitchinterval(interval)


def with_sdk(library, port, ca):
    sdk = __import__(library)
    make = sdk.OpenAI if library == "openai" else sdk.Anthropic
    http = sdk.DefaultHttpxClient(verify=ssl.create_default_context(cafile=ca))

    def ask(name, payload):
        api = client.chat.completions if library == "openai" else client.messages
        messages = [{"role": "user", "content": payload}]
        options = {"model": "m", "max_tokens": 1, "extra_query": {"name": name}}
        return api.create(messages=messages, **options).id

    with make(api_key="none", base_url=url_of(port, ca), http_client=http) as client:
        assert client.max_retries > 0
        yield ask


def with_boto3(port, ca):
    import boto3

    def ask(name, payload):
        return json.load(client.invoke(FunctionName=name, Payload=payload)["Payload"])[
            "id"
        ]

    session = boto3.Session("none", "none", region_name="us-east-1")
    client = session.client("lambda", endpoint_url=url_of(port, ca), verify=ca)
    with contextlib.closing(client):
        yield ask


def with_redis(port, ca):
    import redis

    script = (
        "redis.call('hincrby', 'asked', ARGV[1], 1) return string.rep('x', ARGV[2])"
    )
    with redis.Redis("127.0.0.1", port, socket_timeout=None) as client:
        yield lambda name, data: client.eval(script, 0, name, len(WHOLE), data).decode()


INSERT = (
    f"INSERT INTO asked VALUES (%s, length(%s)) RETURNING repeat('x', {len(WHOLE)})"
)


def with_sqlalchemy(port, ca):
    import sqlalchemy

    def ask(name, payload):
        with engine.begin() as conn:
            return conn.exec_driver_sql(INSERT, (name, payload)).scalar()

    url = f"postgresql+psycopg://postgres@127.0.0.1:{port}/postgres"
    engine = sqlalchemy.create_engine(url)
    yield ask
    engine.dispose()


def with_django(port, ca):
    import django
    from django.conf import settings
    from django.db.utils import ConnectionHandler

    if not settings.configured:
        settings.configure(LOGGING_CONFIG=None)
        django.setup()
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}
    database |= {"USER": "postgres", "HOST": "127.0.0.1", "PORT": port}
    connections = ConnectionHandler({"default": database, "second": dict(database)})
    opened = []

    def ask(name, payload):
        # A thread has one connection to each database, and no pool replaces it.
        connection = connections["second" if name == "cleanup" else "default"]
        with connection.cursor() as cursor:
            opened.append(connection.connection)
            cursor.execute(INSERT, [name, payload])
            return cursor.fetchone()[0]

    yield ask
    for each in opened:
        each.close()


in_c = [pytest.mark.servers, needs_proc]

CLIENTS = {
    "urllib": (with_urllib, http1, "tls"),
    "requests": (with_requests, http1, "tls"),
    "httpx": (with_httpx, http1, None),
    "httpx with TLS": (with_httpx, http1, "tls"),
    "HTTP/2": (with_http2, http2, None),
    "HTTP/2 with TLS": (with_http2, http2, "tls_for_http2"),
    "openai": (partial(with_sdk, "openai"), http1, "tls"),
    "anthropic": (partial(with_sdk, "anthropic"), http1, "tls"),
    "boto3": (with_boto3, http1, "tls"),
    "redis": (with_redis, redis_backend, None, pytest.mark.servers),
    "SQLAlchemy": (with_sqlalchemy, postgres_backend, None, *in_c),
    "Django": (with_django, postgres_backend, None, *in_c),
}


@dataclass
class Outcome:
    requests: int
    #: Whether the abandoned request's answer was whole, if it got one.
    answers: list[bool]
    discarded: list[bool]
    cleanup_requests: int
    cleanup_answers: list[bool]
    others: list[bool]


def abandon_at(stage, client, backend, tls, request, *, option):
    # More than the kernel's buffers hold, or than HTTP/2's window.
    is_big = stage == "upload" and backend is not http2
    payload = "p" * (8_000_000 if is_big else 200_000)
    has_left, threads = threading.Event(), []
    answers, discarded, cleanups = [], [], []

    def work():
        threads.append(threading.get_native_id())
        try:
            answers.append(ask("abandoned", payload) == WHOLE)
            return answers[0]
        finally:
            has_left.set()
            assert relay.thawed.wait(PATIENCE)
            cleanups.append(ask("cleanup", "p") == WHOLE)

    def cannot_be_freed():
        if backend is not http2:
            return False
        # One thread reads for all, and the bystander may take that turn at any moment.
        # The worker then waits on a lock. Or the relay has frozen inside a TLS record,
        # and only a hang-up on every request would get the worker out of OpenSSL.
        code = sys._current_frames()[future._call.thread_id()].f_code
        is_stuck = code.co_qualname in ("Lock.__enter__", "SSLSocket.read")
        return is_stuck and is_asleep(threads[0])

    with contextlib.ExitStack() as stack:
        port, count = stack.enter_context(
            contextlib.contextmanager(backend)(request, tls)
        )
        relay = Relay(stack, port, stage, len(payload))
        ask = stack.enter_context(
            contextlib.contextmanager(client)(relay.port, tls and tls[2])
        )
        future = to_thread.submit(
            work, interrupt_sockets=option, discard=discarded.append
        )
        wait_for(lambda: future.done() or (relay.frozen.is_set() and threads))
        wait_for(lambda: is_asleep(threads[0]))
        assert not future.done(), future.result()
        others = [blocked(ask, "bystander", "p", interrupt_sockets=option)]
        assert future.cancel()
        try:
            if option:
                wait_for(lambda: has_left.is_set() or cannot_be_freed())
        finally:
            relay.thaw()
        settle()
        others += [to_thread.submit(ask, "later", "p") for _ in range(2)]
        others = [other.result(PATIENCE) == WHOLE for other in others]
        return Outcome(
            count("abandoned"), answers, discarded, count("cleanup"), cleanups, others
        )


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("client", "backend", "tls_name"),
    [pytest.param(*row[:3], id=name, marks=row[3:]) for name, row in CLIENTS.items()],
)
def test_on_is_no_worse_than_off(
    client, backend, tls_name, stage, request, monkeypatch
):
    monkeypatch.setattr(_watch, "CLEANUP_TIME", PATIENCE)
    tls = tls_name and request.getfixturevalue(tls_name)
    with warnings.catch_warnings():
        if backend is http2:
            # After any failed connect, httpcore drops the connection that the next
            # request in line goes on to open.
            warnings.simplefilter("ignore", ResourceWarning)
        on = abandon_at(stage, client, backend, tls, request, option=True)
        if backend is http2:
            gc.collect()
    off = abandon_at(stage, client, backend, tls, request, option=False)
    assert off == Outcome(1, [True], [True], 1, [True], [True] * 3)
    assert on.requests <= off.requests
    assert all(on.answers + on.discarded)
    assert (on.cleanup_requests, on.others) == (off.cleanup_requests, off.others)
    # An HTTP/2 worker races with the bystander, which may read the rest of its answer
    # for it. The worker then comes to its `finally` with no `Interrupted` to handle.
    # Its request still gets out, but its wait for the reply is interrupted.
    if not (backend is http2 and on.answers):
        assert on.cleanup_answers == off.cleanup_answers
