"""What becomes of each kind of socket call, with no help from /proc."""

import contextlib
import socket
import struct
import sys
import tempfile
import threading
import time
from functools import partial

import pytest
import trio

from trio_abandon import CancelToken, cancel_reason, is_cancellation, to_thread
from trio_abandon.to_thread._sockets import _watch

from ...helpers import PATIENCE, logged, needs_resets, posix_only
from ..tools import Gate, abandon, counts, no_threads, settle, wait_for
from .tools import (
    after_abandonment,
    blocked,
    cancel_in_vain,
    caught,
    disconnected,
    error_once_abandoned,
    fill_backlog,
    intact,
    is_interrupted,
    linux_only,
    needs_proc,
    watched,
)

pytestmark = pytest.mark.usefixtures("no_proc", "impatient")

FLOOD = 1 << 24
counts_references = pytest.mark.skipif(
    sys.implementation.name != "cpython", reason="needs a prompt finalizer"
)


def flood(send):
    while True:
        send(bytes(FLOOD))


def read_line(sock):
    with sock.makefile("rb") as file:
        return file.readline()


def send_file(sock):
    with tempfile.TemporaryFile() as file:
        file.truncate(FLOOD)
        flood(lambda _: sock.sendfile(file, 0) and file.seek(0))


READS = {
    "recv": lambda sock: sock.recv(1),
    "recv_into": lambda sock: sock.recv_into(bytearray(1)),
    "makefile": read_line,
    "recvfrom": lambda sock: sock.recvfrom(1),
    "recvfrom_into": lambda sock: sock.recvfrom_into(bytearray(1)),
    "recvmsg": lambda sock: sock.recvmsg(1),
    "recvmsg_into": lambda sock: sock.recvmsg_into([bytearray(1)]),
}
SENDS = {
    "send": lambda sock: flood(sock.send),
    "sendall": lambda sock: flood(sock.sendall),
    "sendfile": send_file,
    "sendmsg": lambda sock: flood(lambda data: sock.sendmsg([data])),
}
WAITS = READS | SENDS


def secure_pair(server, tls):
    ours = server.connect()
    future = to_thread.submit(server.accept, tls[0])
    ours = tls[1].wrap_socket(ours, server_hostname="127.0.0.1")
    return server.stack.enter_context(ours), future.result(PATIENCE)


# A worker that waits.


@pytest.mark.parametrize("timeout", [None, 2 * PATIENCE])
@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_interrupted(name, timeout, server):
    if "msg" in name and sys.platform == "win32":
        pytest.skip("Windows has no such method")
    ours, peer = server.pair()
    ours.settimeout(timeout)
    assert is_interrupted(error_once_abandoned(WAITS[name], ours))
    assert disconnected(peer)


@pytest.mark.parametrize("name", ["recv", "makefile", "sendall", "write", "unwrap"])
def test_a_wait_under_tls_is_interrupted(name, server, tls):
    waits = WAITS | {"write": lambda s: flood(s.write), "unwrap": lambda s: s.unwrap()}
    ours, peer = secure_pair(server, tls)
    assert is_interrupted(error_once_abandoned(waits[name], ours))
    assert disconnected(peer)


def test_a_handshake_is_interrupted_and_its_socket_closed(server, tls):
    ours, peer = server.pair()
    wrap = partial(tls[1].wrap_socket, server_hostname="127.0.0.1")
    assert is_interrupted(error_once_abandoned(wrap, ours))
    assert disconnected(peer)


@pytest.mark.parametrize("timeout", [None, 2 * PATIENCE])
@pytest.mark.parametrize("name", ["connect", "connect_ex"])
def test_a_connect_is_interrupted_and_its_socket_closed(name, timeout, server):
    address, sock = fill_backlog(server.stack).getsockname(), socket.socket()
    sock.settimeout(timeout)
    assert is_interrupted(error_once_abandoned(lambda: getattr(sock, name)(address)))
    assert sock.fileno() == -1


@needs_resets
def test_a_peer_does_not_take_a_cut_upload_for_a_whole_one(server):
    ours, peer = server.pair()

    def upload():
        with ours:
            flood(ours.sendall)

    assert is_interrupted(error_once_abandoned(upload))
    with pytest.raises(ConnectionError):
        while peer.recv(FLOOD):
            pass


def copy_and_close(source, sock):
    with sock:
        sock.sendall(b"a part")
        source.recv(1)


def copy_nothing_yet(source, sock):
    with sock:
        source.recv(1)


