"""The hook that a worker sets for the length of a block."""

import contextvars
import socket
import threading

import pytest
import trio

from trio_abandon import TokenCancelled, to_thread
from trio_abandon.to_thread import on_abandon, submit
from trio_abandon.to_thread._calls import _hooks

from ...helpers import PATIENCE, logged
from ..tools import (
    Gate,
    abandon,
    leaves_no_call,  # noqa: F401
    no_threads,
    settle,
    until,
    wait_for,
)

var = contextvars.ContextVar("var")


@pytest.fixture(autouse=True)
def leaves_no_block():
    yield
    wait_for(lambda: not _hooks.open_blocks)


def within(callback, gate, **options):
    with on_abandon(callback, **options):
        return gate()


async def test_it_runs_off_the_trio_thread_in_the_workers_context():
    gate, seen = Gate(), []

    def callback():
        seen.append((threading.get_ident(), var.get()))
        gate.open()

    def work():
        var.set("worker's")
        within(callback, gate)

    await abandon(work, when=gate.entered.is_set, wait_on_abandon=PATIENCE)
    [(thread, value)] = seen
    assert (thread != threading.get_ident(), value) == (True, "worker's")


async def test_it_does_not_run_unless_abandoned_while_open():
    ran, gate = [], Gate()

    def work():
        within(lambda: ran.append(1), int)
        gate()

    await abandon(work, when=gate.entered.is_set)
    gate.open()
    await to_thread.wait_abandoned_done()
    assert ran == []


def test_leaving_waits_for_a_callback_that_has_begun():
    gate, hook, left = Gate(), Gate(), threading.Event()
    future = submit(lambda: (within(hook, gate), left.set()))
    assert gate.entered.wait(PATIENCE)
    future.cancel()
    assert hook.entered.wait(PATIENCE)
    gate.open()
    wait_for(
        lambda: (
            left.is_set()
            or to_thread.abandoned_calls()[0].stack[-1].name == "stop_and_wait"
        )
    )
    left_early = left.wait(0.02)
    hook.open()
    assert (left_early, left.wait(PATIENCE)) == (False, True)


def test_leaving_waits_for_a_callback_whose_thread_is_late(monkeypatch):
    gate, late, ran, left = Gate(), [], [], threading.Event()
    monkeypatch.setattr(_hooks, "start_thread_soon", lambda *a: late.append(a))
    future = submit(lambda: (within(lambda: ran.append(1), gate), left.set()))
    assert gate.entered.wait(PATIENCE)
    future.cancel()
    gate.open()
    left_early = left.wait(0.02)
    late[0][0]()
    assert (left_early, left.wait(PATIENCE), ran) == (False, True, [1])


def test_it_runs_for_a_worker_that_sees_the_token_first():
    """As one does that polls a remote job, and whose callback cancels that job."""
    entered, left, threads = threading.Event(), threading.Event(), []

    def poll():
        token = to_thread.current_token()
        token.on_cancel(lambda: left.wait(PATIENCE))  # holds the block's listener up
        with on_abandon(lambda: threads.append(threading.get_ident())):
            entered.set()
            wait_for(lambda: token.cancelled)
        threads.append(threading.get_ident())
        left.set()

    future = submit(poll)
    assert entered.wait(PATIENCE)
    future.cancel()
    assert len(threads) == len(set(threads)) == 2


def test_entering_after_abandonment_raises(caplog):
    gate, ran, reasons = Gate(), [], []

    def work():
        gate()
        try:
            within(lambda: ran.append("hook"), lambda: ran.append("body"))
        except TokenCancelled as exc:
            reasons.append(exc.reason)
            raise

    future = submit(work)
    assert gate.entered.wait(PATIENCE)
    future.cancel()
    gate.open()
    settle()
    assert (ran, reasons, logged(caplog)) == ([], ["future cancelled"], [])


async def test_blocks_nest_and_one_that_blocks_holds_up_no_other():
    gate, both, ran = Gate(), threading.Barrier(2), []

    def callback():
        ran.append(both.wait(PATIENCE))
        gate.open()

    await abandon(
        within,
        callback,
        lambda: within(callback, gate),
        when=gate.entered.is_set,
        wait_on_abandon=PATIENCE,
    )
    assert sorted(ran) == [0, 1]


async def test_it_repeats_until_the_block_ends_even_if_it_raises(caplog):
    gate, after, rounds = Gate(), Gate(), []

    def callback():
        rounds.append(error := OSError())
        if len(rounds) == 3:
            gate.open()
        raise error

    def work():
        within(callback, gate, repeat_every=0.001)
        after.value = len(rounds)
        after()

    await abandon(work, when=gate.entered.is_set)
    await until(after.entered.is_set)
    await trio.sleep(0.01)
    after.open()
    assert len(rounds) == after.value >= 3
    assert logged(caplog) == [("ERROR", error) for error in rounds]


async def test_outside_a_worker_it_does_nothing():
    assert within(pytest.fail, lambda: 1) == 1
    assert await trio.to_thread.run_sync(within, pytest.fail, lambda: 2) == 2


def test_bad_use():
    def generator():
        yield

    for bad in [3, trio.sleep, generator]:
        with pytest.raises(TypeError, match="callback"):
            on_abandon(bad)
    with pytest.raises(ValueError, match="repeat_every"):
        on_abandon(print, repeat_every=0)

    def twice(block):
        with block:
            pass
        with block, pytest.raises(RuntimeError, match="already open"), block:
            pass

    submit(twice, on_abandon(pytest.fail)).result(PATIENCE)


