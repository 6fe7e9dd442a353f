import io
import tempfile

import pytest
import trio
from trio.testing import assert_checkpoints

from tests.helpers import Problems, logged
from trio_abandon import to_thread
from trio_abandon.to_thread import wrap_reader

from .tools import Steered, cancel_when_blocked, until


async def test_a_cancelled_read_goes_to_the_next_and_none_starts_unasked():
    file = Steered()
    reader = wrap_reader(file)
    for _ in range(3):
        assert await cancel_when_blocked(reader.receive_some)
    file.give(b"late")
    await to_thread.wait_abandoned_done()
    assert await reader.receive_some(3) == b"lat"
    assert await reader.receive_some(3) == b"e"
    assert file.steps == 1


async def test_a_part_of_a_line_survives_a_cancellation():
    file = Steered(b"one\ntw")
    reader = wrap_reader(file)
    assert await reader.readline() == b"one\n"
    assert await cancel_when_blocked(reader.readline, once=lambda: file.steps == 2)
    assert await reader.receive_some(1) == b"t"
    file.give(b"o\nlast", b"")
    assert [await reader.readline() for _ in range(4)] == [b"wo\n", b"last", b"", b""]


@pytest.mark.parametrize("method", ["receive_some", "readline"])
async def test_every_read_is_a_checkpoint_that_takes_nothing(method):
    file = Steered(b"a\nb\n", b"")
    reader = wrap_reader(file)
    for expected, steps in [(b"a\n", 0), (b"b\n", 1), (b"", 1), (b"", 2)]:
        with trio.CancelScope() as scope:
            scope.cancel()
            await getattr(reader, method)(2)
        assert (scope.cancelled_caught, file.steps) == (True, steps)
        with assert_checkpoints():
            assert await getattr(reader, method)(2) == expected
    assert file.steps == 2


async def test_an_error_repeats_and_keeps_what_came_before_it():
    error = OSError("unplugged")
    file = Steered(b"part", error)
    reader = wrap_reader(file)
    for _ in range(2):
        with pytest.raises(trio.BrokenResourceError, match="unplugged") as caught:
            await reader.readline()
        assert caught.value.__cause__ is error
    assert await reader.receive_some() == b"part"
    with pytest.raises(trio.BrokenResourceError):
        await reader.receive_some()
    assert file.steps == 2


@pytest.mark.parametrize("closed_first", [False, True])
@pytest.mark.parametrize("kind", [OSError, Problems])
async def test_an_error_that_no_read_saw_is_logged(caplog, closed_first, kind):
    file = Steered()
    reader = wrap_reader(file)
    await cancel_when_blocked(reader.receive_some)
    if closed_first:
        await reader.aclose()
    file.give(error := kind())
    await to_thread.wait_abandoned_done()
    await reader.aclose()
    assert logged(caplog) == [("INFO", error)]


@pytest.mark.parametrize("chunk_size", [1, 3, 100])
async def test_a_line_that_is_too_long_is_refused_and_kept(chunk_size):
    reader = wrap_reader(io.BytesIO(b"123\n12345\n1234"), chunk_size=chunk_size)
    assert await reader.readline(4) == b"123\n"
    for limit in (5, 2, 4):
        with pytest.raises(ValueError, match=f"max_bytes, which is {limit}"):
            await reader.readline(limit)
    assert await reader.readline(6) == b"12345\n"
    assert await reader.readline(4) == b"1234"


async def test_an_endless_line_stops_at_the_default_limit():
    class Zeros:
        read = bytes

    with pytest.raises(ValueError, match=str(16 * 2**20)):
        await wrap_reader(Zeros(), chunk_size=2**20).readline()


async def test_a_long_line_is_searched_once():
    searched = []

    class Counting(bytearray):
        def find(self, byte, start, end):
            searched.append(len(self) - start)
            return super().find(byte, start, end)

    reader = wrap_reader(io.BytesIO(bytes(1000)), chunk_size=10)
    reader._buffer.pending = Counting()
    assert len(await reader.readline()) == sum(searched) == 1000


async def test_discard_pending():
    file = Steered(b"y")
    reader = wrap_reader(file)
    await cancel_when_blocked(reader.readline, once=lambda: file.steps == 2)
    file.give(b"es\n")
    await to_thread.wait_abandoned_done()
    reader.discard_pending()
    file.give(b"no\n", b"")
    assert await reader.readline() == b"no\n"
    assert await reader.readline() == b""
    reader.discard_pending()
    assert await reader.readline() == b""
    await reader.aclose()
    with pytest.raises(trio.ClosedResourceError):
        reader.discard_pending()


async def test_discard_pending_under_a_waiting_read():
    file = Steered(b"stale")
    reader = wrap_reader(file)

    async def answer():
        await until(lambda: file.steps == 2)
        reader.discard_pending()
        file.give(b"ok\n")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer)
        assert await reader.readline() == b"ok\n"


async def test_a_reused_buffer_is_copied_and_text_is_an_error():
    reader = wrap_reader(Steered(bytearray(b"abc"), "text"))
    assert type(await reader.receive_some()) is bytes
    with pytest.raises(trio.BrokenResourceError, match="not 'str'"):
        await reader.receive_some()


async def test_a_buffered_file_that_defines_only_read():
    class Body(io.BufferedIOBase):
        def read(self, size):
            return b"body"

    async with wrap_reader(Body()) as reader:
        assert await reader.receive_some() == b"body"


async def test_bad_arguments(tmp_path):
    with tempfile.NamedTemporaryFile("w+") as temporary:
        for text in (io.StringIO(), temporary):
            with pytest.raises(TypeError, match="wrap_iterator"):
                wrap_reader(text)
    with pytest.raises(TypeError, match=r"file must have a read\(\)"):
        wrap_reader("path.bin")
    with pytest.raises(TypeError, match=r"file\.read must be a sync"):
        wrap_reader(trio.wrap_file(io.BytesIO()))
    with open(tmp_path / "file", "wb") as file:
        with pytest.raises(ValueError, match="open to read"):
            wrap_reader(file)
    with pytest.raises(ValueError, match="open to read"):
        wrap_reader(file)
    with pytest.raises(ValueError, match="chunk_size"):
        wrap_reader(io.BytesIO(), chunk_size=0)
    with pytest.raises(TypeError, match="on_abandon"):
        wrap_reader(io.BytesIO(), on_abandon=trio.sleep)
    with pytest.raises(ValueError, match="max_bytes"):
        await wrap_reader(io.BytesIO()).readline(0)
