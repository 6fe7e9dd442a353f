"""`HedgedTransport` over a scripted transport, in virtual time."""

import asyncio

import pytest
import trio

from trio_abandon import CancelToken, Hedger, RateLimiter, TokenCancelled

from ..helpers import Problems, logged, run_script
from .tools import URL, hedged


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
async def test_a_slow_request_is_sent_again(scripted, autojump_clock, method):
    inner = scripted((99, 200), (1, 200))
    response = await inner.client().request(method, URL)
    assert (response.text, inner.starts, trio.current_time()) == (
        "attempt 1",
        [0, 2],
        3,
    )


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
async def test_other_methods_are_sent_once_and_earn_nothing(
    scripted, autojump_clock, method
):
    inner, hedger = scripted((99, 503)), Hedger(delay=2)
    response = await inner.client(hedger).request(method, URL, content=b"x")
    assert (response.status_code, inner.starts) == (503, [0])
    assert hedger.statistics().calls == 0


async def test_hedges_stay_within_a_rate_limit(httpx, autojump_clock):
    arrivals, limiter = [], RateLimiter(10, burst=2)

    async def server(request):
        arrivals.append(trio.current_time())
        await trio.sleep(1)
        return httpx.Response(200)

    async def take_a_token(request):
        await limiter.acquire()

    hedger = Hedger(delay=0.25, budget=1, limiter=limiter)
    client = httpx.AsyncClient(
        transport=hedged(httpx, httpx.MockTransport(server), hedger=hedger),
        event_hooks={"request": [take_a_token]},
    )
    async with trio.open_nursery() as nursery:
        for _ in range(40):
            nursery.start_soon(client.get, URL)
    assert 40 < len(arrivals) < 50
    for count, when in enumerate(arrivals, 1):
        assert count <= 2 + 10 * when + 1e-6


async def test_post_is_hedged_when_asked(scripted, autojump_clock):
    inner = scripted((99, 200), (1, 200))
    await inner.client(methods=["post"]).post(URL, content=b"query")
    assert [each.content for each in inner.requests] == [b"query"] * 2
    assert [list(each.stream) for each in inner.requests] == [[b"query"]] * 2


@pytest.mark.parametrize("kind", ["generator", "multipart"])
async def test_a_streamed_body_is_never_sent_twice(scripted, autojump_clock, kind):
    async def chunks():
        yield b"once"

    body = {"content": chunks()} if kind == "generator" else {"files": {"f": b"once"}}
    inner = scripted((99, 503))
    response = await inner.client(methods=["POST"]).post(URL, **body)
    assert (response.status_code, inner.starts) == (503, [0])
    assert b"once" in await inner.requests[0].aread()


@pytest.mark.parametrize("status", [200, 404, 429, 500])
async def test_any_other_status_is_an_answer(scripted, autojump_clock, status):
    inner = scripted((1, status))
    assert (await inner.client().get(URL)).status_code == status


@pytest.mark.parametrize(
    ("steps", "answer"),
    [
        ([(1, 503), (1, 200)], (200, "attempt 1")),
        ([(1, 502), (1, 503), (1, 504)], (504, "attempt 2")),
        ([(9, 504), (1, 503)], (504, "attempt 0")),
        ([(9, 200), (1, 503)], (200, "attempt 0")),
        ([(1, "ConnectError"), (1, 503)], (503, "attempt 1")),
        ([(1, "ReadTimeout"), (1, 200)], (200, "attempt 1")),
        ([(1, "ProxyError"), (1, 200)], (200, "attempt 1")),
    ],
)
async def test_the_winner_or_else_the_last_response(
    scripted, autojump_clock, steps, answer
):
    inner = scripted(*steps)
    response = await inner.client(max_attempts=len(steps)).get(URL)
    assert (response.status_code, response.text) == answer
    assert inner.closed_each_once()


async def test_a_503_is_returned_at_once_when_the_budget_is_spent(
    scripted, autojump_clock
):
    inner = scripted((1, 503))
    response = await inner.client(Hedger(burst=0)).get(URL)
    assert (response.text, trio.current_time()) == ("attempt 0", 1)


