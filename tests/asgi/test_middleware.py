"""Arguments, the deadline header, tokens and errors."""

import asyncio
import gc
import itertools
import linecache
import math
import signal
import sys
import weakref
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import trio
from trio.lowlevel import checkpoint, current_statistics, currently_ki_protected
from trio.testing import wait_all_tasks_blocked

from trio_abandon import CancelToken, TokenCancelled, dump, gather
from trio_abandon.asgi import CancelMiddleware, current_token

from ..helpers import PATIENCE, Problems, run_script
from .exchange import DISCONNECT, Exchange, body, respond, start, stuck, upload

HEADER = {"timeout_header": "X-Timeout-Ms"}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"app": None}, TypeError),
        ({"token": "stop"}, TypeError),
        ({"grace": -1}, ValueError),
        ({"timeout": math.nan}, ValueError),
        ({"timeout": "5"}, TypeError),
        ({"timeout_header": b"x"}, TypeError),
        ({"timeout_header": ""}, ValueError),
        ({"timeout_header": "X-Timeout: "}, ValueError),
        ({"timeout_header": "é"}, ValueError),
        ({"methods": "GET"}, TypeError),
        ({"methods": None}, TypeError),
        ({"methods": [b"GET"]}, TypeError),
        ({"max_requests": 0}, ValueError),
        ({"max_requests": 1.5}, TypeError),
        ({"max_wait": -1}, ValueError),
        ({"error_app": 503}, TypeError),
        ({"error_app": respond}, TypeError),
    ],
)
def test_bad_argument_is_named(options, error):
    with pytest.raises(error, match=f"^(each of )?{next(iter(options))} must"):
        CancelMiddleware(**{"app": respond, **options})


def test_it_says_that_it_needs_trio():
    with pytest.raises(RuntimeError, match="CancelMiddleware needs Trio"):
        asyncio.run(Exchange().run(respond))


@pytest.mark.slow
def test_an_asyncio_server_does_not_start():
    from hypercorn.asyncio import serve
    from hypercorn.config import Config
    from hypercorn.utils import LifespanFailureError

    config = Config.from_mapping(bind="127.0.0.1:0", errorlog=None)
    server = serve(CancelMiddleware(respond), config, shutdown_trigger=asyncio.Future)
    with pytest.raises(LifespanFailureError, match=r"needs Trio.*--worker-class trio"):
        asyncio.run(asyncio.wait_for(server, PATIENCE))


@pytest.mark.slow
def test_it_imports_no_client_server_or_framework():
    done = run_script("""
        import sys, trio_abandon.asgi
        print({"httpx", "httpx2", "hypercorn", "h2", "starlette"} & set(sys.modules))
    """)
    assert (done.stdout, done.stderr) == ("set()\n", "")


async def test_there_is_no_token_outside_a_request():
    await Exchange().run(respond)
    with pytest.raises(RuntimeError, match="only in an HTTP request"):
        current_token()


