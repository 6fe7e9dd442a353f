import sys
import threading
from functools import partial

import pytest
import trio
from trio.testing import MockClock, wait_all_tasks_blocked

from trio_abandon import CancelToken, TokenCancelled, cancel_reason

from ..helpers import PATIENCE


def cancelled(reason="esc"):
    token = CancelToken()
    token.cancel(reason)
    return token


async def test_a_cancel_from_task_code_is_seen_at_the_next_checkpoint():
    parent, other = CancelToken(), CancelToken()
    CancelToken(parent).on_cancel(other.cancel)
    nurseries = trio.lowlevel.current_task().child_nurseries
    with parent.move_on_cancel() as first, other.move_on_cancel() as second:
        assert type(first) is trio.CancelScope
        assert trio.lowlevel.current_task().child_nurseries == nurseries
        parent.cancel()
        assert first.cancel_called and second.cancel_called
        await trio.lowlevel.checkpoint()
    assert first.cancelled_caught


async def test_a_cancel_from_protected_code_goes_through_the_run_loop():
    token = CancelToken()

    @trio.lowlevel.enable_ki_protection
    def like_trios_own_code():
        token.cancel()

    with token.move_on_cancel() as left:
        with token.move_on_cancel() as scope:
            like_trios_own_code()
            assert not scope.cancel_called
            await trio.sleep_forever()
    assert scope.cancelled_caught or left.cancelled_caught


async def test_a_block_that_has_ended_is_left_alone():
    token = CancelToken()
    with token.fail_on_cancel() as scope:
        thread = threading.Thread(target=token.cancel)
        thread.start()
        thread.join()
    await wait_all_tasks_blocked()
    assert not scope.cancel_called


def test_one_token_wakes_idle_runs_on_several_threads_and_outlives_them():
    token, ready, reasons = CancelToken(), threading.Barrier(3), []

    async def idle():
        with token.move_on_cancel():
            await trio.to_thread.run_sync(ready.wait, PATIENCE)
            await trio.sleep_forever()
        reasons.append(token.reason)

    async def cancel():
        await trio.to_thread.run_sync(ready.wait, PATIENCE)
        token.cancel("from another run")

    threads = [threading.Thread(target=trio.run, args=[idle]) for _ in range(2)]
    for thread in threads:
        thread.start()
    trio.run(cancel)
    for thread in threads:
        thread.join()
    assert reasons == ["from another run"] * 2


def test_a_listener_that_outlives_its_run_is_harmless():
    token = CancelToken()

    async def leave_a_waiter_behind():
        waiter = token.wait_cancelled()
        waiter.send(None)
        return waiter

    waiter = trio.run(leave_a_waiter_behind)
    assert token.cancel()
    waiter.close()


async def test_move_on_cancel_absorbs_its_own_tokens_error_only():
    parent = CancelToken()
    token = CancelToken(parent)
    child = CancelToken(token)
    parent.cancel()
    for source in [token, child]:
        with token.move_on_cancel(grace=60) as scope:
            source.raise_if_cancelled()
        assert scope.cancelled_caught and scope.cancel_called
    for source in [parent, cancelled()]:
        with pytest.raises(TokenCancelled), token.move_on_cancel() as scope:
            source.raise_if_cancelled()
        assert not scope.cancelled_caught


@pytest.mark.parametrize("bridge", ["move_on_cancel", "fail_on_cancel"])
@pytest.mark.parametrize("with_cancelled", [False, True])
async def test_other_errors_in_a_group_go_on(bridge, with_cancelled):
    token, error = cancelled(), OSError()
    with pytest.raises(ExceptionGroup) as caught, getattr(token, bridge)():
        members = [TokenCancelled(token), error]
        if with_cancelled:
            with pytest.raises(trio.Cancelled) as stop:
                await trio.lowlevel.checkpoint()
            members.append(stop.value)
        raise BaseExceptionGroup("", members)
    assert (caught.value.exceptions, caught.value.__context__) == ((error,), None)


async def test_fail_on_cancel():
    token = cancelled()
    with pytest.raises(TokenCancelled, match="esc"), token.fail_on_cancel():
        await trio.sleep_forever()
    with pytest.raises(TokenCancelled), token.fail_on_cancel():
        raise ExceptionGroup("", [TokenCancelled(token)])
    error = TokenCancelled(token)
    with pytest.raises(TokenCancelled) as caught, token.fail_on_cancel():
        raise error
    assert caught.value is error
    with token.fail_on_cancel():
        pass  # like fail_after, it fails only a block that was cut short
    with CancelToken().fail_on_cancel() as scope:
        scope.cancel()
        await trio.sleep_forever()


