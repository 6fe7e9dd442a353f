import functools
import math
import threading

import outcome
import pytest
import trio
import trio.testing

from trio_abandon import to_thread
from trio_abandon.to_thread import AbandonLimiter, TooManyAbandoned

from ...helpers import PATIENCE
from ..tools import (
    Gate,
    abandon,
    counts,
    leaves_no_call,  # noqa: F401
    settle,
    until,
    wait_for,
)


def test_arguments():
    default = to_thread.current_default_limiter()
    assert (default.max_running, default.max_abandoned) == (40, 1000)
    assert "0/inf running, 0/2 abandoned" in repr(AbandonLimiter(math.inf, 2))
    with pytest.raises(ValueError, match="max_running"):
        AbandonLimiter(0)
    with pytest.raises(TypeError, match="max_abandoned"):
        AbandonLimiter(1, 1.5)


async def test_waiting_calls_run_in_order_and_a_cancelled_one_never():
    limiter, gate, ran = AbandonLimiter(1), Gate(), []
    call = functools.partial(to_thread.run_sync, limiter=limiter)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, gate)
        for n in range(5):
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(call, ran.append, n)
        await abandon(
            ran.append, "no", limiter=limiter, when=lambda: counts(limiter)[1] == 6
        )
        assert counts(limiter) == counts() == (1, 5, 0)
        assert counts(AbandonLimiter()) == (0, 0, 0)
        gate.open()
    assert ran == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("make", [AbandonLimiter, trio.CapacityLimiter])
async def test_a_call_cancelled_as_it_gets_its_slot_passes_it_on(make, monkeypatch):
    # A thread that is started at all wins the race against the cancellation.
    monkeypatch.setattr(
        trio._threads,
        "start_thread_soon",
        lambda job, deliver, name: deliver(outcome.capture(job)),
    )
    limiter, ran, scope = make(1), [], trio.CancelScope()
    call = functools.partial(to_thread.run_sync, limiter=limiter)

    async def unlucky():
        with scope:
            await call(ran.append, "no")

    if make is AbandonLimiter:
        gate = Gate()
        release = to_thread.submit(gate, limiter=limiter).cancel
    else:
        gate, release = None, limiter.release
        await limiter.acquire()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(unlucky)
        await trio.testing.wait_all_tasks_blocked()
        nursery.start_soon(call, ran.append, "yes")
        await trio.testing.wait_all_tasks_blocked()
        release()
        scope.cancel()
    if gate:
        gate.open()
    assert ran == ["yes"]


def test_a_new_call_does_not_take_a_slot_that_is_owed_to_the_queue():
    limiter, gate, ran = AbandonLimiter(1), Gate(), []
    submit = functools.partial(to_thread.submit, limiter=limiter)

    def work():
        # This runs between the slot coming back and the queue being served.
        to_thread.current_token().on_cancel(lambda: submit(ran.append, "new"))
        gate()

    first = submit(work)
    submit(ran.append, "waiting")
    assert gate.entered.wait(PATIENCE)
    first.cancel()
    gate.open()
    settle()
    assert ran == ["waiting", "new"]


async def test_the_cap_refuses_new_and_waiting_calls_and_names_the_oldest():
    limiter, old, young = AbandonLimiter(1, 2), Gate(), Gate()
    await abandon(old, limiter=limiter, thread_name="old\nquery")

    async def waiter():
        await until(young.entered.is_set)
        with pytest.raises(TooManyAbandoned, match=r"the oldest is 'old\\nquery'"):
            await to_thread.run_sync(pytest.fail, limiter=limiter)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(waiter)
        await abandon(young, limiter=limiter, when=lambda: counts(limiter)[1])
    with pytest.raises(TooManyAbandoned, match="2 abandoned calls"):
        await to_thread.run_sync(pytest.fail, limiter=limiter)
    assert counts(limiter) == (0, 0, 2)
    old.open()
    await until(lambda: counts(limiter) == (0, 0, 1))
    assert await to_thread.run_sync(abs, -1, limiter=limiter) == 1
    young.open()


