import gc
import sys
import weakref
from functools import partial

import pytest
import trio

from trio_abandon import (
    CancelToken,
    Joiner,
    as_completed,
    gather,
    map_concurrently,
    open_scope,
    race,
)

from ..helpers import succeed


async def nothing(item=None):
    pass


def live_blocks():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.slow
async def test_a_million_subtasks_through_a_default_scope_leave_memory_flat():
    async with open_scope() as scope:
        for batch in range(1000):
            if batch == 10:
                before = live_blocks()
            for _ in range(1000):
                scope.fork(nothing)
            while scope.statistics().running:
                await trio.lowlevel.checkpoint()
        grown = live_blocks() - before
    assert scope.statistics().succeeded == 1_000_000
    assert grown < 5000


async def test_as_completed_keeps_nothing_that_it_has_yielded():
    async def work(number):
        return 1 / (number % 2)

    refs = []
    async with as_completed(work, range(10**9), limit=5, discard=id) as done:
        while len(refs) < 500:
            refs.append(weakref.ref(await anext(done)))
        gc.collect()
        assert sum(ref() is not None for ref in refs) <= 1


async def with_options():
    async with open_scope(
        Joiner.await_all(),
        timeout=9,
        token=CancelToken(),
        limiter=trio.Semaphore(1),
        discard=id,
    ) as scope:
        await scope.fork(succeed, token=CancelToken()).wait_done()


async def completed():
    async with as_completed(succeed, range(3), limit=2) as done:
        async for _ in done:
            pass


@pytest.mark.parametrize(
    "use",
    [
        with_options,
        completed,
        partial(gather, succeed, succeed),
        partial(race, succeed, trio.sleep_forever, nothing, discard=id),
        partial(map_concurrently, succeed, range(3), limit=2),
    ],
)
async def test_success_leaves_no_cyclic_garbage(use):
    await use()
    gc.collect()
    gc.disable()
    try:
        for _ in range(200):
            await use()
        # A cycle would show 200 times. Idle threads of other tests may leave a few.
        assert gc.collect() < 100
    finally:
        gc.enable()


async def test_a_token_that_lives_on_keeps_no_scope_that_has_exited():
    token = CancelToken()
    async with open_scope(token=token) as scope:
        ref = weakref.ref(scope)
    del scope
    gc.collect()
    assert ref() is None
