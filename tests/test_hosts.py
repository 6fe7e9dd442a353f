"""The library under other ways of running Trio, and under asyncio."""

import asyncio
import io
import queue
import sys
import threading
from functools import partial

import anyio
import pytest
import trio

import trio_abandon as ta
from trio_abandon import testing, to_thread

from .helpers import PATIENCE, succeed


async def all_three_pillars():
    token, reasons, started = ta.CancelToken(), [], threading.Event()

    def stuck():
        started.set()
        to_thread.current_token().wait_cancelled_sync(PATIENCE)
        reasons.append(to_thread.current_token().reason)

    def press_stop():
        started.wait(PATIENCE)
        token.cancel("esc")

    with pytest.raises(ta.TokenCancelled):
        async with ta.open_scope(token=token) as scope:
            scope.fork(to_thread.run_sync, stuck)
            scope.fork(to_thread.run_sync, press_stop)
    await to_thread.wait_abandoned_done()
    winner = await ta.hedge(trio.sleep_forever, partial(succeed, "won"), delay=0)
    async with to_thread.wrap_reader(io.BytesIO(b"line\n")) as reader:
        return reasons, winner, await reader.readline()


EXPECTED = (["esc"], "won", b"line\n")


def test_under_anyio():
    assert anyio.run(all_three_pillars, backend="trio") == EXPECTED


def test_in_guest_mode_with_a_cancel_from_the_host():
    todo, results, token = queue.SimpleQueue(), [], ta.CancelToken()

    async def guest():
        with token.move_on_cancel():
            todo.put(token.cancel)
            await trio.sleep_forever()
        return await all_three_pillars()

    trio.lowlevel.start_guest_run(
        guest, run_sync_soon_threadsafe=todo.put, done_callback=results.append
    )
    while not results:
        todo.get(timeout=PATIENCE)()
    assert results[0].unwrap() == EXPECTED


async def enter(manager):
    async with manager:
        pass


async def bridge():
    with ta.CancelToken().move_on_cancel():
        pass


every_entry_point = pytest.mark.parametrize(
    "use",
    [
        lambda: enter(ta.open_scope()),
        lambda: enter(ta.open_token()),
        lambda: enter(ta.stall_watchdog(ta.CancelToken(), 1)),
        lambda: enter(ta.as_completed(succeed, [1], limit=1)),
        lambda: enter(ta.RateLimiter(1)),
        lambda: ta.gather(succeed),
        lambda: ta.race(succeed),
        lambda: ta.map_concurrently(succeed, [1], limit=1),
        lambda: ta.hedge(succeed, delay=1),
        lambda: ta.Hedger().run(succeed),
        lambda: ta.CancelToken().wait_cancelled(),
        bridge,
        lambda: to_thread.run_sync(int),
        to_thread.wait_abandoned_done,
        to_thread.print,
        to_thread.input,
        lambda: to_thread.wrap_reader(io.BytesIO()).receive_some(),
        lambda: to_thread.wrap_writer(io.BytesIO()).send_all(b""),
        lambda: to_thread.wrap_iterator([]).receive(),
        lambda: testing.StuckCall().wait_started(),
        lambda: testing.assert_cancels_promptly(succeed, within=1),
    ],
)


@every_entry_point
def test_under_asyncio_it_says_that_it_needs_trio(use):
    with pytest.raises(RuntimeError, match="does not work under asyncio"):
        asyncio.run(use())


@every_entry_point
def test_an_asyncio_task_beside_a_guest_run_is_told_the_same(use):
    async def guest(started):
        async with ta.open_scope() as scope:
            started.set_result(scope)
            await trio.sleep_forever()
        return scope.reason

    async def host():
        started, done = asyncio.Future(), asyncio.Future()
        trio.lowlevel.start_guest_run(
            guest,
            started,
            run_sync_soon_threadsafe=asyncio.get_running_loop().call_soon_threadsafe,
            done_callback=done.set_result,
            host_uses_signal_set_wakeup_fd=sys.platform == "win32",  # asyncio's does
        )
        scope = await started
        try:
            with pytest.raises(RuntimeError, match="does not work under asyncio"):
                await use()
        finally:
            scope.cancel("from the host")
            assert (await done).unwrap() == "from the host"

    asyncio.run(host())
