"""Each kind of deviation, two of them in one run, and the story that tells them."""

import re
import sqlite3
import sys
from contextlib import closing, suppress
from functools import partial

import anyio
import pytest
import trio
import trio.testing

from trio_abandon import TokenCancelled, to_thread
from trio_abandon.testing import sweep_cancellation

from ...helpers import PATIENCE
from .tools import assert_replays, blamed, bug_in


async def together(*async_fns):
    async with trio.open_nursery() as nursery:
        for async_fn in async_fns:
            nursery.start_soon(async_fn)


def kinds(bug):
    return re.findall(r"(?:^|\+)([a-z-]+)", bug.replay["only"])


async def rollback_fails(trial, fixed=False):
    state = "open"
    with suppress(OSError), trial.cancellable():
        try:
            await trio.sleep(1)
        except trio.Cancelled:
            if fixed:
                state = "closed"
            trial.maybe_fail(OSError)  # blamed
            state = "closed"
            raise
        state = "closed"
    assert state == "closed"


async def late_reply(trial, fixed=False):
    replies = []

    async def ask(question):
        with trio.move_on_after(5):
            replies.append(question)
            await trio.sleep(1)
            return replies.pop(0)
        if fixed:
            replies.clear()
        return None

    with trial.cancellable():
        await ask("first")
        assert await ask("second") != "first"  # blamed


async def near_timers(trial, fixed=False):
    written = trio.Event()

    async def write():
        await trio.sleep(1)
        written.set()

    async def read():
        await trio.sleep(1.01)
        if fixed:
            await written.wait()
        assert written.is_set()  # blamed

    with trial.cancellable():
        await together(write, read)


async def farewell_times_out(trial, fixed=False):
    is_open = True
    with trial.cancellable():
        try:
            await trio.sleep(1)
        except trio.Cancelled:
            with trio.move_on_after(2, shield=True):
                await trio.sleep(1)
                is_open = False
            is_open &= not fixed
            raise
        is_open = False
    assert not is_open  # blamed


async def shield_stops_no_ctrl_c(trial, fixed=False):
    balance = 0
    with suppress(KeyboardInterrupt), trial.cancellable():
        with trio.CancelScope(shield=True):
            balance += 1
            try:
                await trio.sleep(1)  # blamed
            except BaseException:
                balance -= fixed
                raise
            balance -= 1
    assert balance == 0


async def token_leaves_a_part(trial, fixed=False):
    files, token = {"part"}, trial.token()
    assert trial.token() is token
    with suppress(TokenCancelled):
        try:
            await trio.sleep(1)
            token.raise_if_cancelled()
            files.clear()
        finally:
            if fixed:
                files.clear()
    assert not files  # blamed


@pytest.mark.parametrize(
    ("scenario", "options", "story"),
    [
        (rollback_fails, {"depth": 2}, ["cancel", "fail"]),
        (late_reply, {"stalls": True}, ["stall"]),
        (near_timers, {"stalls": True, "depth": 2}, ["stall", "order"]),
        (farewell_times_out, {"stalls": True, "depth": 2}, ["cancel", "stall"]),
        (shield_stops_no_ctrl_c, {"ctrl_c": True}, ["ctrl-c"]),
        (token_leaves_a_part, {}, ["token"]),
    ],
)
def test_a_bug_is_told_in_its_smallest_form(scenario, options, story):
    if options:
        sweep_cancellation(scenario)  # the defaults do not reach it
    # A deeper search must not tell a longer story.
    bug = bug_in(scenario, **options | {"depth": 3})
    assert kinds(bug) == story
    assert blamed(bug).endswith("# blamed"), str(bug)
    assert re.findall(r"^(\d)\. At ", str(bug), re.M) == ["1", "2"][: len(story)]
    assert_replays(scenario, bug)
    assert bug_in(scenario, **options).replay == bug.replay
    assert not sweep_cancellation(partial(scenario, fixed=True), **options).truncated


def test_the_story_names_each_task_and_its_line():
    text = str(bug_in(near_timers, stalls=True, depth=2))
    told = [line.strip() for line in text.splitlines() if "File " not in line]
    start = told.index("The run differs from the plain one by 2 deviations.")
    assert told[start + 2 : start + 13] == [
        "1. At 0 s, the loop stalled for 1.01 s, past 2 timers.",
        "The sleep of task 1 (write), due at 1 s:",
        "await trio.sleep(1)",
        "The sleep of task 2 (read), due at 1.01 s:",
        "await trio.sleep(1.01)",
        "",
        "2. At 1.01 s, 2 runnable tasks ran in another order.",
        "Task 2 (read) ran 1st, and not 2nd:",
        "await trio.sleep(1.01)",
        "Task 1 (write) ran 2nd, and not 1st:",
        "await trio.sleep(1)",
    ]


