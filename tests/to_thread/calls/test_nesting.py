"""A call lends its slot to one call of its own at a time."""

import asyncio
import concurrent.futures as cf
import contextvars
import functools
import queue
import random
import sys
import threading
import weakref

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.to_thread import AbandonLimiter, submit

from ...helpers import PATIENCE
from ..tools import Gate, Peak, counts, leaves_no_call, wait_for  # noqa: F401


def wait_on_a_queue(future):
    ended = queue.SimpleQueue()
    future.add_done_callback(ended.put)
    ended.get(timeout=PATIENCE)


WAITS = {
    "result": lambda future: future.result(PATIENCE),
    "wait": lambda future: cf.wait([future], PATIENCE),
    "polling": lambda future: wait_for(future.done),
    "queue": wait_on_a_queue,
}


@pytest.mark.parametrize("how", WAITS)
@pytest.mark.parametrize("limiters", [1, 2])
def test_a_full_limiter_serves_nested_calls_at_any_depth(how, limiters):
    limiters = [AbandonLimiter(3) for _ in range(limiters)]
    all_in, peak = threading.Barrier(3), Peak()

    def start(depth):
        return submit(descend, depth, limiter=limiters[depth % len(limiters)])

    def descend(depth):
        if depth == 0:
            all_in.wait(PATIENCE)
        if depth == 5:
            return peak.work("bottom")
        WAITS[how](future := start(depth + 1))
        return future.result(0)

    futures = [start(0) for _ in range(9)]
    assert [future.result(PATIENCE) for future in futures] == ["bottom"] * 9
    assert peak.most <= 3
    wait_for(lambda: all("0/3 running" in repr(each) for each in limiters))


@pytest.mark.parametrize("slots", [1, 3])
def test_a_worker_that_fans_out_has_all_the_slots_and_no_more(slots):
    limiter, peak, together = AbandonLimiter(slots), Peak(), threading.Barrier(slots)

    def leaf():
        with peak:
            together.wait(PATIENCE)

    def fan_out():
        futures = [submit(leaf, limiter=limiter) for _ in range(60)]
        cf.wait(futures, PATIENCE)
        return [future.result(0) for future in futures]

    assert submit(fan_out, limiter=limiter).result(PATIENCE) == [None] * 60
    assert peak.most == slots


def test_a_worker_lends_to_one_call_at_a_time_and_only_to_its_own():
    limiter, go, gate, borrower = AbandonLimiter(1), Gate(), Gate(), Gate()

    def outer():
        go()
        futures = [submit(job, limiter=limiter) for job in [borrower, int, int]]
        gate()
        return futures

    future = submit(outer, limiter=limiter)
    stranger = submit(int, limiter=limiter)
    go.open()
    assert gate.entered.wait(PATIENCE)
    assert counts(limiter) == (2, 3, 0)
    borrower.open()
    wait_for(lambda: counts(limiter) == (1, 1, 0))
    assert not stranger.done()
    gate.open()
    assert not cf.wait([stranger, *future.result(PATIENCE)], PATIENCE).not_done


def test_a_worker_lends_no_slot_of_another_limiter():
    limiter, gate = AbandonLimiter(1), Gate()
    submit(gate, limiter=limiter)
    inner = submit(lambda: submit(int, limiter=limiter)).result(PATIENCE)
    seen = counts(limiter)
    gate.open()
    assert (seen, inner.result(PATIENCE)) == ((1, 1, 0), 0)


def test_calls_that_outlive_their_maker_borrow_from_the_one_above():
    limiter, peak = AbandonLimiter(1), Peak()

    def middle():
        return [submit(peak.work, n, limiter=limiter) for n in range(5)]

    def top():
        futures = submit(middle, limiter=limiter).result(PATIENCE)
        return [future.result(PATIENCE) for future in futures]

    assert submit(top, limiter=limiter).result(PATIENCE) == [0, 1, 2, 3, 4]
    assert peak.most == 1


async def test_a_full_limiter_serves_workers_that_call_back_into_trio():
    limiter, all_in, got = AbandonLimiter(3), threading.Barrier(3), []
    call = functools.partial(to_thread.run_sync, limiter=limiter)

    async def fan_out():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, got.append, 1)
            nursery.start_soon(trio.to_thread.run_sync, trio.run, call, got.append, 2)

    def outer():
        all_in.wait(PATIENCE)
        trio.from_thread.run(fan_out)

    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(call, outer)
    assert sorted(got) == [1, 1, 1, 2, 2, 2]


