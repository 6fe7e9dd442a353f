"""What the app receives, and when its response counts as begun or complete."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import CancelToken, cancel_reason

from ..helpers import logged
from .exchange import DISCONNECT, Exchange, body, respond, start, stuck, upload

PIECE = b"x" * 2**16
LENGTH = [(b"Content-Length", b"2")]
TRAILERS = {"type": "http.response.trailers", "headers": []}
HINT = {"type": "http.response.early_hint", "links": []}
ZERO_COPY = {"type": "http.response.zerocopysend", "file": None}


@pytest.mark.parametrize(("piece", "held"), [(PIECE, 17), (b"", 4096)], ids=["big", ""])
async def test_buffer_is_bounded_and_loses_nothing(autojump_clock, piece, held):
    messages = [upload(piece, more=True) for _ in range(held + 5)] + [upload()]
    exchange = Exchange(*messages)

    async def app(receive, send):
        await trio.sleep(1)
        assert exchange.unread() == 6
        for message in messages:
            assert await receive() is message
        exchange.put(DISCONNECT)
        await trio.sleep_forever()

    assert (await exchange.run(app)).reason == "client-disconnected"


async def test_disconnect_is_seen_behind_a_body_of_the_stated_size(autojump_clock):
    exchange = Exchange(*[upload(PIECE, more=True)] * 16, upload(), DISCONNECT)
    assert (await exchange.run(stuck, timeout=1)).reason == "client-disconnected"


async def test_cancelled_receive_loses_no_message(autojump_clock):
    exchange = Exchange()

    async def app(receive, send):
        for data in b"a", b"b":
            with trio.move_on_after(1):
                await receive()
            exchange.put(upload(data, more=True))
            await wait_all_tasks_blocked()
            with trio.move_on_after(0):
                await receive()
            assert (await receive())["body"] == data

    await exchange.run(app)


async def test_receive_is_cancelled_by_a_disconnect_or_else_reports_it():
    async def app(receive, send):
        with pytest.raises(trio.Cancelled) as caught:
            await receive()
        assert cancel_reason(caught.value) == "client-disconnected"
        with trio.CancelScope(shield=True):
            assert [await receive(), await receive()] == [DISCONNECT] * 2

    assert (await Exchange(DISCONNECT).run(app)).sent == []


async def test_body_with_a_gap_never_ends_as_if_whole(autojump_clock):
    exchange = Exchange(*[upload(PIECE, more=True)] * 20)

    async def app(receive, send):
        await respond(receive, send)
        await trio.sleep(1)
        assert exchange.unread() == 0
        await receive()  # there is room again
        exchange.put(upload(b"end"), DISCONNECT)
        while (message := await receive()) != DISCONNECT:
            assert message["more_body"]

    await exchange.run(app)


async def test_receive_with_no_checkpoint_cannot_hog_the_loop():
    exchange = Exchange()

    async def receive():
        return upload(PIECE)

    async def app(receive, send):
        await wait_all_tasks_blocked()
        await respond(receive, send)

    exchange.receive = receive
    assert (await exchange.run(app)).statuses() == [200]


@pytest.mark.parametrize("reads", [True, False])
async def test_error_from_receive_goes_to_the_app_or_log(autojump_clock, caplog, reads):
    error = ValueError("too large")

    async def app(receive, send):
        await trio.sleep(1)
        assert (await receive())["body"] == b"a"
        if reads:
            with pytest.raises(ValueError, match="too large"):
                await receive()

    await Exchange(upload(b"a", more=True), error).run(app)
    assert logged(caplog) == ([] if reads else [("INFO", error)])


@pytest.mark.parametrize("event", ["deadline", "client-disconnected"])
@pytest.mark.parametrize(
    ("method", "messages", "complete"),
    [
        ("GET", [start()], False),
        ("GET", [start(), body(b"ok", more=True)], False),
        ("GET", [start(), body(b"ok")], True),
        ("GET", [start(headers=LENGTH), body(b"o", more=True)], False),
        ("GET", [start(headers=LENGTH), body(b"ok", more=True)], True),
        ("GET", [start(headers=[(b"content-length", b"?")])], False),
        ("GET", [start(204)], True),
        ("HEAD", [start(headers=LENGTH), body()], True),
        ("GET", [start(trailers=True, headers=LENGTH), body(b"ok")], False),
        ("GET", [start(trailers=True), body(), TRAILERS], True),
        ("GET", [start(trailers=True), body(), TRAILERS | {"more_trailers": 1}], False),
        ("GET", [start(), {"type": "http.response.pathsend", "path": "/"}], True),
        ("GET", [start(), ZERO_COPY | {"more_body": True}], False),
        ("GET", [start(), ZERO_COPY], True),
    ],
)
async def test_only_a_complete_response_is_safe(
    autojump_clock, event, method, messages, complete
):
    exchange = Exchange(upload(), method=method)

    async def app(receive, send):
        await trio.sleep(1)
        for message in messages:
            await send(message)
        if event == "client-disconnected":
            exchange.put(DISCONNECT)
        await trio.sleep(10)

    await exchange.run(app, timeout=5)
    assert exchange.token.reason == (None if complete else event)
    assert exchange.reason == (None if complete else "deadline")  # never the hang-up
    assert exchange.sent == messages


@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize(
    ("method", "version"), [("HEAD", "1.1"), ("HEAD", "2"), ("GET", "2")]
)
async def test_deadline_holds_until_the_last_message(
    autojump_clock, method, version, leaves
):
    exchange = Exchange(upload(), method=method, http_version=version)

    async def app(receive, send):
        await send(start(headers=LENGTH))
        await send(body(b"ok", more=True))
        if leaves:  # it has all that was promised, so this cancels nothing
            exchange.put(DISCONNECT)
        await trio.sleep(10)

    await exchange.run(app, timeout=5)
    assert (exchange.reason, exchange.cancelled_at) == ("deadline", 5)


async def test_shutdown_cancels_what_runs_after_the_response(autojump_clock):
    shutdown = CancelToken()

    async def app(receive, send):
        await respond(receive, send)
        assert trio.current_effective_deadline() == float("inf")
        shutdown.cancel("deploy")
        await trio.sleep_forever()

    exchange = await Exchange().run(app, token=shutdown, grace=7, timeout=1)
    assert (exchange.reason, exchange.cancelled_at) == ("deploy", 7)
    assert exchange.statuses() == [200]


async def test_headers_that_are_an_iterator_reach_the_server():
    async def app(receive, send):
        await send(start(headers=iter(LENGTH)))

    assert list((await Exchange().run(app)).sent[0]["headers"]) == LENGTH


@pytest.mark.parametrize(("head", "statuses"), [(HINT, [504]), (start(), [200])])
async def test_headers_on_their_way_are_never_cut(autojump_clock, head, statuses):
    class Slow(Exchange):
        async def send(self, message):
            await trio.sleep(2 if message is head else 0)
            await super().send(message)

    async def app(receive, send):
        await send(head)
        await trio.sleep_forever()

    exchange = await Slow(upload()).run(app, timeout=1)
    assert exchange.sent[0] is head
    assert exchange.statuses() == statuses


async def test_server_can_cancel_an_answer_that_is_stuck(autojump_clock):
    class Stalled(Exchange):
        async def send(self, message):
            await trio.sleep(99 if "body" in message else 0)

    async def app(receive, send):
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    with pytest.raises(KeyError), trio.move_on_after(5):
        await Stalled().run(app, timeout=1)
    assert trio.current_time() == 5


async def test_error_from_sending_our_answer(autojump_clock):
    class Broken(Exchange):
        async def send(self, message):
            raise error

    error = ConnectionResetError()  # ASGI's way to say that the client has left
    assert (await Broken().run(stuck, timeout=1)).reason == "deadline"
    error = KeyError()
    with pytest.raises(KeyError):
        await Broken().run(stuck, timeout=1)


@pytest.mark.parametrize(("takes", "cancelled_at"), [(0.5, 0.5), (99, 1)])
async def test_token_gives_the_last_send_a_moment(autojump_clock, takes, cancelled_at):
    class Slow(Exchange):
        async def send(self, message):
            if "body" in message:
                self.token.cancel("stop")
                await trio.sleep(takes)
            await super().send(message)

    async def app(receive, send):
        await respond(receive, send)
        await trio.sleep_forever()

    exchange = await Slow(upload()).run(app)
    assert (exchange.reason, exchange.cancelled_at) == ("stop", cancelled_at)
    assert trio.current_time() == cancelled_at
    assert len(exchange.sent) == (2 if takes < 1 else 1)


async def test_upload_is_drained_for_an_app_that_never_waits(autojump_clock):
    class LikeHypercorn(Exchange):
        async def send(self, message):
            while "body" in message and self.unread():
                await trio.sleep(1)

    exchange = LikeHypercorn(*[upload(PIECE, more=True)] * 30)
    with trio.fail_after(10):
        await exchange.run(respond)
    assert exchange.unread() == 0
