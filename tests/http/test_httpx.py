"""`HedgedTransport` over a scripted transport, in virtual time."""

import asyncio

import httpx
import pytest
import trio

from trio_abandon import CancelToken, Hedger, TokenCancelled
from trio_abandon.httpx import HedgedTransport

from ..helpers import Problems, logged, run_script

URL = "http://service.invalid/"


class Body(httpx.AsyncByteStream):
    def __init__(self, text):
        self.text = text
        self.closed = 0

    async def __aiter__(self):
        assert not self.closed
        yield self.text.encode()

    async def aclose(self):
        await trio.lowlevel.checkpoint()
        self.closed += 1


class Scripted(httpx.AsyncBaseTransport):
    """Each step is (seconds or async function, status or error)."""

    def __init__(self, *steps):
        self.steps = steps
        self.requests, self.starts, self.bodies, self.life = [], [], [], []

    async def handle_async_request(self, request):
        number = len(self.requests)
        wait, result = self.steps[number]
        self.requests.append(request)
        self.starts.append(trio.current_time())
        await (wait(request) if callable(wait) else trio.sleep(wait))
        if isinstance(result, BaseException):
            raise result
        self.bodies.append(Body(f"attempt {number}"))
        return httpx.Response(result, stream=self.bodies[-1])

    async def __aenter__(self):
        self.life.append("entered")
        return self

    async def aclose(self):
        self.life.append("closed")

    def client(self, hedger=None, **options):
        hedger = hedger or Hedger(delay=2)
        return httpx.AsyncClient(
            transport=HedgedTransport(self, hedger=hedger, **options)
        )

    def closed_each_once(self):
        return all(body.closed == 1 for body in self.bodies)


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
async def test_a_slow_request_is_sent_again(autojump_clock, method):
    inner = Scripted((99, 200), (1, 200))
    response = await inner.client().request(method, URL)
    assert (response.text, inner.starts, trio.current_time()) == (
        "attempt 1",
        [0, 2],
        3,
    )


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
async def test_other_methods_are_sent_once_and_earn_nothing(autojump_clock, method):
    inner, hedger = Scripted((99, 503)), Hedger(delay=2)
    response = await inner.client(hedger).request(method, URL, content=b"x")
    assert (response.status_code, inner.starts) == (503, [0])
    assert hedger.statistics().calls == 0


async def test_post_is_hedged_when_asked(autojump_clock):
    inner = Scripted((99, 200), (1, 200))
    await inner.client(methods=["post"]).post(URL, content=b"query")
    assert [each.content for each in inner.requests] == [b"query"] * 2
    assert [list(each.stream) for each in inner.requests] == [[b"query"]] * 2


@pytest.mark.parametrize("kind", ["generator", "multipart"])
async def test_a_streamed_body_is_never_sent_twice(autojump_clock, kind):
    async def chunks():
        yield b"once"

    body = {"content": chunks()} if kind == "generator" else {"files": {"f": b"once"}}
    inner = Scripted((99, 503))
    response = await inner.client(methods=["POST"]).post(URL, **body)
    assert (response.status_code, inner.starts) == (503, [0])
    assert b"once" in await inner.requests[0].aread()


@pytest.mark.parametrize("status", [200, 404, 429, 500])
async def test_any_other_status_is_an_answer(autojump_clock, status):
    inner = Scripted((1, status))
    assert (await inner.client().get(URL)).status_code == status


@pytest.mark.parametrize(
    ("steps", "answer"),
    [
        ([(1, 503), (1, 200)], (200, "attempt 1")),
        ([(1, 502), (1, 503), (1, 504)], (504, "attempt 2")),
        ([(9, 504), (1, 503)], (504, "attempt 0")),
        ([(9, 200), (1, 503)], (200, "attempt 0")),
        ([(1, httpx.ConnectError("no")), (1, 503)], (503, "attempt 1")),
        ([(1, httpx.ReadTimeout("no")), (1, 200)], (200, "attempt 1")),
        ([(1, httpx.ProxyError("no")), (1, 200)], (200, "attempt 1")),
    ],
)
async def test_the_winner_or_else_the_last_response(autojump_clock, steps, answer):
    inner = Scripted(*steps)
    response = await inner.client(max_attempts=len(steps)).get(URL)
    assert (response.status_code, response.text) == answer
    assert inner.closed_each_once()


async def test_a_503_is_returned_at_once_when_the_budget_is_spent(autojump_clock):
    inner = Scripted((1, 503))
    response = await inner.client(Hedger(burst=0)).get(URL)
    assert (response.text, trio.current_time()) == ("attempt 0", 1)


@pytest.mark.parametrize("statuses", [(200, 200), (503, 503), (200, 503), (503, 200)])
async def test_two_responses_in_one_tick(autojump_clock, statuses):
    for _ in range(10):  # Trio shuffles the tasks of a tick
        inner = Scripted((3, statuses[0]), (1, statuses[1]))
        response = await inner.client().get(URL)
        assert response.status_code == min(statuses)
        assert response.text.startswith("attempt")
        assert inner.closed_each_once()


class ConnectProblems(Problems, httpx.ConnectError):
    pass


@pytest.mark.parametrize(
    "first", [503, httpx.ConnectError("first"), ConnectProblems("first")]
)
async def test_the_last_error_is_raised_as_httpx_would(autojump_clock, caplog, first):
    error = httpx.ReadError("second")
    error.__context__ = context = OSError()
    inner = Scripted((1, first), (1, error))
    with pytest.raises(httpx.ReadError) as caught:
        await inner.client().get(URL)
    assert caught.value is error
    assert (error.request.url, error.__context__) == (URL, context)
    assert logged(caplog) == ([] if first == 503 else [("INFO", first)])
    assert inner.closed_each_once()


