"""Forking, stopping and the handles."""

from functools import partial

import outcome
import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from trio_abandon import (
    CancelToken,
    Joiner,
    NoResult,
    SubtaskState,
    TokenCancelled,
    open_scope,
)

from ..helpers import fail, succeed


async def note_reason(reasons):
    try:
        await trio.sleep_forever()
    except trio.Cancelled as cancelled:
        reasons.append(cancelled.reason)
        raise


async def test_a_subtask_in_each_state(autojump_clock):
    error = OSError()
    async with open_scope(Joiner.await_all(), timeout=5, name="all") as scope:
        good = scope.fork(partial(succeed, "value"))
        bad = scope.fork(fail, error, name="bad")
        stuck = scope.fork(trio.sleep_forever)
        assert (good.outcome, good.exception()) == (None, None)
        with pytest.raises(NoResult, match="still running"):
            good.result()
        with pytest.raises(NoResult, match="not exited"):
            scope.result()
        assert scope.statistics().running == 3
        assert "scope 'all'" in repr(scope)
    assert (good.name, good.result(), good.exception()) == ("succeed", "value", None)
    assert good.outcome.unwrap() == good.outcome.unwrap() == "value"
    assert repr(bad) == "<Subtask 'bad', FAILED>"
    assert (bad.exception(), bad.outcome) == (error, outcome.Error(error))
    with pytest.raises(OSError):
        bad.result()
    assert (stuck.outcome, stuck.exception()) == (None, None)
    with pytest.raises(NoResult, match="was cancelled"):
        stuck.result()
    assert vars(scope.statistics()) == {
        "forked": 3,
        "running": 0,
        "succeeded": 1,
        "failed": 1,
        "cancelled": 1,
    }


async def test_wait_done(autojump_clock):
    async with open_scope() as scope:
        subtask = scope.fork(succeed, "value", 2)
        other_waiter = scope.fork(subtask.wait_done)
        with trio.move_on_after(1):
            await subtask.wait_done()
        assert subtask.state is SubtaskState.RUNNING
        await subtask.wait_done()
        assert (subtask.result(), trio.current_time()) == ("value", 2)
        with assert_checkpoints():
            await subtask.wait_done()
    assert other_waiter.state is SubtaskState.SUCCEEDED


async def test_stopping_cancels_the_body_so_a_sleep_between_forks_hedges(
    autojump_clock,
):
    async with open_scope(Joiner.any_successful()) as scope:
        scope.fork(succeed, "a", 0.5, name="a")
        await trio.sleep(0.8)
        scope.fork(succeed, "b")
    assert (scope.result(), scope.statistics().forked) == ("a", 1)
    assert (trio.current_time(), scope.reason) == (0.5, "subtask 'a' succeeded")


async def test_any_task_may_fork_while_the_block_is_joining(autojump_clock):
    async def parent():
        await trio.sleep(1)
        scope.fork(succeed, "child", 1)
        return "parent"

    async with open_scope(Joiner.all_successful()) as scope:
        scope.fork(parent)
    assert scope.result() == ["parent", "child"]


async def test_fork_after_the_stop_never_calls_and_after_the_exit_raises():
    calls = []
    async with open_scope() as scope:
        scope.cancel()
        subtask = scope.fork(partial(calls.append, "called"))
        with pytest.raises(TypeError, match="async_fn"):
            scope.fork(succeed())
    assert (subtask.state, calls) == (SubtaskState.CANCELLED, [])
    with pytest.raises(RuntimeError, match="has exited"):
        scope.fork(succeed)


async def test_fork_from_outside_as_the_block_ends_is_run_or_refused():
    forked, joined = [], trio.Event()

    async def outsider():
        await joined.wait()
        with pytest.raises(RuntimeError, match="has exited"):
            scope.fork(succeed)

    async def discard(value):  # holds the block open after its last subtask
        joined.set()
        await wait_all_tasks_blocked()

    class DropsAll(Joiner):
        def on_fork(self, subtask):
            forked.append(subtask)

        def unused(self):
            return forked

    async with trio.open_nursery() as nursery:
        nursery.start_soon(outsider)
        async with open_scope(DropsAll(), discard=discard) as scope:
            scope.fork(succeed)
    assert len(forked) == scope.statistics().forked == 1


