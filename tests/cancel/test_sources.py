"""`open_token` and `stall_watchdog`."""

from functools import partial

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from trio_abandon import CancelToken, TokenCancelled, open_token, stall_watchdog

from ..helpers import PATIENCE


def watchdog():
    return stall_watchdog(CancelToken(), 60)


async def test_a_thread_learns_of_trios_cancellation_and_its_reason():
    def work(token):
        trio.from_thread.run_sync(scope.cancel, "shutdown")
        assert token.wait_cancelled_sync(PATIENCE)
        token.raise_if_cancelled()

    with trio.CancelScope() as scope:
        async with open_token() as token:
            await trio.to_thread.run_sync(work, token)
    assert (token.reason, scope.cancelled_caught) == ("shutdown", True)
    assert __file__ in token.origin


async def test_a_deadline_is_the_source(autojump_clock):
    with trio.move_on_after(1):
        async with open_token() as token:
            await trio.sleep_forever()
    assert token.reason == "deadline"


async def test_the_token_is_cancelled_when_the_block_exits():
    async with open_token() as token:
        await wait_all_tasks_blocked()
        assert not token.cancelled
    assert token.reason == "block exited"


async def test_a_parent_cancels_the_token_and_not_the_block():
    parent = CancelToken()
    with pytest.raises(TokenCancelled, match="parent"):
        async with open_token(parent) as token:
            parent.cancel("parent")
            await wait_all_tasks_blocked()
            token.raise_if_cancelled()


@pytest.mark.parametrize("block", [open_token, watchdog])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
async def test_errors_leave_ungrouped_even_when_cancelled(block, error):
    with pytest.raises(error), trio.CancelScope() as scope:
        async with block():
            scope.cancel()
            raise error


@pytest.mark.parametrize("block", [open_token, watchdog])
async def test_leaving_is_a_checkpoint(block):
    with assert_checkpoints():
        async with block():
            pass
    with trio.CancelScope() as scope:
        scope.cancel()
        async with block():
            pass
    assert scope.cancelled_caught


async def test_ctrl_c_in_the_watching_task_reaches_the_block_ungrouped(autojump_clock):
    def interrupt():
        raise KeyboardInterrupt

    token = CancelToken()
    token.on_cancel(interrupt)
    with pytest.raises(KeyboardInterrupt):
        async with stall_watchdog(token, 1):
            await trio.sleep_forever()


@pytest.mark.parametrize(
    ("gaps", "esc_at", "reason", "end"),
    [
        ([4, 4, 9], None, "stall-watchdog", 13),
        ([4, 4], 1, "esc", 4),
        ([4, 4], None, None, 8),
    ],
)
async def test_a_stall_an_esc_and_a_normal_end_differ(
    gaps, esc_at, reason, end, autojump_clock
):
    token = CancelToken()
    with token.move_on_cancel():
        async with stall_watchdog(token, 5) as dog:
            for step, gap in enumerate(gaps):
                if step == esc_at:
                    token.cancel("esc")
                await trio.sleep(gap)
                dog.feed()
    assert trio.current_time() == end
    await trio.sleep(100)
    dog.feed()
    assert token.reason == reason


async def test_a_thread_can_feed_and_a_cancelled_block_is_still_watched(mock_clock):
    token = CancelToken()
    with trio.CancelScope() as outer:
        async with stall_watchdog(token, 5, "stuck") as dog:
            mock_clock.jump(4)
            await trio.to_thread.run_sync(dog.feed)
            outer.cancel()
            mock_clock.autojump_threshold = 0
            with trio.CancelScope(shield=True):
                assert await token.wait_cancelled() == "stuck"
    assert trio.current_time() == 9


def test_bad_arguments():
    for call, error, match in [
        (partial(open_token, 1), TypeError, "parents must"),
        (partial(stall_watchdog, 5, 5), TypeError, "^token must"),
        (partial(stall_watchdog, CancelToken(), -1), ValueError, "^seconds must"),
        (partial(stall_watchdog, CancelToken(), 1, None), ValueError, "^reason must"),
    ]:
        with pytest.raises(error, match=match):
            call()


async def test_the_token_is_cancelled_even_if_ctrl_c_ends_its_watcher(monkeypatch):
    async def ctrl_c():
        raise KeyboardInterrupt

    monkeypatch.setattr(trio, "sleep_forever", ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        async with open_token() as token:
            await trio.Event().wait()
    assert token.reason == "block exited"