@pytest.mark.parametrize("statuses", [(200, 200), (503, 503), (200, 503), (503, 200)])
async def test_two_responses_in_one_tick(scripted, autojump_clock, statuses):
    for _ in range(10):  # Trio shuffles the tasks of a tick
        inner = scripted((3, statuses[0]), (1, statuses[1]))
        response = await inner.client().get(URL)
        assert response.status_code == min(statuses)
        assert response.text.startswith("attempt")
        assert inner.closed_each_once()


class Unprintable(Exception):
    def __repr__(self):
        raise ZeroDivisionError

    __str__ = __bool__ = __repr__

    def __eq__(self, other):
        raise ZeroDivisionError

    __hash__ = None


@pytest.mark.parametrize("kind", [None, Exception, Problems])
async def test_the_last_error_is_raised_as_httpx_would(
    httpx, scripted, autojump_clock, caplog, kind
):
    first = type("First", (httpx.ConnectError, kind), {})("first") if kind else 503
    error = httpx.ReadError("second")
    error.__context__ = context = OSError()
    inner = scripted((1, first), (1, error))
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


@pytest.mark.parametrize("error", ["UnsupportedProtocol", KeyError("a bug"), stopped()])
async def test_an_error_that_would_repeat_is_not_retried(
    scripted, autojump_clock, error
):
    inner = scripted((1, error))
    with pytest.raises(type(inner.steps[0][1])):
        await inner.client().get(URL)
    assert inner.starts == [0]


async def test_a_losers_error_does_not_replace_the_one_that_decided(
    scripted, autojump_clock
):
    async def until_cancelled(request):
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError("late")

    inner = scripted((until_cancelled, 200), (1, ValueError("decided")))
    with pytest.raises(ValueError, match="decided"):
        await inner.client().get(URL)


@pytest.mark.parametrize("result", [200, 503, KeyError()])
@pytest.mark.parametrize("ticks", range(8))
async def test_a_cancellation_beside_an_outcome(
    httpx, scripted, autojump_clock, result, ticks
):
    arrived = trio.Event()

    async def arrive(request):
        arrived.set()

    async def cancel():
        await arrived.wait()
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    inner = scripted((99, 200) if result != 503 else (0, 503), (arrive, result))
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
async def test_a_cancellation_comes_ungrouped(scripted, autojump_clock, method):
    with trio.CancelScope() as scope:

        async def stop(request):
            await trio.sleep(3)
            scope.cancel("esc")
            await trio.sleep_forever()

        with pytest.raises(trio.Cancelled) as caught:
            await scripted((stop, 200), (99, 200)).client().request(method, URL)
    assert caught.value.reason == "esc"


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("beside", [None, "a cancellation", "a failure"])
async def test_an_interrupt_comes_ungrouped(
    scripted, autojump_clock, caplog, kind, beside
):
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

    inner = scripted((last_words, 200), (second, failure if beside else 200))
    with trio.CancelScope() as scope, pytest.raises(kind) as caught:
        await inner.client().get(URL)
    assert caught.value is interrupt
    assert logged(caplog) == ([("INFO", failure)] if beside == "a failure" else [])
    assert inner.closed_each_once()


async def test_attempts_get_their_own_request_with_the_callers_extensions(
    scripted,
    autojump_clock,
):
    events = []

    async def trace(event, info):
        events.append((event, info))

    async def sign(request):
        assert "signature" not in request.headers
        request.headers["signature"] = "signed"
        await request.extensions["trace"]("signed", {"a": 1})

    inner = scripted((sign, 503), (sign, 200))
    extensions = {"trace": trace, "sni_hostname": "other"}
    response = await inner.client().get(URL, timeout=7, extensions=extensions)
    assert events == [("signed", {"a": 1})] * 2
    assert response.request.extensions["trace"] is trace
    for request in inner.requests:
        assert request.extensions["timeout"]["read"] == 7
        assert request.extensions["sni_hostname"] == "other"


