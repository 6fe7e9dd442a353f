"""Files that wrap or subclass another, and objects that misbehave."""

import codecs
import dataclasses
import gzip
import io
import os
import tempfile

import pytest
import trio

import trio_abandon
from tests.helpers import Problems, logged, posix_only
from trio_abandon import to_thread
from trio_abandon.to_thread import wrap_iterator, wrap_reader, wrap_writer

from .tools import Forwarder, Hostile, Steered, open_pipe, receive_all


class ShoutingForwarder(Forwarder):
    def read(self, size):
        return self.inner.read(size).upper()

    def write(self, data):
        return self.inner.write(data.upper())


def shouting(base):
    class Shouting(base):
        def read(self, size):
            return super().read(size).upper()

        def write(self, data):
            return super().write(data.upper())

    return Shouting


def patched(file):
    read, write = file.read, file.write
    file.read = lambda size: read(size).upper()
    file.write = lambda data: write(data.upper())
    return file


def with_the_inner_read1(file):
    wrapper = ShoutingForwarder(file)
    wrapper.read1 = file.read1
    return wrapper


class Decorating(Forwarder):
    def __getattr__(self, name):
        shouter = ShoutingForwarder(self.inner)
        found = getattr(shouter, name)
        return (lambda *args: found(*args)) if callable(found) else found


SHOUTERS = {
    "forwarder": ShoutingForwarder,
    "forwarder of one": lambda file: Forwarder(ShoutingForwarder(file)),
    "forwarder that decorates": Decorating,
    "forwarder with read1": with_the_inner_read1,
    "subclass": lambda file: shouting(type(file))(file.detach()),
    "forwarded subclass": lambda file: Forwarder(shouting(type(file))(file.detach())),
    "patched": patched,
}


@pytest.mark.parametrize("kind", SHOUTERS)
async def test_its_own_read_and_write_are_used(kind):
    source, sink = open_pipe()
    async with wrap_writer(SHOUTERS[kind](sink)) as writer:
        await writer.send_all(b"sent")
    with source:
        assert source.read() == b"SENT"
    source, sink = open_pipe()
    with sink:
        sink.write(b"read")
    async with wrap_reader(SHOUTERS[kind](source)) as reader:
        assert await receive_all(reader) == b"READ"


async def test_wrappers_of_the_standard_library():
    with tempfile.NamedTemporaryFile() as temporary:
        writer = wrap_writer(codecs.EncodedFile(temporary, "utf-8", "latin-1"))
        await writer.send_all("é".encode())
        await writer.flush()
        temporary.seek(0)
        assert await receive_all(wrap_reader(temporary)) == b"\xe9"
        temporary.seek(0)
        recoded = codecs.EncodedFile(temporary, "utf-8", "latin-1")
        assert await receive_all(wrap_reader(recoded)) == "é".encode()
    packed = io.BytesIO(gzip.compress(b"packed"))
    async with wrap_reader(shouting(gzip.GzipFile)(fileobj=packed)) as reader:
        assert await receive_all(reader) == b"PACKED"


@posix_only
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("buffering", [0, -1])
async def test_a_forwarder_that_changes_nothing_acts_as_its_file(buffering, blocking):
    source, sink = open_pipe(buffering)
    for file in (source, sink):
        os.set_blocking(file.fileno(), blocking)
    async with wrap_reader(Forwarder(source)) as reader:
        async with wrap_writer(Forwarder(sink)) as writer:
            with trio.move_on_after(0.01):
                await reader.receive_some()
            await writer.send_all(b"few")
            assert await reader.receive_some() == b"few"
            await writer.send_all(bytes(300_000) + b"\n")
            assert len(await reader.readline()) == 300_001


async def test_a_raw_subclass_that_returns_nothing_writes_once(tmp_path):
    class Quiet(io.FileIO):
        def write(self, data):
            assert not self.tell()
            super().write(data)

    async with wrap_writer(Quiet(tmp_path / "data", "w")) as writer:
        await writer.send_all(b"once")
    assert (tmp_path / "data").read_bytes() == b"once"


async def test_a_wrapper_gets_bytes_after_a_short_write_and_may_count_too_many():
    data = bytes(range(65, 91)) * 6000
    file = Steered(1, 10**6, 10**6, 10**6)
    async with wrap_writer(ShoutingForwarder(file)) as writer:
        await writer.send_all(data)
    assert b"".join(file.written) == data


class HostileError(Hostile, Exception):
    pass


class AnswersAll(Exception):
    def __getattr__(self, name):
        return self


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


class FileOf:
    def __init__(self, result):
        self.result = result

    def _step(self, *args):
        if isinstance(self.result, Exception):
            raise self.result
        return self.result

    read = write = __next__ = _step

    def __iter__(self):
        return self


@pytest.mark.parametrize("kind", [Problems, HostileError, AnswersAll, Frozen])
async def test_any_error_is_raised_or_logged(kind, caplog):
    file = FileOf(error := kind())
    writer = wrap_writer(file)
    await writer.send_all(b"a")
    causes = []
    for call in (wrap_reader(file).readline, wrap_iterator(file).receive, writer.flush):
        try:
            await call()
        except trio.BrokenResourceError as exc:
            causes.append(exc.__cause__ is error)
    assert causes == [True] * 3
    writer = wrap_writer(file)
    await writer.send_all(b"a")
    await trio.aclose_forcefully(writer)
    await to_thread.wait_abandoned_done()
    assert [each is error for _, each in logged(caplog)] == [True]


async def test_any_item_passes():
    item = Hostile()
    async with wrap_iterator(FileOf(item)) as channel:
        assert (await anext(channel)) is item


async def test_tolerate_matches_the_error_of_the_iterator():
    def first_of(error):
        return wrap_iterator(Steered(error)).receive

    async def backup():
        return "backup"

    options = {"delay": 1000, "tolerate": KeyError}
    assert await trio_abandon.hedge(first_of(KeyError()), backup, **options) == "backup"
    with pytest.raises(trio_abandon.ScopeFailed):
        await trio_abandon.hedge(first_of(OSError()), backup, **options)
