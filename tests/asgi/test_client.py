"""What a hang-up and the deadline header cancel, and `set_timeout`."""

import math
from contextlib import aclosing, nullcontext
from contextvars import copy_context
from functools import partial

import pytest
import trio
from starlette.background import BackgroundTask
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.responses import StreamingResponse

from trio_abandon import CancelToken, TokenCancelled
from trio_abandon.asgi import CancelMiddleware, current_token, set_timeout

from .exchange import DISCONNECT, Exchange, body, respond, start, stuck, upload

HEADER = {"timeout_header": "X-Timeout-Ms"}
ONE_SECOND = [(b"x-timeout-ms", b"1000")]

each_event = pytest.mark.parametrize("event", ["client-disconnected", "deadline"])


class Impatient(Exchange):
    """Its client gives up after a second. It ends a response as Hypercorn does."""

    def __init__(self, event, *messages, **scope):
        headers = ONE_SECOND if event == "deadline" else []
        super().__init__(*messages or [upload()], headers=headers, **scope)
        self.event = event

    async def send(self, message):
        await super().send(message)
        if "body" in message and not message.get("more_body"):
            self.put(DISCONNECT)

    async def run(self, app, **options):
        async def hang_up():
            await trio.sleep(1)
            self.put(DISCONNECT)

        if self.event == "client-disconnected":
            trio.lowlevel.spawn_system_task(hang_up)
        return await super().run(app, **HEADER, **options)


@each_event
@pytest.mark.parametrize(
    ("method", "options", "is_cancelled"),
    [
        *((method, {}, True) for method in ["GET", "HEAD", "OPTIONS"]),
        *((method, {}, False) for method in ["POST", "PUT", "PATCH", "DELETE", "X"]),
        ("POST", {"methods": {"post"}}, True),
        ("GET", {"methods": ()}, False),
    ],
)
async def test_only_the_given_methods_are_cancelled(
    autojump_clock, event, method, options, is_cancelled
):
    async def app(receive, send):
        await trio.sleep(2)
        await respond(receive, send)
        await trio.sleep(1)  # a background task

    exchange = await Impatient(event, method=method).run(app, **options)
    assert exchange.token.reason == event
    assert exchange.reason == (event if is_cancelled else None)
    assert trio.current_time() == (1 if is_cancelled else 3)
    if event == "deadline":
        assert (exchange.statuses(), exchange.times) == ([504], [1, 1])
    else:  # a client that has closed only its sending half still reads this
        assert exchange.statuses() == ([] if is_cancelled else [200])


@each_event
async def test_write_opts_in_for_a_part_of_its_work(autojump_clock, event):
    steps = []

    async def app(receive, send):
        try:
            with current_token().fail_on_cancel():
                await trio.sleep_forever()
        finally:
            await trio.sleep(1)
            steps.append("cleaned up")

    exchange = await Impatient(event, method="POST").run(app)
    assert (steps, trio.current_time()) == (["cleaned up"], 2)
    assert exchange.statuses() == ([504] if event == "deadline" else [])


@each_event
@pytest.mark.parametrize("operator", ["deadline", "deploy", "set_timeout"])
async def test_operator_still_cancels_a_handler_that_ran_on(
    autojump_clock, event, operator
):
    shutdown = CancelToken()

    async def app(receive, send):
        await trio.sleep(2)
        if operator == "deploy":
            shutdown.cancel("deploy")
        elif operator == "set_timeout":
            set_timeout(2)
        await trio.sleep_forever()

    exchange = Impatient(event, method="POST")
    await exchange.run(app, timeout=5, token=shutdown, grace=1)
    assert (exchange.reason, exchange.cancelled_at) == {
        "deadline": ("deadline", 5),
        "deploy": ("deploy", 3),
        "set_timeout": ("deadline", 4),
    }[operator]
    assert exchange.token.reason == event
    assert exchange.statuses() == ([504] if event == "deadline" else [])


async def test_header_stops_counting_when_the_response_begins(autojump_clock):
    async def app(receive, send):
        assert trio.current_effective_deadline() == 1
        await send(start())
        assert trio.current_effective_deadline() == 30
        await trio.sleep(5)
        await send(body(b"ok"))

    exchange = await Impatient("deadline").run(app, timeout=30)
    assert (exchange.sent, exchange.token.reason) == ([start(), body(b"ok")], None)


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST"])
async def test_begun_response_sees_the_disconnect_and_the_servers_error(
    autojump_clock, method
):
    class Spec24(Impatient):
        async def send(self, message):
            if trio.current_time() >= 1:
                raise ConnectionResetError

    async def app(receive, send):
        await send(start())
        assert [await receive(), await receive()] == [upload(), DISCONNECT]
        await send(body(b"more", more=True))

    exchange = Spec24("client-disconnected", method=method)
    with pytest.raises(ConnectionResetError):
        await exchange.run(app)
    assert exchange.reason is None
    # The client of a HEAD has all that it wanted.
    assert exchange.token.cancelled == (method != "HEAD")