async def test_cancel_ends_the_block_quietly_and_says_why():
    reasons = []
    async with open_scope(Joiner.all_successful()) as scope:
        scope.fork(note_reason, reasons)
        scope.cancel(SubtaskState.FAILED)
        scope.cancel("too late")
        await note_reason(reasons)
    scope.cancel("harmless")
    assert reasons == ["FAILED", "FAILED"]
    assert (scope.reason, scope.timed_out) == (SubtaskState.FAILED, False)
    with pytest.raises(NoResult, match="stopped before"):
        scope.result()


async def test_a_failure_tells_its_siblings_why():
    reasons = []
    with pytest.RaisesGroup(OSError):
        async with open_scope() as scope:
            scope.fork(note_reason, reasons)
            scope.fork(fail, OSError(), name="db")
    assert reasons == ["subtask 'db' failed"]


async def test_the_timeout_is_the_effective_deadline(autojump_clock):
    async with open_scope(timeout=3) as scope:
        assert trio.current_effective_deadline() == 3
    await trio.sleep(5)
    assert (scope.timed_out, scope.reason) == (False, None)


async def test_a_deadline_that_passes_after_the_last_subtask_is_no_timeout(mock_clock):
    class Slow(Joiner):
        def on_complete(self, subtask):
            mock_clock.jump(5)

    async with open_scope(Slow(), timeout=1) as scope:
        scope.fork(succeed)
    assert not scope.timed_out


async def test_a_value_that_comes_after_the_deadline_is_late(mock_clock):
    async def hog():
        mock_clock.jump(5)

    with pytest.raises(trio.TooSlowError, match="scope 'x' timed out after 1 s"):
        async with open_scope(timeout=1, name="x") as scope:
            scope.fork(hog)


async def test_cancel_after_the_deadline_does_not_hide_the_timeout(autojump_clock):
    with pytest.raises(trio.TooSlowError):
        async with open_scope(timeout=1) as scope:
            try:
                await trio.sleep_forever()
            finally:
                scope.cancel()


async def test_leaving_is_a_checkpoint():
    with assert_checkpoints():
        async with open_scope():
            pass
    with trio.CancelScope() as outer:
        outer.cancel("outer")
        async with open_scope() as scope:
            pass
    assert (outer.cancelled_caught, scope.reason) == (True, "outer")


@pytest.mark.parametrize("how", ["before", "task", "thread", "at the very end"])
async def test_the_scopes_token(how):
    token, reasons = CancelToken(), []
    if how == "before":
        token.cancel("esc")

    class Last(Joiner):
        def result(self):
            token.cancel("esc")

    with pytest.raises(TokenCancelled) as caught:
        async with open_scope(Last(), token=token) as scope:
            if how != "at the very end":
                scope.fork(note_reason, reasons)
            if how == "task":
                token.cancel("esc")
            if how == "thread":
                await trio.to_thread.run_sync(token.cancel, "esc")
    assert (caught.value.token, scope.reason) == (token, "esc")
    assert reasons == (["esc"] if how in ("task", "thread") else [])


async def test_the_tokens_own_error_in_a_subtask_or_the_body_is_no_failure(caplog):
    token = CancelToken()

    async def check():
        token.cancel()
        CancelToken(token).raise_if_cancelled()

    with pytest.raises(TokenCancelled):
        async with open_scope(token=token) as scope:
            subtask = scope.fork(check)
            await check()
    assert (subtask.state, caplog.records) == (SubtaskState.CANCELLED, [])


async def test_a_subtasks_own_token_cancels_it_alone(autojump_clock):
    token, reasons, calls = CancelToken(), [], []

    async def record():
        calls.append("ran")

    async with open_scope(Joiner.all_successful()) as scope:
        stopped = scope.fork(note_reason, reasons, token=token)
        spared = scope.fork(succeed, "value", 2, token=CancelToken())
        await trio.sleep(1)
        token.cancel("just you")
        never = scope.fork(record, token=token)
    assert stopped.state is never.state is SubtaskState.CANCELLED
    assert (spared.result(), reasons, calls) == ("value", ["just you"], [])
    with pytest.raises(NoResult):
        scope.result()