def test_a_worker_lends_to_its_asyncio_loop_and_to_a_thread_with_its_context():
    limiter = AbandonLimiter(1)

    async def in_asyncio():
        future = asyncio.wrap_future(submit(abs, -1, limiter=limiter))
        return await asyncio.wait_for(future, PATIENCE)

    def in_thread():
        return submit(abs, -2, limiter=limiter).result(PATIENCE)

    def outer():
        with cf.ThreadPoolExecutor() as pool:
            future = pool.submit(contextvars.copy_context().run, in_thread)
            return asyncio.run(in_asyncio()), future.result()

    assert submit(outer, limiter=limiter).result(PATIENCE) == (1, 2)


def test_a_call_that_submits_its_successor_keeps_no_predecessor_alive():
    limiter, gate, calls = AbandonLimiter(1), Gate(), []

    def link(left):
        calls.append(weakref.ref(to_thread._calls._call.current.call))
        if len(calls) > 1:
            wait_for(lambda: counts(limiter) == (1, 0, 0))
        if left:
            submit(link, left - 1, limiter=limiter)
        else:
            gate()

    submit(link, 20, limiter=limiter)
    assert gate.entered.wait(PATIENCE)
    wait_for(lambda: sum(call() is not None for call in calls) < 8)
    gate.open()


@pytest.mark.parametrize("seed", range(5))
def test_random_trees_of_calls_end_and_give_every_slot_back(seed):
    limiter, everything = AbandonLimiter(1 + seed % 3), []

    def node(seed, depth):
        rng, futures = random.Random(seed), []
        for _ in range(rng.randrange(4) if depth < 4 else 0):
            futures.append(submit(node, rng.random(), depth + 1, limiter=limiter))
        everything.extend(futures)
        for future in futures:
            rng.choice([future.cancel, int, lambda f=future: f.result(PATIENCE)])()

    roots = [submit(node, seed * 6 + n, 0, limiter=limiter) for n in range(6)]
    wait_for(lambda: counts(limiter) == (0, 0, 0) and ", 0/" in repr(limiter))
    assert all(each.cancelled() or not each.exception(0) for each in roots + everything)
    slots = limiter._slots
    assert not (slots._own_queues or slots._possible_lenders or slots._lender_of)


def test_a_borrower_keeps_the_slot_of_a_lender_that_is_abandoned():
    limiter, gate = AbandonLimiter(1), Gate()
    outer = submit(lambda: submit(gate, limiter=limiter).result(), limiter=limiter)
    assert gate.entered.wait(PATIENCE)
    later = submit(int, limiter=limiter)
    outer.cancel()
    seen = counts(limiter), repr(limiter)
    gate.open()
    assert seen == ((1, 1, 1), "<AbandonLimiter, 1/1 running, 1/1000 abandoned>")
    assert later.result(PATIENCE) == 0


async def test_workers_of_run_sync_lend_and_so_do_runs_inside_workers():
    limiter = AbandonLimiter(1)
    call = functools.partial(to_thread.run_sync, limiter=limiter)

    def inner():
        return submit(abs, -1, limiter=limiter).result(PATIENCE)

    with trio.fail_after(PATIENCE):
        assert await call(trio.run, call, inner) == 1


def test_done_callbacks_keep_the_slot_and_can_lend_it():
    limiter, gate, callback, got = AbandonLimiter(1), Gate(), Gate(), []
    first = submit(gate, limiter=limiter)
    first.add_done_callback(
        lambda _: got.append(submit(abs, -1, limiter=limiter).result(PATIENCE))
    )
    first.add_done_callback(callback)
    second = submit(int, limiter=limiter)
    gate.open()
    assert callback.entered.wait(PATIENCE)
    seen = counts(limiter)[1], second.done()
    callback.open()
    assert (seen, got, second.result(PATIENCE)) == ((1, False), [1], 0)


def test_a_cancel_reaches_the_end_of_a_chain_deeper_than_python_can_recurse(caplog):
    bottom, futures = threading.Event(), []

    def descend(depth):
        if not depth:
            bottom.set()
            to_thread.sleep(PATIENCE)
        future = submit(descend, depth - 1, token=to_thread.current_token())
        futures.append(future)
        future.result()

    top = submit(descend, 200)
    assert bottom.wait(PATIENCE)
    wait_for(lambda: len(futures) == 200)
    top.cancel()
    assert not cf.wait(futures, PATIENCE / 2).not_done
    assert all(future.cancelled() for future in futures)
    assert not [each for each in caplog.records if each.levelname == "ERROR"]


def test_a_done_callback_that_exits_strands_no_call_in_the_queue():
    limiter, gate = AbandonLimiter(1, 1), Gate()
    stuck = submit(gate, limiter=limiter)
    assert gate.entered.wait(PATIENCE)
    queued = [submit(int, limiter=limiter) for _ in range(3)]
    queued[0].add_done_callback(sys.exit)
    with pytest.raises(SystemExit):
        stuck.cancel()
    done = [future.done() for future in queued]
    gate.open()
    assert done == [True] * 3