def copy_through_a_buffer(source, sock):
    with sock, sock.makefile("wb") as file:
        file.write(b"a part that the cleanup flushes")
        source.recv(1)


def copy_and_shut_down(source, sock):
    with sock:
        in_finally(partial(source.recv, 1), partial(sock.shutdown, socket.SHUT_WR))


def copy_with_no_cleanup(source, sock):
    sock.sendall(b"a part")
    source.recv(1)
    sock.close()


@needs_resets
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    "copy",
    [
        copy_and_close,
        copy_nothing_yet,
        copy_through_a_buffer,
        pytest.param(copy_and_shut_down, marks=needs_proc),
        pytest.param(copy_with_no_cleanup, marks=counts_references),
    ],
)
def test_nor_a_copy_whose_source_was_interrupted(copy, server):
    source, _ = server.pair()
    connect = partial(socket.create_connection, server.address)
    assert blocked(lambda: copy(source, connect())).cancel()
    peer = server.accept()
    settle()
    with pytest.raises(ConnectionError):
        while peer.recv(100):
            pass


@linux_only
def test_the_last_words_of_a_cleanup_come_before_the_reset(server):
    (source, _), (ours, peer) = server.pair(), server.pair()
    # Until the peer acknowledges the first message, TCP holds the second back.
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def release():
        with ours:
            ours.sendall(b"a")
            ours.sendall(b"b")

    error_once_abandoned(in_finally, partial(source.recv, 1), release)
    assert peer.recv(2) == b"ab"


@pytest.mark.parametrize("opened_by", ["connect", "accept"])
def test_an_upload_that_the_cleanup_begins_ends_cleanly(opened_by, server):
    source, _ = server.pair()
    peer = server.connect() if opened_by == "accept" else None

    def save():
        with getattr(server, opened_by)() as sock:
            sock.sendall(b"x")
            sock.shutdown(socket.SHUT_WR)

    error_once_abandoned(in_finally, partial(source.recv, 1), save)
    peer = peer or server.accept()
    assert [peer.recv(1), peer.recv(1)] == [b"x", b""]


@needs_resets
def test_unless_the_cleanup_runs_out_of_time(server, monkeypatch):
    monkeypatch.setattr(_watch, "CLEANUP_TIME", PATIENCE)
    (first, _), (second, _) = server.pair(), server.pair()

    def save():
        copy_and_close(second, server.connect())

    future = blocked(in_finally, partial(first.recv, 1), save)
    watch = future._call._sockets
    assert future.cancel()
    peer = server.accept()
    assert peer.recv(100) == b"a part"
    wait_for(lambda: setattr(watch, "_cleanup_deadline", 0) or watch.has_ended)
    with pytest.raises(ConnectionError):
        peer.recv(1)


def test_a_connection_that_outlives_the_call_ends_cleanly(server):
    (source, _), (ours, peer) = server.pair(), server.pair()
    error_once_abandoned(lambda: ours.sendall(b"x") or source.recv(1))
    ours.close()
    assert [peer.recv(1), peer.recv(1)] == [b"x", b""]


def test_an_abandoned_upload_that_was_not_interrupted_ends_cleanly(server):
    ours, peer = server.pair()
    after_abandonment(lambda: ours.sendall(b"x") or ours.close())
    assert [peer.recv(1), peer.recv(1)] == [b"x", b""]


@posix_only
def test_a_cleanup_may_half_close_a_socket_that_has_no_reset(server):
    (source, _), (ours, peer) = server.pair(), socket.socketpair()
    with ours, peer:
        half_close = partial(ours.shutdown, socket.SHUT_WR)
        error_once_abandoned(in_finally, partial(source.recv, 1), half_close)
        assert peer.recv(1) == b""
        assert intact(peer, ours)


def test_without_the_option_nothing_is_touched(server):
    (ours, peer), got = server.pair(), []
    watched(int).result(PATIENCE)
    assert blocked(ours.recv, 1, interrupt_sockets=False, discard=got.append).cancel()
    peer.send(b"x")
    settle()
    assert got == [b"x"]


def test_a_call_that_is_not_abandoned_has_its_own_errors(server):
    ours, peer = server.pair()
    ours.settimeout(0.001)
    assert type(watched(ours.recv, 1).exception(PATIENCE)) is TimeoutError
    assert type(watched(ours.recv, "one").exception(PATIENCE)) is TypeError
    ours.settimeout(PATIENCE)
    assert intact(ours, peer)


