import concurrent.futures as cf
import contextvars
import math
import threading
import time
import weakref

import pytest

from trio_abandon import CancelToken, TokenCancelled, is_cancellation, to_thread
from trio_abandon._cancel._latch import Latch
from trio_abandon.to_thread import AbandonLimiter, TooManyAbandoned, submit

from ...helpers import PATIENCE
from ..tools import (
    Gate,
    Thing,
    counts,
    leaves_no_call,  # noqa: F401
    no_collector,
    no_threads,
    settle,
    started,
    wait_for,
)


def cause(future, timeout=PATIENCE):
    with pytest.raises(cf.CancelledError) as caught:
        future.result(timeout)
    assert is_cancellation(caught.value)
    assert isinstance(caught.value.__cause__, TokenCancelled)
    return caught.value.__cause__


def test_value_and_error():
    future = submit(divmod, 7, 2, token=(token := CancelToken()))
    assert future.result() == (3, 1)
    token.cancel()
    assert (future.cancel(), future.running(), future.result()) == (
        False,
        False,
        (3, 1),
    )
    assert isinstance(submit(divmod, 1, 0).exception(), ZeroDivisionError)
    assert submit(to_thread.time_remaining).result() == math.inf
    with pytest.raises(TypeError, match="token"):
        submit(print, token="esc")


@pytest.mark.parametrize("error", [TimeoutError(), cf.CancelledError(), SystemExit()])
def test_the_workers_own_errors_are_not_mistaken(error):
    future = submit(gate := Gate(error=error))
    gate.open()
    with pytest.raises(type(error)) as caught:
        future.result()
    assert caught.value is error
    assert not future.cancelled()


@pytest.mark.parametrize("timeout", [-1, 0, 0.15])
def test_a_timeout_abandons_nothing(timeout):
    future = started(gate := Gate(1))
    with pytest.raises(TimeoutError):
        future.result(timeout)
    assert future.running()
    gate.open()
    assert future.result() == 1


def test_cancel_succeeds_while_running():
    gate, got, unused = Gate("row"), [], CancelToken()
    future = started(gate, discard=got.append, token=unused)
    assert (future.cancel(), future.cancel(), future.cancelled()) == (True,) * 3
    assert cause(future).reason == "future cancelled"
    assert __file__ in cause(future).token.origin
    assert (counts(), unused.cancelled) == ((0, 0, 1), False)
    gate.open()
    settle()
    assert got == ["row"]


@pytest.mark.parametrize(
    "wait",
    [
        lambda future: cf.wait([future]),
        lambda future: list(cf.as_completed([future])),
        cause,
    ],
)
def test_every_kind_of_waiter_wakes(wait):
    gate, token = Gate(), CancelToken()
    future = started(gate, token=token)
    waiter = submit(wait, future)
    wait_for(lambda: future._waiters or future._condition._waiters)
    token.cancel("esc")
    waiter.result(PATIENCE)
    assert (cause(future).token, cause(future).reason) == (token, "esc")
    assert [call.reason for call in to_thread.abandoned_calls()] == ["esc"]
    gate.open()


def test_a_cancelled_token_starts_nothing():
    token, ran = CancelToken(), []
    token.cancel("early")
    future = submit(ran.append, 1, token=token, discard=ran.append)
    assert (cause(future).reason, ran, counts()) == ("early", [], (0, 0, 0))


def test_a_worker_that_sees_the_token_first_is_still_cancelled():
    token, got = CancelToken(), []
    token.on_cancel(lambda: wait_for(lambda: got))  # holds up the later listeners
    gate = Gate()

    def work():
        gate.entered.set()
        wait_for(lambda: token.cancelled)
        return True

    future = submit(work, token=token, discard=got.append)
    gate.entered.wait(PATIENCE)
    token.cancel("esc")
    assert (cause(future).reason, got) == ("esc", [True])


def test_one_token_cancels_a_long_queue_and_starts_none_of_it():
    limiter, token, gate, ran = AbandonLimiter(1), CancelToken(), Gate(), []
    futures = [started(gate, token=token, limiter=limiter)]
    futures += [
        submit(ran.append, 1, token=token, limiter=limiter) for _ in range(3000)
    ]
    last = submit(abs, -1, limiter=limiter)
    assert not last.running()
    token.cancel("esc")
    assert {cause(future).reason for future in futures} == {"esc"}
    assert (last.result(PATIENCE), ran) == (1, [])
    gate.open()


@pytest.mark.parametrize("cancel_first", [False, True])
def test_cancel_races_with_the_queue_dropping_the_call(cancel_first, monkeypatch):
    limiter, token, gate, answers = AbandonLimiter(1), CancelToken(), Gate(), []
    started(gate, token=token, limiter=limiter)
    waiting = submit(print, token=token, limiter=limiter)
    real = waiting._call.withdraw

    def withdraw(*args):
        if cancel_first:
            answers.append(waiting.cancel())
        withdrawn = real(*args)
        answers.append(waiting.cancel())
        return withdrawn

    monkeypatch.setattr(waiting._call, "withdraw", withdraw)
    token.cancel("esc")
    assert set(answers) == {True}
    assert cause(waiting).reason == ("future cancelled" if cancel_first else "esc")
    gate.open()


