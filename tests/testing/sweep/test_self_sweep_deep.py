"""The library under every pair of accidents: cancels, Ctrl-C, stalls, errors, orders.

The number of runs is about the square of a scenario's steps, and far more for each
task in a batch. So each scenario has two workers at most, and tries one feature.
"""

import math
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import httpx
import pytest
import trio

from trio_abandon import (
    CancelToken,
    Hedger,
    Joiner,
    RateLimited,
    RateLimiter,
    Replicas,
    TokenCancelled,
    as_completed,
    gather,
    hedge,
    map_concurrently,
    open_scope,
    open_token,
    race,
    stall_watchdog,
    to_thread,
)
from trio_abandon.asgi import CancelMiddleware
from trio_abandon.httpx import HedgedTransport
from trio_abandon.testing import StuckCall, sweep_cancellation

from ...helpers import PATIENCE, posix_only
from ...process.test_shells import SLEEP, Witness
from .test_self_sweep import JOINERS, Trickle, Values, results
from .tools import concerns

pytestmark = pytest.mark.slow


def sweep(scenario, **options):
    report = sweep_cancellation(
        scenario,
        depth=2,
        stalls=True,
        ctrl_c=True,
        max_points=30_000,
        thread_wait=PATIENCE,
        **options,
    )
    assert "all with up to 2 deviations" in str(report)
    assert concerns(report) == []
    assert report.points >= 20


@contextmanager
def block_of(trial, *errors):
    """The sweep's block. The scenario goes on after Ctrl-C, and after `errors`."""
    try:
        with trial.cancellable():
            yield
    except* (KeyboardInterrupt, *errors):
        pass


class Work(Values):
    """It can fail. Its `discard` has no await, which Ctrl-C would be free to cut."""

    def __init__(self, trial):
        super().__init__()
        self.trial = trial

    async def make(self, after):
        await trio.sleep(after)
        self.trial.maybe_fail(OSError)
        value = self.new()
        await trio.lowlevel.cancel_shielded_checkpoint()  # so that it can come late
        return value

    def makers(self):
        return [partial(self.make, after) for after in (1, 2)]

    def discard(self, value):
        self.ended.append(value)


# Scopes and their shortcuts.


@pytest.mark.parametrize("name", JOINERS)
def test_joiner(name):
    joiner, kept = JOINERS[name]

    async def scenario(trial):
        work, scope = Work(trial), None
        with block_of(trial, OSError):
            async with open_scope(joiner(), discard=work.discard) as scope:
                subtasks = [scope.fork(make) for make in work.makers()]
            work.ended += kept(scope.result()) if kept else results(subtasks)
        work.check()
        assert scope is None or scope.statistics().running == 0

    sweep(scenario)


@pytest.mark.parametrize("option", ["timeout", "token", "limiter"])
def test_scope_with_an_async_discard(option):
    async def scenario(trial):
        work, limiter = Work(trial), trio.CapacityLimiter(1)

        async def discard(value):
            work.discard(value)
            await trio.sleep(0.1)

        value = {"timeout": 3, "limiter": limiter}.get(option) or trial.token()
        with block_of(trial, OSError, TokenCancelled, trio.TooSlowError):
            options = {"discard": discard, option: value}
            async with open_scope(Joiner.all_successful(), **options) as scope:
                for make in work.makers():
                    scope.fork(make)
            work.ended += scope.result()
        work.check()
        assert limiter.borrowed_tokens == 0

    sweep(scenario)


async def use_gather(work):
    return await gather(*work.makers(), discard=work.discard)


async def use_race(work):
    return [await race(*work.makers(), discard=work.discard)]


async def use_map_concurrently(work):
    return await map_concurrently(work.make, [1, 2], limit=1, discard=work.discard)


async def use_hedge(work):
    fns = partial(work.make, 2), partial(work.make, 0.5)
    return [await hedge(*fns, delay=1, discard=work.discard)]


@pytest.mark.parametrize("use", [use_gather, use_race, use_map_concurrently, use_hedge])
def test_shortcut(use):
    async def scenario(trial):
        work = Work(trial)
        with block_of(trial, OSError):
            work.ended += await use(work)
        work.check()

    sweep(scenario)


def test_as_completed_in_order():
    async def scenario(trial):
        work, got = Work(trial), []
        options = {"limit": 2, "in_order": True, "discard": work.discard}
        with block_of(trial):
            async with as_completed(work.make, [2, 1], **options) as done:
                async for subtask in done:
                    got.append(subtask.item)
                    work.ended += results([subtask])
            assert len(got) == 2
        assert got == [2, 1][: len(got)]
        work.check()

    sweep(scenario)


