"""What a block raises, and what it logs instead."""

import pickle
import traceback
from dataclasses import dataclass
from functools import partial

import pytest
import trio

from trio_abandon import (
    CancelToken,
    Joiner,
    NoResult,
    ScopeFailed,
    SubtaskState,
    TokenCancelled,
    gather,
    hedge,
    open_scope,
)

from ..helpers import Problems, fail, logged, succeed


async def fail_in_cleanup(error):
    try:
        await trio.sleep_forever()
    finally:
        raise error


async def test_every_failure_is_there_earliest_first_with_its_note(
    caplog, autojump_clock
):
    first, body, late = OSError(), KeyError(), ValueError()

    async def slow_cleanup():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await fail(late, 1)

    with pytest.raises(ScopeFailed) as caught:
        async with open_scope(name="n") as scope:
            scope.fork(slow_cleanup, name="line\nbreak")
            scope.fork(fail, first, 1, name="db")
            await fail_in_cleanup(body)
    assert caught.value.exceptions == (first, body, late)
    assert [error.__notes__ for error in caught.value.exceptions] == [
        ["raised in subtask 'db'"],
        ["raised in the body of the scope 'n'"],
        [r"raised in subtask 'line\nbreak'"],
    ]
    assert traceback.extract_tb(first.__traceback__)[-1].name == "fail"
    assert (caught.value.__context__, logged(caplog)) == (None, [])
    with pytest.raises(NoResult, match="raised ScopeFailed"):
        scope.result()


async def test_it_stays_a_scope_failed_when_split_or_pickled(autojump_clock):
    try:
        with trio.CancelScope() as outer:
            async with open_scope(Joiner.any_successful()) as scope:
                scope.fork(fail, OSError())
                scope.fork(fail, KeyError())
                await trio.sleep(1)
                outer.cancel()
    except* OSError as matched:
        first = matched
    except* KeyError as matched:
        second = pickle.loads(pickle.dumps(matched))
    assert type(first) is type(second) is ScopeFailed


async def test_an_error_that_the_body_raises_again_appears_once(autojump_clock):
    error = OSError()
    with pytest.raises(ScopeFailed) as caught:
        async with open_scope(Joiner.await_all()) as scope:
            subtask = scope.fork(fail, error, name="a")
            scope.fork(fail, error, name="a")
            await trio.sleep(1)
            subtask.result()
    assert caught.value.exceptions == (error,)
    assert error.__notes__ == ["raised in subtask 'a'"]


async def test_a_body_that_waits_on_a_failed_subtask_cannot_hang(autojump_clock):
    with pytest.RaisesGroup(OSError):
        async with open_scope() as scope:
            await scope.fork(fail, OSError()).wait_done()
            await trio.sleep_forever()


async def test_the_bodys_error_is_raised_even_after_the_scope_has_an_answer(
    autojump_clock,
):
    with pytest.RaisesGroup(KeyError):
        async with open_scope(Joiner.any_successful()) as scope:
            scope.fork(succeed)
            await fail_in_cleanup(KeyError())


async def test_odd_exceptions(autojump_clock):
    @dataclass(frozen=True)
    class Frozen(Exception):
        def __len__(self):
            return 0

    async def raise_it():
        raise Frozen

    with pytest.RaisesGroup(Frozen, Frozen):
        async with open_scope() as scope:
            scope.fork(raise_it)
            raise Frozen


async def test_a_losers_failure_is_logged_by_whether_it_is_tolerated(
    caplog, autojump_clock
):
    tolerated, other = OSError(), KeyError()
    async with open_scope(Joiner.any_successful(tolerate=OSError)) as scope:
        scope.fork(fail_in_cleanup, tolerated)
        scope.fork(fail_in_cleanup, other)
        scope.fork(succeed, "won", 1)
    assert scope.result() == "won"
    assert set(logged(caplog)) == {("INFO", tolerated), ("WARNING", other)}
    assert "after the scope had stopped" in caplog.text


async def test_too_slow_has_the_failures_so_far_as_its_cause(caplog, autojump_clock):
    early, late = OSError(), KeyError()
    with pytest.raises(trio.TooSlowError) as caught:
        async with open_scope(Joiner.any_successful(), timeout=2) as scope:
            scope.fork(fail, early, 1)
            scope.fork(fail_in_cleanup, late)
    assert caught.value.__cause__.exceptions == (early,)
    assert logged(caplog) == [("INFO", late)]


async def test_a_failure_in_cleanup_does_not_hide_the_token(caplog, autojump_clock):
    token, error = CancelToken(), OSError()
    with pytest.raises(TokenCancelled):
        async with open_scope(token=token) as scope:
            scope.fork(fail_in_cleanup, error)
            token.cancel()
    assert logged(caplog) == [("WARNING", error)]


