"""Cancellations that are dropped, or that replace an error, with no harm done."""

import queue
import ssl
from contextlib import suppress
from functools import partial

import anyio
import pytest
import trio

from trio_abandon.testing import sweep_cancellation

from .tools import blamed, bug_in


async def close_quietly():
    with suppress(trio.Cancelled):
        await trio.lowlevel.checkpoint()


async def in_an_except():
    try:
        await trio.sleep(1)
    except trio.Cancelled:
        try:
            await trio.lowlevel.checkpoint()
        except trio.Cancelled:
            pass
        raise


async def twice_in_a_called_function():
    try:
        await trio.sleep(1)
    except BaseException:
        await close_quietly()
        await close_quietly()
        raise


async def in_an_exit_method():
    class Connection:
        async def __aenter__(self):
            pass

        async def __aexit__(self, kind, error, traceback):
            if error is not None:
                await close_quietly()

    async with Connection():
        await trio.sleep(1)


async def while_a_group_goes_on():
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 1)
    except* trio.Cancelled:
        await close_quietly()
        raise


async def a_nurserys_worth():
    try:
        await trio.sleep(1)
    except trio.Cancelled:
        with suppress(BaseExceptionGroup):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep, 1)
        raise


async def so_that_an_error_goes_on():
    async def request():
        try:
            raise OSError
        finally:
            await close_quietly()

    with suppress(OSError):
        await request()
    await trio.sleep(1)


async def to_an_except_in_the_same_function():
    try:
        try:
            raise OSError
        finally:
            await close_quietly()
    except OSError:
        pass
    await trio.sleep(1)


async def to_a_with_in_the_same_function():
    with suppress(OSError):
        try:
            raise OSError
        finally:
            await close_quietly()
    await trio.sleep(1)


async def to_an_async_with_in_the_same_function():
    class Suppress:
        async def __aenter__(self):
            pass

        async def __aexit__(self, kind, error, traceback):
            return kind is OSError

    async with Suppress():
        try:
            raise OSError
        finally:
            await close_quietly()
    await trio.sleep(1)


async def inside_a_timeout():
    with trio.move_on_after(0.5):
        await in_an_except()
    await trio.sleep(1)


async def run(work, trial):
    with trial.cancellable():
        await work()


@pytest.mark.parametrize(
    "work",
    [
        in_an_except,
        twice_in_a_called_function,
        in_an_exit_method,
        while_a_group_goes_on,
        a_nurserys_worth,
        so_that_an_error_goes_on,
        to_an_except_in_the_same_function,
        to_a_with_in_the_same_function,
        to_an_async_with_in_the_same_function,
        inside_a_timeout,
    ],
)
def test_a_second_one_may_be_dropped_while_the_first_error_goes_on(work):
    assert sweep_cancellation(partial(run, work)).warnings == ()


def test_not_if_the_first_is_dropped_too():
    async def both():
        try:
            await trio.sleep(1)
        except trio.Cancelled:
            await close_quietly()

    async def after_an_error():
        try:
            raise OSError
        except OSError:
            await close_quietly()

    assert blamed(bug_in(partial(run, both))) == "except trio.Cancelled:"
    assert blamed(bug_in(partial(run, after_an_error))).startswith("with suppress")


@pytest.mark.parametrize(
    "error",
    [
        trio.WouldBlock,
        anyio.WouldBlock,
        BlockingIOError,
        ssl.SSLWantReadError,
        queue.Empty,
    ],
)
def test_waiting_after_a_not_yet_loses_no_error(error):
    async def work():
        try:
            raise error
        except error:
            await trio.sleep(1)

    assert sweep_cancellation(partial(run, work)).warnings == ()


@pytest.mark.slow
def test_trio_websocket():
    import trio_websocket

    async def echo(request):
        connection = await request.accept()
        with suppress(trio_websocket.ConnectionClosed):
            while True:
                await connection.send_message(await connection.get_message())

    async def scenario(trial):
        async with trio.open_nursery() as nursery:
            serve = partial(trio_websocket.serve_websocket, echo, "127.0.0.1", 0, None)
            url = f"ws://127.0.0.1:{(await nursery.start(serve)).port}/"
            with trial.cancellable():
                async with trio_websocket.open_websocket_url(url) as connection:
                    await connection.send_message("hello")
                    assert await connection.get_message() == "hello"
            nursery.cancel_scope.cancel()

    # It does leave its socket open when it is cancelled during the handshake.
    report = sweep_cancellation(scenario, ignore=["trio_websocket"])
    assert report.points > 50
    assert all("ignored [leaked resource]" in each for each in report.warnings)
