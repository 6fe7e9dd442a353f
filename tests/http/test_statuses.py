"""The statuses that start no further attempt, and ``Retry-After``."""

import itertools
import time
from email.utils import formatdate
from functools import partial

import httpx2
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from trio_abandon import Hedger
from trio_abandon._http._exchange import READ_AHEAD_LIMIT as LIMIT
from trio_abandon._http._overload import pause_asked_for

from ..helpers import PATIENCE, logged
from .http_server import serve
from .tools import URL, hedged, ticks

REFUSALS = [408, 409, 429, 500, 501, 505, 529, 599]


@pytest.mark.parametrize("status", REFUSALS)
async def test_a_refusal_waits_for_running_attempts_and_starts_none(
    scripted, autojump_clock, status
):
    inner, hedger = scripted((9, 200), (0, status)), Hedger(delay=2)
    response = await inner.client(hedger, max_attempts=5).get(URL)
    assert (response.text, inner.starts) == ("attempt 0", [0, 2])
    assert hedger.statistics().hedges == 1
    assert inner.closed_each_once()

    inner = scripted((1, status))
    assert (await inner.client().get(URL)).status_code == status
    assert (inner.starts, trio.current_time()) == ([9], 10)


@pytest.mark.parametrize("status", [204, 304, 399, 600])
async def test_other_statuses_win_at_once(scripted, autojump_clock, status):
    response = await scripted((9, 200), (0, status)).client().get(URL)
    assert (response.status_code, trio.current_time()) == (status, 2)


@pytest.mark.parametrize("status", [400, 401, 403, 404, 412, 422, 499])
async def test_any_4xx_to_an_extra_attempt_is_a_refusal(
    scripted, autojump_clock, status
):
    inner = scripted((9, 200), (0, status))
    response = await inner.client(max_attempts=5).get(URL)
    assert (response.text, inner.starts) == ("attempt 0", [0, 2])
    assert inner.closed_each_once()


@pytest.mark.parametrize("status", [400, 401, 403])
async def test_a_first_attempt_that_its_hedge_overtook_may_be_the_duplicate(
    scripted, autojump_clock, status
):
    assert (await scripted((3, status), (2, 200)).client().get(URL)).status_code == 200

    response = await scripted((3, status), (2, 500)).client().get(URL)
    assert response.text == "attempt 0"

    hedger = Hedger(delay=2)
    inner = scripted((1, status))
    assert (await inner.client(hedger).get(URL)).status_code == status
    assert len(inner.requests) == 1


async def test_another_4xx_to_the_first_attempt_is_an_answer(scripted, autojump_clock):
    response = await scripted((3, 404), (9, 200)).client().get(URL)
    assert (response.status_code, trio.current_time()) == (404, 3)


@pytest.mark.parametrize("status", [502, 503, 504])
async def test_x_should_retry_can_forbid_another_attempt(
    scripted, autojump_clock, status
):
    no, yes = ("X-Should-Retry", "false"), ("X-Should-Retry", "true")
    inner = scripted((0, status, no), (0, status, yes), (0, 200))
    client = inner.client()
    assert (await client.get(URL)).status_code == status
    assert (await client.get(URL)).text == "attempt 2"

    inner = scripted((9, 200), (0, status, no))
    assert (await inner.client(max_attempts=3).get(URL)).text == "attempt 0"


@pytest.mark.parametrize(
    ("steps", "answer", "when"),
    [
        ([(3, 409), (5, 200)], 1, 7),
        ([(3, 429), (5, 404)], 0, 7),
        ([(9, 404), (0, 404)], 0, 9),
        ([(1, "ConnectError"), (1, 404)], 1, 2),
        ([(9, 500), (0, 429)], 0, 9),
        ([(9, 503), (0, 429)], 0, 9),
        ([(3, 429), (5, 500)], 0, 7),
        ([(3, 429), (5, 503)], 0, 7),
        ([(3, 429), (5, "ReadError")], 0, 7),
        ([(3, 429), (1, 500)], 0, 3),
        ([(6, 503), (3, 429), (5, 504)], 0, 9),
        ([(6, "ReadError"), (3, 429), (5, 200)], 2, 9),
        # The first attempt had failed and been replaced before the refusal came.
        ([(1, 503), (1, 429)], 1, 2),
        ([(1, "ConnectError"), (1, 429)], 1, 2),
    ],
)
async def test_if_none_does_better_the_first_answer_stands(
    scripted, autojump_clock, steps, answer, when
):
    inner = scripted(*steps)
    response = await inner.client(max_attempts=len(steps)).get(URL)
    assert (response.status_code, response.text, trio.current_time()) == (
        steps[answer][1],
        f"attempt {answer}",
        when,
    )
    assert inner.closed_each_once()


