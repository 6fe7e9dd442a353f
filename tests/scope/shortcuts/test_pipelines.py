"""`as_completed` with ``in_order`` and ``drain``."""

import itertools
import random
import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import CancelToken, TokenCancelled, as_completed, to_thread

from ...helpers import PATIENCE, fail, succeed

either_order = pytest.mark.parametrize("in_order", [False, True])


def counting(pulled):
    for number in itertools.count():
        pulled.append(number)
        yield number


async def after(seconds):
    return await succeed(seconds, seconds)


async def test_in_order_yields_each_as_soon_as_those_before_it(autojump_clock):
    async def work(seconds):
        return await (fail(OSError(), 1) if seconds == 1 else after(seconds))

    async with as_completed(work, [2, 1, 5, 3], limit=4, in_order=True) as done:
        seen = [(each.item, trio.current_time()) async for each in done]
    assert seen == [(2, 2), (1, 2), (5, 5), (3, 5)]


async def test_a_slow_item_holds_up_the_input_and_the_rest_are_discarded(
    autojump_clock,
):
    async def work(number):
        return await succeed(number, 100 if number == 0 else 1)

    pulled, discarded = [], []
    async with as_completed(
        work, counting(pulled), limit=3, in_order=True, discard=discarded.append
    ):
        await trio.sleep(50)
    assert (pulled, sorted(discarded)) == ([0, 1, 2], [1, 2])


@either_order
async def test_a_drain_at_any_time_yields_all_that_was_pulled(in_order, autojump_clock):
    async def work(number):
        await trio.sleep(rng.randrange(4))

    async def cancel_later():
        await trio.sleep(rng.randrange(8))
        for _ in range(rng.randrange(4)):
            await trio.lowlevel.checkpoint()
        drain.cancel()
        at_the_drain.extend(pulled)

    rng = random.Random(0)
    for _ in range(30):
        drain, pulled, at_the_drain, seen = CancelToken(), [], [], []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_later)
            async with as_completed(
                work, counting(pulled), limit=3, in_order=in_order, drain=drain
            ) as done:
                async for subtask in done:
                    assert len(pulled) - len(seen) <= 4  # the limit, and this one
                    subtask.result()
                    seen.append(subtask.item)
        assert (seen if in_order else sorted(seen)) == pulled == at_the_drain


@either_order
async def test_a_drain_ends_the_wait_for_an_idle_input(in_order, autojump_clock):
    drain = CancelToken()
    send, receive = trio.open_memory_channel(5)
    send.send_nowait(1)
    send.send_nowait(2)
    seen = []
    async with as_completed(
        after, receive, limit=5, in_order=in_order, drain=drain
    ) as done:
        async for subtask in done:
            seen.append(subtask.result())
            drain.cancel()
            send.send_nowait("left for the next run")
    assert (seen, send.statistics().current_buffer_used) == ([1, 2], 2)


async def test_a_drain_from_a_thread_stops_the_very_next_pull(autojump_clock):
    async def items():
        try:
            thread = threading.Thread(target=drain.cancel)
            thread.start()
            thread.join()
            yield 1
            yield 2
        finally:
            await trio.lowlevel.checkpoint()  # the drain does not cancel this
            closed.append(True)

    drain, closed = CancelToken(), []
    async with as_completed(after, items(), limit=5, drain=drain) as done:
        assert [each.result() async for each in done] == [1]
    assert closed == [True]


@pytest.mark.parametrize(
    "step", ["gives an item", "ends", "fails", "is idle", "is freed"]
)
async def test_a_drain_during_a_step_of_a_blocking_input(step, mock_clock):
    drain, began, go = CancelToken(), trio.Event(), threading.Event()
    run = trio.lowlevel.current_trio_token()

    def source():
        yield 1
        run.run_sync_soon(began.set)
        go.wait(PATIENCE)
        if step == "fails":
            drain.raise_if_cancelled()
        if step != "ends":
            yield from [2, 3]

    async def stop():
        await began.wait()
        drain.cancel()
        await wait_all_tasks_blocked()
        if step == "is idle":
            mock_clock.jump(2)
        else:
            go.set()

    async def work(item):
        return item

    items = to_thread.wrap_iterator(source(), close_on_abandon=step == "is freed")
    async with items, trio.open_nursery() as nursery:
        nursery.start_soon(stop)
        async with as_completed(work, items, limit=5, drain=drain) as done:
            seen = [subtask.result() async for subtask in done]
        assert sorted(seen) == ([1, 2] if step == "gives an item" else [1])
        if step == "is idle":
            go.set()
            assert await items.receive() == 2


async def test_a_drain_before_the_start_pulls_nothing():
    drain, pulled = CancelToken(), []
    drain.cancel()
    async with as_completed(after, counting(pulled), limit=5, drain=drain) as done:
        assert [each async for each in done] == pulled == []


async def test_the_token_cuts_a_drain_short(autojump_clock):
    token = CancelToken()
    drain = CancelToken(token)
    with pytest.raises(TokenCancelled):
        async with as_completed(
            after, [1, 2, 100], limit=5, drain=drain, token=token
        ) as done:
            async for subtask in done:
                (drain if subtask.item == 1 else token).cancel()
    assert trio.current_time() == 2


@pytest.mark.parametrize("option", ["in_order", "drain"])
def test_a_bad_option_is_named(option):
    with pytest.raises(TypeError, match=f"^{option} must"):
        as_completed(after, [], limit=1, **{option: "yes"})