def test_a_timeout_that_never_fired_is_a_warning():
    scenario = partial(late_reply, fixed=True)
    [warning] = sweep_cancellation(scenario).warnings
    assert warning.startswith("a timeout never fired; stalls=True tries that:")
    assert warning.endswith("with trio.move_on_after(5):")
    assert sweep_cancellation(scenario, stalls=True).warnings == ()


def test_a_maybe_fail_that_never_raised_is_a_warning():
    scenario = partial(rollback_fails, fixed=True)
    [warning] = sweep_cancellation(scenario).warnings
    assert warning.startswith("trial.maybe_fail() never raised; depth=2 may reach it:")
    assert "never raised" not in str(sweep_cancellation(scenario, depth=2))
    cut_short = sweep_cancellation(scenario, depth=2, max_points=1)
    assert "never raised; a larger max_points may reach it:" in str(cut_short)


def test_a_search_that_is_cut_short_after_its_depth_says_what_was_left():
    async def work():
        await trio.sleep(1)
        await trio.sleep(1)

    async def scenario(trial):
        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(work)
                nursery.start_soon(work)

    all_but_one = sweep_cancellation(scenario).points - 1
    [warning] = sweep_cancellation(scenario, max_points=all_but_one).warnings
    assert warning.endswith(
        "Depth 1 was completed. Only its repeats under other standing orders were left."
    )
    assert "Only its" not in str(sweep_cancellation(scenario, max_points=1))


def test_no_stall_fires_the_scenarios_own_guard_or_makes_an_exit_late():
    async def server():
        with trio.move_on_after(50):
            await trio.sleep(40)

    async def scenario(trial):
        with trio.fail_after(1000), trial.cancellable():
            with trio.move_on_after(100, shield=True):
                await trio.sleep(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server)
            with trio.fail_after(2):
                await trio.sleep(1)

    report = sweep_cancellation(scenario, depth=2, stalls=True)
    assert report.points > sweep_cancellation(scenario, depth=2).points


def test_ctrl_c_may_be_let_out_but_no_other_error_may():
    async def scenario(trial, error=None):
        with trial.cancellable():
            try:
                await together(partial(trio.sleep, 1))
            except* KeyboardInterrupt:
                caught.append(error)
                if error:
                    raise error from None
                raise

    caught = []
    sweep_cancellation(scenario, ctrl_c=True)
    assert caught
    bug = bug_in(partial(scenario, error=OSError("lost")), ctrl_c=True)
    assert "OSError: lost" in str(bug).splitlines()[0]


def test_ctrl_c_without_a_block_is_a_warning():
    scenario = partial(token_leaves_a_part, fixed=True)
    [warning] = sweep_cancellation(scenario, ctrl_c=True).warnings
    assert warning.startswith("Ctrl-C was never tried")


def test_a_replay_that_no_longer_fits_is_an_error():
    replay = bug_in(rollback_fails, depth=2).replay
    with pytest.raises(ValueError, match="no longer fits"):
        sweep_cancellation(late_reply, **replay)
    # Here the same point exists, but is another await.
    replay = bug_in(shield_stops_no_ctrl_c, ctrl_c=True).replay
    with pytest.raises(ValueError, match="no longer fits"):
        sweep_cancellation(rollback_fails, **replay)
    with pytest.raises(ValueError, match="but the scenario has 3 runs"):
        sweep_cancellation(rollback_fails, only=99)


@pytest.mark.parametrize("cleanup", ["a call", "a close", "a context manager"])
def test_the_first_line_names_cleanup_that_was_cut_short_but_no_close(cleanup):
    async def scenario(trial):
        channel, _ = trio.open_memory_channel(1)
        pool = ["connection"]
        with trial.cancellable():
            connection = pool.pop()
            if cleanup == "a call":
                try:
                    await trio.sleep(1)
                finally:
                    await channel.send("rollback")
                    pool.append(connection)
            elif cleanup == "a close":
                try:
                    await trio.sleep(2)
                    pool.append(connection)
                finally:
                    await channel.aclose()
            else:
                async with trio.testing.memory_stream_pair()[0]:
                    await trio.sleep(2)
                    pool.append(connection)
        assert pool

    line = "await channel.send(" if cleanup == "a call" else "await trio.sleep(2)"
    assert blamed(bug_in(scenario)).startswith(line)


