import asyncio
import contextvars
import functools
import math
import threading
import time
import weakref

import pytest
import sniffio
import trio
import trio.testing

from trio_abandon import CancelToken, TokenCancelled, to_thread

from ...helpers import PATIENCE, Problems, logged
from ..tools import (
    Gate,
    Thing,
    abandon,
    counts,
    leaves_no_call,  # noqa: F401
    no_collector,
    no_threads,
    settle,
    until,
    wait_for,
)

var = contextvars.ContextVar("var", default="unset")


class Client:
    def get(self):
        return threading.current_thread().name

    async def fetch(self):
        pass


async def test_returns_the_value_from_another_thread():
    with trio.testing.assert_checkpoints():
        assert await to_thread.run_sync(divmod, 7, 2) == (3, 1)
    assert await to_thread.run_sync(threading.get_ident) != threading.get_ident()
    assert counts() == (0, 0, 0)


@pytest.mark.parametrize("error", [OSError("disk"), SystemExit(3)])
async def test_raises_the_error(error, caplog):
    gate = Gate(error=error)
    gate.open()
    with pytest.raises(type(error)) as caught:
        await to_thread.run_sync(gate, discard=pytest.fail, on_abandon=pytest.fail)
    assert caught.value is error
    assert logged(caplog) == []


async def test_thread_names():
    get = Client().get
    assert await to_thread.run_sync(get) == "Client.get"
    assert await to_thread.run_sync(functools.partial(get)) == "Client.get"
    assert await to_thread.run_sync(get, thread_name="db") == "db"


@pytest.mark.parametrize(
    ("options", "error", "word"),
    [
        ({"on_abandon": 1}, TypeError, "on_abandon"),
        ({"on_abandon": trio.sleep}, TypeError, "on_abandon"),
        ({"discard": trio.sleep}, TypeError, "discard"),
        ({"repeat_every": 1}, ValueError, "needs an on_abandon"),
        ({"repeat_every": 0, "on_abandon": print}, ValueError, "repeat_every"),
        ({"wait_on_abandon": -1}, ValueError, "wait_on_abandon"),
        ({"wait_on_abandon": math.nan}, ValueError, "wait_on_abandon"),
        ({"wait_on_abandon": None}, TypeError, "wait_on_abandon"),
        ({"limiter": 4}, TypeError, "limiter"),
        ({"thread_name": 4}, TypeError, "thread_name"),
    ],
)
async def test_bad_options_start_nothing(options, error, word):
    gate = Gate()
    with pytest.raises(error, match=word):
        await to_thread.run_sync(gate, **options)
    with pytest.raises(error, match=word):
        to_thread.submit(gate, **options)
    assert counts() == (0, 0, 0)


async def test_bad_functions():
    for bad in [trio.sleep, Client().fetch, trio.sleep(1), lambda: trio.sleep(1), 3]:
        with pytest.raises(TypeError, match="sync_fn must be a"):
            await to_thread.run_sync(bad)


def test_needs_trio():
    for coro in [to_thread.run_sync(print), to_thread.wait_abandoned_done()]:
        with pytest.raises(RuntimeError, match="needs Trio"):
            asyncio.run(coro)


async def test_needs_a_task():
    class OutsideAnyTask(trio.abc.Instrument):
        def before_io_wait(self, timeout):
            trio.lowlevel.remove_instrument(self)
            try:
                to_thread.run_sync(print).send(None)
            except RuntimeError as exc:
                errors.append(exc)

    errors = []
    trio.lowlevel.add_instrument(OutsideAnyTask())
    await until(lambda: errors)
    assert counts() == (0, 0, 0)


async def test_a_cancelled_caller_starts_nothing():
    ran = []
    with trio.CancelScope() as scope:
        scope.cancel()
        await to_thread.run_sync(
            ran.append, 1, on_abandon=lambda: ran.append(2), discard=ran.append
        )
    assert scope.cancelled_caught
    assert (ran, counts()) == ([], (0, 0, 0))