@pytest.mark.parametrize("third", [(5, 503), (5, "ConnectError")])
async def test_a_refusal_that_the_hedge_caused_does_not_hide_the_first_error(
    httpx, scripted, autojump_clock, third
):
    inner = scripted((6, "ReadTimeout"), (3, 409), third)
    with pytest.raises(httpx.ReadTimeout):
        await inner.client(max_attempts=3).get(URL)
    assert inner.closed_each_once()


async def test_a_refusal_is_no_win_and_no_sample_of_latency(scripted, autojump_clock):
    hedger = Hedger()
    client = scripted(*[(0.001, 429)] * 30).client(hedger)
    for _ in range(30):
        await client.get(URL)
    assert hedger.statistics().delay == float("inf")


async def test_a_hedge_that_is_due_as_the_refusal_comes_is_not_sent(
    scripted, autojump_clock
):
    async def refuse(late, request):
        await request.extensions["trace"]("has a connection", {})
        await trio.sleep(2)
        await ticks(late)

    async def expect_no_answer_yet(request):
        assert not inner.bodies

    for late in [*range(4)] * 5:  # Trio shuffles the tasks of a tick
        inner = scripted((partial(refuse, late), 429), (expect_no_answer_yet, 429))
        assert (await inner.client().get(URL)).text == "attempt 0"
        assert inner.closed_each_once()


@pytest.mark.parametrize("when", [3.5, 4.5, 6])
async def test_a_cancellation_closes_the_kept_response(
    httpx, scripted, autojump_clock, when
):
    inner = scripted((4, 429), (99, 200))
    with trio.move_on_after(when):
        await inner.client().get(URL)
    assert trio.current_time() == when
    assert inner.closed_each_once()


async def test_a_response_that_is_in_memory_already_can_be_kept(httpx, autojump_clock):
    waits = iter([3, 5])

    async def answer(request):
        await trio.sleep(wait := next(waits))
        return httpx.Response(429, text=str(wait))

    transport = hedged(httpx, httpx.MockTransport(answer), hedger=Hedger(delay=2))
    assert (await httpx.AsyncClient(transport=transport).get(URL)).text == "3"


@pytest.mark.parametrize(
    ("body", "second", "answer"),
    [
        ("short", 200, 200),
        ("short", 500, 429),
        ("too long to keep", 200, 429),
        ("broken off", 200, 200),
        ("broken off", 500, None),
    ],
)
async def test_a_kept_response_gives_the_only_slot_to_the_queued_hedge(
    httpx, client_tls, caplog, body, second, answer
):
    order, hedge_started = itertools.count(), trio.Event()
    text = "x" * (2 * LIMIT if body == "too long to keep" else 100_000)

    async def handler(exchange):
        if next(order):
            return await exchange.respond(second, "second")
        await hedge_started.wait()
        await ticks(10)
        await exchange.start(429)
        await exchange.write(text.encode())
        if body != "broken off":
            await exchange.end()
        return None

    limits = httpx.Limits(max_connections=1)
    inner = httpx.AsyncHTTPTransport(verify=client_tls, limits=limits)
    hedger = Hedger(delay=0.001, on_hedge=lambda *_: hedge_started.set())
    async with (
        serve(handler) as server,
        httpx.AsyncClient(transport=hedged(httpx, inner, hedger=hedger)) as client,
    ):
        with trio.fail_after(PATIENCE):
            if answer is None:
                with pytest.raises(httpx.RemoteProtocolError):
                    await client.get(server.url, timeout=None)
            else:
                response = await client.get(server.url, timeout=None)
                assert response.status_code == answer
                assert response.text == (text if answer == 429 else "second")
        assert "Requests: 0 active, 0 queued" in repr(inner._pool)
    assert {level for level, _ in logged(caplog)} <= {"INFO"}


@pytest.mark.parametrize(
    ("body", "slots", "second"),
    [
        ("stalls", 2, 500),
        ("trickles", 2, 500),
        ("trickles", 1, None),
        ("is broken off", 1, 500),
        ("is too long to keep", 2, 200),
    ],
)
async def test_the_body_of_a_kept_response_does_not_decide_the_outcome(
    httpx, client_tls, body, slots, second
):
    """With no `second` status, the hedge times out in the pool's queue."""
    order, hedged_now, refused = itertools.count(), trio.Event(), trio.Event()

    async def handler(exchange):
        if next(order):
            hedged_now.set()
            await refused.wait()
            await ticks(200)
            return await exchange.respond(second)
        if slots > 1:
            await hedged_now.wait()
        await ticks(10)
        await exchange.start(429)
        await exchange.write(b"x" * (2 * LIMIT if "long" in body else 1))
        while body == "trickles":
            await trio.sleep(0.005)
            await exchange.write(b"x")
        return body == "is broken off" or await trio.sleep_forever()

    async def trace(event, info):
        if event.endswith("receive_response_headers.complete"):
            refused.set()

    limits = httpx.Limits(max_connections=slots)
    inner = httpx.AsyncHTTPTransport(verify=client_tls, limits=limits)
    transport = hedged(httpx, inner, hedger=Hedger(delay=0))
    options = {
        "timeout": httpx.Timeout(None, pool=None if second else 0.1),
        "extensions": {"trace": trace},
    }
    async with (
        serve(handler) as server,
        httpx.AsyncClient(transport=transport) as client,
    ):
        with trio.fail_after(PATIENCE):
            async with client.stream("GET", server.url, **options) as response:
                assert response.status_code == (200 if second == 200 else 429)
                if body == "is broken off":
                    with pytest.raises(httpx.RemoteProtocolError):
                        await response.aread()
        assert "Requests: 0 active, 0 queued" in repr(inner._pool)


