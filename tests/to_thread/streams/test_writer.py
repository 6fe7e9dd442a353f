import array
import gc
import io

import pytest
import trio

from tests.helpers import Problems, logged
from trio_abandon import to_thread
from trio_abandon.to_thread import wrap_writer

from .tools import Steered, cancel_when_blocked, until


async def test_one_write_at_a_time_and_a_cancelled_one_sends_nothing():
    file = Steered()
    writer = wrap_writer(file)
    await writer.send_all(b"first")
    assert await cancel_when_blocked(writer.send_all, b"never")
    assert await cancel_when_blocked(writer.flush)
    assert file.steps == 1
    file.give(None, None)
    await writer.send_all(b"second")
    await writer.aclose()
    assert file.written == [b"first", b"second"]
    assert file.closed_once_off_this_thread()


async def test_each_write_is_flushed():
    raw = io.BytesIO()
    async with wrap_writer(io.BufferedRandom(raw)) as writer:
        await writer.send_all(b"through")
        await writer.flush()
        assert raw.getvalue() == b"through"


async def test_short_writes_are_finished():
    file = Steered(1, 3, 2)
    async with wrap_writer(file) as writer:
        await writer.send_all(b"abcdef")
    assert file.written == [b"a", b"bcd", b"ef"]


@pytest.mark.parametrize("result", [None, True, "ok"])
async def test_a_file_that_does_not_count_takes_everything(result):
    written = []

    class Sink:
        def write(self, data):
            written.append(data)
            return result

    async with wrap_writer(Sink()) as writer:
        await writer.send_all(b"abc")
    assert written == [b"abc"]


@pytest.mark.parametrize("count", [0, -1])
async def test_a_file_that_takes_nothing_is_broken(count):
    writer = wrap_writer(Steered(count))
    await writer.send_all(b"abc")
    with pytest.raises(trio.BrokenResourceError, match="took none of 3 bytes"):
        await writer.flush()


async def test_data_is_copied_and_counted_in_bytes():
    file = Steered()
    data, wide = bytearray(b"kept"), array.array("H", [257, 257])
    async with wrap_writer(file) as writer:
        await writer.send_all(data)
        data[:] = b"changed"
        file.give(None, 3, 1)
        await writer.send_all(memoryview(wide))
    assert b"".join(file.written) == b"kept\1\1\1\1"


@pytest.mark.parametrize("kind", [OSError, Problems])
async def test_an_error_shows_at_the_next_call_and_stays(caplog, kind):
    file = Steered(error := OSError("disk full"))
    file.close_error = kind("again")
    writer = wrap_writer(file)
    await writer.send_all(b"lost")
    for call in (
        lambda: writer.send_all(b"x"),
        lambda: writer.send_all(b""),
        writer.flush,
        writer.wait_send_all_might_not_block,
    ):
        with pytest.raises(trio.BrokenResourceError) as caught:
            await call()
        assert caught.value.__cause__ is error
    await writer.aclose()
    assert file.steps == 1
    assert logged(caplog) == [("INFO", file.close_error)]


async def test_aclose_reports_the_last_write_and_still_closes(caplog):
    file = Steered(error := OSError())
    with pytest.raises(trio.BrokenResourceError) as caught:
        async with wrap_writer(file) as writer:
            await writer.send_all(b"lost")
    assert caught.value.__cause__ is error
    assert file.closed_once_off_this_thread()
    del writer, caught
    gc.collect()
    assert logged(caplog) == []


@pytest.mark.parametrize("fails_first", [False, True])
async def test_the_error_of_a_dropped_writer_is_logged(caplog, fails_first):
    file = Steered()
    writer = wrap_writer(file)
    await writer.send_all(b"lost")
    await cancel_when_blocked(writer.flush)
    if not fails_first:
        del writer
    file.give(error := OSError())
    await to_thread.wait_abandoned_done()
    writer = None
    gc.collect()
    assert logged(caplog) == [("ERROR", error)]


@pytest.mark.parametrize("result", [None, OSError()], ids=["written", "fails"])
async def test_a_cancelled_aclose_leaves_at_once_and_closes_once(caplog, result):
    file = Steered()
    writer = wrap_writer(file)
    await writer.send_all(b"accepted")
    assert await cancel_when_blocked(writer.aclose)
    await writer.aclose()
    assert file.closed_on == []
    file.give(result)
    await to_thread.wait_abandoned_done()
    assert file.closed_once_off_this_thread()
    if result is None:
        assert (file.written, logged(caplog)) == ([b"accepted"], [])
    else:
        assert logged(caplog) == [("ERROR", result)]


async def test_data_is_written_even_if_abandoned_before_its_thread_runs():
    for _ in range(200):
        file = Steered(None)
        writer = wrap_writer(file)
        await writer.send_all(b"accepted")
        await trio.aclose_forcefully(writer)
        await to_thread.wait_abandoned_done()
        assert file.written == [b"accepted"]
        assert file.closed_once_off_this_thread()


async def test_aclose_wakes_a_sender_and_drains_without_the_hook():
    file, hook_runs = Steered(), []
    writer = wrap_writer(file, on_abandon=lambda: hook_runs.append(1))
    await writer.send_all(b"accepted")

    async def blocked():
        with pytest.raises(trio.ClosedResourceError):
            await writer.send_all(b"never")
        assert to_thread.abandoned_calls() == []
        file.give(None)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(blocked)
        await until(lambda: file.steps)
        await trio.testing.wait_all_tasks_blocked()
        await writer.aclose()
    assert (file.written, hook_runs) == ([b"accepted"], [])


async def test_a_cancelled_aclose_runs_the_hook():
    file = Steered()
    writer = wrap_writer(file, on_abandon=lambda: file.give(None))
    await writer.send_all(b"stuck")
    assert await cancel_when_blocked(writer.aclose)
    await to_thread.wait_abandoned_done()
    assert file.closed_once_off_this_thread()


async def test_bad_arguments():
    with pytest.raises(TypeError, match=r"\.buffer"):
        wrap_writer(io.StringIO())
    with pytest.raises(TypeError, match=r"write\(\)"):
        wrap_writer(1)
    with open(__file__, "rb") as file, pytest.raises(ValueError, match="open to write"):
        wrap_writer(file)
    for data in ("text", 5):
        with pytest.raises(TypeError, match="data must be bytes-like"):
            await wrap_writer(io.BytesIO()).send_all(data)