async def test_poll_from_a_cancelled_scope_sees_the_disconnect_once(autojump_clock):
    polls = []

    async def app(receive, send):  # as Starlette's `is_disconnected()` does
        await receive()
        for _ in range(3):
            with trio.move_on_after(0):
                polls.append((await receive(), trio.current_time()))
            await trio.sleep(2)

    await Impatient("client-disconnected", method="POST").run(app)
    assert polls == [(DISCONNECT, 2)]


async def test_our_504_is_no_disconnect_until_the_app_responds(autojump_clock):
    async def app(receive, send):  # as Quart is
        async def listen():
            while await receive() != DISCONNECT:
                pass
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            await trio.sleep(5)
            await send(start())
            while True:
                await send(body(b"endless", more=True))
                await trio.sleep(1)

    exchange = await Impatient("deadline", method="POST").run(app, timeout=30)
    assert (exchange.statuses(), trio.current_time()) == ([504], 5)


@pytest.mark.parametrize(
    ("event", "begins_at"),
    [("client-disconnected", 0), ("client-disconnected", 2), ("deadline", 2)],
)
@pytest.mark.parametrize("is_nested", [False, True])
async def test_background_task_of_a_stream_that_was_left_has_no_timeout_or_place(
    autojump_clock, event, begins_at, is_nested
):
    async def endless():
        while True:
            yield "word"
            await trio.sleep(0.3)

    async def bill():
        await trio.sleep(100)
        running.append(middleware.statistics().running)

    async def app(scope, receive, send):
        await receive()
        await trio.sleep(begins_at)
        response = StreamingResponse(words, background=BackgroundTask(bill))
        await response(scope, receive, send)

    running = []
    inner = CancelMiddleware(app, timeout=20) if is_nested else app
    middleware = CancelMiddleware(inner, timeout=30, **HEADER)
    exchange = Impatient(event, method="POST", asgi={})
    async with aclosing(endless()) as words, trio.open_nursery() as nursery:
        nursery.start_soon(middleware, exchange.scope, exchange.receive, exchange.send)
        if event == "client-disconnected":
            await trio.sleep(1)
            exchange.put(DISCONNECT)
    assert running == [0]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_timeout_still_counts_for_a_stream_that_ignores_the_hang_up(
    autojump_clock, is_nested
):
    async def app(scope, receive, send):
        await send(start())
        await trio.sleep(100)

    exchange = Impatient("client-disconnected")
    inner = CancelMiddleware(app) if is_nested else app
    await exchange.run(partial(inner, exchange.scope), timeout=5)
    assert (exchange.reason, exchange.cancelled_at) == ("deadline", 5)


async def test_timeout_still_counts_for_a_write_that_knows_of_the_hang_up(
    autojump_clock,
):
    async def app(receive, send):
        assert [await receive(), await receive()] == [upload(), DISCONNECT]
        await trio.sleep(100)

    exchange = await Impatient("client-disconnected", method="POST").run(app, timeout=5)
    assert (exchange.reason, exchange.cancelled_at) == ("deadline", 5)


@pytest.mark.parametrize(("error", "statuses"), [(None, []), (KeyError, [500])])
async def test_write_that_stops_for_a_hang_up_is_no_server_error(
    autojump_clock, error, statuses
):
    async def chat(scope, receive, send):
        try:
            with current_token().fail_on_cancel():
                await trio.sleep_forever()
        finally:
            if error is not None:
                raise error

    exchange = Impatient("client-disconnected", method="POST")
    with pytest.raises(error) if error else nullcontext():
        await exchange.run(partial(ServerErrorMiddleware(chat), exchange.scope))
    assert exchange.statuses() == statuses


@pytest.mark.parametrize("last", [upload(b"end"), DISCONNECT])
async def test_our_504_does_not_cut_an_upload_short(autojump_clock, last):
    pieces = [upload(bytes(2**16), more=True) for _ in range(40)]
    exchange = Impatient("deadline", *pieces, method="POST")

    async def app(receive, send):
        await trio.sleep(2)
        assert exchange.sent[1]["body"] == b"Gateway Timeout\n"
        exchange.put(last)
        assert [await receive() for _ in range(41)] == [*pieces, last]

    await exchange.run(app)
    assert (exchange.times, exchange.sent[2]["body"]) == ([1, 1, 2], b"")


