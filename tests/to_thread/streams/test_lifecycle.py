"""What the three wrappers share: statistics, closing, hooks and Ctrl-C."""

import asyncio
import gc
import io
import threading

import pytest
import trio
import trio.testing

from tests.helpers import PATIENCE, logged
from trio_abandon import dump, to_thread
from trio_abandon.to_thread._streams import _operation

from ..tools import no_threads
from .tools import Steered, cancel_when_blocked, run_until_ctrl_c, until


def reader(file, **options):
    stream = to_thread.wrap_reader(file, **options)
    return stream, stream.receive_some


def writer(file, **options):
    stream = to_thread.wrap_writer(file, **options)

    async def send():
        await stream.send_all(b"x")
        await stream.flush()

    return stream, send


def iterator(file, **options):
    channel = to_thread.wrap_iterator(file, **options)
    return channel, channel.receive


ENDS = {reader: b"x", writer: 1, iterator: "x"}
every_kind = pytest.mark.parametrize("kind", ENDS)
reading_kinds = pytest.mark.parametrize("kind", [reader, iterator])


@every_kind
async def test_a_left_operation_is_listed_with_its_reason(kind):
    file = Steered()
    _, use = kind(file)
    await cancel_when_blocked(use, reason="user-esc", once=lambda: file.steps)
    [call] = to_thread.abandoned_calls()
    assert (call.name, call.reason) == (f"wrap_{kind.__name__}(Steered)", "user-esc")
    assert "_step" in [frame.name for frame in call.stack]
    assert to_thread.statistics().abandoned == 1
    file.give(ENDS[kind])
    await to_thread.wait_abandoned_done()
    assert to_thread.statistics().abandoned == 0


@every_kind
async def test_an_operation_that_is_left_twice_belongs_to_no_task(kind):
    file = Steered()
    stream, use = kind(file)
    await cancel_when_blocked(use)
    await cancel_when_blocked(getattr(stream, "flush", use))
    at_the_top = [node.name for node in dump().children]
    file.give(ENDS[kind])
    assert f"wrap_{kind.__name__}(Steered)" in at_the_top


@reading_kinds
async def test_the_error_of_a_dropped_stream_is_logged(kind, caplog):
    file = Steered()
    await cancel_when_blocked(kind(file)[1])
    file.give(error := OSError())
    await to_thread.wait_abandoned_done()
    gc.collect()
    gc.collect()  # PyPy runs a channel's finalizer first, and its guard's only now
    assert logged(caplog) == [("INFO", error)]


async def test_idle_readers_take_no_running_slot():
    files = [Steered() for _ in range(60)]
    async with trio.open_nursery() as nursery:
        for file in files:
            nursery.start_soon(reader(file)[1])
        await until(lambda: all(file.steps for file in files))
        assert to_thread.statistics().running == 60
        assert await to_thread.run_sync(int, "7") == 7
        for file in files:
            file.give(b"x")


@every_kind
async def test_at_the_cap_new_work_is_refused_but_not_resuming_or_closing(
    kind, monkeypatch
):
    assert _operation.limiter.max_abandoned == 1000
    monkeypatch.setattr(_operation, "limiter", to_thread.AbandonLimiter(40, 1))
    stuck, later, idle = Steered(), Steered(ENDS[kind]), Steered()
    _, resume = reader(stuck)
    await cancel_when_blocked(resume)
    _, use = kind(later)
    with pytest.raises(to_thread.TooManyAbandoned, match=r"wrap_reader\(Steered\)"):
        await use()
    with pytest.raises(to_thread.TooManyAbandoned):
        await to_thread.print("refused", file=io.StringIO())
    await to_thread.print(end="")  # the standard streams are exempt
    await kind(idle)[0].aclose()
    assert idle.closed_once_off_this_thread()
    stuck.give(b"kept")
    assert await resume() == b"kept"
    await use()
    assert later.steps == 1


async def test_a_resumed_read_is_no_longer_abandoned(monkeypatch):
    monkeypatch.setattr(_operation, "limiter", to_thread.AbandonLimiter(40, 1))
    file = Steered()
    stream, read = reader(file)
    for reason in ["first", "second"]:
        await cancel_when_blocked(read, reason=reason)
        assert [call.reason for call in to_thread.abandoned_calls()] == [reason]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(to_thread.wait_abandoned_done)
        await trio.testing.wait_all_tasks_blocked()
        nursery.start_soon(stream.readline)
        await until(lambda: len(nursery.child_tasks) == 1)
        counts = to_thread.statistics()
        assert (counts.running, counts.abandoned) == (1, 0)
        assert await reader(Steered(b"other"))[1]() == b"other"
        file.give(b"line\nrest")
    assert await read() == b"rest"
    assert to_thread.statistics().running == to_thread.statistics().abandoned == 0


@every_kind
async def test_when_the_os_refuses_a_thread(kind):
    file = Steered(ENDS[kind])
    stream, use = kind(file)
    with no_threads(), pytest.raises(RuntimeError, match="can't start"):
        await use()
    assert to_thread.statistics().running == 0
    await use()
    with no_threads():
        await stream.aclose()
    assert (file.steps, len(file.closed_on)) == (1, 1)