async def hedges_now(client, inner):
    """Whether a request that takes 3 s is hedged after 2."""
    inner.steps[len(inner.starts) :] = [(3, 200), (0, 200)]
    start = trio.current_time()
    await client.get(URL)
    return trio.current_time() - start == 2


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("status", [429, 502, 503, 504, 529])
@pytest.mark.parametrize("header", [("Retry-After", "8"), ("Retry-After-Ms", "8000")])
async def test_retry_after_pauses_the_hedger(
    scripted, autojump_clock, method, status, header
):
    inner = scripted((0, status, header))
    client = inner.client()
    response = await client.request(method, URL)
    assert (response.status_code, inner.starts) == (status, [0])
    assert response.headers[header[0]] == header[1]
    assert [await hedges_now(client, inner) for _ in range(3)] == [False, False, True]


async def test_a_losers_retry_after_counts_too(scripted, autojump_clock):
    inner = scripted((3, 200), (0, 429, ("Retry-After", "30")))
    client = inner.client()
    assert (await client.get(URL)).status_code == 200
    assert not await hedges_now(client, inner)


@pytest.mark.parametrize("status", [200, 301, 413, 500])
async def test_retry_after_on_another_status_is_not_read(
    scripted, autojump_clock, status
):
    inner = scripted((0, status, ("Retry-After", "30")))
    client = inner.client()
    await client.get(URL)
    assert await hedges_now(client, inner)


@pytest.mark.parametrize(
    ("values", "pause"),
    [
        ([b"soon"], 0),
        ([b"\xff\xfe"], 0),
        (["٣٠".encode()], 0),
        ([b"9" * 5000], 60),
        ([b"10", b"junk", b"20", b"5"], 20),
    ],
)
async def test_an_odd_retry_after_is_ignored_or_capped(
    scripted, autojump_clock, values, pause
):
    inner = scripted((0, 429, *[(b"retry-after", each) for each in values]))
    client = inner.client()
    assert (await client.get(URL)).status_code == 429
    if pause:
        await trio.sleep(pause - 3.5)
        assert not await hedges_now(client, inner)
    assert await hedges_now(client, inner)


@pytest.mark.parametrize(
    ("milliseconds", "pause"), [("250", 0.25), ("0", 0), ("9" * 9, 60), ("soon", 7)]
)
def test_milliseconds_go_before_seconds(milliseconds, pause):
    headers = {"retry-after": "7", "retry-after-ms": milliseconds}
    assert pause_asked_for(httpx2.Response(429, headers=headers)) == pause


def retry_after(value):
    headers = {"retry-after": value.encode()}
    return pause_asked_for(httpx2.Response(429, headers=headers))


@pytest.mark.parametrize(
    "value",
    [
        *["", " ", "0", "-5", "+5", "1e3", "1_0", "0x10", "inf", "nan", "5 s", "5, 6"],
        *["²", "５", "5\n", "\0", "Sun, 06 Nov 1994 08:49:37 GMT"],  # noqa: RUF001
        "Sun, 31 Feb 2999 08:49:37 GMT",
        "Sun, 06 Nov 2999 08:49:37 +9999",
        f"Sun, 06 Nov {'9' * 30} 08:49:37 GMT",
        f"Sun, 06 Nov 2999 08:49:37 +{'9' * 30}",
    ],
)
def test_values_that_ask_for_no_pause(value):
    assert retry_after(value) == 0


@pytest.mark.parametrize(
    ("value", "pause"),
    [("7", 7), (" 007\t", 7), ("1.5", 1.5), ("Fri, 31 Dec 9999 23:59:59 -2359", 60)],
)
def test_values_that_ask_for_one(value, pause):
    assert retry_after(value) == pause


@pytest.mark.parametrize(
    "write",
    [
        lambda when: formatdate(when, usegmt=True),
        lambda when: time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(when)),
        lambda when: time.asctime(time.gmtime(when)),
    ],
)
def test_each_of_the_three_date_formats(write):
    start = time.time()
    pause = retry_after(write(start + 50))
    assert 49 - (time.time() - start) <= pause <= 50


WORDS = ["Sun,", "06", "Nov", "2999", "06-Nov-99", "08:49", "1.2.3", "GMT", "-", ","]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=7))
def test_no_value_is_an_error(words):
    assert 0 <= retry_after(" ".join(words)) <= 60