def stopped():
    token = CancelToken()
    token.cancel()
    return TokenCancelled(token)


@pytest.mark.parametrize(
    "error", [httpx.UnsupportedProtocol("ftp"), KeyError("a bug"), stopped()]
)
async def test_an_error_that_would_repeat_is_not_retried(autojump_clock, error):
    inner = Scripted((1, error))
    with pytest.raises(type(error)):
        await inner.client().get(URL)
    assert inner.starts == [0]


async def test_a_losers_error_does_not_replace_the_one_that_decided(autojump_clock):
    async def until_cancelled(request):
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError("late")

    inner = Scripted((until_cancelled, 200), (1, ValueError("decided")))
    with pytest.raises(ValueError, match="decided"):
        await inner.client().get(URL)


@pytest.mark.parametrize("result", [200, 503, KeyError()])
@pytest.mark.parametrize("ticks", range(8))
async def test_a_cancellation_beside_an_outcome(autojump_clock, result, ticks):
    arrived = trio.Event()

    async def arrive(request):
        arrived.set()

    async def cancel():
        await arrived.wait()
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    inner = Scripted((99, 200) if result != 503 else (0, 503), (arrive, result))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel)
        with trio.CancelScope() as scope:
            try:
                request = httpx.Request("GET", URL)
                response = await inner.client().send(request, stream=True)
                with trio.CancelScope(shield=True):
                    await response.aclose()
            except KeyError:
                pass
    assert trio.current_time() <= 2
    assert inner.closed_each_once()


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_cancellation_comes_ungrouped(autojump_clock, method):
    with trio.CancelScope() as scope:

        async def stop(request):
            await trio.sleep(3)
            scope.cancel("esc")
            await trio.sleep_forever()

        with pytest.raises(trio.Cancelled) as caught:
            await Scripted((stop, 200), (99, 200)).client().request(method, URL)
    assert caught.value.reason == "esc"


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("beside", [None, "a cancellation", "a failure"])
async def test_an_interrupt_comes_ungrouped(autojump_clock, caplog, kind, beside):
    interrupt, failure = kind(), KeyError()

    async def last_words(request):
        try:
            await trio.sleep_forever()
        finally:
            raise interrupt

    async def second(request):
        if beside == "a cancellation":
            scope.cancel()
            await trio.sleep_forever()

    inner = Scripted((last_words, 200), (second, failure if beside else 200))
    with trio.CancelScope() as scope, pytest.raises(kind) as caught:
        await inner.client().get(URL)
    assert caught.value is interrupt
    assert logged(caplog) == ([("INFO", failure)] if beside == "a failure" else [])
    assert inner.closed_each_once()


async def test_attempts_get_their_own_request_with_the_callers_extensions(
    autojump_clock,
):
    events = []

    async def trace(event, info):
        events.append((event, info))

    async def sign(request):
        assert "signature" not in request.headers
        request.headers["signature"] = "signed"
        await request.extensions["trace"]("signed", {"a": 1})

    inner = Scripted((sign, 503), (sign, 200))
    extensions = {"trace": trace, "sni_hostname": "other"}
    response = await inner.client().get(URL, timeout=7, extensions=extensions)
    assert events == [("signed", {"a": 1})] * 2
    assert response.request.extensions["trace"] is trace
    for request in inner.requests:
        assert request.extensions["timeout"]["read"] == 7
        assert request.extensions["sni_hostname"] == "other"


@pytest.mark.parametrize(
    ("event", "waits"),
    [
        ("proxy.start_tls.started", 1),
        ("socks.setup_socks5_connection.started", 1),
        ("http2.send_request_headers.started", 1),
        ("http2.receive_remote_settings.started", 1),
        ("http2.receive_response_headers.started", 0),
        ("http11.receive_response_headers.started", 0),
    ],
)
async def test_only_a_fragile_step_delays_a_cancellation(autojump_clock, event, waits):
    async def stuck(request):
        await request.extensions["trace"](event, {})
        await trio.sleep_forever()

    with trio.move_on_after(0.5):
        await Scripted((stuck, 200)).client().get(URL)
    assert trio.current_time() == 0.5 + waits


async def test_slow_cleanup_in_one_call_holds_no_other_up(autojump_clock):
    async def slow_to_stop(request):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(50)

    client = Scripted((slow_to_stop, 200), (0, 200), (0, 200)).client()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.get, URL)
        await trio.sleep(2.1)
        await client.get(URL)
        assert trio.current_time() == 2.1


async def test_the_inner_transport_is_opened_and_closed():
    inner = Scripted()
    async with inner.client():
        pass
    await inner.client().aclose()
    assert inner.life == ["entered", "closed", "closed"]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (TypeError, {"transport": httpx.BaseTransport()}),
        (TypeError, {"hedger": Hedger}),
        (ValueError, {"max_attempts": 0}),
        (TypeError, {"methods": "GET"}),
        (TypeError, {"methods": [b"GET"]}),
    ],
)
def test_bad_arguments(error, options):
    with pytest.raises(error, match=next(iter(options))):
        HedgedTransport(**options)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_under_asyncio_it_says_that_it_needs_trio(method):
    with pytest.raises(RuntimeError, match="needs Trio"):
        asyncio.run(Scripted().client().request(method, URL))


def test_without_httpx_the_import_names_the_extra():
    done = run_script(
        """
        import sys
        sys.modules["httpx"] = None
        import trio_abandon
        print("the core imports")
        import trio_abandon.httpx
        """
    )
    assert done.stdout == "the core imports\n"
    assert (
        "needs httpx: pip install 'trio_abandon[httpx]'" in done.stderr.splitlines()[-1]
    )
