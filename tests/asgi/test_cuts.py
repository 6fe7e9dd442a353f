"""No client takes a part for the whole, whoever it is and wherever we stand."""

import logging
import socket
import ssl
from contextlib import asynccontextmanager
from functools import partial

import httpx
import pytest
import trio
import trustme
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response
from starlette.routing import Mount
from trio.testing import wait_all_tasks_blocked

from trio_abandon import CancelToken
from trio_abandon.asgi import CancelMiddleware, current_token

from ..helpers import needs_resets, posix_only
from . import apps
from .exchange import Exchange, body, start
from .serving import ON_HYPERCORN, client, connect, serving, with_lifespan

pytestmark = [
    *ON_HYPERCORN,
    # Starlette 0.40's `BaseHTTPMiddleware` drops this generator of its own unfinished.
    pytest.mark.filterwarnings("ignore:Async generator 'starlette.requests.Request"),
]

TIMEOUT = 20
PART, WHOLE = b"part" * 200, b"part" * 200 + b" and the rest"


class Export:
    """Sends a part, and the rest once `interrupt` has had its effect."""

    def __init__(self, clock, headers=()):
        self.clock, self.shutdown, self.headers = clock, CancelToken(), list(headers)
        self.halfway, self.go = trio.Event(), trio.Event()
        self.options = {"token": self.shutdown, "timeout": TIMEOUT}

    async def chunks(self):
        yield PART
        self.token = current_token()
        self.halfway.set()
        await self.go.wait()
        yield WHOLE.removeprefix(PART)

    async def app(self, scope, receive, send):
        await send(start(headers=self.headers))
        async for chunk in self.chunks():
            await send(body(chunk, more=True))
        await send(body())

    async def interrupt(self, event):
        await self.halfway.wait()
        await wait_all_tasks_blocked(0.01)
        if event == "timeout":
            self.clock.jump(TIMEOUT)
        elif event == "header":
            self.clock.jump(TIMEOUT / 2)
        else:
            self.shutdown.cancel()
        await wait_all_tasks_blocked()
        self.go.set()

    async def outcome(self, event, download):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.interrupt, event)
            try:
                return await download()
            except (httpx.TransportError, trio.BrokenResourceError):
                return "an error"


async def get(port, version):
    if version == "1.0":
        return await get_with_http10(await connect(port))
    async with client(port, version) as http:
        return (await http.get("/")).content


async def get_with_http10(stream):
    async with stream:
        await stream.send_all(b"GET / HTTP/1.0\r\nhost: x\r\n\r\n")
        response = b"".join([data async for data in stream])
    return response.partition(b"\r\n\r\n")[2]


async def pass_on(request, call_next):
    return await call_next(request)


async def collect(request, call_next):  # as a cache does
    chunks = (await call_next(request)).body_iterator
    return Response(b"".join([chunk async for chunk in chunks]))


def ends_what_is_left_open(app):
    async def outer(scope, receive, send):
        async def pass_on(message):
            nonlocal is_open
            is_open = message.get("more_body")
            await send(message)

        is_open = False
        async with trio.open_nursery() as nursery:
            nursery.start_soon(app, scope, receive, pass_on)
        if is_open:
            await send(body())

    return outer


def place(export, where):
    def added(*outer):
        ours = Middleware(CancelMiddleware, **export.options)
        return Starlette(routes=[Mount("", export.app)], middleware=[*outer, ours])

    wrapped = CancelMiddleware(export.app, **export.options)
    return {
        "outermost": with_lifespan(wrapped),
        "added": added(),
        "under gzip": added(Middleware(GZipMiddleware)),
        "under one that ends it": with_lifespan(ends_what_is_left_open(wrapped)),
        "mounted": CancelMiddleware(Starlette(routes=[Mount("", wrapped)])),
        "under a base middleware": added(
            Middleware(BaseHTTPMiddleware, dispatch=pass_on)
        ),
        "under a cache": added(Middleware(BaseHTTPMiddleware, dispatch=collect)),
    }[where]


@pytest.mark.slow
@pytest.mark.parametrize("event", ["timeout", "shutdown"])
@pytest.mark.parametrize(
    "version", [pytest.param("1.0", marks=needs_resets), "1.1", "2"]
)
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("outermost", "an error"),
        ("added", "an error"),
        ("under gzip", "an error"),
        ("under one that ends it", "an error"),
        ("mounted", "an error"),
        pytest.param("under a base middleware", WHOLE, id="under a base middleware"),
        pytest.param("under a cache", WHOLE, id="under a cache"),
    ],
)
async def test_stream_is_broken_off_or_whole(clock, event, version, where, expected):
    export = Export(clock)
    async with serving(place(export, where)) as port:
        assert await export.outcome(event, partial(get, port, version)) == expected
    if expected == WHOLE and event == "timeout":  # or the app might end it early
        assert not export.token.cancelled


