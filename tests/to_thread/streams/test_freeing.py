"""``on_abandon`` of an iterator, and ``interrupt_sockets`` of every wrapper."""

import contextlib
import socket
import threading

import pytest
import trio
import trio.testing

from tests.helpers import PATIENCE, logged
from trio_abandon import to_thread
from trio_abandon.to_thread import wrap_iterator, wrap_reader, wrap_writer
from trio_abandon.to_thread._streams import _worker

from .tools import Steered, cancel_when_blocked


class Hook:
    def __init__(self, source):
        self.source, self.runs = source, []

    def __call__(self):
        on_trio = threading.current_thread() is threading.main_thread()
        self.runs.append((on_trio, list(self.source.closed_on)))

    def ran_once_off_trio_before_the_close(self):
        return self.runs == [(False, [])]


async def cancelled_receive(channel):
    with trio.CancelScope(deadline=-1):
        await channel.receive()


ways_to_close = pytest.mark.parametrize(
    "close",
    [lambda channel: channel.aclose(), trio.aclose_forcefully, cancelled_receive],
    ids=["aclose", "cancelled aclose", "cancelled receive"],
)


@ways_to_close
@pytest.mark.parametrize("taken", [0, 1])
async def test_closing_an_idle_iterator_before_its_end_runs_the_hook(close, taken):
    hook = Hook(source := Steered("item"))
    channel = wrap_iterator(source, on_abandon=hook)
    for _ in range(taken):
        await channel.receive()
    await close(channel)
    await channel.aclose()
    await to_thread.wait_abandoned_done()
    assert hook.ran_once_off_trio_before_the_close()
    assert source.closed_once_off_this_thread()


@ways_to_close
@pytest.mark.parametrize("end", [StopIteration, OSError])
async def test_the_hook_does_not_run_after_the_end(close, end):
    hook = Hook(source := Steered(end()))
    channel = wrap_iterator(source, on_abandon=hook)
    with pytest.raises((trio.EndOfChannel, trio.BrokenResourceError)):
        await channel.receive()
    await close(channel)
    await to_thread.wait_abandoned_done()
    assert hook.runs == []
    assert source.closed_once_off_this_thread()


async def test_the_hook_runs_even_if_the_close_itself_ends_the_iterator():
    runs = []
    steps = (to_thread.sleep(PATIENCE) for _ in "x")
    channel = wrap_iterator(steps, on_abandon=lambda: runs.append(1))
    assert await cancel_when_blocked(channel.receive)
    await to_thread.wait_abandoned_done()
    assert runs == [1]


async def test_the_hook_runs_when_the_os_refuses_it_a_thread(monkeypatch):
    def refuse(*args):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_worker, "start_thread_soon", refuse)
    hook = Hook(source := Steered())
    await wrap_iterator(source, on_abandon=hook).aclose()
    assert hook.ran_once_off_trio_before_the_close()


@pytest.mark.parametrize("wrap", [wrap_reader, wrap_writer, wrap_iterator])
async def test_a_generator_function_is_no_hook(wrap, caplog):
    def hook():
        yield

    with pytest.raises(TypeError, match=r"on_abandon .* generator"):
        wrap(Steered(), on_abandon=hook)
    await trio.aclose_forcefully(wrap(Steered(), on_abandon=lambda: hook()))
    await to_thread.wait_abandoned_done()
    [(level, error)] = logged(caplog)
    assert (level, type(error)) == ("ERROR", TypeError)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        yield listener


async def test_a_step_that_connects_is_freed_and_its_error_is_one_line(
    listener, caplog
):
    connected = threading.Event()

    def replies():
        with socket.create_connection(listener.getsockname()) as sock:
            connected.set()
            if not sock.recv(1):
                raise OSError("peer left")
            yield

    channel = wrap_iterator(replies(), interrupt_sockets=True)
    assert await cancel_when_blocked(channel.receive, once=connected.is_set)
    with trio.fail_after(PATIENCE):
        await to_thread.wait_abandoned_done()
    with pytest.raises(trio.ClosedResourceError):
        await channel.receive()
    [record] = [each for each in caplog.records if "Interrupted" in each.getMessage()]
    assert record.exc_info is None


async def test_a_hook_may_connect_while_the_workers_sockets_are_cut(listener):
    connected = []

    def cancel_query():
        with socket.create_connection(listener.getsockname()):
            connected.append(True)

    for _ in range(10):
        await trio.aclose_forcefully(
            wrap_iterator([], on_abandon=cancel_query, interrupt_sockets=True)
        )
        await to_thread.wait_abandoned_done()
    assert len(connected) == 10


@pytest.mark.parametrize("kind", ["reader", "writer", "iterator"])
@pytest.mark.parametrize("by_aclose", [False, True])
async def test_a_socket_that_was_opened_earlier_is_interrupted(
    listener, kind, by_aclose, caplog
):
    with socket.create_connection(listener.getsockname()) as sock:
        file = sock.makefile("wb" if kind == "writer" else "rb")
    if kind == "writer":
        stream = wrap_writer(file, interrupt_sockets=True)
        await stream.send_all(bytes(30_000_000))
        use = stream.flush
    else:
        wrap = wrap_reader if kind == "reader" else wrap_iterator
        use = (stream := wrap(file, interrupt_sockets=True)).__anext__

    async def use_until_closed():
        with pytest.raises(trio.ClosedResourceError):
            await use()

    if by_aclose:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(use_until_closed)
            await trio.testing.wait_all_tasks_blocked()
            await trio.aclose_forcefully(stream)
    else:
        assert await cancel_when_blocked(use)
    with trio.fail_after(PATIENCE):
        await to_thread.wait_abandoned_done()
    assert file.closed
    assert set(logged(caplog)) <= {("INFO", None)}  # no failure, and no traceback


class Session:
    """A client that waits for rows on one connection, and unlocks on another."""

    def __init__(self, rows, control):
        self.rows, self.control, self.events = rows, control, []
        self.thread = None

    def read(self, size=1):
        self.thread = threading.current_thread()
        try:
            return self.rows.recv(size)
        except BaseException as exc:
            self.events.append(exc)
            raise

    def __iter__(self):
        return iter(self.read, b"")

    def close(self):
        self.control.sendall(b"unlock")
        self.events.append(self.control.recv(100))


@pytest.mark.parametrize("wrap", [wrap_reader, wrap_iterator])
async def test_the_close_gets_out_and_the_thread_runs_nothing_else(wrap, listener):
    with contextlib.ExitStack() as stack:
        rows, control = (
            stack.enter_context(socket.create_connection(listener.getsockname()))
            for _ in range(2)
        )
        _, server = (stack.enter_context(listener.accept()[0]) for _ in range(2))
        server.sendall(b"unlocked")
        session = Session(rows, control)
        stream = wrap(session, interrupt_sockets=True)
        await cancel_when_blocked(stream.__anext__, once=lambda: session.thread)
        with trio.fail_after(PATIENCE):
            await to_thread.wait_abandoned_done()
        interrupted, reply = session.events
        assert (type(interrupted), reply) == (to_thread.Interrupted, b"unlocked")
        assert (interrupted.reason, server.recv(100)) == ("gave up", b"unlock")
    session.thread.join(PATIENCE)
    assert not session.thread.is_alive()
