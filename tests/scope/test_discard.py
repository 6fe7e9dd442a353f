import pytest
import trio

from trio_abandon import (
    CancelToken,
    Joiner,
    NoResult,
    SubtaskState,
    open_scope,
)

from ..helpers import fail, logged, succeed


async def instantly(value):
    return value


async def stubborn(value, after):
    with trio.CancelScope(shield=True):
        await trio.sleep(after)
    return value


async def test_two_racers_in_one_tick_give_one_winner_and_one_discard(autojump_clock):
    discarded = []
    async with open_scope(Joiner.any_successful(), discard=discarded.append) as scope:
        subtasks = {name: scope.fork(instantly, name) for name in "ab"}
    assert sorted([scope.result(), *discarded]) == ["a", "b"]
    assert subtasks[scope.result()].result() == scope.result()
    loser = subtasks[discarded[0]]
    assert (loser.state, loser.outcome) == (SubtaskState.CANCELLED, None)
    with pytest.raises(NoResult, match="discarded"):
        loser.result()


async def test_without_discard_a_late_value_stays_on_its_handle(autojump_clock):
    async with open_scope(Joiner.any_successful()) as scope:
        late = scope.fork(stubborn, "late", 2)
        scope.fork(succeed, "won", 1)
    assert (scope.result(), late.result()) == ("won", "late")


async def test_a_partial_result_never_shows_a_discarded_value_as_a_success(
    autojump_clock,
):
    discarded = []
    async with open_scope(Joiner.await_all(), timeout=2, discard=discarded.append) as s:
        s.fork(succeed, "early", 1)
        s.fork(stubborn, "late", 3)
    kept = [t.result() for t in s.result() if t.state is SubtaskState.SUCCEEDED]
    assert (kept, discarded) == (["early"], ["late"])


@pytest.mark.parametrize("joiner", [Joiner.all_successful, Joiner.await_all_successful])
@pytest.mark.parametrize(
    "end", ["failure", "body", "timeout", "outer", "token", "cancel", "success"]
)
async def test_every_value_is_discarded_unless_the_block_succeeds(
    joiner, end, autojump_clock
):
    token, discarded = CancelToken(), []

    async def discard(value):
        await trio.sleep(1)  # shielded
        discarded.append(value)

    try:
        with trio.CancelScope() as outer:
            async with open_scope(
                joiner(), timeout=5, token=token, discard=discard
            ) as scope:
                subtask = scope.fork(succeed, "value")
                await subtask.wait_done()
                assert subtask.result() == "value"  # borrowed
                if end == "failure":
                    scope.fork(fail, OSError())
                elif end == "body":
                    raise OSError
                elif end == "timeout":
                    await trio.sleep_forever()
                elif end != "success":
                    {"outer": outer, "token": token, "cancel": scope}[end].cancel()
    except Exception:
        assert end in ("failure", "body", "timeout", "token")
    assert discarded == ([] if end == "success" else ["value"])
    assert (subtask.outcome is None) == (end != "success")


async def test_errors_and_expiry_are_logged_and_the_rest_still_discarded(
    caplog, autojump_clock
):
    error, discarded = OSError(), []

    async def discard(value):
        discarded.append(value)
        if value == "raises":
            raise error
        if value == "hangs":
            await trio.sleep_forever()

    async with open_scope(
        Joiner.any_successful(), discard=discard, discard_timeout=10
    ) as scope:
        for after, value in enumerate(["won", "raises", "hangs", "fine"], 1):
            scope.fork(stubborn, value, after)
    assert (scope.result(), discarded) == ("won", ["raises", "hangs", "fine"])
    assert trio.current_time() == 14
    assert logged(caplog) == [("ERROR", error), ("ERROR", None)]


async def test_a_cancellation_during_a_discard_does_not_lose_the_winner(autojump_clock):
    async def discard(value):
        outer.cancel()
        await trio.sleep(1)

    with trio.CancelScope() as outer:
        async with open_scope(Joiner.any_successful(), discard=discard) as scope:
            scope.fork(succeed, "won", 1)
            scope.fork(stubborn, "late", 2)
    assert (scope.result(), outer.cancelled_caught) == ("won", False)


async def test_ctrl_c_during_a_discard_discards_the_winner_too(autojump_clock):
    discarded = []

    def discard(value):
        discarded.append(value)
        if value == "b":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        async with open_scope(Joiner.any_successful(), discard=discard) as scope:
            for after, value in enumerate("abc", 1):
                scope.fork(stubborn, value, after)
    assert sorted(discarded) == ["a", "b", "c"]


async def test_an_exit_from_the_joiners_result_still_discards():
    class Exits(Joiner):
        def result(self):
            raise SystemExit

    discarded = []
    with pytest.raises(SystemExit):
        async with open_scope(Exits(), discard=discarded.append) as scope:
            scope.fork(instantly, "value")
    assert discarded == ["value"]


async def test_a_nameless_group_from_discard_is_logged_whole(caplog):
    errors = (KeyError(), OSError())

    def discard(value):
        raise ExceptionGroup("", errors)

    async with open_scope(discard=discard) as scope:
        await scope.fork(instantly, 1).wait_done()
        scope.cancel()
    [record] = caplog.records
    assert record.exc_info[1].exceptions == errors
