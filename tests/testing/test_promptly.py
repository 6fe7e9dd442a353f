"""`assert_cancels_promptly` and `StuckCall`."""

import time
from functools import partial

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.testing import StuckCall, assert_cancels_promptly

from ..helpers import PATIENCE, fail, succeed


async def test_a_stuck_call_holds_every_thread_until_released():
    stuck, results = StuckCall(), []

    async def call():
        results.append(await to_thread.run_sync(partial(stuck, 1, self=2)))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        nursery.start_soon(call)
        await stuck.wait_started()
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert results == []
        stuck.release()
    await call()
    assert results == [None] * 3
    with trio.testing.assert_checkpoints():
        await stuck.wait_started()
    with pytest.raises(RuntimeError, match="would stop every task"):
        stuck()


async def clean_up_for(seconds):
    try:
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)


async def test_the_limit(autojump_clock):
    await assert_cancels_promptly(clean_up_for, 2, within=2)
    with pytest.raises(AssertionError, match=r"(?s)running 2 s after.*sleep\(seconds"):
        await assert_cancels_promptly(clean_up_for, 3, within=2)


async def test_the_limit_allows_for_rounding(autojump_clock):
    await trio.sleep(3.3)
    await assert_cancels_promptly(clean_up_for, 5, within=5)
    assert trio.current_time() - 3.3 > 5


async def test_a_call_that_polls_is_cancelled_too():
    polls = 0

    async def poll():
        nonlocal polls
        for _ in range(200):
            polls += 1
            await trio.sleep(0.005)

    await assert_cancels_promptly(poll, within=PATIENCE)
    assert 0 < polls < 200


async def test_a_call_that_never_blocks(autojump_clock):
    async def spin():
        while True:
            await trio.lowlevel.checkpoint()

    await assert_cancels_promptly(spin, within=0)


async def test_a_call_that_ends_by_itself():
    with pytest.raises(AssertionError, match="returned before it could be cancelled"):
        await assert_cancels_promptly(succeed)
    with pytest.raises(KeyError):
        await assert_cancels_promptly(fail, KeyError())


async def test_the_clock_does_not_jump_past_a_thread(autojump_clock):
    call = partial(trio.to_thread.run_sync, time.sleep, 0.2)
    try:
        await assert_cancels_promptly(call, within=PATIENCE)
    except AssertionError as exc:  # this process was not run for 0.2 s
        assert "returned before" in str(exc)
    assert (trio.current_time(), autojump_clock.autojump_threshold) == (0, 0)


async def test_a_call_that_only_ends_when_released_fails(stuck_call, autojump_clock):
    """The clock stands still, so it seems to have exited just in time."""

    async def call():
        await trio.to_thread.run_sync(stuck_call)

    with pytest.raises(AssertionError, match=r"still running 0\.2 s after"):
        await assert_cancels_promptly(call, within=0.2)


async def test_an_outer_cancellation_releases_the_stuck_call(stuck_call):
    with trio.move_on_after(0.2) as scope:
        await assert_cancels_promptly(trio.to_thread.run_sync, stuck_call, within=600)
    assert scope.cancelled_caught


async def test_bad_arguments():
    with pytest.raises(TypeError, match="async_fn"):
        await assert_cancels_promptly(int)
    with pytest.raises(ValueError, match="within"):
        await assert_cancels_promptly(succeed, within=-1)