async def test_a_capacity_limiter_is_held_until_the_thread_ends():
    limiter, gate = trio.CapacityLimiter(1), Gate()
    await abandon(gate, limiter=limiter)
    assert (limiter.borrowed_tokens, counts()) == (1, (0, 0, 1))
    await abandon(pytest.fail, limiter=limiter, when=lambda: counts() == (0, 1, 1))
    gate.open()
    await until(lambda: limiter.borrowed_tokens == 0)


async def test_200_abandoned_calls_starve_nobody(tmp_path):
    gate = Gate()
    for _ in range(200):
        gate.entered.clear()
        await abandon(gate)
    assert counts() == (0, 0, 200)
    assert trio.testing.active_thread_count() == 0  # Trio does not see them
    with trio.fail_after(PATIENCE):
        assert await trio.Path(tmp_path).exists()
        assert await trio.socket.getaddrinfo("localhost", 80)
        assert await to_thread.run_sync(abs, -1) == 1
    gate.open()


async def test_abandoned_calls_show_name_age_reason_and_live_stack():
    limiter, first, second, other = AbandonLimiter(), Gate(), Gate(), Gate()

    def early():
        first()

    def late():
        second()

    def query():
        early()
        late()

    await abandon(query, when=first.entered.is_set, reason="esc", limiter=limiter)
    await abandon(other, thread_name="other")
    (before,) = limiter.abandoned_calls()
    assert (before.name.split(".")[-1], before.reason) == ("query", "esc")
    assert [c.name for c in to_thread.abandoned_calls()] == [before.name, "other"]
    first.open()
    await until(second.entered.is_set)
    (after,) = limiter.abandoned_calls()
    assert "early" in [frame.name for frame in before.stack]
    assert "late" in [frame.name for frame in after.stack]
    assert 0 <= before.age <= after.age < PATIENCE
    second.open()
    await limiter.wait_abandoned_done()
    assert (counts(limiter), counts()) == ((0, 0, 0), (0, 0, 1))
    other.open()


async def test_wait_abandoned_done_is_a_checkpoint_and_can_be_cancelled(autojump_clock):
    with trio.testing.assert_checkpoints():
        await to_thread.wait_abandoned_done()
    await abandon(gate := Gate())
    with pytest.raises(trio.TooSlowError), trio.fail_after(1):
        await to_thread.wait_abandoned_done()
    gate.open()


async def test_wait_abandoned_done_includes_calls_abandoned_meanwhile():
    first, second = Gate(), Gate()
    await abandon(first)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(to_thread.wait_abandoned_done)
        await trio.testing.wait_all_tasks_blocked()
        await abandon(second)
        first.open()
        await until(lambda: counts() == (0, 0, 1))
        await trio.testing.wait_all_tasks_blocked(0.02)
        still_waiting = bool(nursery.child_tasks)
        second.open()
    assert still_waiting


def test_counts_hold_across_runs():
    limiter, gates = AbandonLimiter(1), [Gate() for _ in range(3)]
    for n, gate in enumerate(gates, 1):
        trio.run(functools.partial(abandon, gate, limiter=limiter))
        assert counts(limiter) == (0, 0, n)
    gates[0].open()
    wait_for(lambda: counts(limiter) == (0, 0, 2))
    gates[1].open()
    gates[2].open()
    trio.run(to_thread.wait_abandoned_done)
    assert counts(limiter) == (0, 0, 0)


def test_one_limiter_serves_runs_on_several_threads():
    limiter, inside, seen = AbandonLimiter(2), [], []

    def work():
        inside.append(None)
        threading.Event().wait(0.0002)
        seen.append(len(inside))
        inside.pop()

    async def main():
        call = functools.partial(to_thread.run_sync, work, limiter=limiter)
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(call)

    threads = [threading.Thread(target=trio.run, args=[main]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    settle()
    assert len(seen) == 300
    assert max(seen) <= 2
