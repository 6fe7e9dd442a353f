from dataclasses import dataclass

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
    open_scope,
)

from ..helpers import fail, logged, succeed


def stop_error(kind=TokenCancelled):
    token = CancelToken()
    token.cancel("esc")
    return kind(token)


async def test_n_successful_keeps_finish_order_and_cancels_the_rest(
    caplog, autojump_clock
):
    error = OSError()
    async with open_scope(Joiner.n_successful(2)) as scope:
        scope.fork(succeed, "slow", 3)
        scope.fork(fail, error, 1)
        scope.fork(succeed, "fast", 2)
        last = scope.fork(succeed, "never", 4)
    assert scope.result() == ["fast", "slow"]
    assert last.state is SubtaskState.CANCELLED
    assert trio.current_time() == 3
    assert logged(caplog) == [("INFO", error)]


async def test_too_few_successes_raise_the_failures(autojump_clock):
    error = OSError()
    with pytest.raises(ScopeFailed) as caught:
        async with open_scope(Joiner.n_successful(2)) as scope:
            scope.fork(succeed)
            scope.fork(fail, error)
    assert caught.value.exceptions == (error,)


async def test_too_few_forks_are_a_lookup_error(autojump_clock):
    with pytest.RaisesGroup(pytest.RaisesExc(LookupError, match="needs 2.*1 were")):
        async with open_scope(Joiner.n_successful(2)) as scope:
            scope.fork(succeed)


class Esc(TokenCancelled):
    pass


def caused_by(cause):
    error = OSError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("tolerate", "error", "tolerated"),
    [
        (OSError, ConnectionError(), True),
        ((KeyError, OSError), OSError(), True),
        (OSError, ValueError(), False),
        ((), OSError(), False),
        (Exception, stop_error(), False),
        (Exception, caused_by(stop_error()), False),
        (Exception, ExceptionGroup("", [OSError(), stop_error()]), False),
        (TokenCancelled, stop_error(), True),
        ((OSError, TokenCancelled), stop_error(Esc), True),
        (Esc, stop_error(), False),
        (OSError, ScopeFailed("", [OSError(), ConnectionError()]), True),
        (OSError, ScopeFailed("", [OSError(), ValueError()]), False),
        (ScopeFailed, ScopeFailed("", [ValueError()]), True),
    ],
)
async def test_what_tolerate_covers(tolerate, error, tolerated, autojump_clock):
    try:
        async with open_scope(Joiner.any_successful(tolerate=tolerate)) as scope:
            scope.fork(fail, error, 1)
            scope.fork(succeed, "won", 2)
    except ScopeFailed as failed:
        assert (len(failed.exceptions), trio.current_time()) == (1, 1)
        assert not tolerated
    else:
        assert scope.result() == "won"
        assert tolerated


async def test_a_deadline_over_five_shards_keeps_the_two_that_finished(autojump_clock):
    async with open_scope(Joiner.await_all(), timeout=2.5) as scope:
        for shard in range(1, 6):
            scope.fork(succeed, shard, shard)
    done = [s.result() for s in scope.result() if s.state is SubtaskState.SUCCEEDED]
    assert (done, scope.timed_out, scope.reason) == ([1, 2], True, "timeout")


class Largest(Joiner):
    def __init__(self):
        self.seen = []

    def on_complete(self, subtask):
        self.seen.append(subtask)
        return len(self.seen) == 3

    def result(self):
        return max(subtask.result() for subtask in self.seen)

    partial_result = result

    def unused(self):
        return sorted(self.seen, key=lambda subtask: subtask.result())[:-1]


@pytest.mark.parametrize(
    ("timeout", "answer", "dropped"), [(None, 9, [5, 7]), (2.5, 7, [5])]
)
async def test_a_joiner_of_the_users(timeout, answer, dropped, autojump_clock):
    discarded = []
    async with open_scope(Largest(), timeout=timeout, discard=discarded.append) as s:
        for after, value in enumerate([5, 7, 9, 11], 1):
            s.fork(succeed, value, after)
    assert (s.result(), discarded) == (answer, dropped)