async def test_it_is_a_cancellation_and_no_failure(server, caplog):
    (ours, _), gate, errors = server.pair(), Gate(), []

    def work():
        gate.entered.set()
        try:
            ours.recv(1)
        except BaseException as exc:
            errors.append(exc)
            raise exc from None  # as httpcore does

    await abandon(
        work, when=gate.entered.is_set, interrupt_sockets=True, wait_on_abandon=PATIENCE
    )
    [error] = errors
    assert not isinstance(error, Exception)
    assert is_cancellation(error)
    assert error.reason == cancel_reason(error) == "bored"
    assert logged(caplog) == [("INFO", None)]


def test_the_reason_is_the_tokens_own_object(server):
    (ours, _), token, reason, errors = server.pair(), CancelToken(), object(), []
    blocked(caught, lambda: ours.recv(1), token=token, discard=errors.append)
    token.cancel(reason)
    settle()
    assert errors[0].reason is reason


async def test_with_no_thread_for_the_watcher_a_wait_still_ends(server, caplog):
    ours, _ = server.pair()
    wait_for(lambda: not _watch._has_watcher)
    future = blocked(ours.recv, 1)
    with no_threads():
        future.cancel()
    settle()
    assert type(dict(logged(caplog))["ERROR"]) is RuntimeError


# A worker that comes to a socket later.


def test_a_later_read_raises_even_if_data_is_waiting(server):
    ours, peer = server.pair()
    peer.send(b"x")
    assert is_interrupted(after_abandonment(caught, lambda: ours.recv(1)))
    assert disconnected(peer)


def test_a_later_connect_reaches_nobody(server):
    error = after_abandonment(caught, socket.create_connection, server.address)
    assert is_interrupted(error)
    server.listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.listener.accept()


def test_a_later_send_goes_through(server):
    ours, peer = server.pair()
    assert after_abandonment(lambda: ours.send(b"x")) == 1
    assert peer.recv(1) == b"x"
    assert intact(ours, peer)


def test_a_later_send_that_blocks_is_interrupted(server):
    ours, _ = server.pair()
    assert is_interrupted(after_abandonment(caught, SENDS["sendall"], ours))


@pytest.mark.parametrize("how", ["timeout", pytest.param("flag", marks=posix_only)])
def test_a_pools_check_of_a_connection_goes_through(how, server):
    ours, peer = server.pair()

    def check():
        if how == "flag":
            ours.recv_into(bytearray(1), flags=socket.MSG_DONTWAIT)
        ours.setblocking(False)
        ours.recv(1)

    assert type(after_abandonment(caught, check)) is BlockingIOError
    assert intact(ours, peer)


def test_an_event_loop_in_the_worker_runs_on():
    async def main():
        await trio.to_thread.run_sync(gate)
        return await trio.to_thread.run_sync(str, "whole")

    gate, got = Gate(), []
    future = watched(trio.run, main, discard=got.append)
    assert gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    gate.open()
    settle()
    assert got == ["whole"]


def test_a_worker_that_catches_it_is_interrupted_each_time(server):
    socks = [server.pair()[0] for _ in range(3)]

    def work():
        # The first is lost by then, and still shows no end of file.
        raise BaseExceptionGroup("", [caught(s.recv, 1) for s in socks + socks[:1]])

    errors = error_once_abandoned(work).exceptions
    assert list(map(is_interrupted, errors)) == [True] * 4


def test_a_loop_that_catches_everything_does_not_spin(server, monkeypatch):
    sleeps = []
    clock = type("clock", (), {**vars(time), "sleep": sleeps.append})
    monkeypatch.setattr(_watch, "_watch", lambda watch: None)
    wait_for(lambda: not _watch._has_watcher)
    monkeypatch.setattr(_watch, "time", clock)
    after_abandonment(lambda: [caught(server.connect) for _ in range(3)])
    assert sleeps == [_watch.PAUSE] * 2


# Cleanup.


def in_finally(work, clean_up):
    try:
        work()
    finally:
        clean_up()


def in_exit(work, clean_up):
    with contextlib.ExitStack() as stack:
        stack.callback(clean_up)
        work()


def after_another_error(work, clean_up):
    def translate():
        try:
            work()
        except BaseException:
            raise KeyError from None

    in_finally(translate, clean_up)


def in_a_group(work, clean_up):
    def gather():
        raise BaseExceptionGroup("", [KeyError(), caught(work)])

    in_finally(gather, clean_up)