def test_as_completed_yields_what_was_pulled_before_a_drain():
    async def scenario(trial):
        work, pulled, got = Work(trial), [], []

        async def items():
            for item in 1, 2:
                await trio.sleep(0.5)
                pulled.append(item)
                yield item

        source, drain = items(), trial.token()
        options = {"limit": 1, "drain": drain, "discard": work.discard}
        with block_of(trial):
            async with as_completed(work.make, source, **options) as done:
                async for subtask in done:
                    got.append(subtask.item)
                    work.ended += results([subtask])
            assert got == pulled
            assert drain.cancelled or got == [1, 2]
        assert source.ag_frame is None
        work.check()

    sweep(scenario)


# Tokens.


@pytest.mark.parametrize("grace", [0, 1])
def test_token_to_scope(grace):
    async def scenario(trial):
        token, cancelled_at = CancelToken(trial.token()), []
        token.on_cancel(lambda: cancelled_at.append(trio.current_time()))
        with block_of(trial):
            with token.move_on_cancel(grace=grace) as scope:
                await trio.sleep(2)
            if scope.cancelled_caught:
                assert trio.current_time() >= cancelled_at[0] + grace
            with suppress(TokenCancelled), token.fail_on_cancel(grace=grace):
                await trio.sleep(math.inf if token.cancelled else 2)

    sweep(scenario)


def test_scope_to_token():
    async def scenario(trial):
        token = None
        with block_of(trial), trio.move_on_after(1):
            async with open_token(trial.token()) as token:
                with trio.CancelScope(shield=True):
                    await token.wait_cancelled()
                assert token.reason != "block exited"
        assert token is None or token.cancelled

    sweep(scenario)


def test_a_paused_watchdog_counts_no_time():
    async def scenario(trial):
        token, cancelled_at = CancelToken(), []
        token.on_cancel(lambda: cancelled_at.append(trio.current_time()))
        with block_of(trial):
            async with stall_watchdog(token, 1) as watchdog:
                with watchdog.paused():
                    await trio.sleep(2)
                assert not token.cancelled
                resumed_at = trio.current_time()
                await token.wait_cancelled()
                assert cancelled_at[0] >= resumed_at + 1
        before = token.cancelled
        await trio.sleep(10)
        assert token.cancelled == before

    sweep(scenario)


# Threads.


def assert_idle(limiter):
    statistics = limiter.statistics()
    assert statistics.running == statistics.waiting == statistics.abandoned == 0


@pytest.mark.parametrize("wait_on_abandon", [0, 1])
def test_run_sync(wait_on_abandon):
    async def scenario(trial):
        work, stuck = Work(trial), StuckCall()
        limiter = to_thread.AbandonLimiter(max_running=1)

        def slow():
            stuck()
            return work.new()

        call = partial(
            to_thread.run_sync,
            on_abandon=stuck.release,
            discard=work.discard,
            wait_on_abandon=wait_on_abandon,
            limiter=limiter,
        )
        with block_of(trial, TokenCancelled):
            with trio.move_on_after(1):
                work.ended.append(await call(slow))
            with trial.token().fail_on_cancel():
                work.ended.append(await call(work.new))
        await limiter.wait_abandoned_done()
        work.check()
        assert_idle(limiter)

    sweep(scenario)


def test_two_calls_share_one_slot():
    async def scenario(trial):
        work, limiter = Work(trial), to_thread.AbandonLimiter(max_running=1)

        async def call():
            options = {"discard": work.discard, "limiter": limiter}
            with trio.move_on_after(1):
                work.ended.append(await to_thread.run_sync(work.new, **options))

        async with trio.open_nursery() as outside:
            outside.start_soon(call)
            with block_of(trial):
                await call()
        await limiter.wait_abandoned_done()
        work.check()
        assert_idle(limiter)

    sweep(scenario, slow_threads=True)


def test_submit():
    async def scenario(trial):
        work, stuck = Work(trial), StuckCall()
        limiter = to_thread.AbandonLimiter(max_running=1)

        def slow():
            stuck()
            return work.new()

        futures = []
        with block_of(trial):
            async with open_token(trial.token()) as token:
                options = {"token": token, "discard": work.discard, "limiter": limiter}
                futures += [
                    to_thread.submit(fn, on_abandon=stuck.release, **options)
                    for fn in (slow, work.new)
                ]
                await trio.sleep(1)
                stuck.release()
                await trio.sleep(1)
        for future in futures:
            if not future.cancel():
                work.ended.append(future.result(PATIENCE))
        await limiter.wait_abandoned_done()
        work.check()

    sweep(scenario)


