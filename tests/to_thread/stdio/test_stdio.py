"""The standard streams in this process, where they are captured or replaced."""

import contextlib
import io
import os
import sys
import threading
import time

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from tests.helpers import PATIENCE, logged, posix_only
from trio_abandon import to_thread
from trio_abandon.to_thread._stdio import _stdin

from ..streams.tools import Steered, cancel_when_blocked, run_until_ctrl_c, until


class SteeredText(Steered):
    def write(self, text):
        self._step()
        self.written.append(text)

    def readline(self):
        return self._step()


@pytest.mark.parametrize("capture", ["capsys", "capfd"])
def test_captured_output_keeps_its_order(capture, request):
    captured = request.getfixturevalue(capture)

    async def main():
        print("one", end=" ")
        with assert_checkpoints():
            await to_thread.print(2, None, sep="-", end=" ", flush=False)
        print("three", end=" ")
        await to_thread.stdout().send_all(b"four")
        await to_thread.stdout().flush()
        await to_thread.print("é", file=sys.stderr, end="")
        await to_thread.stderr().send_all(b"!")
        await to_thread.stderr().flush()

    trio.run(main)
    assert captured.readouterr() == ("one 2-None three four", "é!")


async def test_redirected_to_a_string():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        await to_thread.print("a")
        for byte in "€".encode():
            await to_thread.stdout().send_all(bytes([byte]))
    await to_thread.stdout().flush()
    assert text.getvalue() == "a\n€"