def after_a_sleep(work, clean_up):
    in_finally(partial(to_thread.sleep, PATIENCE), clean_up)


def in_a_generator(work, clean_up):
    def rows():
        try:
            yield
        finally:
            clean_up()

    next(generator := rows())
    caught(work)
    generator.close()


@pytest.mark.parametrize(
    "shape",
    [
        in_finally,
        in_exit,
        after_another_error,
        in_a_group,
        after_a_sleep,
        in_a_generator,
    ],
)
def test_cleanup_can_connect_send_and_wait(shape, server, monkeypatch):
    monkeypatch.setattr(_watch, "CLEANUP_TIME", PATIENCE)
    (ours, _), got = server.pair(), []
    future = blocked(shape, lambda: ours.recv(1), lambda: got.append(server.receive()))
    cancel_in_vain(future)
    peer = server.accept()
    assert peer.recv(1) == b"?"
    peer.send(b"!")
    settle()
    assert got == [b"!"]


def test_cleanup_has_a_limited_time_in_all(server, monkeypatch):
    assert _watch.CLEANUP_TIME == 5
    monkeypatch.setattr(_watch, "CLEANUP_TIME", 0.05)
    (ours, _), (other, _), errors, times = server.pair(), server.pair(), [], []

    def clean_up():
        times.append(time.monotonic())
        errors.append(caught(other.recv, 1))
        times.append(time.monotonic())
        errors.append(caught(server.connect))

    error_once_abandoned(in_finally, lambda: ours.recv(1), clean_up)
    assert list(map(is_interrupted, errors)) == [True, True]
    assert times[1] - times[0] > 0.03  # Windows's clock is coarse


@pytest.mark.parametrize("checks_token", [False, True])
def test_a_finally_block_gets_its_reply_only_after_a_cancellation(checks_token, server):
    (ours, peer), replies = server.pair(), []

    def work():
        if checks_token:
            to_thread.current_token().raise_if_cancelled()

    def clean_up():
        ours.sendall(b"?")
        replies.append(ours.recv(1))

    if checks_token:
        peer.sendall(b"!")
    error = after_abandonment(caught, in_finally, work, clean_up)
    assert peer.recv(1) == b"?"
    assert is_interrupted(error) != checks_token
    assert replies == ([b"!"] if checks_token else [])


def test_a_retry_in_an_except_block_is_no_cleanup(server, monkeypatch):
    monkeypatch.setattr(_watch, "CLEANUP_TIME", 2 * PATIENCE)
    error = OSError()
    error.__cause__ = error

    def fail():
        raise error

    assert is_interrupted(error_once_abandoned(in_finally, fail, server.receive))


# Sockets that are left as they are.


@pytest.fixture
def datagrams(server):
    sock = server.stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    sock.bind(("127.0.0.1", 0))
    return sock


@pytest.mark.parametrize("timeout", [None, 2 * PATIENCE])
def test_a_listener_stays_open(timeout, server):
    server.listener.settimeout(timeout)
    assert is_interrupted(error_once_abandoned(lambda: server.listener.accept()))
    assert intact(*server.pair())


def test_a_later_accept_leaves_the_client_to_another(server):
    ours = server.connect()
    assert is_interrupted(after_abandonment(caught, lambda: server.listener.accept()))
    assert intact(ours, server.accept())


def test_workers_that_lose_the_race_for_a_client_can_still_be_freed(server):
    server.listener.settimeout(None)
    futures = [blocked(server.accept) for _ in range(4)]
    server.connect()
    wait_for(lambda: any(future.done() for future in futures))
    assert sum(future.cancel() for future in futures) == 3
    settle()


def test_a_datagram_socket_stays_open(datagrams):
    def echo():
        datagrams.connect(datagrams.getsockname())
        return datagrams.send(b"x")

    assert is_interrupted(error_once_abandoned(lambda: datagrams.recvfrom(1)))
    assert after_abandonment(echo) == 1
    assert watched(datagrams.recv, 1).result(PATIENCE) == b"x"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it fails, not waits")
def test_a_datagram_send_that_waits():
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, theirs:
        assert is_interrupted(error_once_abandoned(flood, lambda _: ours.send(b"x")))
        assert theirs.recv(1) == b"x"
        assert intact(theirs, ours)


def test_a_shared_sockets_timeouts_still_work(datagrams):
    datagrams.settimeout(0.005)
    assert type(watched(datagrams.recv, 1).exception(PATIENCE)) is TimeoutError
    datagrams.settimeout(None)
    value = struct.pack("I", 5) if sys.platform == "win32" else struct.pack("ll", 0, 5)
    datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, value)
    assert isinstance(watched(datagrams.recv, 1).exception(PATIENCE), OSError)