async def test_an_enclosing_cancellation_goes_on():
    with trio.CancelScope() as outer, cancelled().fail_on_cancel() as inner:
        outer.cancel()
        await trio.sleep_forever()
    assert (outer.cancelled_caught, inner.cancelled_caught) == (True, False)


async def test_grace_counts_from_the_token_and_keeps_the_reason(autojump_clock):
    token = CancelToken()
    with token.move_on_cancel(grace=5):
        await trio.sleep(1)
        token.cancel("drain")
        with pytest.raises(trio.Cancelled) as caught:
            await trio.sleep_forever()
    assert (trio.current_time(), cancel_reason(caught.value)) == (6, "drain")
    with token.move_on_cancel(grace=7):
        await trio.sleep_forever()
    assert trio.current_time() == 8
    with token.move_on_cancel(grace=7) as spent:
        assert spent.cancel_called


def test_grace_for_a_token_cancelled_before_the_run():
    async def main():
        with token.move_on_cancel(grace=1000):
            await trio.sleep_forever()
        return trio.current_time()

    token = cancelled()
    assert (
        1000 - PATIENCE < trio.run(main, clock=MockClock(autojump_threshold=0)) <= 1000
    )


async def test_a_block_that_ends_within_its_grace_leaves_no_task(autojump_clock):
    tasks = trio.lowlevel.current_statistics().tasks_living
    with cancelled().fail_on_cancel(grace=5) as scope:
        await trio.sleep(1)
    await wait_all_tasks_blocked()
    assert trio.lowlevel.current_statistics().tasks_living == tasks
    assert not scope.cancel_called


def test_grace_while_the_run_is_ending():
    times, keep = [], []

    async def finalized_last():
        try:
            yield
        finally:
            with trio.CancelScope(shield=True), cancelled().move_on_cancel(grace=3):
                await trio.sleep_forever()
            times.append(trio.current_time())

    async def main():
        keep.append(finalized_last())
        await anext(keep[0])

    trio.run(main, clock=MockClock(autojump_threshold=0))
    assert times == [3]


async def test_fail_on_cancel_does_not_pass_over_its_deadline(autojump_clock):
    with pytest.raises(trio.TooSlowError), CancelToken().fail_on_cancel() as scope:
        scope.relative_deadline = 1
        await trio.sleep_forever()


def test_grace_that_began_before_the_run_ends_still_expires():
    token, ended = CancelToken(), []

    async def background():
        with trio.CancelScope(shield=True), token.move_on_cancel(grace=5):
            await trio.sleep(100)
        ended.append(trio.current_time())

    async def main():
        trio.lowlevel.spawn_system_task(background)
        await wait_all_tasks_blocked()
        token.cancel()

    trio.run(main, clock=MockClock(autojump_threshold=0))
    assert ended == [5]


def test_grace_ignores_the_clock_of_another_run():
    token = CancelToken()

    async def cancel():
        await trio.sleep(10_000)
        token.cancel()

    async def wait():
        with token.move_on_cancel(grace=1000):
            await trio.sleep_forever()
        return trio.current_time()

    trio.run(cancel, clock=MockClock(autojump_threshold=0))
    assert 900 < trio.run(wait, clock=MockClock(autojump_threshold=0)) <= 1000


@pytest.mark.parametrize("outer", [trio.CancelScope, partial(trio.move_on_after, 0)])
async def test_what_is_left_of_a_group_is_not_chained_to_the_whole(outer):
    token = cancelled()
    with outer(), pytest.RaisesGroup(OSError) as caught, token.move_on_cancel():
        raise ExceptionGroup("", [TokenCancelled(token), OSError()])
    assert caught.value.__context__ is None


async def test_ctrl_c_cannot_land_inside_the_edges_of_a_block():
    protected = set()

    def look(frame, event, arg):
        if frame.f_globals["__name__"].startswith("trio_abandon"):
            protected.add(trio.lowlevel.currently_ki_protected())

    block, earlier = CancelToken().move_on_cancel(), sys.gettrace()
    sys.settrace(look)
    try:
        with block:
            pass
    finally:
        sys.settrace(earlier)
    assert protected == {True}
