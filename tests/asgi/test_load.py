"""`max_requests`, `max_wait` and the statistics."""

import random
from dataclasses import astuple

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import CancelToken
from trio_abandon.asgi import CancelMiddleware, current_token

from . import apps
from .exchange import DISCONNECT, Exchange, body, respond, start, upload
from .serving import connect, get_status, serving


class Service:
    """Each request takes 10 s."""

    def __init__(self, nursery, **options):
        self.nursery, self.served = nursery, []
        self.middleware = CancelMiddleware(self.app, **options)

    async def app(self, scope, receive, send):
        self.served.append((scope["path"], trio.current_time()))
        await trio.sleep(10)
        await respond(receive, send)

    async def ask(self, path, **scope):
        exchange = Exchange(upload(), path=path, **scope)
        connection = exchange.scope, exchange.receive, exchange.send
        self.nursery.start_soon(self.middleware, *connection)
        await wait_all_tasks_blocked()
        return exchange

    def counts(self):
        return astuple(self.middleware.statistics())


@pytest.mark.parametrize("max_wait", [0, 3])
async def test_request_beyond_the_limit_is_shed(autojump_clock, nursery, max_wait):
    service = Service(nursery, max_requests=2, max_wait=max_wait)
    *_, late = [await service.ask(path) for path in "abc"]
    assert service.counts() == ((2, 1, 0, {}) if max_wait else (2, 0, 1, {}))
    await trio.sleep(11)
    assert (late.statuses(), late.times) == ([503], [max_wait] * 2)
    assert (b"retry-after", b"1") in late.sent[0]["headers"]
    assert service.served == [("a", 0), ("b", 0)]
    assert service.counts() == (0, 0, 1, {})


async def test_waiters_go_in_order_and_their_timeout_runs(autojump_clock, nursery):
    service = Service(nursery, max_requests=1, max_wait=99, timeout=25)
    exchanges = [await service.ask(path) for path in "abcd"]
    await trio.sleep(99)
    assert service.served[:3] == [("a", 0), ("b", 10), ("c", 20)]
    assert [each.statuses() for each in exchanges] == [[200], [200], [504], [504]]
    assert service.counts() == (0, 0, 0, {"deadline": 2})


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_waiter_that_hangs_up_is_dropped_unless_it_writes(
    autojump_clock, nursery, method
):
    service = Service(nursery, max_requests=1, max_wait=99)
    await service.ask("a")
    (await service.ask("b", method=method)).put(DISCONNECT)
    await trio.sleep(99)
    assert service.served[1:] == ([("b", 10)] if method == "POST" else [])
    assert service.counts() == (0, 0, 0, {"client-disconnected": 1})


@pytest.mark.parametrize("ms", [b"5000", b"10000"])
async def test_write_whose_deadline_passes_in_the_queue_is_whole_or_absent(
    autojump_clock, nursery, ms
):
    for _ in range(20):  # at 10 s the deadline races with the place
        steps = []

        async def write(scope, receive, send, steps=steps):
            steps.append("debit")
            await trio.sleep(10)
            steps.append("credit")

        service = Service(nursery)
        service.middleware = CancelMiddleware(
            write, max_requests=1, max_wait=99, timeout_header="x"
        )
        await service.ask("a")
        late = await service.ask("b", method="POST", headers=[(b"x", ms)])
        await trio.sleep(30)
        assert steps == ["debit", "credit"]
        assert (late.statuses(), service.counts()[:3]) == ([504], (0, 0, 0))


async def test_shutdown_answers_the_waiters(autojump_clock, nursery):
    shutdown = CancelToken()
    service = Service(nursery, max_requests=1, max_wait=99, token=shutdown, grace=2)
    exchanges = [await service.ask(path) for path in "ab"]
    shutdown.cancel("deploy")
    await trio.sleep(3)
    assert [(each.statuses(), each.times[0]) for each in exchanges] == [([503], 2)] * 2
    assert (service.served, service.counts()) == ([("a", 0)], (0, 0, 0, {"deploy": 2}))


