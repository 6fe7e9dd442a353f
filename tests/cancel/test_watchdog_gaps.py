"""Time in which we could not listen is no stall of the peer's."""

import time

import pytest
import trio
import trio.testing

from trio_abandon import CancelToken, stall_watchdog
from trio_abandon._cancel import _watchdog
from trio_abandon._util._clock import runs_in_real_time

from ..helpers import PATIENCE


@pytest.fixture
def clock(autojump_clock, monkeypatch):
    """It passes for the system's, so that a jump is a gap such as Ctrl-Z leaves."""
    monkeypatch.setattr(_watchdog, "runs_in_real_time", lambda _: True)
    return autojump_clock


@pytest.mark.parametrize("quiet", [0, 3.5, 9.5])
async def test_a_gap_does_not_count_and_the_silence_around_it_does(clock, quiet):
    token = CancelToken()
    async with stall_watchdog(token, 10):
        await trio.sleep(quiet)
        await trio.testing.wait_all_tasks_blocked()
        clock.jump(100)
        await token.wait_cancelled()
    assert 109.5 < trio.current_time() < 111


async def test_a_feed_just_before_a_gap_starts_the_count_again(clock):
    token = CancelToken()
    async with stall_watchdog(token, 10) as watchdog:
        await trio.sleep(9.5)
        watchdog.feed()
        clock.jump(100)
        await token.wait_cancelled()
    assert trio.current_time() == pytest.approx(119.4)


async def test_with_no_gap_it_is_exact(clock):
    token = CancelToken()
    async with stall_watchdog(token, 10) as watchdog:
        await trio.sleep(3.25)
        watchdog.feed()
        await token.wait_cancelled()
    assert trio.current_time() == 13.25


async def test_a_loop_that_always_lags_still_finds_a_stall(clock):
    token = CancelToken()
    gaps = 0
    async with stall_watchdog(token, 10):
        while not token.cancelled:
            await trio.testing.wait_all_tasks_blocked()
            clock.jump(5)
            gaps += 1
    assert 11 <= gaps <= 12


async def test_gaps_with_a_feed_or_a_timely_step_between_them_do_not_add_up(clock):
    token = CancelToken()
    async with stall_watchdog(token, 10) as watchdog:
        for _ in range(30):
            watchdog.feed()
            await trio.testing.wait_all_tasks_blocked()
            clock.jump(100)
        await trio.testing.wait_all_tasks_blocked()
        watchdog.feed()
        for _ in range(6):
            await trio.sleep(1.25)
            clock.jump(100)
        await trio.testing.wait_all_tasks_blocked()
    assert not token.cancelled


async def test_a_jump_counts_on_a_mock_clock_that_also_runs(mock_clock):
    mock_clock.rate, token = 1, CancelToken()
    async with stall_watchdog(token, 1000):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(1001)
        await trio.testing.wait_all_tasks_blocked()
    assert token.cancelled


@pytest.mark.parametrize("seconds", [0, 0.02])
async def test_on_the_systems_clock(seconds):
    assert runs_in_real_time(trio.lowlevel.current_clock())
    assert not runs_in_real_time(trio.testing.MockClock())
    token, start = CancelToken(), trio.current_time()
    with trio.fail_after(PATIENCE):
        async with stall_watchdog(token, seconds):
            await token.wait_cancelled()
    assert trio.current_time() - start >= seconds


@pytest.fixture(params=["virtual", "system"])
def either_clock(request, autojump_clock):
    if request.param == "system":
        request.getfixturevalue("clock")
    return autojump_clock


@pytest.mark.parametrize("pause", [0, 0.5, 3, 1000])
async def test_the_count_starts_afresh_after_a_pause(either_clock, pause):
    token = CancelToken()
    async with stall_watchdog(token, 10) as watchdog:
        await trio.sleep(9)
        with watchdog.paused():
            await trio.sleep(pause)
        await token.wait_cancelled()
    assert trio.current_time() == pytest.approx(9 + pause + 10)


async def test_pauses_nest_and_overlap_and_end_on_an_error(either_clock):
    async def pause(start, seconds):
        await trio.sleep(start)
        with pytest.raises(KeyError), watchdog.paused():
            with watchdog.paused():
                await trio.sleep(1)
            await trio.sleep(seconds - 1)
            raise KeyError

    token = CancelToken()
    async with stall_watchdog(token, 10) as watchdog, trio.open_nursery() as nursery:
        nursery.start_soon(pause, 0, 50)
        nursery.start_soon(pause, 40, 60)
        await token.wait_cancelled()
        assert trio.current_time() == pytest.approx(110)


async def test_a_thread_can_pause_and_a_paused_watchdog_sets_no_timer(either_clock):
    token = CancelToken()
    async with stall_watchdog(token, 10) as watchdog:
        pause = watchdog.paused()
        pause.__enter__()
        await trio.sleep(100)
        await trio.to_thread.run_sync(time.sleep, 0.01)
        assert trio.current_time() == 100
        await trio.to_thread.run_sync(pause.__exit__)
        await token.wait_cancelled()
    assert trio.current_time() == pytest.approx(110)
    with watchdog.paused():
        assert token.reason == "stall-watchdog"
