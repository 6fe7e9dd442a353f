"""Streams against `trio.wrap_file`, and the cost of a line against its length."""

import io
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import trio

from trio_abandon import to_thread

from .harness import compare, measure, ratio, report

CHUNKS = 128


async def read_ours(path, size):
    file = path.open("rb")
    async with to_thread.wrap_reader(file, chunk_size=size) as reader:
        while await reader.receive_some():
            pass


async def read_trios(path, size):
    async with trio.wrap_file(path.open("rb")) as file:
        while await file.read1(size):
            pass


async def lines_ours(path):
    async with to_thread.wrap_reader(path.open("rb")) as reader:
        while await reader.readline():
            pass


async def lines_trios(path):
    async with trio.wrap_file(path.open("rb")) as file:
        while await file.readline():
            pass


async def write_ours(path, chunk):
    async with to_thread.wrap_writer(path.open("wb")) as writer:
        for _ in range(CHUNKS):
            await writer.send_all(chunk)


async def write_trios(path, chunk):
    async with trio.wrap_file(path.open("wb")) as file:
        for _ in range(CHUNKS):
            await file.write(chunk)


async def long_line(line):
    await to_thread.wrap_reader(io.BytesIO(line)).readline(len(line))


async def long_input(line):
    read_fd, write_fd = os.pipe()
    with open(read_fd, encoding="utf-8") as file, mock.patch("sys.stdin", file):
        async with to_thread.wrap_writer(open(write_fd, "wb")) as writer:
            await writer.send_all(line)
            await to_thread.input()


async def against_trio(work, ours, trios, *args, target=None):
    rivals = {"trio.wrap_file": (partial(trios, *args), target)}
    await compare(work, partial(ours, *args), rivals)


async def run(path):
    for kib in (4, 64):
        path.write_bytes(bytes(CHUNKS * kib * 1024))
        work = f"read {CHUNKS} chunks of {kib} KiB"
        await against_trio(work, read_ours, read_trios, path, kib * 1024, target=1)
    path.write_bytes((b"x" * 79 + b"\n") * 200)
    await against_trio("read 200 lines", lines_ours, lines_trios, path, target=1)
    work = f"write {CHUNKS} chunks of 64 KiB"
    await against_trio(work, write_ours, write_trios, path, bytes(65536))

    # Linear is 1, and quadratic would be 8.
    lines = {mib: partial(long_line, b"x" * mib * 2**20 + b"\n") for mib in (8, 64)}
    times = await measure(lines, rounds=7)
    report("readline, time per byte: 64 MiB / 8 MiB", ratio(times, 64, 8) / 8, 2)
    lines = {mib: partial(long_input, b"x" * mib * 2**20 + b"\n") for mib in (1, 8)}
    times = await measure(lines, rounds=7)
    report("input, time per byte: 8 MiB / 1 MiB", ratio(times, 8, 1) / 8, 2)


def main():
    with tempfile.TemporaryDirectory() as folder:
        trio.run(run, Path(folder, "data"))
