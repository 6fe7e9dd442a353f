import itertools
import sys
from functools import partial
from operator import methodcaller

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from trio_abandon import (
    CancelToken,
    Rejected,
    ScopeFailed,
    TokenCancelled,
    as_completed,
    gather,
    map_concurrently,
    race,
)

from ...helpers import fail, logged, succeed


async def after(seconds):
    return await succeed(seconds, seconds)


async def endless(log):
    try:
        for number in itertools.count():
            log.append(number)
            yield number
    finally:
        log.append("closed")


async def drain(async_fn, items, **options):
    async with as_completed(async_fn, items, **options) as done:
        return [subtask.result() async for subtask in done]


async def test_gather(autojump_clock):
    assert await gather(partial(after, 2), partial(after, 1)) == (2, 1)
    assert trio.current_time() == 2
    with assert_checkpoints():
        assert await gather() == ()


async def test_gather_names_the_position_that_failed(autojump_clock):
    discarded = []
    with pytest.raises(ScopeFailed) as caught:
        await gather(
            partial(after, 1), partial(fail, OSError(), 2), discard=discarded.append
        )
    assert caught.value.exceptions[0].__notes__ == ["raised in subtask 'fail[1]'"]
    assert discarded == [1]


async def test_race(autojump_clock):
    assert (
        await race(partial(after, 3), partial(fail, OSError()), partial(after, 2)) == 2
    )
    with pytest.RaisesGroup(LookupError):
        await race()
    with pytest.RaisesGroup(KeyError):
        await race(partial(after, 1), partial(fail, KeyError()), tolerate=OSError)


async def test_a_refused_value_is_discarded_at_once_and_the_race_goes_on(
    autojump_clock,
):
    discarded = []
    winner = await race(
        partial(after, 1),
        partial(after, 5),
        accept=lambda value: value > 1,
        tolerate=OSError,
        discard=lambda value: discarded.append((value, trio.current_time())),
    )
    assert (winner, discarded) == (5, [(1, 1)])


async def test_a_race_of_refused_values_raises_them(autojump_clock):
    with pytest.raises(ScopeFailed) as caught:
        await race(partial(after, 1), partial(after, 2), accept=lambda value: False)
    assert [(type(e), e.value) for e in caught.value.exceptions] == [
        (Rejected, 1),
        (Rejected, 2),
    ]
    assert str(caught.value.exceptions[0]) == "accept refused 1"


async def test_a_value_that_accept_chokes_on_is_discarded(autojump_clock):
    discarded = []
    with pytest.RaisesGroup(ZeroDivisionError):
        await race(partial(after, 0), accept=lambda v: 1 / v, discard=discarded.append)
    assert discarded == [0]


SHORTCUTS = [
    lambda fn, **options: gather(partial(fn, 5), **options),
    lambda fn, **options: race(partial(fn, 5), **options),
    lambda fn, **options: map_concurrently(fn, [5], limit=1, **options),
    lambda fn, **options: drain(fn, [5], limit=1, **options),
]


@pytest.mark.parametrize("shortcut", SHORTCUTS)
async def test_each_takes_a_timeout_and_a_token(shortcut, autojump_clock):
    with pytest.raises(trio.TooSlowError):
        await shortcut(after, timeout=1)
    token, calls = CancelToken(), []
    token.cancel()
    with pytest.raises(TokenCancelled):
        await shortcut(calls.append, token=token)
    assert (trio.current_time(), calls) == (1, [])


@pytest.mark.parametrize("shortcut", SHORTCUTS)
async def test_a_sync_function_is_a_plain_type_error(shortcut, autojump_clock):
    with pytest.raises(TypeError, match="must be an async function"):
        await shortcut(str)


@pytest.mark.parametrize("shortcut", [gather, race])
async def test_a_bad_function_starts_none_of_the_others(shortcut, autojump_clock):
    started = []

    async def start():
        started.append(True)

    with pytest.raises(TypeError, match="async function"):
        await shortcut(start, dict)
    with pytest.raises(TypeError, match="coroutine object"):
        await shortcut(start, start(), start())
    assert started == []