@pytest.mark.parametrize("in_trio", [False, True])
def test_with_no_thread_to_be_had(in_trio, caplog):
    gate, threads = Gate(), []
    future = submit(
        lambda: within(
            lambda: threads.append(threading.get_ident()), gate, repeat_every=0.001
        )
    )
    assert gate.entered.wait(PATIENCE)

    async def cancel():
        future.cancel()

    with no_threads():
        trio.run(cancel) if in_trio else future.cancel()
    gate.open()
    assert threads == ([] if in_trio else [threading.get_ident()])
    assert [level for level, _ in logged(caplog)] == ["ERROR"] * in_trio


async def test_in_a_stream_it_spans_steps_and_only_the_close_abandons():
    first, second, ran = Gate(), Gate(), []

    def rows():
        with on_abandon(lambda: (ran.append(1), second.open())):
            yield 1
            yield first()
            yield second()

    async def leave(gate):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(channel.receive)
            await until(gate.entered.is_set)
            nursery.cancel_scope.cancel()

    channel = to_thread.wrap_iterator(rows())
    assert await channel.receive() == 1
    await leave(first)
    first.open()
    assert (await channel.receive(), ran) == (None, [])
    await leave(second)
    await channel.aclose()
    await to_thread.wait_abandoned_done()
    assert ran == [1]


def test_a_call_owes_an_interrupt_until_its_blocks_callback_has_run():
    """A sweep's clock must not jump while the callback may yet free the worker."""
    gate, hook = Gate(), Gate()
    future = submit(within, hook, gate)
    assert gate.entered.wait(PATIENCE)
    seen = [future._call.owes_interrupt()]
    future.cancel()
    seen.append(future._call.owes_interrupt())
    hook.open()
    wait_for(lambda: not future._call.owes_interrupt())
    gate.open()
    assert seen == [False, True]


def test_the_callback_may_close_the_generator_that_holds_its_block():
    def rows():
        with on_abandon(lambda: (generator.close(), gate.open())):
            yield

    gate, generator, got = Gate("freed"), rows(), []
    future = submit(lambda: gate(next(generator)), discard=got.append)
    assert gate.entered.wait(PATIENCE)
    future.cancel()
    settle()
    assert got == ["freed"]


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        yield server


def receive_within(server, callback, entered, **options):
    with socket.create_connection(server.getsockname(), PATIENCE) as sock:
        try:
            return within(callback, lambda: entered.set() or sock.recv(1), **options)
        except to_thread.Interrupted:
            return "interrupted"


def test_the_callback_goes_before_the_sockets(server, monkeypatch):
    monkeypatch.setattr(_hooks, "SOCKET_DELAY", PATIENCE)
    hook, entered, got = Gate(), threading.Event(), []
    future = submit(
        receive_within,
        server,
        hook,
        entered,
        interrupt_sockets=True,
        discard=got.append,
    )
    with server.accept()[0] as peer:
        assert entered.wait(PATIENCE)
        future.cancel()
        assert hook.entered.wait(PATIENCE)
        peer.settimeout(0.03)
        with pytest.raises(TimeoutError):
            peer.recv(1)
        hook.open()
        settle()
    assert got == ["interrupted"]


def test_a_callback_that_repeats_gets_more_than_one_chance(server, monkeypatch):
    monkeypatch.setattr(_hooks, "SOCKET_DELAY", PATIENCE)
    entered, rounds, got = threading.Event(), [], []

    def third_time_lucky():
        rounds.append(None)
        if len(rounds) == 3:
            peer.send(b"x")

    future = submit(
        lambda: receive_within(server, third_time_lucky, entered, repeat_every=0.02),
        interrupt_sockets=True,
        discard=got.append,
    )
    with server.accept()[0] as peer:
        assert entered.wait(PATIENCE)
        future.cancel()
        settle()
    assert got == [b"x"]


def test_connects_are_refused_while_the_sockets_wait(server, monkeypatch):
    monkeypatch.setattr(_hooks, "SOCKET_DELAY", PATIENCE)
    gate, errors = Gate(), []

    def work():
        with on_abandon(gate.open, repeat_every=PATIENCE), socket.socket() as sock:
            gate()
            try:
                sock.connect(server.getsockname())
            except BaseException as exc:
                errors.append(type(exc))

    future = submit(work, interrupt_sockets=True)
    assert gate.entered.wait(PATIENCE)
    future.cancel()
    settle()
    assert errors == [to_thread.Interrupted]


def test_a_stuck_callback_delays_the_sockets_only_so_long(server, monkeypatch):
    monkeypatch.setattr(_hooks, "SOCKET_DELAY", 0.01)
    hook, entered = Gate(), threading.Event()
    future = submit(receive_within, server, hook, entered, interrupt_sockets=True)
    with server.accept()[0] as peer:
        assert entered.wait(PATIENCE)
        future.cancel()
        peer.settimeout(PATIENCE / 2)
        assert peer.recv(1) == b""
        hook.open()


async def test_the_sockets_are_shut_down_with_no_thread_for_the_callback(server):
    entered, got = threading.Event(), []
    future = submit(
        receive_within,
        server,
        pytest.fail,
        entered,
        interrupt_sockets=True,
        discard=got.append,
    )
    assert entered.wait(PATIENCE)
    with no_threads():
        future.cancel()
    await to_thread.wait_abandoned_done()
    assert got == ["interrupted"]
