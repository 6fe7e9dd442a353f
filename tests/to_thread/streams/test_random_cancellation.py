"""Thousands of cancellations, landing wherever they happen to."""

import itertools
import os
import random
import sys
import time

import pytest
import trio

from trio_abandon import to_thread

from .tools import open_pipe

CANCELLATIONS = 10_000


class Impatient:
    """Retries a call, and cancels each attempt after a random number of ticks."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.cancelled = 0

    @property
    def enough(self):
        return self.cancelled >= CANCELLATIONS

    async def __call__(self, async_fn, *args):
        token = trio.lowlevel.current_trio_token()

        def count_down(scope, ticks):
            if ticks:
                token.run_sync_soon(count_down, scope, ticks - 1)
            else:
                scope.cancel()

        while True:
            with trio.CancelScope() as scope:
                if not self.enough:
                    count_down(scope, self._random.choice([0, 1, 1, 1, 1, 2, 3]))
                return await async_fn(*args)
            self.cancelled += 1
            if self._random.random() < 0.1:
                time.sleep(0)  # lets a worker end between two attempts


def lines():
    generator = random.Random(1)
    for number in itertools.count():
        yield b"%d %s\n" % (number, b"x" * generator.randrange(60))


@pytest.mark.parametrize("buffering", [0, -1])
@pytest.mark.slow
async def test_a_pipe(buffering):
    source, sink = open_pipe(buffering)
    writes, reads = Impatient(2), Impatient(3)
    sent, received = bytearray(), bytearray()

    async def send():
        async with to_thread.wrap_writer(sink) as writer:
            for line in lines():
                if writes.cancelled + reads.cancelled >= CANCELLATIONS:
                    break
                await writes(writer.send_all, line)
                sent.extend(line)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        async with to_thread.wrap_reader(source, chunk_size=23) as reader:
            methods = itertools.cycle(
                [(reader.readline,), (reader.receive_some, 5), (reader.receive_some,)]
            )
            while chunk := await reads(*next(methods)):
                received.extend(chunk)
    assert received == sent
    assert min(writes.cancelled, reads.cancelled) > 100
    assert sent.count(b"\n") > 100


@pytest.mark.slow
async def test_an_iterator():
    receives, items = Impatient(4), []
    async with to_thread.wrap_iterator(itertools.count()) as channel:
        while not receives.enough:
            items.append(await receives(channel.receive))
    assert items == list(range(len(items)))
    assert len(items) > 100


@pytest.mark.slow
async def test_print_to_input(poll, monkeypatch):
    read_fd, write_fd = os.pipe()
    prints, inputs = Impatient(5), Impatient(6)
    sent, received = [], []

    async def send():
        with open(write_fd, "w", encoding="utf-8") as sink:
            while prints.cancelled + inputs.cancelled < CANCELLATIONS // 4:
                sent.append(f"é{len(sent)}")
                await prints(lambda: to_thread.print(sent[-1], file=sink))
            await to_thread.print(end="", file=sink)

    with open(read_fd, encoding="utf-8") as source:
        monkeypatch.setattr(sys, "stdin", source)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            with pytest.raises(EOFError):
                while True:
                    received.append(await inputs(to_thread.input))
    assert received == sent
    assert len(sent) > 100