async def test_other_bad_arguments(autojump_clock):
    with pytest.raises(TypeError, match=r"^accept must be a sync"):
        await race(succeed, accept=succeed)
    with pytest.raises(TypeError, match=r"^tolerate must"):
        await race(succeed, accept=bool, tolerate=3)
    with pytest.raises(ValueError, match=r"^limit must"):
        await map_concurrently(succeed, [], limit=0)
    with pytest.raises(TypeError, match=r"^items must"):
        as_completed(succeed, 3, limit=1)


async def test_map_keeps_input_order_and_the_limit(autojump_clock):
    assert await map_concurrently(after, [3, 1, 2, 1], limit=2) == [3, 1, 2, 1]
    assert trio.current_time() == 4
    with assert_checkpoints():
        assert await map_concurrently(after, [], limit=2) == []


async def test_map_pulls_endless_input_lazily_and_closes_it(autojump_clock):
    log, running, discarded = [], set(), []

    async def work(number):
        running.add(number)
        assert len(running) <= 3
        await trio.sleep(1 + number / 100)
        running.remove(number)
        return 1 / (4 - number)

    with pytest.RaisesGroup(ZeroDivisionError):
        await map_concurrently(work, endless(log), limit=3, discard=discarded.append)
    assert log == [0, 1, 2, 3, 4, 5, 6, "closed"]
    assert len(discarded) == 4


async def test_map_stops_pulling_sync_input_when_cancelled(autojump_clock):
    items = itertools.count()
    with trio.move_on_after(2.5):
        await map_concurrently(lambda _: trio.sleep(1), items, limit=2)
    assert next(items) == 6


@pytest.mark.parametrize("run", [map_concurrently, drain])
async def test_an_error_in_the_input_or_a_later_call_fails_the_scope(
    run, autojump_clock
):
    with pytest.RaisesGroup(ZeroDivisionError):
        await run(after, (1 / n for n in [1, 0]), limit=2)
    with pytest.RaisesGroup(ZeroDivisionError):
        await run(lambda n: after(1 / n), [1, 0], limit=2)


async def test_as_completed_yields_in_finish_order_with_failures(
    caplog, autojump_clock
):
    async def work(seconds):
        return 6 / (await after(seconds) - 2)

    async with as_completed(work, [3, 2, 1], limit=3) as done:
        seen = [(subtask.item, subtask.state.name) async for subtask in done]
    assert seen == [(1, "SUCCEEDED"), (2, "FAILED"), (3, "SUCCEEDED")]
    assert logged(caplog) == []  # the caller holds it
    with pytest.raises(trio.ClosedResourceError):
        await anext(done)


async def test_a_slow_reader_holds_the_input_back_and_leaving_cancels_the_rest(
    autojump_clock,
):
    log, discarded = [], []
    async with as_completed(
        after, endless(log), limit=3, discard=discarded.append
    ) as done:
        first = await anext(done)
        await trio.sleep(2.5)
    assert log == [0, 1, 2, 3, "closed"]
    assert (first.result(), discarded, trio.current_time()) == (0, [1, 2], 2.5)


async def test_a_yielded_value_is_the_callers_even_if_the_block_fails(autojump_clock):
    discarded = []
    with pytest.RaisesGroup(OSError):
        async with as_completed(after, [1, 2], limit=2, discard=discarded.append) as d:
            first = await anext(d)
            await fail(OSError(), 5)
    assert (first.result(), discarded) == (1, [2])


async def test_a_cancelled_read_loses_no_subtask(autojump_clock):
    async with as_completed(after, [1], limit=1) as done:
        await trio.sleep(2)
        with trio.CancelScope() as scope:
            scope.cancel()
            await anext(done)
        assert [subtask.item async for subtask in done] == [1]