async def test_with_no_console(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    with assert_checkpoints():
        await to_thread.print("nowhere")
    await to_thread.stdout().send_all(b"nowhere")
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n"))
    assert await to_thread.input("nowhere") == "a"
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(RuntimeError, match=r"no sys\.stdin"):
        await to_thread.input()


async def test_prints_queue_in_order_and_a_cancelled_one_writes_nothing():
    file = SteeredText()
    async with trio.open_nursery() as nursery:
        for number in range(5):
            nursery.start_soon(lambda n=number: to_thread.print(n, file=file))
            await wait_all_tasks_blocked()
            assert await cancel_when_blocked(lambda: to_thread.print("x", file=file))
        await to_thread.print("not held up", file=io.StringIO())
        file.give(*[None] * 5)
    assert file.written == [f"{number}\n" for number in range(5)]


@pytest.mark.parametrize("result", [None, OSError()], ids=["written", "fails"])
async def test_a_print_that_has_begun_returns_when_cancelled(caplog, result):
    file, returned = SteeredText(), []

    async def use():
        await to_thread.print("whole", file=file)
        returned.append(True)
        await trio.lowlevel.checkpoint()

    assert await cancel_when_blocked(use, reason="user-esc")
    assert returned
    assert [call.reason for call in to_thread.abandoned_calls()] == ["user-esc"]
    file.give(result)
    await to_thread.wait_abandoned_done()
    if result is None:
        assert file.written == ["whole\n"]
    else:
        assert logged(caplog) == [("ERROR", result)]


async def test_a_print_that_is_already_cancelled_writes_nothing():
    file = io.StringIO()
    with trio.CancelScope() as scope:
        scope.cancel()
        await to_thread.print("never", file=file)
    await to_thread.print("next", file=file)
    assert (scope.cancelled_caught, file.getvalue()) == (True, "next\n")


def test_ctrl_c_leaves_a_print_that_has_begun():
    file, returned = SteeredText(), []

    async def use():
        await to_thread.print("whole", file=file)
        returned.append(True)

    run_until_ctrl_c(use, once=lambda: file.steps)
    file.give(None)
    trio.run(to_thread.wait_abandoned_done)
    assert (returned, file.written) == ([], ["whole\n"])


def test_prints_from_runs_on_several_threads():
    file = io.StringIO()

    async def main(name):
        for number in range(50):
            await to_thread.print(name, number, file=file)

    threads = [threading.Thread(target=trio.run, args=(main, name)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    lines = file.getvalue().splitlines()
    assert sorted(lines, key=lambda line: line[0]) == [
        f"{name} {number}" for name in "abc" for number in range(50)
    ]


async def test_print_raises_what_the_built_in_does(caplog):
    file = SteeredText(BrokenPipeError(), None)
    with pytest.raises(BrokenPipeError):
        await to_thread.print("lost", file=file)
    await to_thread.print("fine", file=file)
    with pytest.raises(UnicodeEncodeError):
        await to_thread.print("é", file=io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(TypeError, match="sep"):
        await to_thread.print(1, sep=1)
    with pytest.raises(TypeError, match="file must have a write"):
        await to_thread.print(1, file="out.txt")
    with pytest.raises(TypeError, match=r"file\.write must be a sync"):
        await to_thread.print(1, file=trio.wrap_file(io.StringIO()))
    assert (file.written, logged(caplog)) == (["fine\n"], [])


@pytest.mark.parametrize("name", ["stdin", "stdout", "stderr"])
def test_one_stream_for_the_process_until_it_is_closed(name):
    get = getattr(to_thread, name)

    async def stream():
        return get()

    first = get()
    assert trio.run(stream) is first
    trio.run(first.aclose)
    assert not getattr(getattr(sys, name), "closed", False)
    assert get() is not first
    with pytest.raises(trio.ClosedResourceError):
        trio.run(first.receive_some if name == "stdin" else first.flush)


async def test_closing_stdout_wakes_a_sender_that_waits_behind_a_print():
    async def send():
        with pytest.raises(trio.ClosedResourceError):
            await stream.send_all(b"never")

    stream = to_thread.stdout()
    with contextlib.redirect_stdout(file := SteeredText()):
        await cancel_when_blocked(to_thread.print, "stuck")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            await wait_all_tasks_blocked()
            await stream.aclose()
        file.give(None, None)
        await to_thread.print("next")
    assert file.written == ["stuck\n", "next\n"]


@pytest.mark.parametrize(
    "make",
    [io.StringIO, lambda text: io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")],
    ids=["StringIO", "TextIOWrapper"],
)
async def test_a_replaced_stdin_reads_as_with_the_built_in(make, monkeypatch, capsys):
    text = "é\n\nb\r\nlast"
    monkeypatch.setattr(sys, "stdin", make(text))
    expected = [input(number) for number in range(4)], capsys.readouterr()
    monkeypatch.setattr(sys, "stdin", make(text))
    lines = [await to_thread.input(number) for number in range(4)]
    assert (lines, capsys.readouterr()) == expected
    with pytest.raises(EOFError):
        await to_thread.input()
    monkeypatch.setattr(sys, "stdin", make(text))
    assert b"".join([chunk async for chunk in to_thread.stdin()]) == text.encode()


async def test_a_regular_file_as_stdin_is_read_where_it_stands(tmp_path, monkeypatch):
    (tmp_path / "input").write_text("a\nb\n", encoding="utf-16")
    with open(tmp_path / "input", encoding="utf-16") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert [input(), await to_thread.input()] == ["a", "b"]


async def test_each_stdin_keeps_its_own_bytes_and_idle_ones_are_let_go(monkeypatch):
    monkeypatch.setattr(sys, "stdin", first := io.StringIO("ab\n"))
    assert await to_thread.stdin().receive_some(1) == b"a"
    before = len(_stdin._sources)
    for _ in range(20):
        monkeypatch.setattr(sys, "stdin", io.StringIO("other\n"))
        assert await to_thread.input() == "other"
    assert len(_stdin._sources) <= before + 1
    monkeypatch.setattr(sys, "stdin", first)
    assert await to_thread.input() == "b"


async def test_a_pending_read_outlasts_another_stdin(monkeypatch):
    monkeypatch.setattr(sys, "stdin", first := SteeredText())
    assert await cancel_when_blocked(to_thread.stdin().readline)
    monkeypatch.setattr(sys, "stdin", io.StringIO("other\n"))
    assert await to_thread.input() == "other"
    monkeypatch.setattr(sys, "stdin", first)
    first.give("kept\n", "later\n")
    await to_thread.wait_abandoned_done()
    assert await to_thread.input() == "kept"


@pytest.mark.parametrize("name", ["stdout", "stderr"])
async def test_input_shows_what_the_built_in_has_printed(name, monkeypatch):
    monkeypatch.setattr(sys, name, file := io.TextIOWrapper(io.BytesIO(), "utf-8"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n"))
    print("name? ", end="", file=file)
    await to_thread.input()
    assert file.buffer.getvalue() == b"name? "


@posix_only
async def test_no_thread_stays_when_someone_else_takes_the_key(typed, monkeypatch):
    read, results = _stdin.StdinSource._read_through_buffer, []

    def too_late(*args):
        os.read(sys.stdin.fileno(), 100)
        results.append(read(*args))

    monkeypatch.setattr(_stdin.StdinSource, "_read_through_buffer", too_late)
    typed.write(b"theirs\n")
    assert await cancel_when_blocked(to_thread.stdin().readline, once=lambda: results)
    await to_thread.wait_abandoned_done()
    assert results == [None]


async def test_errors_of_stdin(monkeypatch):
    monkeypatch.setattr(sys, "stdin", SteeredText(OSError(1), OSError(2), "fine\n"))
    with pytest.raises(OSError, match="1"):
        await to_thread.input()
    with pytest.raises(trio.BrokenResourceError, match="2"):
        await to_thread.stdin().readline()
    monkeypatch.setattr(sys, "stderr", closed := io.StringIO())
    closed.close()
    assert await to_thread.input() == "fine"


async def test_a_character_split_across_chunks_and_a_cancellation(typed, poll):
    data = "a€\r\n".encode()
    typed.write(data[:2])
    assert await cancel_when_blocked(
        to_thread.input, once=lambda: _stdin._current_source().pending
    )
    typed.write(data[2:])
    assert await to_thread.input() == "a€"


async def test_only_the_plain_path_leaves_a_thread(typed, poll):
    assert await cancel_when_blocked(to_thread.stdin().receive_some)
    assert to_thread.statistics().abandoned == (0 if poll else 1)
    typed.write(b"a\n")
    assert await to_thread.input() == "a"


async def test_a_late_answer_can_be_discarded(typed, poll):
    assert await cancel_when_blocked(to_thread.stdin().readline)
    typed.write(b"y\n")
    await to_thread.wait_abandoned_done()
    to_thread.stdin().discard_pending()
    typed.write(b"n\n")
    assert await to_thread.input() == "n"


@posix_only
@pytest.mark.parametrize("has_read", [False, True])
async def test_an_answer_at_the_deadline_is_discarded_too(typed, monkeypatch, has_read):
    read, left = _stdin.StdinSource._read_through_buffer, threading.Event()

    def slow_read(*args):
        chunk = read(*args) if has_read else None
        left.wait(PATIENCE)
        time.sleep(0.02)  # still in flight at the discard
        return chunk or read(*args)

    monkeypatch.setattr(_stdin.StdinSource, "_read_through_buffer", slow_read)
    monkeypatch.setattr(_stdin, "_SETTLE", PATIENCE)
    typed.write(b"y\n")
    assert await cancel_when_blocked(to_thread.stdin().readline)
    left.set()
    to_thread.stdin().discard_pending()
    typed.write(b"n\n")
    assert await to_thread.input() == "n"


async def test_lines_that_came_with_an_earlier_answer_are_discarded(typed, poll):
    typed.write(b"first\ny\ny\n")
    assert await to_thread.input() == "first"
    typed.write(b"y\n")
    to_thread.stdin().discard_pending()
    typed.write(b"n\n")
    assert await to_thread.input() == "n"


async def test_a_cancelled_input_after_the_built_in_loses_no_line(typed):
    typed.write(b"theirs\nha")
    assert input() == "theirs"
    assert await cancel_when_blocked(to_thread.input)
    typed.write(b"lf\nnext\n")
    assert [await to_thread.input(), await to_thread.input()] == ["half", "next"]


async def test_a_late_end_of_input_is_discarded(monkeypatch):
    monkeypatch.setattr(sys, "stdin", terminal := SteeredText())
    assert await cancel_when_blocked(to_thread.stdin().readline)
    terminal.give("", "n\n")
    await to_thread.wait_abandoned_done()
    to_thread.stdin().discard_pending()
    assert await to_thread.input() == "n"


async def test_closing_stdin_wakes_its_reader_and_loses_nothing(typed, poll):
    async def read():
        with pytest.raises(trio.ClosedResourceError):
            await to_thread.stdin().readline()

    typed.write(b"ha")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(read)
        await until(lambda: _stdin._current_source().pending)
        await to_thread.stdin().aclose()
    typed.write(b"lf\n")
    assert await to_thread.stdin().readline() == b"half\n"


async def test_inputs_queue_each_with_its_prompt(typed):
    answers = {}

    async def ask(prompt):
        answers[prompt] = await to_thread.input(prompt)

    with contextlib.redirect_stdout(io.StringIO()) as screen:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, "first?")
            await until(screen.getvalue)
            nursery.start_soon(ask, "second?")
            await wait_all_tasks_blocked()
            assert screen.getvalue() == "first?"
            typed.write(b"1\n2\n")
    assert answers == {"first?": "1", "second?": "2"}


async def test_input_with_no_prompt_does_not_wait_for_a_stuck_print(typed):
    with contextlib.redirect_stdout(file := SteeredText()):
        await cancel_when_blocked(to_thread.print, "stuck")
        typed.write(b"a\n")
        assert await to_thread.input() == "a"
    assert file.written == []
    file.give(None)
