import sqlite3
import threading

import pytest
import trio
from trio.testing import assert_checkpoints

from tests.helpers import PATIENCE, logged
from trio_abandon import CancelToken, ScopedValue, TokenCancelled, to_thread
from trio_abandon.to_thread import wrap_iterator

from .tools import Steered, cancel_when_blocked, open_pipe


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


async def test_bad_arguments():
    async def async_items():
        yield

    for bad in (5, async_items(), collect):
        with pytest.raises(TypeError, match="iterable must be a sync iterable"):
            wrap_iterator(bad)
