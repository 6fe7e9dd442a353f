import contextvars
import gc
import sqlite3
import threading

import pytest
import trio
from trio.testing import assert_checkpoints

from tests.helpers import HAS_GIL, PATIENCE, logged
from trio_abandon import CancelToken, ScopedValue, TokenCancelled, to_thread
from trio_abandon.to_thread import wrap_iterator
from trio_abandon.to_thread._streams import _iterator

from .tools import Steered, cancel_when_blocked, cpython_only, open_pipe, until


async def collect(iterable):
    async with wrap_iterator(iterable) as channel:
        assert isinstance(channel, trio.abc.ReceiveChannel)
        return [item async for item in channel]


async def test_any_item_passes():
    coroutine = trio.sleep(0)
    items = [None, b"", 0, (), StopIteration(), coroutine]
    assert await collect(items) == items
    coroutine.close()


async def test_text_lines_a_cursor_and_a_sequence():
    class Squares:
        def __getitem__(self, index):
            return [0, 1, 4][index]

    source, sink = open_pipe()
    with source, sink:
        sink.write(b"a\r\nb")
        text = open(source.fileno(), encoding="utf-8", closefd=False)  # noqa: SIM115
        sink.close()
        assert await collect(text) == ["a\n", "b"]
        assert text.closed
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    assert await collect(connection.execute("values (1), (2)")) == [(1,), (2,)]
    connection.close()
    assert await collect(Squares()) == [0, 1, 4]


async def test_a_cancelled_receive_keeps_its_item_and_the_end_repeats():
    source = Steered()
    channel = wrap_iterator(source)
    for _ in range(3):
        assert await cancel_when_blocked(channel.receive)
    source.give("late", StopIteration())
    assert await channel.receive() == "late"
    assert source.steps == 1
    for _ in range(2):
        with assert_checkpoints(), pytest.raises(trio.EndOfChannel):
            await channel.receive()
    assert source.steps == 2


async def test_an_error_repeats():
    channel = wrap_iterator(Steered(error := KeyError()))
    for _ in range(2):
        with pytest.raises(trio.BrokenResourceError) as caught:
            await channel.receive()
        assert caught.value.__cause__ is error


async def test_a_token_that_stops_the_iterator_is_no_breakage():
    token = CancelToken()
    token.cancel("stop")
    with pytest.raises(TokenCancelled):
        await collect(token.raise_if_cancelled() for _ in "x")


async def test_iter_runs_in_the_worker_and_both_objects_are_closed():
    events = []

    class Response:
        def __iter__(self):
            events.append(threading.current_thread() is threading.main_thread())
            return self.items()

        def items(self):
            try:
                yield from "ab"
            finally:
                events.append("iterator closed")

        def close(self):
            events.append("response closed")

    async with wrap_iterator(Response()) as channel:
        assert await channel.receive() == "a"
    assert events == [False, "iterator closed", "response closed"]


async def test_the_workers_token_follows_the_channel_and_not_one_receive(caplog):
    source, reasons = Steered(), []

    def items():
        item = next(source)
        to_thread.sleep(0)
        yield item
        try:
            to_thread.sleep(PATIENCE)
        finally:
            reasons.append(to_thread.current_token().reason)

    channel = wrap_iterator(items())
    await cancel_when_blocked(channel.receive)
    source.give("kept")
    assert await channel.receive() == "kept"
    await cancel_when_blocked(channel.receive, reason="user-esc")
    await channel.aclose()
    await to_thread.wait_abandoned_done()
    assert (reasons, logged(caplog)) == (["user-esc"], [])


async def test_a_generator_inherits_a_context_and_keeps_its_own():
    user = ScopedValue("user")

    def items():
        yield user.get()
        with user.bind("inner"):
            yield user.get()
            yield user.get()
        yield user.get()

    with user.bind("outer"):
        assert await collect(items()) == ["outer", "inner", "inner", "outer"]