@pytest.mark.parametrize(
    ("header", "leaves_at", "reason"),
    [
        (b"1000", 0.95, "deadline"),
        (b"1000", 0.85, "client-disconnected"),
        (b"40", 0.035, "deadline"),
        (b"40", 0.02, "client-disconnected"),
    ],
)
async def test_hang_up_at_the_clients_own_deadline_is_that_deadline(
    autojump_clock, header, leaves_at, reason
):
    exchange = Exchange(upload(), headers=[(b"x-timeout-ms", header)])

    async def app(receive, send):
        await trio.sleep(leaves_at)
        exchange.put(DISCONNECT)
        await trio.sleep_forever()

    await exchange.run(app, **HEADER)
    assert (exchange.reason, exchange.token.reason) == (reason, reason)
    assert (exchange.cancelled_at, exchange.sent) == (leaves_at, [])


@each_event
async def test_write_runs_on_under_two_middlewares(autojump_clock, event):
    exchange = Impatient(event, method="POST", asgi={})

    async def write(scope, receive, send):
        await trio.sleep(2)
        with pytest.raises(TokenCancelled, match=event):
            current_token().raise_if_cancelled()
        await respond(receive, send)

    async def router(receive, send):
        await CancelMiddleware(write)({**exchange.scope}, receive, send)

    await exchange.run(router)
    assert trio.current_time() == 2
    assert exchange.statuses() == [504 if event == "deadline" else 200]


@pytest.mark.parametrize("from_thread", [False, True])
@pytest.mark.parametrize("timeout", [None, 3])
@pytest.mark.parametrize(("seconds", "ends_at"), [(0, 2), (0.5, 2.5), (9, 11)])
async def test_set_timeout_counts_from_now(
    autojump_clock, from_thread, timeout, seconds, ends_at
):
    async def app(receive, send):
        await trio.sleep(2)
        if from_thread:
            autojump_clock.autojump_threshold = math.inf
            try:
                await trio.to_thread.run_sync(set_timeout, seconds)
            finally:
                autojump_clock.autojump_threshold = 0
        else:
            set_timeout(seconds)
        await trio.sleep_forever()

    exchange = await Exchange().run(app, timeout=timeout)
    assert (exchange.reason, exchange.cancelled_at) == ("deadline", ends_at)
    assert exchange.statuses() == [504]


async def test_set_timeout_none_lifts_every_middlewares_timeout(autojump_clock):
    exchange = Exchange(asgi={})

    async def events(scope, receive, send):
        await send(start())
        set_timeout(None)
        await trio.sleep(100)
        await send(body())
        set_timeout(1)  # too late to count
        await trio.sleep(100)

    async def router(receive, send):
        await CancelMiddleware(events, timeout=1)({**exchange.scope}, receive, send)

    await exchange.run(router, timeout=2)
    assert (exchange.times, trio.current_time()) == ([0, 100], 200)


async def test_set_timeout_leaves_the_header_and_revives_nothing(autojump_clock):
    async def app(receive, send):
        set_timeout(None)
        try:
            await trio.sleep_forever()
        finally:
            set_timeout(50)
            await trio.sleep(5)

    exchange = await Impatient("deadline").run(app, timeout=30)
    assert (exchange.cancelled_at, exchange.statuses()) == (1, [504])


async def test_set_timeout_says_what_is_wrong():
    with pytest.raises(RuntimeError, match=r"set_timeout\(\) works only in"):
        set_timeout(1)
    with pytest.raises(ValueError, match="seconds must"):
        set_timeout(math.nan)


def test_set_timeout_after_the_run_has_ended_does_nothing():
    async def app(receive, send):
        contexts.append(copy_context())

    contexts = []
    exchange = trio.run(Exchange().run, app)
    contexts[0].run(set_timeout, 0)
    assert not exchange.token.cancelled


async def test_cleanup_can_still_receive_when_the_server_cancels(autojump_clock):
    exchange = Exchange()

    async def app(receive, send):
        try:
            await stuck(receive, send)
        finally:
            with trio.fail_after(5, shield=True):
                exchange.put(upload(b"late"))
                assert await receive() == upload(b"late")

    with trio.move_on_after(1):
        await exchange.run(app)
    assert trio.current_time() == 1
