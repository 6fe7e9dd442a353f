"""When the watching starts on a busy Hypercorn. The clock moves only when told to."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import dump
from trio_abandon._asgi._backlog import PERIOD
from trio_abandon.asgi import CancelMiddleware, current_token

from .exchange import Exchange, respond, stuck
from .serving import CHANGED, ON_HYPERCORN, connect, serving, with_lifespan

pytestmark = ON_HYPERCORN


def our_tasks():
    names = [node.name for node in dump().children]
    return [name.split()[1] for name in names if name.startswith("CancelMiddleware")]


async def tick(clock):
    clock.jump(PERIOD)
    await wait_all_tasks_blocked()


class App:
    def __init__(self):
        self.started, self.ended = trio.Event(), trio.Event()

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/quick":
            return await respond(receive, send)
        self.token = current_token()
        self.token.on_cancel(lambda: setattr(self, "in_callback", current_token()))
        self.started.set()
        try:
            await trio.sleep_forever()
        finally:
            self.ended.set()


async def quick(stream):
    await stream.send_all(b"GET /quick HTTP/1.1\r\nhost: x\r\n\r\n")
    while not (await stream.receive_some()).endswith(b"0\r\n\r\n"):
        pass
    await wait_all_tasks_blocked()


async def start_slow_request(app, stream, clock, gap):
    await quick(stream)
    clock.jump(gap)
    await stream.send_all(b"GET /slow HTTP/1.1\r\nhost: x\r\n\r\n")
    await app.started.wait()
    await wait_all_tasks_blocked()


async def test_request_on_a_busy_server_is_watched_after_two_periods(mock_clock):
    app = App()
    async with serving(with_lifespan(CancelMiddleware(app))) as port:
        async with await connect(port) as stream:
            await start_slow_request(app, stream, mock_clock, PERIOD / 2)
            assert our_tasks() == ["timer"], CHANGED
            await tick(mock_clock)
            assert our_tasks() == ["timer"]
            await tick(mock_clock)
            assert our_tasks() == ["reader", "supervisor"]
        await app.ended.wait()
    assert app.token.reason == "client-disconnected"
    assert app.in_callback is app.token  # our tasks run in the request's context


@pytest.mark.parametrize(("gap", "timeout"), [(0, 9), (2 * PERIOD, 9), (0.001, 0.5)])
async def test_otherwise_it_is_watched_at_its_first_wait(mock_clock, gap, timeout):
    app = App()
    async with serving(with_lifespan(CancelMiddleware(app, timeout=timeout))) as port:
        async with await connect(port) as stream:
            await start_slow_request(app, stream, mock_clock, gap)
            assert our_tasks() == ["reader", "supervisor"]


@pytest.mark.parametrize("ticks", [0, 1])
async def test_request_that_has_ended_is_never_watched(mock_clock, ticks):
    go = trio.Event()

    async def app(scope, receive, send):
        await go.wait()
        await respond(receive, send)

    async with serving(with_lifespan(CancelMiddleware(app))) as port:
        async with await connect(port) as stream, trio.open_nursery() as nursery:
            go.set()
            await quick(stream)
            go = trio.Event()
            mock_clock.jump(PERIOD / 2)
            nursery.start_soon(quick, stream)
            while not go.statistics().tasks_waiting:
                await wait_all_tasks_blocked()
            for _ in range(ticks):
                await tick(mock_clock)
            go.set()
            while nursery.child_tasks:
                await wait_all_tasks_blocked()
        for _ in range(3):
            await tick(mock_clock)
        assert our_tasks() == []


async def test_request_with_no_server_is_always_watched_at_once(mock_clock, nursery):
    await Exchange().run(respond)
    mock_clock.jump(PERIOD / 2)
    nursery.start_soon(Exchange().run, stuck)
    await wait_all_tasks_blocked()
    assert our_tasks() == ["reader", "supervisor"]
