"""What `hedge` and a `Hedger` with budget to spare both do."""

import contextlib
import math
import threading
from functools import partial

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from trio_abandon import (
    CancelToken,
    Hedger,
    Rejected,
    ScopeFailed,
    TokenCancelled,
    hedge,
)

from ..helpers import Problems, logged, succeed
from .attempts import UNUSUAL_ERRORS, Script, run_virtual


async def through_hedger(*async_fns, delay, **options):
    return await Hedger(delay=delay).run(*async_fns, **options)


@pytest.fixture(params=[hedge, through_hedger])
def run(request):
    return request.param


async def test_a_quick_first_attempt_is_the_only_one(run, autojump_clock):
    script = Script()
    assert await run(script(1, "a"), script(1, "b"), delay=2) == "a"
    assert (script.starts, script.now) == ([0], 1)


async def test_attempts_start_a_delay_apart_and_the_first_success_wins(
    run, autojump_clock
):
    script = Script()
    fns = script(99, "a"), script(3, "b"), script(99, "c"), script(0, "d")
    assert await run(*fns, delay=2) == "b"
    assert (script.starts, script.now) == ([0, 2, 4], 5)


async def test_the_first_attempt_can_still_win(run, autojump_clock):
    script = Script()
    assert await run(script(3, "a"), script(3, "b"), delay=2) == "a"
    assert (script.starts, script.now) == ([0, 2], 3)


async def test_a_failure_starts_the_next_at_once_and_the_delay_anew(
    run, autojump_clock, caplog
):
    script, error = Script(), OSError()
    assert await run(script(1, error), script(99), script(1, "c"), delay=10) == "c"
    assert script.starts == [0, 1, 11]
    assert logged(caplog) == [("INFO", error)]


async def test_two_failures_in_one_tick_start_two_attempts(run, autojump_clock):
    script = Script()
    fns = script(3, OSError()), script(1, OSError()), script(9), script(1, "d")
    assert await run(*fns, delay=2) == "d"
    assert script.starts == [0, 2, 3, 3]


async def test_when_all_fail_the_errors_come_together(run, autojump_clock):
    script, errors = Script(), (OSError(), KeyError())
    with pytest.raises(ScopeFailed) as caught:
        await run(script(1, errors[0]), script(1, errors[1]), delay=math.inf)
    assert (caught.value.exceptions, script.now) == (errors, 2)


async def test_an_error_that_is_not_tolerated_starts_nothing(run, autojump_clock):
    script = Script()
    with pytest.RaisesGroup(KeyError):
        await run(script(1, KeyError()), script(0), delay=5, tolerate=OSError)
    assert script.starts == [0]


async def test_two_successes_in_one_tick_lose_neither(run, autojump_clock):
    go, dropped = trio.Event(), []

    async def first():
        await go.wait()
        return "a"

    async def second():
        go.set()
        return "b"

    kept = await run(first, second, delay=2, discard=dropped.append)
    assert sorted([kept, *dropped]) == ["a", "b"]


def raise_for_status(status):
    if status >= 500:
        raise OSError(status)
    return True


@pytest.mark.parametrize("accept", [lambda status: status < 500, raise_for_status])
async def test_a_refused_value_starts_one_attempt_before_its_slow_discard_ends(
    run, autojump_clock, accept
):
    script, dropped = Script(), []

    async def discard(value):
        await trio.sleep(2)
        dropped.append(value)

    fns = script(1, 500), script(5, 200), script(0, 200)
    assert await run(*fns, delay=10, accept=accept, discard=discard) == 200
    assert (script.starts, dropped) == ([0, 1], [500])


async def test_an_error_in_accept_that_is_not_tolerated_starts_nothing(
    run, autojump_clock
):
    script = Script()
    options = {"accept": raise_for_status, "tolerate": KeyError}
    with pytest.RaisesGroup(OSError):
        await run(
            script(1, 500),
            script(0, 200),
            delay=2,
            discard=lambda _: trio.sleep(3),
            **options,
        )
    assert script.starts == [0]


async def test_refused_values_are_failures(run, autojump_clock):
    script = Script()
    with pytest.RaisesGroup(Rejected, Rejected) as caught:
        await run(script(1, 0), script(1, ""), delay=5, accept=bool, tolerate=OSError)
    assert [each.value for each in caught.value.exceptions] == [0, ""]


async def test_timeout(run, autojump_clock):
    script = Script()
    with pytest.raises(trio.TooSlowError):
        await run(script(9), script(9), script(0), delay=2, timeout=4)
    assert (script.starts, script.now) == ([0, 2], 4)


async def test_a_success_just_before_the_timeout_stands(run, mock_clock):
    dropped = []

    class Late(trio.abc.Instrument):
        def task_exited(self, task):
            mock_clock.jump(9)

    trio.lowlevel.add_instrument(Late())
    first = partial(succeed, "a")
    assert await run(first, first, delay=1, timeout=4, discard=dropped.append) == "a"
    assert dropped == []


async def test_an_attempt_stopped_by_a_token_starts_nothing(run, autojump_clock):
    script, token = Script(), CancelToken()
    token.cancel("esc")
    with pytest.RaisesGroup(TokenCancelled):
        await run(script(1, TokenCancelled(token)), script(0), delay=5)
    assert script.starts == [0]