async def test_outer_cancellation_passes_through_and_tolerated_failures_are_logged(
    caplog, autojump_clock
):
    error = OSError()
    with trio.move_on_after(2) as outer:
        async with open_scope(Joiner.any_successful()) as scope:
            scope.fork(fail, error, 1)
            scope.fork(trio.sleep_forever)
    assert (outer.cancelled_caught, scope.reason) == (True, "deadline")
    assert (scope.timed_out, logged(caplog)) == (False, [("INFO", error)])


async def test_a_scope_that_was_cancelled_from_outside_says_so(autojump_clock):
    with trio.move_on_after(1):
        async with open_scope(Joiner.await_all()) as scope:
            scope.fork(trio.sleep_forever)
    with pytest.raises(NoResult, match="its block was cancelled"):
        scope.result()


async def test_a_cancelled_group_is_split_into_failure_and_cancellation(autojump_clock):
    error = OSError()

    async def nested():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            nursery.start_soon(fail_in_cleanup, error)

    with pytest.raises(ExceptionGroup), trio.move_on_after(1):
        try:
            async with open_scope() as scope:
                subtask = scope.fork(nested)
        except BaseExceptionGroup as group:
            failed, cancelled = group.exceptions
            raise
    assert failed.exceptions == (subtask.exception(),)
    assert subtask.exception().exceptions == (error,)
    assert type(cancelled) is trio.Cancelled


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("in_body", [False, True])
async def test_interrupts_travel_as_in_a_nursery(interrupt, in_body, autojump_clock):
    with pytest.RaisesGroup(interrupt):
        async with open_scope(Joiner.await_all()) as scope:
            sibling = scope.fork(trio.sleep_forever)
            if in_body:
                raise interrupt
            scope.fork(fail, interrupt())
    assert (sibling.state, scope.reason) == (SubtaskState.CANCELLED, interrupt.__name__)


async def test_scope_failed_is_a_member_beside_an_interrupt(autojump_clock):
    with pytest.raises(BaseExceptionGroup) as caught:
        async with open_scope() as scope:
            scope.fork(fail_in_cleanup, KeyboardInterrupt())
            scope.fork(fail, OSError(), 1)
    assert [type(e) for e in caught.value.exceptions] == [
        ScopeFailed,
        KeyboardInterrupt,
    ]


async def test_a_failure_that_travels_with_an_interrupt_is_raised_too(autojump_clock):
    error = OSError()
    with pytest.raises(BaseExceptionGroup) as caught:
        async with open_scope(Joiner.await_all()) as scope:
            scope.fork(fail, BaseExceptionGroup("", [SystemExit(), error]))
    assert caught.group_contains(OSError)
    assert caught.group_contains(SystemExit)


async def test_a_frozen_error_from_a_call_leaves_a_shortcut_intact():
    @dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def refuse():
        raise Frozen(7)

    with pytest.raises(Frozen):
        await gather(refuse)


async def test_an_error_that_is_false_is_still_raised_or_logged(autojump_clock, caplog):
    def refuse(*args):
        raise Problems

    with pytest.raises(Problems):
        await gather(refuse)

    async with open_scope(discard=refuse) as scope:
        scope.fork(fail_in_cleanup, Problems())
        await scope.fork(trio.sleep, 1).wait_done()
        scope.cancel()
    assert [type(record.exc_info[1]) for record in caplog.records] == [Problems] * 2


async def test_an_error_that_two_subtasks_share_names_both(autojump_clock):
    error = OSError()
    with pytest.raises(ScopeFailed) as caught:
        async with open_scope(Joiner.any_successful()) as scope:
            scope.fork(fail, error, 1, name="a")
            scope.fork(fail, error, 2, name="b")
    assert caught.value.exceptions == (error,)
    assert error.__notes__ == ["raised in subtask 'a'", "raised in subtask 'b'"]


async def test_a_losers_cancelled_group_does_not_wrap_scope_failed(autojump_clock):
    async def loser():
        try:
            await trio.sleep_forever()
        except trio.Cancelled as cancelled:
            outer.cancel()
            raise BaseExceptionGroup("", [cancelled]) from None

    with trio.CancelScope() as outer, pytest.raises(ScopeFailed):
        async with open_scope() as scope:
            scope.fork(loser)
            scope.fork(fail, OSError(), 1)


async def test_a_bad_argument_is_not_lost_beside_a_fatal_failure(autojump_clock):
    error = OSError()
    stuck = partial(fail_in_cleanup, BaseExceptionGroup("", [SystemExit(), error]))
    with pytest.raises(BaseExceptionGroup) as caught:
        await hedge(stuck, dict, delay=1)
    assert caught.group_contains(OSError)
    assert caught.group_contains(TypeError, match="must be an async function")


async def test_a_bad_argument_is_raised_and_not_logged_too(caplog):
    with pytest.raises(TypeError):
        await gather(dict)
    assert logged(caplog) == []