@pytest.mark.parametrize(
    ("values", "timeout", "seconds"),
    [
        ([b"1500"], 30, 1.5),
        ([b"0"], 30, 0),
        ([b"99000"], 30, 30),
        ([b"99000"], None, 99),
        ([b"1", b"1"], 30, 30),
        *(
            ([value], 30, 30)
            for value in [
                *(b"", b"nan", b"inf", b"-1", b"+1", b"1.5", b"1e3", b"1_0", b"1,1"),
                *(b"\xb2", "\u0661".encode(), b"9" * 5000, b"0" * 5000 + b"1"),
            ]
        ),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_header_can_only_shorten(values, timeout, seconds, autojump_clock):
    exchange = Exchange(headers=[(b"X-timeout-ms", value) for value in values])
    await exchange.run(stuck, timeout=timeout, **HEADER)
    assert (exchange.reason, exchange.times) == ("deadline", [seconds] * 2)
    headers = [
        (b"content-type", b"text/plain; charset=utf-8"),
        (b"content-length", b"16"),
    ]
    assert exchange.sent == [
        start(504, headers=headers),
        {"type": "http.response.body", "body": b"Gateway Timeout\n"},
    ]


@pytest.mark.parametrize("blocks_the_loop", [0, 2])
async def test_subtask_finds_the_deadline_in_the_token_at_once(
    autojump_clock, blocks_the_loop
):
    reasons = []

    async def subtask():
        token = current_token()
        try:
            await trio.sleep_forever()
        finally:
            reasons.append(token.reason)

    async def app(receive, send):
        autojump_clock.jump(blocks_the_loop)
        await (subtask() if blocks_the_loop else gather(subtask))

    for _ in range(30):  # Trio runs the tasks that wake together in a random order
        await Exchange().run(app, timeout=1)
    assert reasons == ["deadline"] * 30


@pytest.mark.parametrize("then", ["responds", "returns", "waits"])
async def test_deadline_that_passes_while_the_app_blocks_the_loop(mock_clock, then):
    async def app(receive, send):
        mock_clock.jump(2)
        if then == "returns":
            with trio.CancelScope(shield=True):
                await checkpoint()
        else:
            await (respond if then == "responds" else stuck)(receive, send)

    exchange = await Exchange().run(app, timeout=1)
    assert (exchange.statuses(), exchange.token.reason) == ([504], "deadline")


async def test_answer_is_on_time_while_the_app_unwinds_slowly(autojump_clock):
    async def app(receive, send):
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
            await respond(receive, send)

    exchange = await Exchange().run(app, timeout=1)
    assert (exchange.statuses(), exchange.times) == ([504], [1, 1])
    assert trio.current_time() == 10


async def test_grace_counts_from_the_cancel_and_new_requests_get_none(
    autojump_clock, nursery
):
    shutdown, reason = CancelToken(), ["any", "object"]
    slow, quick, new = Exchange(), Exchange(), Exchange()

    async def quick_app(receive, send):
        await trio.sleep(4)
        assert not current_token().cancelled
        await respond(receive, send)

    nursery.start_soon(lambda: slow.run(stuck, token=shutdown, grace=3))
    nursery.start_soon(lambda: quick.run(quick_app, token=shutdown, grace=3))
    await trio.sleep(2)
    shutdown.cancel(reason)
    await new.run(None, token=shutdown, grace=3)
    await trio.sleep(10)
    assert [(each.statuses(), each.times[0]) for each in (new, quick, slow)] == [
        ([503], 2),
        ([200], 4),
        ([503], 5),
    ]
    assert (slow.token.reason, slow.token.origin) == (reason, shutdown.origin)
    assert slow.reason == str(reason)


@pytest.mark.parametrize("waits", [False, True])
async def test_handler_can_cancel_its_own_request(autojump_clock, waits):
    async def app(receive, send):
        if waits:
            await trio.sleep(1)
        current_token().cancel("deadline")  # only our own deadline is a 504
        await respond(receive, send)

    exchange = await Exchange().run(app)
    assert (exchange.statuses(), exchange.reason) == ([503], "deadline")


async def test_token_cancelled_from_a_thread_cancels_the_handler():
    async def app(receive, send):
        await trio.to_thread.run_sync(current_token().cancel, "quota")
        await trio.sleep_forever()

    exchange = await Exchange().run(app)
    assert (exchange.statuses(), exchange.reason) == ([503], "quota")


async def test_loop_that_never_blocks_still_hears_of_a_disconnect():
    async def app(receive, send):
        for _ in range(100):
            await checkpoint()

    exchange = await Exchange(upload(), DISCONNECT).run(app)
    assert (exchange.reason, exchange.sent) == ("client-disconnected", [])


async def test_cancellation_from_outside_goes_on_and_reaches_the_token(autojump_clock):
    exchange = Exchange()
    with trio.move_on_after(1) as outer:
        await exchange.run(stuck, timeout=5)
    assert outer.cancelled_caught
    assert (exchange.token.reason, exchange.sent) == ("deadline", [])


@pytest.mark.parametrize(
    ("reason", "statuses"),
    [("deadline", [504]), ("deploy", [503]), ("client-disconnected", [])],
)
async def test_inner_middleware_hears_the_outer_ones_reason(
    autojump_clock, reason, statuses
):
    exchange, shutdown, heard = Exchange(upload(), asgi={}), CancelToken(), []

    async def sync_endpoint(scope, receive, send):
        if reason == "deploy":
            shutdown.cancel(reason)
        elif reason == "client-disconnected":
            exchange.put(DISCONNECT)
        with trio.move_on_after(5, shield=True):
            heard.append(await current_token().wait_cancelled())
        current_token().raise_if_cancelled()

    async def router(receive, send):
        mounted = CancelMiddleware(sync_endpoint, timeout=9)
        await mounted({**exchange.scope, "root_path": "/v2"}, receive, send)

    await exchange.run(router, timeout=1, token=shutdown)
    assert (heard, exchange.statuses()) == ([reason], statuses)


async def test_request_made_in_process_by_a_cancelled_one_is_served(autojump_clock):
    audit = Exchange(asgi={})

    async def app(receive, send):
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
            await audit.run(respond)

    assert (await Exchange(asgi={}).run(app, timeout=1)).statuses() == [504]
    assert audit.statuses() == [200]


@pytest.mark.parametrize(("timeout", "status"), [(1, 504), (9, 503)])
async def test_error_app_sends_the_answer(autojump_clock, timeout, status):
    def error_app(code):
        async def answer(scope, receive, send):
            assert scope is exchange.scope
            assert (await receive())["body"] == b""
            with trio.move_on_after(1):
                await receive()
            await send(start(code))
            await send(body(current_token().reason.encode()))

        return answer

    async def app(receive, send):
        await trio.sleep(2)
        shutdown.cancel("deploy")
        await trio.sleep_forever()

    exchange, shutdown = Exchange(upload(b"the handler's")), CancelToken()
    await exchange.run(app, timeout=timeout, token=shutdown, error_app=error_app)
    reason = b"deadline" if status == 504 else b"deploy"
    assert exchange.sent == [start(status), body(reason)]


async def test_error_app_that_fails_does_not_cut_a_write(autojump_clock):
    exchange = Exchange(upload(), method="POST", headers=[(b"x-timeout-ms", b"1")])
    with pytest.raises(KeyError, match="504"):
        await exchange.run(lambda *_: trio.sleep(5), error_app={}.__getitem__, **HEADER)
    assert trio.current_time() == 5


@pytest.mark.parametrize("stray", [False, True])
async def test_token_cancelled_is_taken_out_of_a_group(autojump_clock, stray):
    async def app(receive, send):
        current_token().cancel()
        errors = [TokenCancelled(current_token()), *[KeyError()] * stray]
        raise ExceptionGroup("", errors)

    with pytest.RaisesGroup(KeyError) if stray else nullcontext():
        await Exchange().run(app)


@dataclass(frozen=True)
class Frozen(Exception):
    pass


@pytest.mark.parametrize("when", ["at once", "later", "in cleanup"])
@pytest.mark.parametrize(
    "make", [KeyError, Problems, Frozen, lambda: ExceptionGroup("", [KeyError()])]
)
async def test_error_of_the_app_comes_out_as_it_is(autojump_clock, when, make):
    error, exchange = make(), Exchange()

    async def app(receive, send):
        try:
            if when != "at once":
                await trio.sleep(1 if when == "later" else 10)
        finally:
            raise error

    with pytest.raises(type(error)) as caught:
        await exchange.run(app, timeout=5)
    # Any cancel scope that was cancelled copies a group, to take its `Cancelled` out.
    assert getattr(caught.value, "exceptions", caught.value) == getattr(
        error, "exceptions", error
    )
    assert exchange.statuses() == ([504] if when == "in cleanup" else [])


@pytest.mark.parametrize("streams", [False, True])
async def test_error_after_a_cancel_survives_the_apps_own_500(autojump_clock, streams):
    async def app(receive, send):
        try:
            with trio.CancelScope(shield=True):  # as a sync endpoint is
                await trio.sleep(2)
            raise KeyError
        except KeyError:  # as Starlette does
            await send(start(500))
            await send(body(more=streams))
            raise

    exchange = Exchange()
    with nullcontext() if streams else pytest.raises(KeyError):
        await exchange.run(app, timeout=1)
    assert exchange.statuses() == [504]


async def test_only_the_requests_own_token_cancelled_is_absorbed(autojump_clock):
    other = CancelToken()
    other.cancel("other")

    async def app(receive, send):
        try:
            await trio.sleep_forever()
        finally:
            (token or current_token()).raise_if_cancelled()

    token = None
    assert (await Exchange().run(app, timeout=1)).statuses() == [504]
    token = other
    with pytest.raises(Exception, match="other"):
        await Exchange().run(app, timeout=1)


async def test_dump_sees_the_handlers_line(nursery):
    nursery.start_soon(Exchange().run, stuck)
    await wait_all_tasks_blocked()
    assert "in stuck: await trio.sleep_forever()" in str(dump())


@pytest.mark.parametrize("waits", [False, True])
async def test_nothing_stays_behind_on_a_long_lived_token(autojump_clock, waits):
    shutdown, tokens = CancelToken(), []
    before = current_statistics().tasks_living

    async def app(scope, receive, send):
        tokens.append(weakref.ref(current_token()))
        if waits:
            await trio.sleep(1)
        await send(start())
        await send(body())

    middleware = CancelMiddleware(app, token=shutdown, grace=1, timeout=9)
    for exchange in [Exchange(upload()) for _ in range(20)]:
        await middleware(exchange.scope, exchange.receive, exchange.send)
        assert current_statistics().tasks_living == before
    gc.collect()
    assert [token() for token in tokens] == [None] * 20


def test_request_in_a_system_task_ends_with_the_run():
    exchange = Exchange()

    async def app(receive, send):
        with trio.CancelScope(shield=True):
            for _ in range(30):  # the run ends meanwhile, and starts no more tasks
                await checkpoint()
        await trio.sleep_forever()

    async def main():
        trio.lowlevel.spawn_system_task(exchange.run, app)

    trio.run(main)
    assert exchange.token.cancelled


@pytest.mark.slow
def test_ctrl_c_at_each_line_of_ours_comes_out_as_it_is():
    async def app(receive, send):
        with trio.CancelScope():
            await receive()
            await trio.sleep(1e-9)
            await respond(receive, send)

    def interrupt(frame, event, arg):
        nonlocal lines
        if "_asgi" not in frame.f_code.co_filename:
            return None
        # Trio defers a Ctrl-C in protected code. One that comes as a `with` block is
        # entered or left is CPython's to lose.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and "with " not in source and not currently_ki_protected():
            lines -= 1
            if lines == -1:
                raise KeyboardInterrupt
        return interrupt

    async def main():
        earlier = sys.gettrace()
        sys.settrace(interrupt)
        try:
            await Exchange(upload()).run(app, timeout=30, token=CancelToken())
        except KeyboardInterrupt:
            return "interrupted"
        finally:
            sys.settrace(earlier)
            assert current_statistics().tasks_living == 3  # this one and Trio's own

    for point in itertools.count():
        lines = point
        if trio.run(main) is None:
            break
    assert lines >= 0 < point


def test_ctrl_c_while_our_tasks_end_keeps_the_apps_error():
    @trio.lowlevel.enable_ki_protection  # so Trio delivers it to the task that waits
    async def receive():
        try:
            await trio.sleep_forever()
        finally:
            signal.raise_signal(signal.SIGINT)
            with trio.CancelScope(shield=True):
                await trio.testing.wait_all_tasks_blocked()

    async def app(receive, send):
        raise KeyError

    async def main():
        exchange = Exchange()
        exchange.receive = receive
        with pytest.raises(KeyboardInterrupt) as caught:
            await exchange.run(app)
        assert isinstance(caught.value.__context__, KeyError)
        assert not caught.value.__suppress_context__

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trio.run(main)
    finally:
        signal.signal(signal.SIGINT, earlier)


async def test_token_that_is_kept_does_not_keep_its_request(autojump_clock):
    class Scope(dict):
        pass

    exchange = Exchange()
    exchange.scope = Scope(exchange.scope)
    await exchange.run(lambda *_: trio.sleep(1))
    token, scope = exchange.token, weakref.ref(exchange.scope)
    del exchange
    await checkpoint()
    gc.collect()
    assert (scope(), token.cancelled) == (None, False)
