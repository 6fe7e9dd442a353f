"""Hooks, interrupts and the standard streams under every kind of point."""

import io
import os
import socket
import sys
from contextlib import suppress

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.testing import StuckCall

from ...helpers import PATIENCE

pytestmark = pytest.mark.sweep(slow_threads=True, keep_going=True, thread_wait=PATIENCE)


async def test_on_abandon_never_hits_the_next_borrower(trial):
    borrower, hits, answered = [], [], StuckCall()

    def cancel_query():
        hits.append(borrower[:])
        answered.release()

    def query():
        borrower.append("query")
        try:
            with to_thread.on_abandon(cancel_query):
                trial.maybe_fail(OSError)
                answered()
        finally:
            borrower.clear()

    async with trio.open_nursery() as nursery:

        @nursery.start_soon
        async def database():
            await trio.sleep(1)
            answered.release()

        with suppress(OSError), trial.cancellable(), trio.move_on_after(2):
            await to_thread.run_sync(query)
    await to_thread.wait_abandoned_done()
    assert hits in ([], [["query"]])


async def test_interrupt_sockets_frees_the_worker(trial):
    ours, theirs = socket.socketpair()

    def ask():
        ours.send(b"?")
        trial.maybe_fail(OSError)
        return ours.recv(1)

    async def answer_unless_cancelled():
        await trio.lowlevel.wait_readable(theirs)
        if not block.cancel_called:
            theirs.send(b"!")

    with ours, theirs:
        async with trio.open_nursery() as peer:
            peer.start_soon(answer_unless_cancelled)
            with suppress(OSError), trial.cancellable() as block:
                assert await to_thread.run_sync(ask, interrupt_sockets=True) == b"!"
            peer.cancel_scope.cancel()
        await to_thread.wait_abandoned_done()


@pytest.mark.parametrize(
    "option", ["close_on_abandon", "on_abandon", "interrupt_sockets"]
)
async def test_an_iterator_is_closed_once_and_skips_nothing(trial, option):
    got, ended, hooks = [], [], []

    def numbers():
        try:
            for number in range(2):
                trial.maybe_fail(OSError)
                yield number
        finally:
            ended.append(True)

    value = (lambda: hooks.append(True)) if option == "on_abandon" else True
    source = numbers()
    with suppress(trio.BrokenResourceError), trial.cancellable(), trio.move_on_after(1):
        async with to_thread.wrap_iterator(source, **{option: value}) as items:
            async for item in items:
                got.append(item)
    await to_thread.wait_abandoned_done()
    assert got == [0, 1][: len(got)]
    assert source.gi_frame is None
    assert len(hooks) <= 1


@pytest.fixture
async def closed_stdio():
    yield
    for stream in (to_thread.stdin, to_thread.stdout):
        await stream().aclose()
    await to_thread.wait_abandoned_done()


@pytest.fixture
def keyboard(monkeypatch):
    read_fd, write_fd = os.pipe()
    with open(read_fd, encoding="utf-8") as source, open(write_fd, "wb", 0) as sink:
        monkeypatch.setattr(sys, "stdin", source)
        yield sink


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setattr(sys, "stdout", text := io.StringIO())
    return text


@pytest.mark.slow
async def test_input_loses_no_line(trial, keyboard, screen, closed_stdio):
    keyboard.write(b"one\ntwo\nrest\n")
    keyboard.close()
    lines = []

    async def ask():
        lines.append(await to_thread.input("> "))

    with trial.cancellable(), trio.move_on_after(1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask)
            nursery.start_soon(ask)
    rest = b"".join([chunk async for chunk in to_thread.stdin()])
    assert lines + rest.decode().split() == ["one", "two", "rest"]


@pytest.mark.slow
async def test_what_is_printed_is_what_returned(trial, screen, closed_stdio):
    returned = []

    async def say(word):
        await to_thread.print(word)
        returned.append(word)

    async with trio.open_nursery() as outside:
        outside.start_soon(say, "outside")
        with trial.cancellable(), trio.move_on_after(1):
            await say("inside")
            await to_thread.stdout().send_all(b"bytes\n")
            returned.append("bytes")
    await to_thread.stdout().flush()
    await to_thread.print()
    assert sorted(screen.getvalue().split()) == sorted(returned)
