"""`Hedger.stream`: who wins, what the caller reads, and when each stream is closed."""

import itertools
import math
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio
import trio.testing
from pytest import approx

from trio_abandon import CancelToken, Hedger, TokenCancelled
from trio_abandon.testing import sweep_cancellation

from .attempts import run_virtual
from .streams import FORMS, Source, read_all


@pytest.fixture(params=FORMS)
def form(request):
    return lambda source: partial(request.param, source)


async def test_the_first_ready_item_wins_and_earlier_ones_are_replayed(
    form, autojump_clock
):
    slow, quick = Source("x", 99, "X"), Source("a", 1, "b", "C", 1, "d")
    stream = Hedger(delay=2).stream(form(slow), form(quick), ready=str.isupper)
    async with stream as items:
        assert trio.current_time() == 3
        assert [item async for item in items] == ["a", "b", "C", "d"]
    assert (quick.opened_at, slow.closed_at, quick.closed_at) == (2, 3, 4)
    assert len(slow.tasks) == len(quick.tasks) == 1


async def test_items_are_pulled_as_they_are_asked_for(form, autojump_clock):
    source, backup = Source("a", "b", "c"), Source()
    async with Hedger(delay=2).stream(form(source), form(backup)) as items:
        for given in "a", "ab":
            assert await anext(items) == given[-1]
            await trio.sleep(9)
            assert (source.given, source.closed_at) == (list(given), None)
    assert (source.given, source.closed_at, backup.opened_at) == (["a", "b"], 18, None)
    assert trio.current_time() == 18
    with pytest.raises(trio.ClosedResourceError):
        await anext(items)


@pytest.mark.parametrize("steps", [[], ["a", "b"]])
async def test_a_stream_wins_by_ending(form, steps, autojump_clock):
    fns = form(Source(1, *steps)), form(Source("B"))
    assert await read_all(Hedger(delay=2), *fns, ready=str.isupper) == steps


async def test_a_stream_wins_by_holding_back_a_thousand_items(autojump_clock):
    source = Source(*map(str, range(1500)))
    async with Hedger().stream(source.generator, ready=str.isupper) as items:
        assert len(source.given) == 1000
        assert [int(item) async for item in items] == list(range(1500))


async def test_of_two_that_are_ready_together_one_is_closed_at_once(
    form, autojump_clock
):
    sources = Source(2, "a", "a"), Source(1, "b", "b")
    async with Hedger(delay=1).stream(*map(form, sources)) as items:
        await trio.sleep(5)
        got = [item async for item in items]
    winner, loser = sorted(sources, key=lambda source: source.given != got)
    assert (len(got), winner.closed_at, loser.closed_at) == (2, 7, 2)


async def test_a_loser_that_is_slow_to_close_holds_up_only_the_exit(autojump_clock):
    slow = Source(99, close_takes=3)
    async with Hedger(delay=1).stream(slow.manager, Source("b").manager) as items:
        assert (await anext(items), trio.current_time()) == ("b", 1)
    assert slow.closed_at == trio.current_time() == 4


async def test_a_loser_that_swallows_its_cancellation_is_read_no_further(
    autojump_clock,
):
    judged = []

    async def stubborn():
        with suppress(trio.Cancelled):
            await trio.sleep_forever()
        for number in itertools.count():
            yield number

    def ready(item):
        judged.append(item)
        return item == "b"

    await read_all(Hedger(delay=1), stubborn, Source("b").generator, ready=ready)
    assert judged == ["b"]


async def test_cancelled_reads_lose_no_item(form, autojump_clock):
    source, got = Source("a", "b", 3, "c", 5, "d", 2), []
    async with Hedger().stream(form(source), ready="b".__eq__) as items:
        with suppress(StopAsyncIteration):
            for patience in itertools.cycle([0, 1, 0, 2]):
                with trio.move_on_after(patience):
                    got.append(await anext(items))
    assert got == list("abcd")


async def test_a_read_that_is_cancelled_beforehand_takes_and_pulls_nothing(
    autojump_clock,
):
    source = Source("a", "b")
    async with Hedger().stream(source.generator) as items:
        for given in "a", "ab":
            with trio.move_on_after(0) as scope:
                await anext(items)
            await trio.sleep(1)
            assert (scope.cancelled_caught, source.given) == (True, ["a"])
            with trio.testing.assert_checkpoints():
                assert await anext(items) == given[-1]


async def test_several_tasks_may_share_the_items(autojump_clock):
    got = []

    async def read(items):
        async for item in items:
            got.append(item)

    async with Hedger().stream(Source("a", 1, "b", "c", 1, "d").generator) as items:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(read, items)
    assert got == list("abcd")


async def test_a_reader_outside_the_block_is_told_when_it_exits(autojump_clock):
    async def read(items):
        with pytest.raises(trio.ClosedResourceError):
            await anext(items)
        assert trio.current_time() == 1

    async with trio.open_nursery() as nursery:
        async with Hedger().stream(Source("a", 99, close_takes=2).manager) as items:
            await anext(items)
            nursery.start_soon(read, items)
            await trio.sleep(1)


async def test_a_shielded_reader_never_takes_a_cancelled_stream_for_whole(
    form, autojump_clock
):
    with trio.move_on_after(1):
        async with Hedger().stream(form(Source("a", 9, "b"))) as items:
            with trio.CancelScope(shield=True):
                await anext(items)
                with pytest.raises(trio.BrokenResourceError):
                    await anext(items)