async def test_a_call_whose_thread_is_late_never_starts(monkeypatch):
    late, ran = [], []
    monkeypatch.setattr(trio._threads, "start_thread_soon", lambda *a: late.append(a))
    await abandon(ran.append, 1, when=lambda: late, discard=ran.append)
    late[0][0]()
    assert (ran, counts()) == ([], (0, 0, 0))


async def test_an_on_abandon_whose_thread_is_late_never_starts(monkeypatch):
    gate, late, ran = Gate("row"), [], []
    monkeypatch.setattr(
        "trio_abandon.to_thread._calls._hooks.start_thread_soon",
        lambda *a: late.append(a),
    )
    await abandon(gate, on_abandon=lambda: ran.append("hook"), discard=ran.append)
    gate.open()
    await until(lambda: ran)
    late[0][0]()
    assert ran == ["row"]


async def test_a_late_value_is_discarded_off_the_trio_thread():
    gate, got = Gate("row"), []
    await abandon(gate, discard=lambda v: got.append((v, threading.get_ident())))
    assert (got, counts()) == ([], (0, 0, 1))
    gate.open()
    await to_thread.wait_abandoned_done()
    ((value, thread),) = got
    assert value == "row"
    assert thread != threading.get_ident()


async def finish_then_cancel(gate, **options):
    """The worker ends, but the cancellation reaches the caller before its result."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(functools.partial(to_thread.run_sync, gate, **options))
        await until(gate.entered.is_set)
        gate.open()
        settle()
        nursery.cancel_scope.cancel()


async def test_a_value_that_lost_the_race_is_discarded_without_on_abandon():
    got = []
    await finish_then_cancel(
        Gate("row"),
        discard=lambda value: got.append((value, threading.get_ident())),
        on_abandon=lambda: got.append("hook"),
    )
    await to_thread.wait_abandoned_done()
    ((value, thread),) = got
    assert value == "row"
    assert thread != threading.get_ident()


@pytest.mark.parametrize("kind", [OSError, Problems])
async def test_late_errors_are_logged(caplog, kind):
    first, second = kind(1), kind(2)
    await finish_then_cancel(Gate(error=first))
    gate = Gate(error=second)
    await abandon(gate, discard=pytest.fail)
    gate.open()
    await to_thread.wait_abandoned_done()
    assert logged(caplog) == [("INFO", first), ("INFO", second)]


async def test_a_worker_that_stops_at_check_cancelled_has_not_failed(caplog):
    gate, stopped = Gate(), []

    def work():
        gate()
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled as exc:
            stopped.append(exc.reason)
            raise

    await abandon(work, when=gate.entered.is_set, discard=pytest.fail)
    gate.open()
    await to_thread.wait_abandoned_done()
    assert stopped == ["bored"]
    assert logged(caplog) == []


async def test_errors_of_hooks_are_logged(caplog):
    gate, first, second = Gate(), OSError(), SystemExit()

    def on_abandon():
        raise first

    def discard(value):
        raise second

    await abandon(gate, on_abandon=on_abandon, discard=discard)
    await until(lambda: logged(caplog))
    gate.open()
    await to_thread.wait_abandoned_done()
    assert logged(caplog) == [("ERROR", first), ("ERROR", second)]


def test_discard_runs_after_the_run_has_ended():
    gate, got = Gate("connection"), []
    trio.run(functools.partial(abandon, gate, discard=got.append))
    assert counts() == (0, 0, 1)
    gate.open()
    settle()
    assert got == ["connection"]


async def test_a_blocking_hook_holds_neither_the_caller_nor_discard():
    gate, hook, got = Gate("row"), Gate(), []
    await abandon(gate, on_abandon=hook, discard=got.append)
    await until(hook.entered.is_set)
    gate.open()
    await until(lambda: got)
    # The call is still listed, and shows where its hook is.
    await until(
        lambda: "_interrupt" in [f.name for f in to_thread.abandoned_calls()[0].stack]
    )
    hook.open()


async def test_on_abandon_repeats_until_the_worker_ends():
    gate, rounds = Gate(), []

    def third_time_lucky():
        rounds.append(None)
        if len(rounds) == 3:
            gate.open()
            wait_for(lambda: discarded)

    discarded = []
    await abandon(
        gate, on_abandon=third_time_lucky, repeat_every=0.001, discard=discarded.append
    )
    await to_thread.wait_abandoned_done()
    assert len(rounds) == 3


async def test_a_long_repeat_does_not_outlast_the_worker():
    gate = Gate()
    await abandon(gate, on_abandon=gate.open, repeat_every=math.inf)
    with trio.fail_after(PATIENCE):
        await to_thread.wait_abandoned_done()


async def test_wait_on_abandon_waits_for_the_worker_and_the_hooks():
    gate, got = Gate("row"), []

    def on_abandon():
        gate.open()
        wait_for(lambda: got)
        got.append("hook ended")

    await abandon(
        gate, on_abandon=on_abandon, discard=got.append, wait_on_abandon=math.inf
    )
    assert (got, counts()) == (["row", "hook ended"], (0, 0, 0))


async def test_wait_on_abandon_with_nothing_left_to_wait_for(autojump_clock):
    await finish_then_cancel(Gate(), wait_on_abandon=7)
    assert trio.current_time() == 0


async def test_wait_on_abandon_is_bounded(autojump_clock):
    gate = Gate()
    await abandon(gate, wait_on_abandon=7)
    assert (trio.current_time(), counts()) == (7, (0, 0, 1))
    gate.open()


async def test_closing_the_coroutine_abandons_without_waiting():
    gate = Gate()
    coro = to_thread.run_sync(gate, wait_on_abandon=5)
    waiting = coro.send(None)
    wait_for(gate.entered.is_set)
    waiting.abort_func(None)  # or Trio would wake this task with the result
    coro.close()
    assert [call.reason for call in to_thread.abandoned_calls()] == ["GeneratorExit"]
    gate.open()


async def test_the_worker_gets_the_reason_and_wakes(caplog):
    entered, seen = threading.Event(), []

    def work():
        to_thread.sleep(0)
        entered.set()
        try:
            to_thread.sleep(math.inf)
        except TokenCancelled as exc:
            seen.append((exc.reason, exc.token is to_thread.current_token()))
        CancelToken(to_thread.current_token()).raise_if_cancelled()

    await abandon(work, when=entered.is_set, reason="esc", wait_on_abandon=PATIENCE)
    assert seen == [("esc", True)]
    assert logged(caplog) == []  # stopping when asked is no failure


async def test_a_deadline_abandons_and_counts_down(mock_clock):
    assert await to_thread.run_sync(to_thread.time_remaining) == math.inf
    gate, seen = Gate(), []

    def work():
        seen.append(to_thread.time_remaining())
        trio.from_thread.run_sync(mock_clock.jump, 4)
        seen.append(to_thread.time_remaining())
        trio.from_thread.run_sync(mock_clock.jump, 7)
        gate()
        seen.extend([to_thread.time_remaining(), to_thread.current_token().reason])

    with trio.move_on_after(10), trio.move_on_after(20):
        await to_thread.run_sync(work)
    gate.open()
    await to_thread.wait_abandoned_done()
    assert seen == [10, 6, 0, "deadline"]


async def test_the_workers_functions_work_only_there():
    await to_thread.run_sync(to_thread.current_token)
    sleep = functools.partial(to_thread.sleep, 0)
    for fn in [to_thread.current_token, to_thread.time_remaining, sleep]:
        with pytest.raises(RuntimeError, match="works only in a function"):
            await trio.to_thread.run_sync(fn)  # most likely the very same thread
    with pytest.raises(ValueError, match="seconds"):
        await to_thread.run_sync(to_thread.sleep, -1)


def surroundings():
    try:
        library = sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        library = None
    return var.get(), library


async def test_workers_and_hooks_get_the_context_but_no_event_loop():
    var.set("tenant")
    sniffio.current_async_library_cvar.set("trio")  # as `anyio.run` does
    assert await to_thread.run_sync(surroundings) == ("tenant", None)
    assert to_thread.submit(surroundings).result(PATIENCE) == ("tenant", None)
    await to_thread.run_sync(var.set, "worker's")
    assert var.get() == "tenant"

    seen, gate = [], Gate()

    def hook(*args):
        seen.append(surroundings())
        gate.open()

    await abandon(gate, on_abandon=hook, discard=hook, wait_on_abandon=PATIENCE)
    await finish_then_cancel(Gate(), discard=hook, wait_on_abandon=PATIENCE)
    assert seen == [("tenant", None)] * 3


async def test_from_thread():
    def work():
        trio.from_thread.run(trio.sleep, 0)
        return trio.from_thread.run_sync(threading.get_ident)

    assert await to_thread.run_sync(work) == threading.get_ident()


async def test_from_thread_is_cancelled_through_the_workers_token():
    entered, got = threading.Event(), []

    async def wait(token):
        with token.move_on_cancel():
            entered.set()
            await trio.sleep_forever()
        return token.reason

    await abandon(
        lambda: trio.from_thread.run(wait, to_thread.current_token()),
        when=entered.is_set,
        discard=got.append,
        wait_on_abandon=PATIENCE,
    )
    assert got == ["bored"]


async def test_no_exception_is_injected_into_the_worker():
    entered, stop, got = threading.Event(), [], []

    def spin():
        entered.set()
        while not stop:
            time.sleep(0)
        return "whole"

    await abandon(spin, when=entered.is_set, discard=got.append)
    stop.append(True)
    await to_thread.wait_abandoned_done()
    assert got == ["whole"]


@pytest.mark.parametrize("make", [to_thread.AbandonLimiter, trio.CapacityLimiter])
async def test_a_refused_thread_leaks_no_slot(make):
    limiter = make(1)
    with no_threads(), pytest.raises(RuntimeError, match="can't start"):
        await to_thread.run_sync(print, limiter=limiter)
    assert counts() == (0, 0, 0)
    with trio.fail_after(PATIENCE):
        assert await to_thread.run_sync(abs, -1, limiter=limiter) == 1


@pytest.mark.parametrize("finished", [False, True])
async def test_no_thread_for_the_hooks(finished, caplog):
    gate, got = Gate("row"), []
    options = {"on_abandon": lambda: got.append("hook"), "discard": got.append}
    async with trio.open_nursery() as nursery:
        nursery.start_soon(functools.partial(to_thread.run_sync, gate, **options))
        await until(gate.entered.is_set)
        if finished:
            gate.open()
            settle()
        with no_threads():
            nursery.cancel_scope.cancel()
            with trio.CancelScope(shield=True):
                await trio.testing.wait_all_tasks_blocked()
    gate.open()
    await to_thread.wait_abandoned_done()
    assert got == ["row"]
    assert [level for level, _ in logged(caplog)] == ([] if finished else ["ERROR"])


async def test_nothing_is_kept_alive_or_left_to_the_collector():
    refs = []

    def new():
        refs.append(weakref.ref(thing := Thing()))
        return thing

    def fail(arg):
        raise OSError(new())

    def stuck(arg):
        gate()
        return new()

    async def calls():
        await to_thread.run_sync(lambda arg: new(), new(), discard=new().method)
        try:
            await to_thread.run_sync(fail, new())
        except OSError:
            pass
        with trio.CancelScope() as scope:
            threading.Thread(target=cancel_soon, args=[scope]).start()
            await to_thread.run_sync(stuck, new(), on_abandon=new().method)

    def cancel_soon(scope):
        gate.entered.wait(PATIENCE)
        run.run_sync_soon(scope.cancel)

    gate, run = Gate(), trio.lowlevel.current_trio_token()
    with no_collector():
        await calls()
        gate.open()
        await to_thread.wait_abandoned_done()
        await until(lambda: not any(ref() for ref in refs))
    assert len(refs) == 8