@pytest.mark.parametrize(
    "event",
    [
        "proxy.start_tls.started",
        "socks.setup_socks5_connection.started",
        "http2.receive_response_headers.started",
        "http11.receive_response_headers.started",
    ],
)
async def test_no_wait_for_the_network_delays_a_cancellation(
    scripted, autojump_clock, event
):
    async def stuck(request):
        await request.extensions["trace"](event, {})
        await trio.sleep_forever()

    with trio.move_on_after(0.5):
        await scripted((stuck, 200)).client().get(URL)
    assert trio.current_time() == 0.5


async def test_slow_cleanup_in_one_call_holds_no_other_up(scripted, autojump_clock):
    async def slow_to_stop(request):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(50)

    client = scripted((slow_to_stop, 200), (0, 200), (0, 200)).client()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.get, URL)
        await trio.sleep(2.1)
        await client.get(URL)
        assert trio.current_time() == 2.1


async def test_the_inner_transport_is_opened_and_closed(scripted):
    inner = scripted()
    async with inner.client():
        pass
    await inner.client().aclose()
    assert inner.life == ["entered", "closed", "closed"]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (TypeError, {"transport": Unprintable()}),
        (TypeError, {"hedger": Hedger}),
        (ValueError, {"max_attempts": 0}),
        (TypeError, {"methods": "GET"}),
        (TypeError, {"methods": [b"GET"]}),
    ],
)
def test_bad_arguments(httpx, error, options):
    with pytest.raises(error, match=next(iter(options))):
        hedged(httpx, **options)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_under_asyncio_it_says_that_it_needs_trio(scripted, method):
    with pytest.raises(RuntimeError, match="needs Trio"):
        asyncio.run(scripted().client().request(method, URL))


def test_a_sync_transport_or_the_other_librarys_is_refused(httpx):
    other = __import__({"httpx": "httpx2", "httpx2": "httpx"}[httpx.__name__])
    for transport in (httpx.BaseTransport(), other.AsyncBaseTransport()):
        with pytest.raises(TypeError, match=f"an {httpx.__name__}.AsyncBaseTransport"):
            hedged(httpx, transport)


@pytest.mark.parametrize("kind", [Problems, Unprintable])
@pytest.mark.parametrize("transient", [False, True])
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_an_unusual_error_comes_out_as_it_is(
    httpx, scripted, autojump_clock, caplog, kind, transient, method
):
    bases = (kind, httpx.ReadError) if transient else (kind,)
    errors = [type("Unusual", bases, {})("odd") for _ in range(2)]
    with pytest.raises(kind) as caught:
        await scripted(*[(1, each) for each in errors]).client().request(method, URL)
    failed_over = transient and method == "GET"
    assert caught.value is errors[failed_over]
    assert [id(each) for _, each in logged(caplog)] == [id(errors[0])] * failed_over


async def test_a_call_that_ends_before_its_hedge_starts_one_task(
    scripted, autojump_clock
):
    class Counter(trio.abc.Instrument):
        def task_spawned(self, task):
            tasks.append(task)

    tasks, client = [], scripted(*[(1, 200)] * 4).client()
    trio.lowlevel.add_instrument(Counter())
    for method in ("GET", "GET", "POST", "POST"):
        await client.request(method, URL)
    assert len(tasks) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("has", "lacks"), [("httpx", "httpx2"), ("httpx2", "httpx")])
def test_each_module_needs_only_its_own_library_and_names_its_extra(has, lacks):
    done = run_script(
        f"""
        import sys
        sys.modules["{lacks}"] = sys.modules["{lacks.replace("x", "core")}"] = None
        from trio_abandon.{has} import HedgedTransport
        from {has} import MockTransport
        print(type(HedgedTransport(MockTransport(print))).__name__)
        import trio_abandon.{lacks}
        """
    )
    assert done.stdout == "HedgedTransport\n"
    last_line = done.stderr.splitlines()[-1]
    assert f"needs {lacks}: pip install 'trio_abandon[{lacks}]'" in last_line