def test_refusals():
    limiter, gate = AbandonLimiter(1, 1), Gate()
    future = started(gate, limiter=limiter)
    waiting = submit(print, limiter=limiter)
    future.cancel()
    assert isinstance(waiting.exception(0), TooManyAbandoned)
    with pytest.raises(TooManyAbandoned):
        submit(print, limiter=limiter, discard=pytest.fail)
    gate.open()


def test_with_no_thread_to_be_had():
    limiter, gate, hook_threads = AbandonLimiter(1), Gate(), []
    with no_threads(), pytest.raises(RuntimeError, match="can't start"):
        submit(print, limiter=limiter)
    future = started(
        gate,
        limiter=limiter,
        on_abandon=lambda: hook_threads.append(threading.get_ident()),
        repeat_every=0.001,
    )
    waiting = [submit(print, limiter=limiter) for _ in range(3)]
    with no_threads():
        future.cancel()
    assert hook_threads == [threading.get_ident()]
    assert all("can't start" in str(each.exception(0)) for each in waiting)
    assert submit(abs, -1, limiter=limiter).result(PATIENCE) == 1
    gate.open()


def test_wait_on_abandon_holds_result_but_not_cancel():
    gate, hook = Gate(), Gate()
    future = started(gate, on_abandon=hook, wait_on_abandon=math.inf)
    assert future.cancel()
    assert cf.wait([future], 0).done == {future}
    with pytest.raises(cf.CancelledError):
        future.result(0.01)  # its own timeout comes first
    assert counts() == (0, 0, 1)
    threading.Timer(0.02, lambda: (gate.open(), hook.open())).start()
    cause(future)
    assert counts() == (0, 0, 0)


def test_wait_on_abandon_is_bounded():
    future = started(gate := Gate(), wait_on_abandon=0.01)
    future.cancel()
    with pytest.raises(cf.CancelledError):
        future.result()
    assert counts() == (0, 0, 1)
    gate.open()


def test_wait_on_abandon_counts_from_the_first_cancel_of_the_future(monkeypatch):
    gate, waits, real = Gate(), [], time.monotonic
    future = submit(
        lambda: gate(to_thread.current_token().cancel()), wait_on_abandon=1000
    )
    assert gate.entered.wait(PATIENCE)
    with monkeypatch.context() as patch:
        patch.setattr(Latch, "wait_sync", lambda _, timeout: waits.append(timeout))
        for later in [2000, 2600]:
            patch.setattr(time, "monotonic", lambda later=later: real() + later)
            future.cancel()
            cause(future, timeout=None)
    assert waits == pytest.approx([1000, 400], abs=100)
    gate.open()


def test_a_done_callback_may_wait_for_another_call():
    got, future = [], started(gate := Gate())
    future.add_done_callback(lambda _: got.append(submit(abs, -1).result(PATIENCE)))
    gate.open()
    wait_for(lambda: got == [1])


def test_hooks_get_the_submitters_context_not_the_cancellers():
    var, gate, seen = contextvars.ContextVar("var"), Gate(), []
    var.set("submitter")
    future = started(gate, on_abandon=lambda: (seen.append(var.get()), gate.open()))
    var.set("canceller")
    future.cancel()
    settle()
    assert seen == ["submitter"]


def test_a_kept_future_or_token_keeps_nothing_else():
    refs, token, var = [], CancelToken(), contextvars.ContextVar("var")

    def new():
        refs.append(weakref.ref(thing := Thing()))
        return thing

    def fail(arg):
        raise OSError(new())

    def with_context():
        var.set(new())
        return submit(id, new(), token=token, discard=new().method)

    with no_collector():
        kept = [contextvars.Context().run(with_context)]
        kept[0].result()
        kept.append(submit(gate := Gate(), new(), on_abandon=new().method))
        gate.entered.wait(PATIENCE)
        kept[1].cancel()
        gate.open()
        submit(lambda: new(), token=token).result()
        try:
            submit(fail, new(), token=token).result()
        except OSError:
            pass
        wait_for(lambda: not any(ref() for ref in refs))
    assert len(refs) == 8


def test_an_arguments_finalizer_runs_outside_the_lock():
    seen = []

    class Argument:
        def __del__(self):
            thread = threading.Thread(target=lambda: seen.append(counts()))
            thread.start()
            thread.join(PATIENCE)
            seen.append("joined")

    limiter = AbandonLimiter(1)
    started(gate := Gate(), limiter=limiter)
    submit(print, Argument(), limiter=limiter).cancel()
    assert seen == [(1, 0, 0), "joined"]
    gate.open()