async def test_failures_that_nobody_read_are_logged(caplog, autojump_clock):
    unread, late = OSError(), KeyError()

    async def work(error):
        try:
            await trio.sleep(1 if error is unread else 9)
        finally:
            raise error

    async with as_completed(work, [unread, late], limit=2):
        await trio.sleep(2)
    assert logged(caplog) == [("INFO", unread), ("INFO", late)]


@pytest.mark.parametrize("items", [["x", "1"], ["1", "x"], [None, "1"]])
async def test_an_error_while_making_the_call_belongs_to_its_item(items):
    def parse_then_call(item):
        return succeed(int(item))

    async with as_completed(parse_then_call, items, limit=2) as done:
        failed = {each.item: bool(each.exception()) async for each in done}
    assert failed == {item: item != "1" for item in items}
    with pytest.raises(ScopeFailed) as caught:
        await map_concurrently(parse_then_call, items, limit=2)
    [error] = caught.value.exceptions
    assert f"parse_then_call[{1 - items.index('1')}]" in error.__notes__[0]


async def test_a_generator_around_a_block_closes_cleanly(autojump_clock):
    async def results():
        async with as_completed(after, [1, 100], limit=2) as done:
            async for subtask in done:
                yield subtask.result()

    generator = results()
    assert await anext(generator) == 1
    await generator.aclose()
    assert trio.current_time() == 1


async def test_the_users_code_under_a_shortcut_is_open_to_ctrl_c():
    def items():
        yield trio.lowlevel.currently_ki_protected()

    async def both(in_input=False):
        return in_input, trio.lowlevel.currently_ki_protected()

    assert await map_concurrently(both, items(), limit=1) == [(False, False)]
    assert await gather(both) == (await race(both),) == ((False, False),)


async def test_a_bad_first_item_under_a_built_in_callable_is_no_bad_argument():
    items = [None, trio.Lock()]
    async with as_completed(methodcaller("acquire"), items, limit=1) as done:
        errors = [type(subtask.exception()) async for subtask in done]
    assert errors == [AttributeError, type(None)]


async def test_a_wrong_call_after_the_first_belongs_to_its_item():
    def call(item):
        return succeed() if item else "no coroutine"

    async with as_completed(call, [1, 0, 1], limit=1) as done:
        errors = [type(subtask.exception()) async for subtask in done]
    assert errors == [type(None), TypeError, type(None)]


async def test_an_item_pulled_as_the_scope_stops_is_never_started():
    token, calls = CancelToken(), []

    def items():
        token.cancel()
        yield 1

    with pytest.raises(TokenCancelled):
        await map_concurrently(calls.append, items(), limit=1, token=token)
    assert calls == []


async def test_an_exit_from_accept_still_discards():
    discarded = []
    with pytest.RaisesGroup(SystemExit):
        await race(partial(succeed, 1), accept=sys.exit, discard=discarded.append)
    assert discarded == [1]


async def test_every_read_is_a_checkpoint():
    async with as_completed(succeed, [1], limit=2) as done:
        await wait_all_tasks_blocked()
        for expected in [True, False]:
            with assert_checkpoints():
                assert bool(await anext(done, None)) is expected


async def test_a_reader_wakes_when_the_input_ends_late(autojump_clock):
    async def items():
        yield 1
        await trio.sleep(5)

    async with as_completed(after, items(), limit=2, timeout=60) as done:
        assert [subtask.result() async for subtask in done] == [1]
    assert trio.current_time() == 5


async def test_a_reader_in_another_task_wakes_when_the_block_exits(autojump_clock):
    async def read():
        with trio.fail_after(60), pytest.raises(trio.ClosedResourceError):
            await anext(done)

    async with trio.open_nursery() as nursery:
        async with as_completed(after, [100], limit=1) as done:
            nursery.start_soon(read)
            await wait_all_tasks_blocked()