async def test_on_fork_can_stop_the_scope_and_then_no_hook_is_called(autojump_clock):
    calls = []

    class Two(Joiner):
        def on_fork(self, subtask):
            calls.append(subtask.name)
            return len(calls) == 2

        def on_complete(self, subtask):
            calls.append("complete")

    async def start(name):
        calls.append(f"{name} ran")

    async with open_scope(Two()) as scope:
        states = [scope.fork(start, name, name=name).state for name in "abc"]
    assert calls == ["a", "b", "a ran"]
    assert [state.name for state in states] == ["RUNNING", "CANCELLED", "CANCELLED"]
    assert scope.result() is None


@pytest.mark.parametrize("hook", ["on_fork", "on_complete", "result", "unused"])
async def test_an_error_in_a_hook_fails_the_block(hook, autojump_clock):
    error, discarded = ZeroDivisionError(), []

    def broken(*args):
        raise error

    joiner = type("Broken", (Joiner,), {hook: broken})()
    with pytest.raises(ScopeFailed) as caught:
        async with open_scope(joiner, discard=discarded.append) as scope:
            scope.fork(succeed, 1, 1)
            scope.fork(succeed, 2, 2)
    assert caught.value.exceptions == (error,)
    assert "the joiner's" in error.__notes__[0]
    assert discarded == {"on_fork": [], "on_complete": [1]}.get(hook, [1, 2])


async def test_a_joiner_with_no_answer_raises_the_failures_it_saw(autojump_clock):
    @dataclass(frozen=True)
    class Unanswered(Joiner):
        def result(self):
            raise NoResult("no quorum")

    async with open_scope(Unanswered()) as scope:
        scope.fork(succeed)
    with pytest.raises(NoResult, match="no quorum"):
        scope.result()
    with pytest.RaisesGroup(OSError):
        async with open_scope(Unanswered()) as scope:
            scope.fork(fail, OSError())


@pytest.mark.parametrize(("joiner", "level"), [(Joiner, "WARNING"), (None, "INFO")])
async def test_a_late_failure_is_routine_only_if_the_joiner_says_so(
    joiner, level, caplog, autojump_clock
):
    error = OSError()

    async def bad_cleanup():
        try:
            await trio.sleep_forever()
        finally:
            raise error

    async with open_scope(joiner() if joiner else Joiner.await_all()) as scope:
        scope.fork(bad_cleanup)
        scope.cancel()
    assert logged(caplog) == [(level, error)]


async def test_a_joiner_serves_one_scope(autojump_clock):
    joiner = Joiner.all_successful()
    async with open_scope(joiner):
        pass
    with pytest.raises(RuntimeError, match="one scope"):
        async with open_scope(joiner):
            pass


async def test_a_nested_scopes_failure_is_one_subtasks_failure(autojump_clock):
    error = OSError()
    async with open_scope(Joiner.await_all()) as scope:
        subtask = scope.fork(gather, lambda: fail(error))
    assert subtask.exception().exceptions == (error,)


async def test_bad_arguments(autojump_clock):
    for n, error in [(0, ValueError), (1.5, TypeError), (True, TypeError)]:
        with pytest.raises(error, match=r"^n must"):
            Joiner.n_successful(n)
    for tolerate in [OSError(), [OSError], trio.Cancelled, None]:
        with pytest.raises(TypeError, match=r"^tolerate must"):
            Joiner.any_successful(tolerate=tolerate)
    with pytest.raises(TypeError, match="predicate must be a sync function"):
        Joiner.all_until(succeed)
    with pytest.raises(TypeError, match="on_complete must be a sync function"):
        type("Async", (Joiner,), {"on_complete": succeed})
    with pytest.RaisesGroup(pytest.RaisesExc(TypeError, match="predicate")):
        async with open_scope(Joiner.all_until(lambda s: succeed())) as scope:
            scope.fork(succeed)


async def test_a_joiner_with_its_subtasks_type_named():
    async with open_scope(Joiner[int].all_successful()) as scope:
        scope.fork(succeed, 1)
    assert scope.result() == [1]