@reading_kinds
async def test_aclose_wakes_the_reader_and_does_not_wait_for_the_worker(kind):
    file = Steered()
    stream, use = kind(file)

    async def blocked():
        with pytest.raises(trio.ClosedResourceError, match="another task closed"):
            await use()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(blocked)
        await until(lambda: file.steps)
        with pytest.raises(trio.BusyResourceError):
            await use()
        await stream.aclose()
    assert [call.reason for call in to_thread.abandoned_calls()] == ["closed"]
    assert file.closed_on == []
    file.give(ENDS[kind])
    await to_thread.wait_abandoned_done()
    assert file.closed_once_off_this_thread()


@every_kind
async def test_a_close_that_races_with_a_result(kind):
    async def use_it():
        try:
            assert await use() in (ENDS[kind], None)
        except trio.ClosedResourceError:
            pass

    for ticks in list(range(6)) * 30:
        file = Steered(ENDS[kind])
        stream, use = kind(file)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(use_it)
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            await stream.aclose()
        await to_thread.wait_abandoned_done()
        assert file.closed_once_off_this_thread()


@every_kind
async def test_an_error_in_close_is_raised(kind):
    file = Steered()
    file.close_error = OSError()
    with pytest.raises(trio.BrokenResourceError) as caught:
        await kind(file)[0].aclose()
    assert caught.value.__cause__ is file.close_error


@every_kind
async def test_a_stuck_close_can_be_left(kind):
    file = Steered()
    file.close = file.__next__
    assert await cancel_when_blocked(kind(file)[0].aclose)
    assert to_thread.statistics().abandoned == 1
    file.give(None)


@every_kind
async def test_close_on_abandon(kind):
    file = Steered(ENDS[kind])
    _, use = kind(file, close_on_abandon=True)
    await use()
    assert await cancel_when_blocked(use)
    with pytest.raises(trio.ClosedResourceError):
        await use()
    assert file.closed_on == []
    file.give(ENDS[kind])
    await to_thread.wait_abandoned_done()
    assert file.closed_once_off_this_thread()


@every_kind
@pytest.mark.parametrize("in_flight", [True, False])
async def test_on_abandon_runs_once_and_ends_before_the_close(kind, in_flight):
    file, seen, may_end = Steered(), [], threading.Event()

    def hook():
        file.give(ENDS[kind])
        may_end.wait(PATIENCE)
        seen.append((threading.current_thread(), list(file.closed_on)))

    stream, use = kind(file, on_abandon=hook)
    if in_flight:
        await cancel_when_blocked(use)
    else:
        with trio.CancelScope(deadline=0):
            await use()
    await stream.aclose()
    with trio.move_on_after(0.01):  # the worker's chance to close too early
        await to_thread.wait_abandoned_done()
    may_end.set()
    await to_thread.wait_abandoned_done()
    [(thread, closed_by_then)] = seen
    assert thread is not threading.current_thread()
    assert closed_by_then == []
    assert file.closed_once_off_this_thread()


async def test_aclose_runs_the_hook_only_for_a_read_in_flight():
    idle, stuck = Steered(), Steered()
    await reader(idle, on_abandon=idle.__next__)[0].aclose()
    assert idle.steps == 0
    stream, use = reader(stuck, on_abandon=lambda: stuck.give(b""))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: expect_closed(use))
        await until(lambda: stuck.steps)
        await stream.aclose()
    await to_thread.wait_abandoned_done()
    assert stuck.closed_once_off_this_thread()


async def expect_closed(use):
    with pytest.raises(trio.ClosedResourceError):
        await use()


async def test_a_failing_hook_is_logged_on_a_file_with_no_close(caplog):
    class Bare:
        read = bytes

    def hook():
        raise error

    error = OSError("not connected")
    await trio.aclose_forcefully(to_thread.wrap_reader(Bare(), on_abandon=hook))
    await to_thread.wait_abandoned_done()
    assert logged(caplog) == [("ERROR", error)]


@reading_kinds
def test_ctrl_c_loses_nothing_even_to_the_next_run(kind):
    file = Steered()
    _, use = kind(file)
    run_until_ctrl_c(use, once=lambda: file.steps)
    assert [call.reason for call in to_thread.abandoned_calls()] == [
        "KeyboardInterrupt"
    ]
    file.give(ENDS[kind])
    assert trio.run(use) == ENDS[kind]


@every_kind
def test_ctrl_c_counts_as_abandoning(kind):
    file = Steered()
    _, use = kind(file, on_abandon=lambda: file.give(ENDS[kind]))
    run_until_ctrl_c(use, once=lambda: file.steps)
    with pytest.raises(trio.ClosedResourceError):
        trio.run(use)
    trio.run(to_thread.wait_abandoned_done)
    assert file.closed_once_off_this_thread()


@every_kind
async def test_an_operation_of_another_process_is_not_waited_for(kind, monkeypatch):
    file = Steered()
    stream, use = kind(file)
    await cancel_when_blocked(use)
    with monkeypatch.context() as patch:
        patch.setattr(_operation, "process_id", lambda: -1)
        with pytest.raises(trio.BrokenResourceError, match="forked"):
            await use()
        await stream.aclose()
    assert file.closed_on == []
    file.give(ENDS[kind])


def test_under_asyncio_the_error_says_why():
    calls = [to_thread.print, to_thread.input, to_thread.stdin().readline]
    for kind in ENDS:
        stream, use = kind(Steered())
        calls += [use, stream.aclose]
    for call in calls:
        with pytest.raises(RuntimeError, match="needs Trio"):
            asyncio.run(call())