@pytest.mark.slow
async def test_hang_up_under_a_base_middleware_is_no_error(clock, version):
    async def app(scope, receive, send):
        nursery.cancel_scope.cancel()
        await trio.sleep_forever()

    async def note(request, call_next):
        await statuses.send((response := await call_next(request)).status_code)
        return response

    statuses, noted = trio.open_memory_channel(1)
    outer = BaseHTTPMiddleware(CancelMiddleware(app), note)
    async with serving(with_lifespan(outer)) as port:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(get, port, version)
        assert await noted.receive() == 499


@pytest.mark.slow
@needs_resets
async def test_http10_over_tls(clock, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    pem = str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    export = Export(clock)
    async with serving(place(export, "outermost"), certfile=pem, keyfile=pem) as port:
        stream = await trio.open_ssl_over_tcp_stream(
            "127.0.0.1", port, ssl_context=context, https_compatible=True
        )
        download = partial(get_with_http10, stream)
        assert await export.outcome("timeout", download) == "an error"


@posix_only
@pytest.mark.parametrize("states_length", [False, True])
async def test_http10_on_a_unix_socket_has_no_reset(
    clock, monkeypatch, tmp_path, states_length
):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    export = Export(clock, [(b"content-length", b"%d" % len(WHOLE))] * states_length)
    bind = ["127.0.0.1:0", "unix:app.sock"]
    async with serving(place(export, "outermost"), bind=bind):
        download = partial(get_with_http10, await trio.open_unix_socket("app.sock"))
        got = await export.outcome("timeout", download)
    assert got == (PART if states_length else WHOLE)


@needs_resets
async def test_http10_response_that_the_app_leaves_unfinished_is_reset():
    async def app(scope, receive, send):
        await send(start())
        await send(body(PART, more=True))

    async with serving(with_lifespan(CancelMiddleware(app))) as port:
        with pytest.raises(trio.BrokenResourceError):
            await get(port, "1.0")


async def test_middleware_further_out_may_end_a_failed_response_its_own_way(version):
    async def app(scope, receive, send):
        await send(start())
        await send(body(b"part", more=True))
        raise KeyError

    async def outer(scope, receive, send):
        with pytest.raises(KeyError):
            await CancelMiddleware(app)(scope, receive, lambda each: send(each))
        await send(body(b", event: error"))

    async with serving(with_lifespan(outer)) as port:
        assert await get(port, version) == b"part, event: error"


async def test_request_made_in_process_has_no_say_over_the_connection(version):
    async def inner(receive, send):
        await send(start())
        current_token().cancel()

    async def app(scope, receive, send):
        await send(start())
        await Exchange(asgi={}, http_version=version).run(inner)
        await send(body(b"ok"))

    async with serving(with_lifespan(CancelMiddleware(app))) as port:
        assert await get(port, version) == b"ok"


async def test_shutdown_that_had_to_wait_cancels_what_follows(autojump_clock):
    shutdown = CancelToken()

    async def app(receive, send):
        await send(start())
        shutdown.cancel("deploy")
        await trio.sleep(5)
        await send(body(b"whole"))
        await trio.sleep_forever()

    exchange = await Exchange(http_version="1.0").run(app, token=shutdown, grace=1)
    assert exchange.sent == [start(), body(b"whole")]
    assert (exchange.reason, exchange.cancelled_at) == ("deploy", 5)


@asynccontextmanager
async def serving_with_anycorn(app):
    import anycorn

    config = anycorn.Config()
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
        config.bind = [f"fd://{sock.detach()}"]
    config.errorlog = logging.getLogger("anycorn.error")
    config.keep_alive_timeout = 1000
    stop = trio.Event()
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            serve = partial(anycorn.serve, app, config, shutdown_trigger=stop.wait)
            await nursery.start(serve)
            yield port
            stop.set()


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("where", ["outermost", "added"])
@pytest.mark.parametrize("version", ["1.0", "1.1", "2"])
async def test_anycorn_breaks_off_too(clock, version, where):
    export = Export(clock)
    async with serving_with_anycorn(place(export, where)) as port:
        download = partial(get, port, version)
        assert await export.outcome("timeout", download) == "an error"


@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.parametrize("framework", apps.FRAMEWORKS)
@pytest.mark.parametrize("upstream_version", ["1.0", "1.1"])
@pytest.mark.parametrize("event", ["timeout", "shutdown", "header"])
async def test_nginx_passes_on_and_caches_only_the_whole(
    clock, nginx, framework, upstream_version, event
):
    export = Export(clock)
    inner = framework(export)
    app = CancelMiddleware(inner, timeout_header="X-Timeout-Ms", **export.options)

    async def restartable(*connection):
        await app(*connection)

    async def download(**options):
        response = await http.get(f"{proxy}/stream", **options)
        return response.headers["x-cache"], response.content

    async with serving(restartable) as port, client(port, "1.1") as http:
        proxy = nginx(port, upstream_version)
        headers = {"X-Timeout-Ms": "9000"} if event == "header" else {}
        first = await export.outcome(event, partial(download, headers=headers))
        if event == "header":
            assert first == ("MISS", WHOLE)
        else:
            assert first == "an error"
            app = CancelMiddleware(inner)
            assert await download() == ("MISS", WHOLE)
        assert await download() == ("HIT", WHOLE)