@pytest.fixture
def held(monkeypatch):
    """The threads that iterators hold."""
    threads, serve = [], _iterator._serve

    def listed(jobs):
        threads.append(thread := threading.current_thread())
        serve(jobs)
        threads.remove(thread)

    monkeypatch.setattr(_iterator, "_serve", listed)
    return threads


class Rows:
    """Uses only what belongs to one thread, in its steps and in both of its closes."""

    def __init__(self):
        self.events, self.gate = [], threading.Event()
        self.gate.set()

    def __iter__(self):
        self.connection = sqlite3.connect(":memory:")
        self.thread = threading.current_thread()
        with threading.RLock():
            for number in range(5):
                assert self.gate.wait(PATIENCE)
                yield self.connection.execute("select ?", [number]).fetchone()[0]

    def close(self):
        self.connection.close()
        self.events.append("closed")


async def other_threads():
    """Take several threads from Trio's cache at once, and say which."""
    threads, together = [], threading.Barrier(3)

    def work():
        threads.append(threading.current_thread())
        together.wait(PATIENCE)

    async with trio.open_nursery() as nursery:
        for run_sync in (
            to_thread.run_sync,
            to_thread.run_sync,
            trio.to_thread.run_sync,
        ):
            nursery.start_soon(run_sync, work)
    return threads


@pytest.mark.parametrize("end", ["runs out", "aclose", "cancelled", "in a step"])
async def test_one_iterator_has_one_thread_to_itself(end, held, caplog):
    channel = wrap_iterator(rows := Rows())
    for number in range(3):
        assert await channel.receive() == number
        assert rows.thread not in await other_threads()
    if end == "runs out":
        assert [item async for item in channel] == [3, 4]
        assert rows.thread not in await other_threads()
    elif end == "in a step":
        rows.gate.clear()
        assert await cancel_when_blocked(channel.receive)
    await (trio.aclose_forcefully(channel) if end == "cancelled" else channel.aclose())
    rows.gate.set()
    await to_thread.wait_abandoned_done()
    assert (rows.events, logged(caplog)) == (["closed"], [])
    await until(lambda: not held)


async def test_a_generator_that_has_run_out_gives_its_thread_back_unasked(held):
    channel = wrap_iterator(number for number in range(2))
    assert [item async for item in channel] == [0, 1]
    await until(lambda: not held)
    await channel.aclose()
    await until(lambda: not held)


@cpython_only
@pytest.mark.skipif(not HAS_GIL, reason="an object is freed by the thread that made it")
@pytest.mark.parametrize("in_a_step", [False, True])
async def test_a_dropped_generator_ends_on_its_own_thread(in_a_step, held):
    source, threads, user = Steered(1), [], contextvars.ContextVar("user")

    def items():
        threads.append(threading.current_thread())
        token = user.set("set in the generator's context")
        try:
            while True:
                yield next(source)
        finally:
            user.reset(token)
            threads.append(threading.current_thread())

    channel = wrap_iterator(items())
    assert await channel.receive() == 1
    if in_a_step:
        assert await cancel_when_blocked(channel.receive)
    del channel
    gc.collect()
    source.give(2)
    await until(lambda: not held)
    assert threads == [threads[0]] * 2


async def test_a_generator_that_refers_to_its_dropped_channel_frees_the_thread(held):
    ended = []

    class Feed:
        def __init__(self):
            self.channel = wrap_iterator(self.items())

        def items(self):
            try:
                yield 1
            finally:
                ended.append(True)

    def is_collected():
        gc.collect()
        return ended and not held

    feed = Feed()
    assert await feed.channel.receive() == 1
    assert held
    del feed
    await until(is_collected)


async def test_dropping_a_channel_leaves_the_iterator_to_its_owner(held):
    items = (number for number in range(3))
    assert await wrap_iterator(items).receive() == 0
    gc.collect()
    await until(lambda: not held)
    assert await collect(items) == [1, 2]


async def test_bad_arguments():
    async def async_items():
        yield

    for bad in (5, async_items(), collect):
        with pytest.raises(TypeError, match="iterable must be a sync iterable"):
            wrap_iterator(bad)