def test_a_replay_passes_once_the_bug_is_mended():
    replay = bug_in(late_reply, stalls=True).replay
    report = sweep_cancellation(partial(late_reply, fixed=True), **replay)
    assert str(report) == "No bug in the plain run or in the one that was replayed."


@pytest.mark.parametrize(
    ("bystanders", "line"), [(0, "await fake_query()"), (1, "assert pool")]
)
def test_the_first_line_passes_over_anyio_and_an_innocent_sleep(bystanders, line):
    """Of two tasks that were cancelled at once, nothing says which is to blame."""

    async def fake_query():
        await anyio.sleep(1)

    async def bystander():
        await anyio.sleep(0.5)
        await anyio.sleep(9)

    async def borrow(pool):
        connection = pool.pop()
        await fake_query()
        pool.append(connection)

    async def scenario(trial):
        pool = ["connection"]
        with trial.cancellable():
            async with anyio.create_task_group() as group:
                for _ in range(bystanders):
                    group.start_soon(bystander)
                group.start_soon(borrow, pool)
        assert pool

    bug = bug_in(scenario)
    assert blamed(bug) == line
    assert "_backends" not in str(bug)


def test_a_sweep_needs_cpython(monkeypatch):
    monkeypatch.setattr(sys.implementation, "name", "pypy")
    with pytest.raises(RuntimeError, match="a sweep needs CPython"):
        sweep_cancellation(late_reply)


################################################################
# With real threads and sockets
################################################################


async def stale_reply_on_a_socket(trial, fixed=False):
    async def serve(listener):
        async with await listener.accept() as stream:
            with suppress(trio.BrokenResourceError):
                async for question in stream:
                    await trio.sleep(1)
                    await stream.send_all(question)

    async def ask(question):
        with trio.move_on_after(5):
            await client.send_all(question)
            while (reply := await client.receive_some(1)) != question and fixed:
                pass
            return reply

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(serve, listener)
        client = await trio.open_tcp_stream(*listener.socket.getsockname())
        async with client:
            with trial.cancellable():
                await ask(b"1")
                assert await ask(b"2") != b"1"
        nursery.cancel_scope.cancel()


async def error_after_a_slow_thread(trial, fixed=False):
    slots = trio.Semaphore(1)
    with suppress(OSError), trial.cancellable():
        await slots.acquire()
        try:
            with trio.move_on_after(5) as timeout:
                await to_thread.run_sync(int)
        except BaseException:
            slots.release()
            raise
        if fixed:
            slots.release()
        if timeout.cancelled_caught:
            trial.maybe_fail(OSError)
        if not fixed:
            slots.release()
    assert slots.value == 1


async def row_after_a_slow_step(trial, fixed=False):
    def rows():  # SQLite raises if a step comes on another thread
        with closing(sqlite3.connect(":memory:")) as database:
            yield from database.execute("values (1), (2)")

    received = []
    async with to_thread.wrap_iterator(rows()) as channel:
        with trial.cancellable():
            for _ in range(2):
                with trio.move_on_after(5) as timeout:
                    received.append(await channel.receive())
                if timeout.cancelled_caught and fixed:
                    received.append(await channel.receive())
            assert received == [(1,), (2,)]


@pytest.mark.parametrize(
    ("scenario", "options", "story"),
    [
        (stale_reply_on_a_socket, {"stalls": True}, ["stall"]),
        (
            error_after_a_slow_thread,
            {"slow_threads": True, "depth": 2},
            ["slow", "fail"],
        ),
        (row_after_a_slow_step, {"slow_threads": True}, ["slow"]),
    ],
)
@pytest.mark.slow
def test_a_bug_in_real_time_is_found_and_replays(scenario, options, story):
    bug = bug_in(scenario, thread_wait=PATIENCE, **options)
    assert kinds(bug) == story, str(bug)
    for _ in range(10):
        again = bug_in(scenario, **bug.replay)
        assert (again.replay, again.lineno) == (bug.replay, bug.lineno)
    fixed = partial(scenario, fixed=True)
    assert not sweep_cancellation(fixed, thread_wait=PATIENCE, **options).truncated