def test_a_listener_that_is_closed_fails_its_accept(server):
    future = blocked(server.accept)
    server.listener.close()
    assert isinstance(future.exception(PATIENCE), OSError)
    assert isinstance(watched(server.accept).exception(PATIENCE), OSError)


def test_a_connection_that_agreed_on_http2_stays_open(server, tls_for_http2):
    ours, peer = secure_pair(server, tls_for_http2)
    assert intact(peer, ours)  # as its settings would
    assert is_interrupted(error_once_abandoned(lambda: ours.recv(1)))
    peer.send(b"xy")  # the second is then in TLS's buffer, where no poll sees it
    assert [watched(ours.recv, 1).result(PATIENCE) for _ in "xy"] == [b"x", b"y"]


# Races.


def test_a_reply_that_comes_with_the_hang_up_is_dropped(server, monkeypatch):
    """Or the worker would put a dead connection back in its pool."""
    (ours, peer), real = server.pair(), _watch._connections.hang_up

    def hang_up(sock):
        with contextlib.suppress(OSError):
            peer.send(b"x")
        real(sock)

    monkeypatch.setattr(_watch._connections, "hang_up", hang_up)
    assert is_interrupted(error_once_abandoned(lambda: ours.recv(1)))


def test_a_connection_that_has_gone_to_its_next_borrower_is_spared(server):
    (ours, peer), gate = server.pair(), Gate()
    peer.send(b"1")
    first = watched(lambda: gate(ours.recv(1)))
    assert gate.entered.wait(PATIENCE)
    second = blocked(ours.recv, 1)
    cancel_in_vain(first)
    gate.open()
    peer.send(b"2")
    assert second.result(PATIENCE) == b"2"


def test_a_look_that_comes_late_spares_the_threads_next_job(server, monkeypatch):
    (ours, peer), gate, watches = server.pair(), Gate(), []
    monkeypatch.setattr(_watch, "_watch", watches.append)
    future = watched(gate)
    assert gate.entered.wait(PATIENCE)
    future.cancel()
    gate.open()
    settle()
    second = blocked(ours.recv, 1)
    watches[0].look()
    peer.send(b"x")
    assert second.result(PATIENCE) == b"x"


def test_the_caller_may_close_the_socket_straight_after(server, monkeypatch):
    monkeypatch.setattr(_watch, "_watch", lambda watch: None)
    ours, peer = server.pair()
    assert blocked(lambda: ours.recv(1)).cancel()
    ours.close()
    assert disconnected(peer)
    settle()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a close ends the wait")
@pytest.mark.parametrize("name", ["recv", "sendall"])
def test_a_number_that_was_reused_under_the_worker_is_spared(name, server):
    ours, peer = server.pair()
    future, number = blocked(WAITS[name], ours), ours.fileno()
    ours.close()
    pairs = []
    while number not in [sock.fileno() for pair in pairs for sock in pair]:
        pairs.append(server.pair())
    cancel_in_vain(future)
    assert all(intact(*pair) for pair in pairs)
    peer.close()
    settle()


def test_a_worker_can_abandon_itself(server):
    (ours, peer), gate = server.pair(), Gate()
    future = watched(lambda: (gate(), future.cancel(), ours.recv(1)))
    gate.open()
    assert disconnected(peer)


# The thread.


async def test_a_thread_that_lost_a_connection_exits(server):
    (ours, _), threads = server.pair(), []

    def work():
        threads.append(threading.current_thread())
        ours.recv(1)

    await abandon(work, when=lambda: threads, interrupt_sockets=True)
    threads[0].join(trio._core._thread_cache.IDLE_TIMEOUT / 2)
    message = "Trio's thread cache has changed: see `_retire_this_thread`"
    assert not threads[0].is_alive(), message
    assert counts() == (0, 0, 0)


def test_a_thread_that_lost_nothing_is_used_again():
    thread = after_abandonment(threading.current_thread)
    idle = trio._core._thread_cache.THREAD_CACHE._idle_workers
    wait_for(lambda: thread in [worker._thread for worker in list(idle)])


def test_the_watcher_goes_with_the_last_abandoned_worker():
    assert after_abandonment(lambda: _watch._has_watcher)
    wait_for(lambda: not _watch._has_watcher)
    assert not _watch._watched
