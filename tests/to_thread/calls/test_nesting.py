"""Workers and done-callbacks that hold a slot while they wait for other calls."""

import concurrent.futures as cf
import functools
import sys
import threading

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.to_thread import AbandonLimiter, submit
from trio_abandon.to_thread._calls import _slots

from ...helpers import PATIENCE
from ..tools import Gate, Peak, counts, leaves_no_call, wait_for  # noqa: F401

WAITS = {
    "result": lambda future: future.result(PATIENCE),
    "exception": lambda future: future.exception(PATIENCE),
    "wait": lambda future: cf.wait([future], PATIENCE),
    "as_completed": lambda future: next(cf.as_completed([future], PATIENCE)),
}


@pytest.fixture(autouse=True)
def leaves_no_wait():
    yield
    wait_for(lambda: not _slots._awaited)


def test_futures_still_tell_waiters_through_a_list():
    class Spy(list):
        def append(self, waiter):
            steps.append("append")
            super().append(waiter)

        def remove(self, waiter):
            steps.append("remove")
            super().remove(waiter)

    steps, future = [], cf.Future()
    why = "CPython's Future._waiters has changed: see _Waiters in _calls/_future.py"
    assert vars(future).get("_waiters") == [], why
    assert type(vars(future).get("_condition")) is threading.Condition, (
        "CPython's Future._condition has changed: see _calls/_future.py"
    )
    future._waiters = Spy()
    cf.wait([future], 0)
    assert steps == ["append", "remove"], why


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


def test_a_worker_that_does_not_wait_lends_nothing():
    limiter, gate, inner = AbandonLimiter(1), Gate(), []

    def outer():
        inner.append(submit(int, limiter=limiter))
        with pytest.raises(TimeoutError):
            inner[0].result(0)
        gate()

    future = submit(outer, limiter=limiter)
    wait_for(lambda: gate.entered.is_set() or future.done())
    seen = counts(limiter)
    gate.open()
    assert (seen, future.result(PATIENCE), inner[0].result()) == ((1, 1, 0), None, 0)


def test_a_worker_lends_no_slot_of_another_limiter():
    limiter, gate = AbandonLimiter(1), Gate()
    submit(gate, limiter=limiter)
    outer = submit(lambda: submit(int, limiter=limiter).result(PATIENCE))
    wait_for(lambda: _slots._awaited or outer.done())
    limiter.max_running = 1  # looks at the queue again
    seen = counts(limiter)
    gate.open()
    assert (seen, outer.result(PATIENCE)) == ((1, 1, 0), 0)


def test_a_wait_that_begins_last_at_the_top_of_a_chain_lends_too():
    first, second = AbandonLimiter(1), AbandonLimiter(1)

    def middle():
        return submit(int, limiter=first).result(PATIENCE)

    def top():
        future = submit(middle, limiter=second)
        wait_for(lambda: _slots._awaited)
        return future.result(PATIENCE)

    assert submit(top, limiter=first).result(PATIENCE) == 0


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
