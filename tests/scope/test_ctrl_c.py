"""Ctrl-C in a scope ends the program as it does in a nursery."""

import gc
import random
import signal
import sys
from functools import partial

import pytest
import trio

from trio_abandon import (
    Joiner,
    Rejected,
    Scope,
    SubtaskState,
    gather,
    map_concurrently,
    open_scope,
    race,
)

from ..helpers import fail, posix_only, run_script, succeed

pytestmark = posix_only

PROGRAM = """
    import signal, trio
    from trio_abandon import *
    signal.signal(signal.SIGINT, signal.default_int_handler)

    async def busy(*args):
        signal.raise_signal(signal.SIGINT)
        while True:
            pass

    async def idle(*args):
        await trio.to_thread.run_sync(signal.raise_signal, signal.SIGINT)
        await trio.sleep_forever()

    async def nursery(fn):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fn)

    async def scope(fn, joiner, **options):
        async with open_scope(joiner, **options) as scope:
            scope.fork(fn)

    async def completed(fn):
        async with as_completed(fn, [1], limit=1) as done:
            await anext(done)

    for fn in [busy, idle]:
        for main in [
            nursery,
            completed,
            gather,
            race,
            lambda fn: map_concurrently(fn, [1], limit=1),
            lambda fn: scope(fn, None, limiter=trio.Semaphore(1), token=CancelToken()),
            lambda fn: scope(fn, Joiner.await_all(), timeout=60),
            lambda fn: scope(fn, Joiner.all_until(bool)),
            lambda fn: scope(fn, Joiner.n_successful(1)),
        ]:
            try:
                trio.run(main, fn)
            except BaseException as exc:
                print(type(exc).__name__, exc.exceptions)
"""


def test_every_kind_of_scope_raises_what_a_nursery_does():
    done = run_script(PROGRAM)
    assert done.stderr == ""
    assert (
        done.stdout.splitlines() == ["BaseExceptionGroup (KeyboardInterrupt(),)"] * 18
    )


def test_ctrl_c_at_a_random_moment_leaves_no_subtask_unsettled(monkeypatch):
    async def nothing():
        pass

    async def churn():
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
        while True:
            async with open_scope(Joiner.await_all(), discard=id) as scope:
                for _ in range(20):
                    subtasks.append(scope.fork(nothing))
            await gather(nothing)
            await race(nothing)
            await map_concurrently(trio.sleep, [0], limit=1)

    def ctrl_c(number, frame):
        while frame.f_code is ctrl_c.__code__:  # the retry below can come at once
            frame = frame.f_back
        if frame.f_code is churn.__code__:
            # CPython can drop any `__aexit__`, a nursery's too, if it raises between
            # calling and awaiting it. No library can close that gap.
            signal.setitimer(signal.ITIMER_REAL, 1e-5)
        else:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    rng, unraisable = random.Random(0), []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    earlier_int = signal.signal(signal.SIGINT, signal.default_int_handler)
    earlier_alarm = signal.signal(signal.SIGALRM, ctrl_c)
    # CPython drops an interrupt that lands in a collector's callback, such as
    # Hypothesis's, or in the finalizer of another test's garbage.
    gc.disable()
    try:
        for _ in range(1000):
            subtasks = []
            with pytest.raises((KeyboardInterrupt, BaseExceptionGroup)) as caught:
                trio.run(churn)
            rest = BaseExceptionGroup("", [caught.value]).split(KeyboardInterrupt)[1]
            assert rest is None
            assert all(each.state is not SubtaskState.RUNNING for each in subtasks)
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, earlier_alarm)
        signal.signal(signal.SIGINT, earlier_int)
    gc.collect()
    assert [each.exc_value for each in unraisable] == []


async def test_a_discard_is_open_to_ctrl_c_and_a_failures_bookkeeping_is_not():
    class Probe(Joiner):
        def on_complete(self, subtask):
            protected[subtask.state] = trio.lowlevel.currently_ki_protected()
            return False

    def discard(value):
        protected["discard"] = trio.lowlevel.currently_ki_protected()

    protected = {}
    async with open_scope(Probe(), discard=discard) as scope:
        await scope.fork(fail, OSError()).wait_done()
        await scope.fork(succeed).wait_done()
        scope.cancel()
    assert protected == {
        SubtaskState.FAILED: True,
        SubtaskState.SUCCEEDED: True,
        "discard": False,
    }


@pytest.mark.parametrize(
    "shortcut", [gather, race, partial(map_concurrently, items=[1], limit=1)]
)
async def test_ctrl_c_cannot_land_between_a_shortcuts_block_and_its_return(
    shortcut, monkeypatch
):
    def result(scope):
        protected.append(trio.lowlevel.currently_ki_protected())
        return []

    protected = []
    monkeypatch.setattr(Scope, "result", result)
    await shortcut(succeed)
    assert protected == [True]


@pytest.mark.parametrize("kind", ["sync", "async", "async behind a lambda"])
async def test_a_discard_that_ctrl_c_interrupts_is_not_called_again(kind):
    def interrupted(value):
        calls.append(value)
        raise KeyboardInterrupt

    async def interrupted_async(value):
        interrupted(value)

    discard = {
        "sync": interrupted,
        "async": interrupted_async,
        "async behind a lambda": lambda value: interrupted_async(value),
    }[kind]
    calls = []
    with pytest.raises(KeyboardInterrupt):
        async with open_scope(discard=discard) as scope:
            await scope.fork(succeed, "value").wait_done()
            scope.cancel()
    assert calls == ["value"]


async def test_the_users_code_is_open_to_ctrl_c_under_every_option():
    def look(value=None):
        protected.append(trio.lowlevel.currently_ki_protected())

    async def look_async(value=None):
        look()

    protected = []
    with pytest.RaisesGroup(Rejected):
        await race(look_async, accept=look, discard=look_async)
    assert protected == [False] * 3


@pytest.mark.parametrize("beside", [[], [OSError()]])
async def test_an_exit_from_on_complete_ends_its_subtask_once(beside):
    class Exits(Joiner):
        def on_complete(self, subtask):
            raise BaseExceptionGroup("", [SystemExit(), *beside])

    discarded = []
    with pytest.raises(BaseExceptionGroup) as caught:
        async with open_scope(Exits(), discard=discarded.append) as scope:
            scope.fork(succeed, "value")
    assert caught.group_contains(SystemExit)
    assert caught.group_contains(OSError) == bool(beside)
    assert (discarded, scope.statistics().running) == (["value"], 0)
