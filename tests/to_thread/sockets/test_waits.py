"""Each way to block on a socket that was opened before the call."""

import contextlib
import ctypes
import functools
import os
import select
import selectors
import socket
import tempfile
import threading

import pytest

from trio_abandon import to_thread
from trio_abandon.to_thread._sockets import _watcher

from ...helpers import PATIENCE, logged, posix_only
from ..tools import Gate, settle
from .tools import (
    blocked,
    cancel_in_vain,
    descriptors,
    disconnected,
    intact,
    linux_only,
    methods,
    watched,
)

pytestmark = posix_only

FLOOD = 1 << 24


def with_timeout(sock):
    sock.settimeout(PATIENCE * 2)
    return sock


def flood(send):
    while True:
        send(bytes(FLOOD))


def read_line(sock):
    with sock.makefile("rb") as file:
        return file.readline()


def with_selector(name, *files):
    with getattr(selectors, name)() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return selector.select()


def in_c(function, sock):
    """Calls that Python does not make itself."""
    libc, fd = ctypes.CDLL(None), sock.fileno()
    if function == "ppoll":
        array = (ctypes.c_int * 4)(-1, select.POLLIN, fd, select.POLLIN)
        return libc.ppoll(array, 2, None, None)
    with select.epoll() as epoll:
        epoll.register(fd, select.EPOLLIN)
        event = ctypes.create_string_buffer(16)
        return libc.epoll_pwait(epoll.fileno(), event, 1, -1, None)


def send_file(sock):
    with tempfile.TemporaryFile() as file:
        file.truncate(FLOOD)
        flood(lambda _: os.sendfile(sock.fileno(), file.fileno(), 0, FLOOD))


METHODS = {
    "recv": lambda sock: sock.recv(1),
    "recv with a timeout": lambda sock: with_timeout(sock) and sock.recv(1),
    "recv_into": lambda sock: sock.recv_into(bytearray(1)),
    "recvmsg": lambda sock: sock.recvmsg(1),
    "makefile": read_line,
    "sendall": lambda sock: flood(sock.sendall),
    "sendmsg": lambda sock: flood(lambda data: sock.sendmsg([data])),
}
SYSCALLS = {
    "read": lambda sock: os.read(sock.fileno(), 1),
    "readv": lambda sock: os.readv(sock.fileno(), [bytearray(1)]),
    "write": lambda sock: flood(lambda data: os.write(sock.fileno(), data)),
    "writev": lambda sock: flood(lambda data: os.writev(sock.fileno(), [data])),
    "sendfile": send_file,
    "select": lambda sock: select.select([sock], [], [sock]),
    "poll": functools.partial(with_selector, "PollSelector"),
    "epoll": functools.partial(with_selector, "EpollSelector"),
    "ppoll": functools.partial(in_c, "ppoll"),
    "epoll_pwait": functools.partial(in_c, "epoll_pwait"),
}


def check_freed(block, server, caplog):
    ours, peer = server.pair()
    before = descriptors()
    assert blocked(block, ours).cancel()
    settle()
    assert disconnected(peer)
    assert descriptors() <= before
    assert "ERROR" not in dict(logged(caplog))


@pytest.mark.parametrize("name", METHODS)
def test_a_sockets_method_ends(name, method, server, caplog):
    check_freed(METHODS[name], server, caplog)


@linux_only
@pytest.mark.parametrize("name", SYSCALLS)
def test_a_system_call_ends(name, server, caplog):
    check_freed(SYSCALLS[name], server, caplog)


@methods("portable")
@pytest.mark.parametrize("name", ["read", "select"])
def test_the_portable_method_cannot_see_a_bare_descriptor(name, method, server):
    ours, peer = server.pair()
    cancel_in_vain(blocked(SYSCALLS[name], ours))
    peer.close()


@pytest.mark.parametrize("timeout", [None, PATIENCE * 2])
@pytest.mark.parametrize("kind", ["pair", "listener"])
def test_other_kinds_of_socket(kind, timeout, method, server):
    if kind == "listener" and os.uname().sysname != "Linux":
        pytest.skip("only Linux lets a listener be shut down")
    if timeout and method == "kernel":
        pytest.skip("the kernel cannot tell this from an event loop's poll")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sock = ours if kind == "pair" else server.listener
        sock.settimeout(timeout)
        wait = functools.partial(sock.recv, 1) if kind == "pair" else sock.accept
        assert blocked(wait).cancel()
        settle()


@linux_only
@pytest.mark.parametrize("selector", ["SelectSelector", "PollSelector"])
def test_one_connection_beside_what_wakes_the_wait(selector, server):
    (ours, peer), (left, right), pipe = server.pair(), socket.socketpair(), os.pipe()
    with left, right, open(pipe[0]) as reader, open(pipe[1], "w"):
        assert blocked(with_selector, selector, left, ours, reader).cancel()
        assert disconnected(peer)
        assert intact(left, right)
        settle()


@linux_only
@pytest.mark.parametrize("selector", ["Select", "Poll", "Epoll"])
def test_of_several_connections_only_its_own(selector, server):
    other, other_peer = server.pair()

    def work():
        with_selector(f"{selector}Selector", other, server.connect(), server.connect())

    assert blocked(work).cancel()
    assert disconnected(server.accept())
    assert disconnected(server.accept())
    assert intact(other, other_peer)


def test_it_is_freed_each_time_that_it_blocks(method, server):
    pairs, gate, got = [server.pair() for _ in range(3)], Gate(), []

    def work():
        gate()
        return [sock.recv(1) for sock, _ in pairs]

    future = watched(work, discard=got.append)
    assert gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    gate.open()
    settle()
    assert got == [[b""] * 3]


def test_the_caller_may_close_the_socket_straight_after(method, server, monkeypatch):
    gate, real = Gate(), _watcher._Watcher.run
    monkeypatch.setattr(_watcher._Watcher, "run", lambda self: (gate(), real(self)))
    ours, peer = server.pair()
    assert blocked(ours.recv, 1).cancel()
    ours.close()
    next_one, next_peer = server.pair()
    gate.open()
    assert disconnected(peer)
    assert intact(next_one, next_peer)


def test_a_stream_that_never_pauses_for_long_ends(method, server):
    (ours, peer), stop = server.pair(), threading.Event()

    def trickle():
        with contextlib.suppress(OSError):
            while not stop.wait(0.002):
                peer.send(b"x")

    def work():
        while ours.recv(100):
            gate.entered.set()

    gate, sender = Gate(), threading.Thread(target=trickle)
    sender.start()
    try:
        future = watched(work)
        assert gate.entered.wait(PATIENCE)
        future.cancel()
        settle()
    finally:
        stop.set()
        sender.join()


def test_two_abandoned_workers_on_one_socket_both_end(method, server):
    ours, _ = server.pair()
    first, second = blocked(ours.recv, 1), blocked(ours.recv, 1)
    cancel_in_vain(first)
    second.cancel()
    settle()


@methods("kernel")
def test_a_default_timeout_does_not_change_a_spared_socket(method, server):
    (ours, peer), (other, _) = server.pair(), server.pair()
    future = blocked(select.select, [ours, other], [], [])
    socket.setdefaulttimeout(1)
    try:
        cancel_in_vain(future)
    finally:
        socket.setdefaulttimeout(None)
    assert os.get_blocking(ours.fileno())
    peer.close()


def test_a_worker_can_abandon_itself(method, server):
    (ours, peer), gate = server.pair(), Gate()
    future = watched(lambda: (gate(), future.cancel(), ours.recv(1)))
    gate.open()
    assert disconnected(peer)
    settle()
    assert to_thread.statistics().abandoned == 0