def test_iterator():
    async def scenario(trial):
        got, source = [], (number for number in range(2))
        async with to_thread.wrap_iterator(source) as items:
            with block_of(trial), trio.move_on_after(1):
                async for item in items:
                    got.append(item)
            got += [item async for item in items]
        assert got == [0, 1]

    sweep(scenario, slow_threads=True)


def test_an_iterator_is_closed():
    async def scenario(trial):
        source = (number for number in range(2))
        with block_of(trial), trio.move_on_after(1):
            async with to_thread.wrap_iterator(source) as items:
                assert await anext(items) == 0
        await to_thread.wait_abandoned_done()
        assert source.gi_frame is None

    sweep(scenario, slow_threads=True)


def test_reader():
    async def scenario(trial):
        got = []
        async with to_thread.wrap_reader(Trickle(b"one\nr")) as reader:
            with block_of(trial), trio.move_on_after(1):
                got.append(await reader.readline())
                got.append(await reader.receive_some())
            got += [chunk async for chunk in reader]
        assert b"".join(got) == b"one\nr"

    sweep(scenario, slow_threads=True)


def test_writer():
    async def scenario(trial):
        file, accepted = Trickle(), b""
        with block_of(trial), trio.move_on_after(1):
            async with to_thread.wrap_writer(file) as writer:
                for data in b"one", b"two":
                    await writer.send_all(data)
                    accepted += data
        await to_thread.wait_abandoned_done()
        assert (file.data, file.closed) == (accepted, True)

    sweep(scenario, slow_threads=True)


# Hedges and replicas.


def through_hedger(hedger, method, fn):
    return partial(getattr(hedger, method), partial(fn, 2), partial(fn, 0.5)), None


def through_replicas(hedger, method, fn):
    replicas = Replicas([2, 0.5], hedger=hedger, in_order=True)
    return partial(getattr(replicas, method), fn), replicas


def assert_none_running(hedger, replicas):
    assert hedger.statistics().running == 0
    if replicas is not None:
        assert [row.running for row in replicas.statistics()] == [0, 0]


@pytest.mark.parametrize("through", [through_hedger, through_replicas])
def test_hedged_run(through):
    async def scenario(trial):
        work, hedger = Work(trial), Hedger(delay=1)
        run, replicas = through(hedger, "run", work.make)
        with block_of(trial, OSError):
            work.ended.append(await run(discard=work.discard))
        work.check()
        assert_none_running(hedger, replicas)

    sweep(scenario)


@pytest.mark.parametrize("through", [through_hedger, through_replicas])
def test_hedged_stream(through):
    async def scenario(trial):
        hedger, opened, got = Hedger(delay=1), [], []

        async def chunks(seconds):
            await trio.sleep(seconds)
            trial.maybe_fail(OSError)
            yield seconds
            yield seconds

        @asynccontextmanager
        async def ask(seconds):
            opened.append(source := chunks(seconds))
            try:
                yield source
            finally:
                await source.aclose()
                opened.remove(source)

        stream, replicas = through(hedger, "stream", ask)
        with block_of(trial, OSError):
            async with stream() as winner:
                async for chunk in winner:
                    got.append(chunk)
            assert got in ([2, 2], [0.5, 0.5])
        assert not opened
        assert_none_running(hedger, replicas)

    sweep(scenario)


def test_a_stream_with_a_token_waits_for_its_close():
    async def scenario(trial):
        hedger, opened = Hedger(delay=1), []

        async def ask():
            opened.append("stream")
            try:
                await trio.sleep(0.5)
                yield "chunk"
            finally:
                try:
                    await trio.sleep(0.1)
                finally:
                    opened.remove("stream")

        with block_of(trial, TokenCancelled, trio.TooSlowError):
            async with hedger.stream(ask, token=trial.token(), timeout=3) as winner:
                assert await anext(winner) == "chunk"
        assert not opened
        assert_none_running(hedger, None)

    sweep(scenario)


def test_a_transport_over_replicas_closes_every_response():
    async def scenario(trial):
        opened = []

        class Body(httpx.AsyncByteStream):
            async def aclose(self):
                opened.remove(self)

        async def answer(request):
            await trio.sleep(2 if request.url.port == 1 else 0.5)
            trial.maybe_fail(httpx.ConnectError("refused"))
            opened.append(body := Body())
            await trio.lowlevel.cancel_shielded_checkpoint()
            return httpx.Response(200, stream=body)

        hedger, origins = Hedger(delay=1), ["http://127.0.0.1:1", "http://127.0.0.1:2"]
        replicas = Replicas(origins, hedger=hedger, in_order=True)
        transport = HedgedTransport(httpx.MockTransport(answer), replicas=replicas)
        with block_of(trial, httpx.ConnectError):
            get = httpx.Request("GET", origins[0])
            await (await transport.handle_async_request(get)).aclose()
        assert not opened
        assert_none_running(hedger, replicas)

    sweep(scenario)


