"""`input` against the built-in on the same bytes, and past a line that is too long."""

import codecs
import errno
import io
import itertools
import os
import sys

import pytest
import trio

from tests.helpers import posix_only
from trio_abandon import to_thread
from trio_abandon.to_thread._stdio import _stdin
from trio_abandon.to_thread._stdio._text_files import newline_of

from ..streams.tools import cancel_when_blocked, cpython_only

NEWLINES = [None, "\n"]
if sys.implementation.name == "cpython":
    NEWLINES += ["", "\r", "\r\n"]
# In UTF-16, the last three characters hold bytes that look like line ends.
TEXT = "é\n\nb\r\nc\rd\r\r\n\ufeffe\u0a0a\u0100\u0d0a\nlast\r"


@pytest.fixture
def pipe_in(monkeypatch):
    """Make stdin a pipe that holds these bytes and then ends."""
    files = []

    def pipe_in(data, chunk=4, **settings):
        read_fd, write_fd = os.pipe()
        os.write(write_fd, data)
        os.close(write_fd)
        settings_at_first = {"buffering": chunk, "encoding": "utf-8", "newline": "\n"}
        files.append(open(read_fd, **settings_at_first))  # noqa: SIM115
        monkeypatch.setattr(sys, "stdin", files[-1])
        sys.stdin.reconfigure(**settings)

    yield pipe_in
    for file in files:
        file.close()


async def built_in_input():
    return input()


async def all_lines(read_line):
    lines = []
    try:
        while True:
            lines.append(await read_line())
    except (EOFError, UnicodeError) as error:
        return [*lines, type(error)]


async def assert_as_built_in(pipe_in, data, **settings):
    pipe_in(data, **settings)
    expected = await all_lines(built_in_input)
    pipe_in(data, **settings)
    assert await all_lines(to_thread.input) == expected


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        pytest.param(encoding, data, id=f"{encoding} {data[:2]}")
        for encoding, data in [
            ("utf-8", TEXT.encode("utf-8-sig")),
            ("utf-8-sig", TEXT.encode("utf-8-sig")),
            ("utf-8-sig", TEXT.encode()),
            ("utf-16", codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le")),
            ("utf-16", codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be")),
            ("utf-32", codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be")),
            ("iso2022_kr", "한\n글\r\n".encode("iso2022_kr")),
            ("cp037", "a\nb\r\n".encode("cp037")),
        ]
    ],
)
async def test_every_newline_setting(encoding, data, pipe_in):
    for size, newline in itertools.product([3, 1000], NEWLINES):
        settings = {"chunk": size, "encoding": encoding, "newline": newline}
        await assert_as_built_in(pipe_in, data, **settings)


@pytest.mark.parametrize("errors", ["strict", "replace", "surrogateescape"])
async def test_bytes_that_do_not_decode(errors, pipe_in):
    for data in (b"a\xff\nb\n", b"cut \xe2\x82"):
        await assert_as_built_in(pipe_in, data, errors=errors)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
async def test_a_mark_alone_and_no_mark(encoding, pipe_in):
    for data in ("".encode(encoding), "a\n".encode("utf-16-le")):
        await assert_as_built_in(pipe_in, data, encoding=encoding)


async def test_reconfiguring_between_lines_and_bytes_after_them(pipe_in):
    pipe_in(b"a\r\n\xe9\r\n\xff\xfe")
    assert await to_thread.input() == "a\r"
    sys.stdin.reconfigure(encoding="latin-1", newline=None)
    assert await to_thread.input() == "é"
    assert await to_thread.stdin().receive_some() == b"\xff\xfe"


@pytest.mark.parametrize("newline", NEWLINES)
async def test_a_stand_in_ends_its_own_lines(newline, monkeypatch):
    results = []
    for read_line in (built_in_input, to_thread.input):
        file = io.TextIOWrapper(io.BytesIO(TEXT.encode()), "utf-8", newline=newline)
        monkeypatch.setattr(sys, "stdin", file)
        results.append(await all_lines(read_line))
    assert results[0] == results[1]


@cpython_only
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "shift_jis"])
def test_cpython_still_shows_a_files_newline_to_the_collector(encoding):
    for newline in NEWLINES:
        data = io.BytesIO("a\r\nb".encode(encoding))
        file = io.TextIOWrapper(data, encoding, newline=newline)
        for _ in range(4):  # the last is at the end
            assert newline_of(file) == newline, (
                "TextIOWrapper's layout has changed: mend newline_of()"
            )
            file.readline()


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(_stdin, "MAX_LINE", 10)


async def refuse_a_line():
    with pytest.raises(ValueError, match="longer than 10 bytes"):
        await to_thread.input()


@pytest.mark.usefixtures("short_limit")
class TestALineThatIsTooLong:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
    @pytest.mark.parametrize("newline", ["\n", "\r\n"])
    async def test_is_one_error(self, pipe_in, encoding, newline):
        for size in range(10, 15):
            lines = ["x" * size, "y" * 30, "a", "z" * 30]
            data = newline.join(lines).encode(encoding)
            pipe_in(data, encoding=encoding, newline=None)
            await refuse_a_line()
            await refuse_a_line()
            assert await to_thread.input() == "a"
            await refuse_a_line()
            assert await all_lines(to_thread.input) == [EOFError]

    async def test_of_a_stand_in(self, monkeypatch):
        monkeypatch.setattr(sys, "stdin", io.StringIO("x" * 10 + "\n123456789\n"))
        await refuse_a_line()
        assert await to_thread.input() == "123456789"

    async def test_is_skipped_across_a_cancellation_in_little_memory(self, typed):
        typed.write(b"x" * 40)
        await refuse_a_line()
        source = _stdin._current_source()
        assert await cancel_when_blocked(
            to_thread.input, once=lambda: len(source.pending) < 2
        )
        typed.write(b"xx\nnext\n")
        assert await to_thread.input() == "next"

    async def test_can_be_read_as_bytes(self, typed):
        typed.write(b"x" * 20 + b"\nnext\n")
        typed.close()
        await refuse_a_line()
        assert await to_thread.stdin().readline() == b"x" * 20 + b"\n"
        assert await to_thread.input() == "next"

    @posix_only
    @pytest.mark.parametrize("split", [11, 12, 20, 21])
    @pytest.mark.parametrize("size", [10, 20])
    async def test_and_discard_pending(self, typed, size, split):
        data = b"x" * size + b"\n"
        typed.write(data[:split])
        await refuse_a_line()
        to_thread.stdin().discard_pending()
        typed.write(data[split:] + b"next\n")
        typed.close()
        assert await to_thread.input() == "next"


@posix_only
async def test_a_terminal_that_kqueue_refuses(typed, monkeypatch):
    refusals = []

    async def refuse(file):
        refusals.append(file)
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(trio.lowlevel, "wait_readable", refuse)
    assert await cancel_when_blocked(to_thread.input, once=lambda: refusals)
    typed.write(b"theirs\n")
    await to_thread.wait_abandoned_done()
    typed.write(b"!")
    assert os.read(sys.stdin.fileno(), 100) == b"theirs\n!"
    typed.write(b"ours\n")
    assert await to_thread.input() == "ours"