@pytest.mark.parametrize("own", [[], [(b"Retry-After", b"30")]])
async def test_error_app_gets_retry_after_unless_it_has_one(nursery, own):
    async def busy(scope, receive, send):
        await send(start(503, headers=iter(own)))
        await send(body(b"{}"))

    service = Service(nursery, max_requests=1, error_app={503: busy}.get)
    await service.ask("a")
    headers = own or [(b"retry-after", b"1")]
    assert (await service.ask("b")).sent == [start(503, headers=headers), body(b"{}")]


async def test_failed_request_frees_its_place_and_reasons_are_bounded():
    async def app(scope, receive, send):
        current_token().cancel(scope["path"])
        raise KeyError

    middleware = CancelMiddleware(app, max_requests=1)
    for number in [*range(103), 0]:
        exchange = Exchange(path=number)
        with pytest.raises(KeyError):
            await middleware(exchange.scope, exchange.receive, exchange.send)
    cancelled = middleware.statistics().cancelled
    assert (len(cancelled), cancelled["0"], cancelled["other"]) == (101, 2, 3)


@pytest.mark.parametrize("stuck", ["the last send", "a background task"])
async def test_place_is_free_once_the_response_has_ended(
    autojump_clock, nursery, stuck
):
    async def app(scope, receive, send):
        await send(start())
        await send(body(b"part", more=True))
        await trio.sleep(10)
        await send(body())
        await trio.sleep_forever()

    async def send(message):
        if stuck == "the last send" and message == body():
            await trio.sleep_forever()

    service, first = Service(nursery), Exchange()
    service.middleware = CancelMiddleware(app, max_requests=1, timeout=30)
    nursery.start_soon(service.middleware, first.scope, first.receive, send)
    await trio.sleep(9)
    assert (await service.ask("b")).statuses() == [503]
    await trio.sleep(2)
    assert (await service.ask("c")).statuses() == [200]
    assert service.counts() == (1, 0, 1, {})


class Backend:
    """Four at a time, each for 0.2 s: 20 a second."""

    def __init__(self):
        self.slots = trio.Semaphore(4)

    async def work(self):
        async with self.slots:
            await trio.sleep(0.2)


async def overload(framework, version, **options):
    """Ask 80 times a second for 3 s. Give each (start, status, seconds)."""
    app = CancelMiddleware(framework(Backend()), timeout=1, **options)
    rng, answers = random.Random(0), []

    async def ask(at):
        await trio.sleep_until(begin + at)
        async with await connect(port) as stream:
            status = await get_status(stream, version, "/work")
        answers.append((at, status, trio.current_time() - begin - at))

    async with serving(app) as port:
        begin = trio.current_time()
        async with trio.open_nursery() as nursery:
            for _ in range(240):
                nursery.start_soon(ask, rng.uniform(0, 3))
    return answers


@pytest.mark.slow
@pytest.mark.usefixtures("no_server_errors")
@pytest.mark.parametrize("framework", apps.FRAMEWORKS)
async def test_service_at_four_times_its_capacity(mock_clock, framework, version):
    mock_clock.autojump_threshold = 0.001  # time for the sockets
    answers = await overload(framework, version, max_requests=8)
    in_time = [at for at, status, took in answers if status == 200 and at + took <= 3]
    assert len(in_time) >= 0.9 * 20 * 3
    assert {status for _, status, _ in answers} == {200, 503}
    assert max(took for _, status, took in answers if status == 503) < 0.05


@pytest.mark.slow
async def test_without_the_limit_that_load_starves_everyone(mock_clock):
    mock_clock.autojump_threshold = 0.001
    answers = await overload(apps.starlette, "1.1")
    assert {status for at, status, _ in answers if 1 < at < 2.5} == {504}
