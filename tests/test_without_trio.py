"""What docs/asyncio.md promises: its recipe, and the parts that need no Trio run."""

import asyncio
import math
import queue
import random
import signal
import threading
import time

import pytest

import trio_abandon
from trio_abandon import to_thread

from .helpers import PATIENCE, ROOT, run_script
from .test_docs import BLOCK


@pytest.fixture
def run_sync():
    """The recipe, exactly as the manual has it."""
    page = (ROOT / "docs" / "asyncio.md").read_text(encoding="utf-8")
    names = {}
    exec(BLOCK.search(page)["code"].partition("async def main")[0], names)
    return names["run_sync"]


@pytest.mark.parametrize("turns", range(5))
def test_a_value_that_comes_just_before_the_cancel_has_one_owner(run_sync, turns):
    limiter, go = to_thread.AbandonLimiter(max_running=1), threading.Event()
    discarded_on = []

    def discard(value):
        discarded_on.append(threading.current_thread())

    async def main():
        call = run_sync(go.wait, PATIENCE, discard=discard, limiter=limiter)
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        go.set()
        # The next call gets the slot once the first one's future has told the loop.
        to_thread.submit(int, limiter=limiter).result(PATIENCE)
        for _ in range(turns):  # the value takes a few turns to reach the task
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    was_cancelled = asyncio.run(main())
    assert len(discarded_on) == int(was_cancelled)
    assert threading.current_thread() not in discarded_on
    assert was_cancelled or turns > 0


def test_random_cancels_lose_and_repeat_no_value(run_sync):
    rng, made, owned = random.Random(0), [], queue.SimpleQueue()
    limiter = to_thread.AbandonLimiter(max_running=8)

    def make(number, seconds):
        made.append(number)
        time.sleep(seconds)
        return number

    async def call(number):
        options = {"discard": owned.put, "limiter": limiter}
        try:
            async with asyncio.timeout(rng.random() / 500):
                owned.put(await run_sync(make, number, rng.random() / 500, **options))
        except TimeoutError:
            pass

    async def main():
        for first in range(0, 200, 8):
            await asyncio.gather(*map(call, range(first, first + 8)))

    asyncio.run(main())
    deadline = time.monotonic() + PATIENCE
    while limiter.statistics().abandoned:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert made
    assert sorted(owned.get(timeout=PATIENCE) for _ in made) == sorted(made)
    assert owned.empty()


def test_the_recipe_passes_on_errors_and_a_tokens_cancel(run_sync):
    token = trio_abandon.CancelToken()

    def stop_and_sleep():
        token.cancel("stop")
        to_thread.sleep(PATIENCE)

    async def main():
        with pytest.raises(ValueError, match="invalid literal"):
            await run_sync(int, "x")
        with pytest.raises(trio_abandon.TokenCancelled):
            await run_sync(stop_and_sleep, token=token)
        async with asyncio.timeout(PATIENCE):
            assert await run_sync(to_thread.time_remaining) == math.inf

    asyncio.run(main())


def test_a_cancel_of_the_task_outranks_that_of_the_token(run_sync):
    token = trio_abandon.CancelToken()

    async def main():
        task = asyncio.create_task(run_sync(to_thread.sleep, PATIENCE, token=token))
        await asyncio.sleep(0)
        token.cancel()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())


def test_an_error_that_comes_just_before_the_cancel_is_logged(run_sync, caplog):
    caplog.set_level("INFO", "trio_abandon")
    limiter = to_thread.AbandonLimiter(max_running=1)

    async def main():
        task = asyncio.create_task(run_sync(int, "x", limiter=limiter))
        await asyncio.sleep(0)
        to_thread.submit(int, limiter=limiter).result(PATIENCE)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert "invalid literal" in caplog.text


def test_what_is_said_to_work_with_no_run_does():
    token, user = trio_abandon.CancelToken(), trio_abandon.ScopedValue("user")
    seen, woken, leave = queue.SimpleQueue(), threading.Event(), threading.Event()

    def work():
        with to_thread.on_abandon(woken.set):
            seen.put(user.get())
            leave.wait(PATIENCE)
        seen.put(to_thread.current_token().cancelled)

    with trio_abandon.cancel_on_signals(token), user.bind("ada"):
        future = to_thread.submit(work, token=token, thread_name="the worker")
        assert seen.get(timeout=PATIENCE) == "ada"
        signal.raise_signal(signal.SIGINT)
        assert woken.wait(PATIENCE)
    assert "the worker" in [call.name for call in to_thread.abandoned_calls()]
    assert "the worker" in trio_abandon.dump().format()
    leave.set()
    assert seen.get(timeout=PATIENCE) is True
    with pytest.raises(trio_abandon.TokenCancelled):
        token.raise_if_cancelled()
    assert future.cancelled()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("submit", "output"),
    [("to_thread.submit", ""), ("ThreadPoolExecutor().submit", "waited for\n")],
)
def test_the_exit_waits_for_a_workers_executor_and_not_for_a_worker(submit, output):
    done = run_script(f"""
        import atexit, threading
        from concurrent.futures import ThreadPoolExecutor
        from trio_abandon import to_thread

        started, too_late = threading.Event(), threading.Event()

        def job():
            started.set()
            if not too_late.wait(2):
                print("waited for")

        atexit.register(too_late.set)  # which runs after the wait for other threads
        outer = to_thread.submit(lambda: {submit}(job).result())
        started.wait()
        outer.cancel()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, output, "")