@pytest.mark.parametrize("make", [trio.CapacityLimiter, trio.Semaphore])
async def test_the_limiter_is_held_around_each_subtask(make, autojump_clock):
    limiter, started = make(2), []

    async def work():
        started.append(trio.current_time())
        await trio.sleep(1)
        if trio.current_time() == 2:
            raise OSError

    with pytest.raises(ExceptionGroup):
        async with open_scope(limiter=limiter) as scope:
            for _ in range(9):
                scope.fork(work)
    assert started == [0, 0, 1, 1]  # the failure's slot starts nothing
    async with open_scope(limiter=limiter) as scope:
        scope.fork(succeed, None, 1)
        scope.fork(succeed, None, 1)
    assert trio.current_time() == 3


async def test_the_scope_refuses_other_threads():
    async with open_scope() as scope:
        for call in [scope.cancel, partial(scope.fork, succeed)]:
            with pytest.raises(RuntimeError, match="needs Trio running"):
                await trio.to_thread.run_sync(call)
    assert scope.statistics().forked == 0


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("joiner", Joiner.all_successful, TypeError),
        ("timeout", -1, ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", "3", TypeError),
        ("token", trio.CancelScope(), TypeError),
        ("limiter", 3, TypeError),
        ("discard", [], TypeError),
        ("discard_timeout", -1, ValueError),
        ("name", 3, TypeError),
    ],
)
def test_bad_options_fail_at_the_call(name, value, error):
    with pytest.raises(error, match=f"^{name} must"):
        open_scope(**{name: value})


async def test_bad_forks_fail_at_the_call_and_leave_the_scope_running():
    async def generator():
        yield

    async with open_scope(Joiner.all_successful()) as scope:
        for bad in [succeed(), dict, generator, None]:
            with pytest.raises(TypeError, match=r"^async_fn must"):
                scope.fork(bad)
        with pytest.raises(TypeError, match=r"^name must"):
            scope.fork(succeed, name=1)
        with pytest.raises(TypeError, match=r"^token must"):
            scope.fork(succeed, token=1)
        with pytest.raises(ValueError, match=r"^reason must"):
            scope.cancel(None)
        scope.fork(generator().aclose)  # a coroutine, though not a native one
    assert scope.result() == [None]


@pytest.mark.parametrize("depth", [1, 2])
async def test_the_stop_of_an_ancestor_token_is_no_failure(depth):
    def family():
        tokens = [CancelToken()]
        for _ in range(depth):
            tokens.append(CancelToken(tokens[-1]))
        return tokens[0], tokens[-1]

    async def stop_and_check(token):
        token.cancel("shutdown")
        token.raise_if_cancelled()

    ancestor, token = family()
    with pytest.raises(TokenCancelled) as caught:
        async with open_scope(token=token) as scope:
            scope.fork(stop_and_check, ancestor)
    assert caught.value.token is token

    ancestor, token = family()
    async with open_scope() as scope:
        subtask = scope.fork(stop_and_check, ancestor, token=token)
    assert subtask.state is SubtaskState.CANCELLED


async def test_a_worker_thread_may_look_at_the_reason():
    async with open_scope(timeout=1000) as scope:
        seen = await trio.to_thread.run_sync(lambda: (scope.reason, scope.timed_out))
    assert seen == (None, False)


def test_a_timeout_too_large_for_a_float_is_refused():
    with pytest.raises(ValueError, match="timeout is too large"):
        open_scope(timeout=10**400)


@pytest.mark.parametrize(
    "noticed",
    [
        lambda scope: scope.timed_out,
        lambda scope: scope.reason == "timeout",
        lambda scope: scope.fork(succeed).state is SubtaskState.CANCELLED,
    ],
)
async def test_a_passed_deadline_shows_before_any_checkpoint(noticed, mock_clock):
    async with open_scope(Joiner.await_all(), timeout=1) as scope:
        mock_clock.jump(2)
        assert noticed(scope)


async def test_a_call_that_stops_the_scope_is_not_started_or_shown_to_the_joiner():
    def stop_then_call():
        scope.cancel()
        return succeed()

    async with open_scope(Joiner.await_all()) as scope:
        subtask = scope.fork(stop_then_call)
        assert subtask.state is SubtaskState.CANCELLED
    assert scope.result() == []


async def test_a_fork_from_discard_after_the_stop_is_turned_away():
    late = []
    async with open_scope(discard=lambda _: late.append(scope.fork(succeed))) as scope:
        await scope.fork(succeed).wait_done()
        scope.cancel()
    assert [each.state for each in late] == [SubtaskState.CANCELLED]