@pytest.mark.parametrize("ticks", [1, 2, 3])
@pytest.mark.parametrize("by", ["token", "token in a thread", "cancel scope"])
async def test_nothing_starts_after_a_stop_that_races_a_failure(
    run, autojump_clock, by, ticks
):
    async def first():
        raise OSError

    async def trial():
        token, scope, events = CancelToken(), trio.CancelScope(), []

        def second():
            events.append("start")
            return trio.sleep_forever()

        async def call():
            with scope, contextlib.suppress(TokenCancelled, ScopeFailed):
                await run(first, second, delay=5, token=token)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(call)
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            if by == "token in a thread":
                thread = threading.Thread(target=token.cancel)
                thread.start()
                thread.join()
            else:
                (token if by == "token" else scope).cancel()
            events.append("stop")
        return events

    for _ in range(20):  # Trio shuffles the tasks of a tick
        assert (await trial())[-1] == "stop"


async def test_a_call_cancelled_beforehand_starts_nothing(run, autojump_clock):
    script, token = Script(), CancelToken()
    with trio.CancelScope() as scope:
        scope.cancel()
        await run(script(0), delay=1)
    token.cancel()
    with pytest.raises(TokenCancelled):
        await run(script(0), delay=1, token=token)
    assert scope.cancelled_caught
    assert script.starts == []


async def test_the_loser_is_told_why(run, autojump_clock):
    reasons = []

    async def slow():
        try:
            await trio.sleep_forever()
        except trio.Cancelled as exc:
            reasons.append(exc.reason)
            raise

    await run(slow, succeed, delay=1)
    assert reasons == ["subtask 'succeed[1]' succeeded"]


async def test_it_is_a_checkpoint(run, autojump_clock):
    async def instant():
        return 1

    with trio.testing.assert_checkpoints():
        await run(instant, delay=1)


async def test_bad_arguments(run, autojump_clock):
    script = Script()
    for error, match, fns, options in [
        (ValueError, "delay", [], {"delay": -1}),
        (ValueError, "delay", [], {"delay": math.nan}),
        (TypeError, "delay", [], {"delay": "1"}),
        (TypeError, "coroutine object", [succeed()], {"delay": 1}),
        (TypeError, "accept", [], {"delay": 1, "accept": succeed}),
        (TypeError, "tolerate", [], {"delay": 1, "tolerate": 3}),
        (ValueError, "timeout", [], {"delay": 1, "timeout": -1}),
    ]:
        with pytest.raises(error, match=match):
            await run(script(0), *fns, **options)
    assert script.starts == []
    with pytest.RaisesGroup(LookupError):
        await run(delay=1)


@pytest.mark.parametrize("position", [0, 1])
async def test_a_sync_function_is_a_plain_type_error_when_its_turn_comes(
    run, autojump_clock, position
):
    script = Script()
    with pytest.raises(TypeError, match="must be an async function"):
        await run(*[script(9)] * position, lambda: 1, script(0), delay=1)
    assert script.now == position


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("kind", [LookupError, TypeError, StopIteration, Problems])
async def test_a_function_that_raises_at_the_call_is_a_failed_attempt(
    run, autojump_clock, caplog, position, kind
):
    script, error = Script(), kind()

    def no_replica():
        raise error

    fns = [script(9, "a"), script(9, "b")]
    fns.insert(position, no_replica)
    assert await run(*fns, delay=1) == "a"
    assert script.starts == [0, 1]
    [(level, seen)] = logged(caplog)
    assert level == "INFO"
    assert seen is error or seen.__cause__ is error  # a coroutine wraps StopIteration


async def test_an_error_at_the_call_that_is_not_tolerated_fails_it(run, autojump_clock):
    script = Script()
    with pytest.RaisesGroup(ZeroDivisionError):
        await run(script(9), lambda: 1 / 0, script(0), delay=1, tolerate=OSError)
    assert (script.starts, script.now) == ([0], 1)


@pytest.mark.parametrize("kind", UNUSUAL_ERRORS)
async def test_unusual_errors_and_values(run, autojump_clock, kind):
    script, error, value = Script(), kind(), kind()
    fns = script(1, error), script(1, error), partial(succeed, value)
    assert await run(*fns, delay=9) is value
    assert script.now == 2
    with pytest.raises(ScopeFailed) as caught:
        await run(fns[0], delay=9)
    assert caught.value.exceptions[0] is error


@given(st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=6))
def test_any_script_matches_a_model(plan):
    # The fractions keep any two events from falling on the same instant.
    plan = [(ticks + 2.0 ** -(i + 1), ok) for i, (ticks, ok) in enumerate(plan)]
    delay = 7 + 2.0**-10
    starts, running, winner = [0], {0: plan[0][0]}, None
    while running and winner is None:
        index = min(running, key=running.get)
        now = starts[-1] + delay if len(starts) < len(plan) else math.inf
        if running[index] < now:
            now = running.pop(index)
            winner = index if plan[index][1] else None
        if winner is None and len(starts) < len(plan):
            running[len(starts)] = now + plan[len(starts)][0]
            starts.append(now)

    async def main():
        script = Script()
        fns = [script(t, i if ok else OSError()) for i, (t, ok) in enumerate(plan)]
        try:
            result = await hedge(*fns, delay=delay)
        except ScopeFailed:
            result = None
        assert (result, script.starts, script.now) == (winner, starts, now)

    run_virtual(main)