async def test_the_timeout_bounds_only_the_wait_for_a_winner(form, autojump_clock):
    sources = Source("a", 9), Source(9)
    with pytest.raises(trio.TooSlowError):
        await read_all(
            Hedger(delay=1), *map(form, sources), ready=str.isupper, timeout=3
        )
    assert [source.closed_at for source in sources] == [3, 3]
    assert await read_all(Hedger(), form(Source("a", 9, "b")), timeout=3) == ["a", "b"]


@pytest.mark.parametrize("steps", [[9], ["a", 9], ["a"]], ids=["race", "read", "body"])
async def test_the_token_covers_the_whole_block(form, steps, autojump_clock):
    source, token = Source(*steps), CancelToken()

    async def stop():
        await trio.sleep(2)
        token.cancel("esc")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop)
        with pytest.raises(TokenCancelled, match="esc"):
            async with Hedger().stream(form(source), token=token) as items:
                for _ in steps:
                    await anext(items)
                await trio.sleep(9)
    assert source.closed_at == trio.current_time() == 2


async def test_a_call_cancelled_beforehand_opens_nothing(autojump_clock):
    source, token, hedger = Source("a"), CancelToken(), Hedger()
    token.cancel()
    with pytest.raises(TokenCancelled):
        await read_all(hedger, source.manager, token=token)
    with trio.move_on_after(0) as scope:
        await read_all(hedger, source.manager)
    assert scope.cancelled_caught
    assert (source.opened_at, hedger.statistics().calls) == (None, 0)


async def test_nothing_is_opened_after_a_stop_that_races_the_start(autojump_clock):
    source = Source("a")

    class StopAtTheFork(trio.abc.Instrument):
        def task_spawned(self, task):
            if task.name == "Source.with_aclose":
                scope.cancel()

    trio.lowlevel.add_instrument(StopAtTheFork())
    with trio.CancelScope() as scope:
        await read_all(Hedger(), source.with_aclose)
    assert (scope.cancelled_caught, source.opened_at) == (True, None)


async def test_each_stream_is_told_why_it_is_cancelled(autojump_clock):
    reasons = []

    @asynccontextmanager
    async def watched(source):
        try:
            yield source.generator()
        except trio.Cancelled as exc:
            reasons.append(exc.reason)
            raise

    fns = partial(watched, Source(9)), partial(watched, Source("b"))
    async with Hedger(delay=1).stream(*fns):
        await trio.sleep(1)
    with trio.CancelScope() as scope:
        async with Hedger().stream(partial(watched, Source("a"))):
            scope.cancel("esc")
            await trio.sleep(1)
    assert reasons[0].endswith("watched[1]' succeeded")
    assert reasons[1:] == ["the block of Hedger.stream() exited", "esc"]


async def test_the_delay_is_learned_from_the_time_to_win(autojump_clock):
    hedger = Hedger()
    for _ in range(20):
        source = Source(1, "a", 2, "B", 50, "c")
        await read_all(hedger, source.generator, ready=str.isupper)
    stats = hedger.statistics()
    assert (stats.delay, stats.calls, stats.running) == (approx(3.03), 20, 0)


async def test_the_budget_and_a_pause_apply(autojump_clock):
    paused = Hedger(delay=1)
    paused.pause(math.inf)
    for hedger in paused, Hedger(delay=1, budget=0, burst=0):
        fns = Source(9, "a").generator, Source("b").generator
        assert await read_all(hedger, *fns) == ["a"]


async def test_a_context_manager_that_is_awaitable_too_is_entered(autojump_clock):
    source = Source("a")
    manager = source.manager()

    class Both:
        def __await__(self):
            raise AssertionError("awaited")

        __aenter__, __aexit__ = manager.__aenter__, manager.__aexit__

    assert (await read_all(Hedger(), Both), source.closed_at) == (["a"], 0)


def test_a_streams_own_deadline_may_pass_between_reads():
    async def stream():
        with trio.move_on_after(1):
            yield "a"
            await trio.sleep_forever()
        yield "b"

    async def main():
        async with Hedger().stream(stream) as items:
            await trio.sleep(2)
            return [item async for item in items]

    # In a run of its own, because pytest-trio would swallow a stray `Cancelled`.
    assert run_virtual(main) == ["a", "b"]


async def test_a_safe_channel_and_a_memory_channel_are_streams(autojump_clock):
    @trio.as_safe_channel
    async def letters(wait):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, wait)
            await trio.sleep(wait)
            yield "a"
            yield "b"

    send, receive = trio.open_memory_channel(0)
    fns = partial(letters, 99), lambda: receive, partial(letters, 1)
    assert await read_all(Hedger(delay=1), *fns) == ["a", "b"]
    assert (send.statistics().open_receive_channels, trio.current_time()) == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_cancelled_at_any_point_it_closes_what_it_opened(form):
    async def scenario(trial):
        sources = Source("x", 99), Source(OSError()), Source("a", 1, "B", 1, "c")
        fns, hedger, got = (
            [partial(form, each) for each in sources],
            Hedger(delay=1),
            [],
        )
        with trial.cancellable():
            async with hedger.stream(*fns, ready=str.isupper) as items:
                async for item in items:
                    got.append(item)
        assert got == ["a", "B", "c"][: len(got)]
        assert all((s.opened_at is None) == (s.closed_at is None) for s in sources)
        assert hedger.statistics().running == 0

    assert sweep_cancellation(scenario).points > 20
