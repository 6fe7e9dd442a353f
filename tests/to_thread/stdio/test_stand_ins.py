"""Objects in `sys.stdin` and `sys.stdout` that wrap or subclass a real file."""

import codecs
import io
import sys

import pytest
import trio

from trio_abandon import to_thread

from ..streams.tools import Forwarder, Hostile, cancel_when_blocked


class ShoutingFile(io.TextIOWrapper):
    def write(self, text):
        return super().write(text.upper())

    def readline(self):
        return super().readline().upper()


class ShoutingForwarder(Forwarder):
    def write(self, text):
        self.inner.write(text.upper())

    def readline(self):
        return self.inner.readline().upper()


class ShoutingBuffer(io.BufferedReader):
    def read1(self, size):
        return super().read1(size).upper()


def patched(file):
    write, readline = file.write, file.readline
    file.write = lambda text: write(text.upper())
    file.readline = lambda: readline().upper()
    return file


def with_a_buffer_of_text(file):
    tee = ShoutingForwarder(file)
    tee.buffer = io.StringIO()
    return tee


SHOUTERS = {
    "subclass": lambda file: ShoutingFile(file.detach(), "utf-8"),
    "forwarder": ShoutingForwarder,
    "forwarder of one": lambda file: Forwarder(ShoutingForwarder(file)),
    "patched": patched,
    "own buffer of text": with_a_buffer_of_text,
}


@pytest.mark.parametrize("kind", SHOUTERS)
async def test_output_goes_through_it(kind, capfd):
    file = SHOUTERS[kind](open(1, "w", closefd=False))  # noqa: SIM115
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        patch.setattr(sys, "stdin", io.StringIO("\n"))
        await to_thread.print("one", end=" ")
        await to_thread.input("two ")
        await to_thread.stdout().send_all(b"three")
        await to_thread.stdout().flush()
    assert capfd.readouterr().out == "ONE TWO THREE"


async def test_bytes_pass_a_forwarder_that_changes_nothing(monkeypatch):
    file = io.TextIOWrapper(io.BytesIO(), "utf-8")
    monkeypatch.setattr(sys, "stdout", Forwarder(file))
    await to_thread.stdout().send_all(b"\xff")
    await to_thread.stdout().flush()
    assert file.buffer.getvalue() == b"\xff"


async def test_a_codecs_writer_and_reader(typed, monkeypatch):
    monkeypatch.setattr(sys, "stdout", codecs.getwriter("latin-1")(out := io.BytesIO()))
    monkeypatch.setattr(sys, "stdin", codecs.getreader("latin-1")(sys.stdin.buffer))
    typed.write(b"\xe9\n")
    typed.close()
    assert await to_thread.input("ü") == "é"
    assert out.getvalue() == b"\xfc"


READERS = SHOUTERS | {
    "changed buffer": lambda file: io.TextIOWrapper(
        ShoutingBuffer(file.detach().detach()), "utf-8"
    )
}


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("as_bytes", [False, True])
async def test_input_comes_through_it(kind, as_bytes, typed, monkeypatch):
    file = READERS[kind](open(sys.stdin.fileno(), closefd=False))  # noqa: SIM115
    monkeypatch.setattr(sys, "stdin", file)
    read = to_thread.stdin().readline if as_bytes else to_thread.input
    assert await cancel_when_blocked(read)
    typed.write(b"one\n")
    assert await read() == (b"ONE\n" if as_bytes else "ONE")


async def test_a_forwarder_that_changes_nothing_shares_what_was_read(typed):
    typed.write(b"one\ntwo\n")
    typed.close()
    assert await to_thread.input() == "one"
    sys.stdin = Forwarder(sys.stdin)
    assert await to_thread.input() == "two"


async def test_a_stdin_that_gives_bytes(monkeypatch):
    monkeypatch.setattr(sys, "stdin", Forwarder(io.BytesIO(b"a\n")))
    with pytest.raises(TypeError, match="gave bytes, not str"):
        await to_thread.input()


async def test_a_binary_stdin_is_refused_unread(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.BytesIO(b"a\n"))
    for read in (to_thread.input, to_thread.stdin().readline):
        with pytest.raises(TypeError, match="text file, not the binary BytesIO: wrap"):
            await read()
    sys.stdin = io.TextIOWrapper(sys.stdin, "utf-8")
    assert await to_thread.input() == "a"


async def test_any_error_of_a_stand_in_is_raised(monkeypatch):
    class Error(Hostile, OSError):
        pass

    class File:
        def write(self, text):
            raise error

        def readline(self):
            raise error

    error = Error()
    for name in ("stdin", "stdout", "stderr"):
        monkeypatch.setattr(sys, name, File())
    await to_thread.stdout().send_all(b"a")
    caught = []
    for call in (
        to_thread.input,
        to_thread.print,
        lambda: to_thread.print(file=File()),
        to_thread.stdin().readline,
        to_thread.stdout().flush,
    ):
        try:
            await call()
        except trio.BrokenResourceError as exc:
            caught.append(("cause", exc.__cause__ is error))
        except Error:
            caught.append("itself")
    monkeypatch.undo()
    assert caught == ["itself"] * 3 + [("cause", True)] * 2