# Limits, services and processes.


@pytest.mark.parametrize("event", ["refund", "pause"])
def test_rate_limiter_with_two_buckets(event):
    async def scenario(trial):
        limiter = RateLimiter(1, burst=2, max_wait=5, also={"words": (10, 20)})
        await limiter.acquire(words=20)
        served, refunded = [], []

        async def take():
            with suppress(RateLimited):
                await limiter.acquire(words=10)
                served.append(trio.current_time())
                assert 10 * len(served) <= 10 * served[-1] + sum(refunded) + 1e-6

        async def other():
            await trio.sleep(0.5)
            if event == "refund":
                limiter.refund(words=3)
                refunded.append(3)
            else:
                limiter.pause(1)
            await take()

        async with trio.open_nursery() as outside:
            outside.start_soon(other)
            with block_of(trial):
                await take()
        statistics = limiter.statistics()
        assert (statistics.tasks_waiting, statistics.acquired) == (0, 1 + len(served))

    sweep(scenario)


async def request(middleware, sent, method="GET", hang_up_after=None, yields=True):
    messages = [{"type": "http.request"}]

    async def receive():
        if messages:
            return messages.pop()
        if hang_up_after is None:
            await trio.sleep_forever()
        await trio.sleep_until(hang_up_after)
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message.get("status", "body"))
        if yields:
            await trio.lowlevel.checkpoint()

    await middleware({"type": "http", "method": method, "headers": []}, receive, send)


class App:
    def __init__(self):
        self.running = self.started = self.finished = 0

    async def __call__(self, scope, receive, send):
        self.started += 1
        self.running += 1
        try:
            assert self.running == 1
            await trio.sleep(1)
            self.finished += 1
        finally:
            self.running -= 1
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    def assert_idle(self, middleware):
        statistics = middleware.statistics()
        assert self.running == statistics.running == statistics.waiting == 0


@pytest.mark.parametrize("event", ["deadline", "shutdown"])
def test_the_middleware_answers_once(event):
    async def scenario(trial):
        app, sent = App(), []
        if event == "deadline":
            middleware, refusal = CancelMiddleware(app, timeout=2), 504
        else:
            middleware = CancelMiddleware(app, token=trial.token(), grace=0.5)
            refusal = 503
        with block_of(trial):
            await request(middleware, sent)
            # A response that has begun is broken off: the server gets no more of it.
            assert sent in ([200, "body"], [200], [refusal, "body"])
        assert sent[1:] in ([], ["body"])
        app.assert_idle(middleware)

    sweep(scenario)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_hang_up_never_cuts_a_write(method):
    async def scenario(trial):
        middleware = CancelMiddleware(app := App())
        with block_of(trial):
            await request(middleware, [], method, hang_up_after=0.5)
            assert method == "GET" or app.finished == 1
        app.assert_idle(middleware)

    sweep(scenario)


@pytest.mark.parametrize("inside", ["first", "second"])
def test_the_middleware_sheds_load_and_loses_no_place(inside):
    async def scenario(trial):
        middleware = CancelMiddleware(app := App(), max_requests=1, max_wait=1)
        first, second = [], []

        async def ask(sent):
            if sent is second:
                await trio.sleep(0.5)
            await request(middleware, sent, yields=False)
            assert sent in ([200, "body"], [503, "body"])

        ours, theirs = (first, second) if inside == "first" else (second, first)
        async with trio.open_nursery() as outside:
            outside.start_soon(ask, theirs)
            with block_of(trial):
                await ask(ours)
        app.assert_idle(middleware)
        assert middleware.statistics().shed == (first + second).count(503)

    sweep(scenario)


@posix_only
@pytest.mark.parametrize(
    ("script", "options"),
    [
        (f"{SLEEP} &", {}),
        (f"trap '' TERM; {SLEEP} &", {"grace": 0}),
        ("echo done", {"capture_stdout": True}),
    ],
    ids=["child", "stubborn child", "output"],
)
def test_run_process_leaves_no_process(script, options):
    async def scenario(trial):
        with Witness() as witness:
            with block_of(trial):
                result = await witness.run(script, stdin=None, **options)()
                assert result.stdout == (b"done\n" if "echo" in script else None)
            assert witness.all_gone()

    sweep(scenario)
