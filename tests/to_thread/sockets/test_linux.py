"""Waits in C and in ``select``, which only Linux tells us of."""

import asyncio
import ctypes
import errno
import io
import os
import platform
import re
import select
import selectors
import socket
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest

from trio_abandon import to_thread
from trio_abandon.to_thread._calls import _hooks
from trio_abandon.to_thread._sockets import _linux, _watch

from ...helpers import PATIENCE, ROOT, logged, run_script
from ..tools import Gate, settle, wait_for
from .tools import (
    after_abandonment,
    blocked,
    cancel_in_vain,
    caught,
    descriptors,
    disconnected,
    error_once_abandoned,
    intact,
    is_asleep,
    is_interrupted,
    needs_proc,
)

pytestmark = [needs_proc, pytest.mark.usefixtures("impatient")]

FLOOD = 1 << 24


def flood(send):
    while True:
        send(bytes(FLOOD))


def read(sock):
    return os.read(sock.fileno(), 1)


def with_selector(name, *files):
    with getattr(selectors, name)() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return selector.select()


def in_c(function, sock):
    """Calls that Python does not make itself."""
    libc, fd = ctypes.CDLL(None, use_errno=True), sock.fileno()
    if function == "ppoll":
        array = (ctypes.c_int * 4)(-1, select.POLLIN, fd, select.POLLIN)
        return libc.ppoll(array, 2, None, None)
    with select.epoll() as epoll:
        epoll.register(fd, select.EPOLLIN)
        event = ctypes.create_string_buffer(16)
        while (count := libc.epoll_pwait(epoll.fileno(), event, 1, -1, None)) < 0:
            assert ctypes.get_errno() == errno.EINTR  # the process was suspended
        return count


def send_file(sock):
    with tempfile.TemporaryFile() as file:
        file.truncate(FLOOD)
        flood(lambda _: os.sendfile(sock.fileno(), file.fileno(), 0, FLOOD))


WAITS = {
    "read": read,
    "readv": lambda sock: os.readv(sock.fileno(), [bytearray(1)]),
    "recv": lambda sock: socket.SocketType.recv(sock, 1),
    "write": lambda sock: flood(lambda data: os.write(sock.fileno(), data)),
    "writev": lambda sock: flood(lambda data: os.writev(sock.fileno(), [data])),
    "sendfile": send_file,
    "select": lambda sock: select.select([sock], [], [sock]),
    "poll": partial(with_selector, "PollSelector"),
    "epoll": partial(with_selector, "EpollSelector"),
    "ppoll": partial(in_c, "ppoll"),
    "epoll_pwait": partial(in_c, "epoll_pwait"),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_system_call_ends(name, server, caplog):
    ours, peer = server.pair()
    before = descriptors()
    assert blocked(WAITS[name], ours).cancel()
    settle()
    assert disconnected(peer)
    assert descriptors() <= before
    assert set(logged(caplog)) <= {("INFO", None)}


def suspend_and_resume():
    """Do to this process what Ctrl-Z and ``fg`` do."""
    done = run_script("""
        import os, pathlib, signal

        os.kill(parent := os.getppid(), signal.SIGSTOP)
        try:
            for status in pathlib.Path(f"/proc/{parent}/task").glob("*/status"):
                while "(stopped)" not in status.read_text():
                    pass
        finally:
            os.kill(parent, signal.SIGCONT)
    """)
    assert (done.returncode, done.stderr) == (0, "")


def in_a_process_of_its_own(test):
    """Or the shell that started pytest would see it stop."""
    source = f"""
    import contextlib
    from tests.to_thread.sockets import test_linux, tools

    with contextlib.ExitStack() as stack:
        test_linux.{test.__name__}(tools.Server(stack))
    """
    done = run_script(source, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")


def abandon_resumed_waits(server):
    pairs = [server.pair() for _ in WAITS]
    futures = list(map(blocked, WAITS.values(), [ours for ours, _ in pairs]))
    suspend_and_resume()
    assert all(future.cancel() for future in futures)
    settle()
    assert all(disconnected(peer) for _, peer in pairs)


def test_a_system_call_ends_after_the_process_was_suspended():
    in_a_process_of_its_own(abandon_resumed_waits)


def abandon_a_resumed_futex(server):
    """Its word, and what follows it, look like a `poll` of one connection."""
    ours, peer = server.pair()
    words, timeout = (ctypes.c_int * 256)(), (ctypes.c_long * 2)(PATIENCE, 0)
    words[:] = [ours.fileno()] * 256
    futex = partial(ctypes.CDLL(None).syscall, 202, words)
    wait, wake = 128, 129
    future = blocked(futex, wait, ours.fileno(), timeout)
    suspend_and_resume()
    cancel_in_vain(future)
    assert intact(ours, peer)
    wait_for(lambda: futex(wake, 1))
    settle()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="has its number of futex")
def test_a_resumed_wait_for_a_lock_is_not_taken_for_a_poll():
    in_a_process_of_its_own(abandon_a_resumed_futex)


def test_a_read_fails_and_sees_no_end_of_file(server):
    ours, _ = server.pair()
    assert isinstance(error_once_abandoned(read, ours), ConnectionError)


def test_a_copy_from_a_source_in_c_ends_in_a_reset(server):
    (source, _), (ours, peer) = server.pair(), server.pair()

    def copy():
        with ours:
            ours.sendall(b"a part")
            read(source)

    error_once_abandoned(copy)
    with pytest.raises(ConnectionError):
        while peer.recv(100):
            pass


def test_a_unix_socket_is_shut_down():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert blocked(read, ours).cancel()
        settle()
        assert theirs.recv(1) == b""


def test_a_wait_that_begins_later_ends(server):
    ours, _ = server.pair()
    assert isinstance(after_abandonment(caught, read, ours), ConnectionError)


def test_a_read_that_follows_select_is_interrupted(server, monkeypatch):
    def reset_and_dawdle(self, is_spared):
        inode = reset(self, is_spared)
        if inode is not None:  # let the woken worker get as far as it can
            wait_for(lambda: is_asleep(self._id))
        return inode

    reset = _linux.NativeThread.reset_connection
    monkeypatch.setattr(_linux.NativeThread, "reset_connection", reset_and_dawdle)
    ours, _ = server.pair()
    ours.setblocking(False)
    error = error_once_abandoned(lambda: WAITS["select"](ours) and ours.recv(1))
    assert is_interrupted(error)


@pytest.mark.parametrize("first", ["in C", "in Python"])
@pytest.mark.parametrize("then", ["in C", "in Python"])
def test_cleanup_may_wait(first, then, server, monkeypatch):
    monkeypatch.setattr(_watch, "CLEANUP_TIME", PATIENCE)
    reads = {"in C": read, "in Python": lambda sock: sock.recv(1)}
    (ours, _), (other, peer), got = server.pair(), server.pair(), []

    def work():
        try:
            reads[first](ours)
        finally:
            got.append(reads[then](other))

    cancel_in_vain(blocked(work))
    peer.send(b"x")
    settle()
    assert got == [b"x"]


def test_cleanup_in_c_has_a_limited_time(server, monkeypatch):
    monkeypatch.setattr(_watch, "CLEANUP_TIME", 0.01)
    (ours, _), (other, _) = server.pair(), server.pair()

    def work():
        try:
            ours.recv(1)
        finally:
            read(other)

    assert isinstance(error_once_abandoned(work), ConnectionError)


def test_the_thread_exits(server):
    (ours, _), threads = server.pair(), []
    error_once_abandoned(
        lambda: threads.append(threading.current_thread()) or read(ours)
    )
    threads[0].join(5)
    assert not threads[0].is_alive()


@pytest.mark.parametrize("selector", ["Select", "Poll", "Epoll"])
@pytest.mark.parametrize("other", ["connection", "pipe"])
def test_a_wait_on_more_than_one_thing_is_left_alone(selector, other, server):
    (ours, peer), pipe = server.pair(), os.pipe()
    with open(pipe[0]) as reader, open(pipe[1], "w"):
        second = reader if other == "pipe" else server.pair()[0]
        cancel_in_vain(blocked(with_selector, f"{selector}Selector", ours, second))
        assert intact(ours, peer)
        peer.send(b"x")
        settle()


@pytest.mark.parametrize("kind", ["listener", "datagram", "pipe"])
def test_only_a_connection_is_touched(kind, server):
    pipe = os.pipe()
    with (
        open(pipe[0], "rb") as reader,
        open(pipe[1], "wb", 0) as writer,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
    ):
        datagrams.bind(("127.0.0.1", 0))
        file, wake = {
            "listener": (server.listener, server.connect),
            "datagram": (datagrams, lambda: datagrams.sendto(b"x", address)),
            "pipe": (reader, lambda: writer.write(b"x")),
        }[kind]
        address = datagrams.getsockname()
        cancel_in_vain(blocked(WAITS["select"], file))
        wake()
        settle()


def test_an_idle_event_loop_can_still_be_woken():
    loop = asyncio.new_event_loop()
    cancel_in_vain(blocked(loop.run_forever))
    assert loop._csock.send(b"\0") == 1
    loop.call_soon_threadsafe(loop.stop)
    settle()
    loop.close()


def test_a_default_timeout_does_not_change_a_spared_socket(server):
    server.listener.settimeout(None)
    future = blocked(WAITS["select"], server.listener)
    socket.setdefaulttimeout(1)
    try:
        cancel_in_vain(future)
    finally:
        socket.setdefaulttimeout(None)
    assert os.get_blocking(server.listener.fileno())
    server.connect()
    settle()


def test_the_worker_moves_on_after_it_was_seen(server, monkeypatch):
    """By then it has given the connection to the next borrower."""
    (ours, peer), gate, real = server.pair(), Gate(), _linux._reset_if_asleep
    threads = []

    def reset_late(*args):
        peer.send(b"x")
        assert gate.entered.wait(PATIENCE)
        wait_for(lambda: is_asleep(threads[0]))
        return real(*args)

    monkeypatch.setattr(_linux, "_reset_if_asleep", reset_late)
    work = blocked(
        lambda: threads.append(threading.get_native_id()) or gate(read(ours))
    )
    cancel_in_vain(work)
    gate.open()
    assert intact(ours, peer)


def test_no_python_code_runs_between_the_last_check_and_the_reset(server, monkeypatch):
    (ours, peer), real, seen = server.pair(), _linux._reset_if_asleep, []

    def traced(fd, status, read_clock, cpu_time):
        # The last check, in a form that shows whether it has been made.
        readings = [cpu_time]

        def at_each_bytecode(frame, event, arg):
            frame.f_trace_opcodes = True
            seen.append((not readings, bool(select.select([ours], [], [], 0)[0])))
            return at_each_bytecode

        before = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 looks at this first
        sys.settrace(at_each_bytecode)
        try:
            return real(fd, status, readings.pop, cpu_time)
        finally:
            sys.settrace(before)

    monkeypatch.setattr(_linux, "_reset_if_asleep", traced)
    error_once_abandoned(read, ours)
    assert set(seen) == {(False, False), (True, True)}
    assert disconnected(peer)


def test_a_number_that_is_reused_after_the_first_look_is_spared(server):
    (ours, peer), pipe = server.pair(), os.pipe()
    future = blocked(os.read, pipe[0], 1)
    cancel_in_vain(future)
    os.dup2(ours.fileno(), pipe[0])
    for watch in list(_watch._watched):
        watch.look()
    assert intact(ours, peer)
    os.write(pipe[1], b"x")
    settle()
    os.close(pipe[0])
    os.close(pipe[1])


@pytest.mark.parametrize("spared_for", ["a block", "its cleanup"])
def test_so_is_one_that_is_reused_while_the_worker_is_spared(
    spared_for, server, monkeypatch
):
    """The caller closes its client, and the next connection gets the same number."""
    monkeypatch.setattr(_hooks, "SOCKET_DELAY", PATIENCE)
    monkeypatch.setattr(_watch, "CLEANUP_TIME", PATIENCE)
    (ours, peer), (next_one, next_peer), gate = server.pair(), server.pair(), Gate()

    def work():
        if spared_for == "a block":
            with to_thread.on_abandon(gate):
                return read(ours)
        try:
            raise GeneratorExit
        finally:
            read(ours)

    future = blocked(work)
    watch = future._call._sockets
    assert future.cancel()
    os.dup2(next_one.fileno(), ours.fileno())
    gate.open()
    wait_for(lambda: watch._is_due)
    monkeypatch.setattr(watch, "_is_cleaning_up", lambda handling: False)
    watch.look()
    peer.send(b"x")
    settle()
    assert intact(next_one, next_peer)


@pytest.mark.slow
def test_standard_output_that_is_a_socket_is_spared(server):
    ours, peer = server.pair()
    source = """
    import os
    from tests.to_thread.sockets.tools import blocked, cancel_in_vain

    cancel_in_vain(blocked(os.read, os.dup(1), 1))
    os.write(1, b"x")
    """
    done = run_script(source, stdout=ours, capture_output=False, cwd=ROOT)
    assert (done.returncode, peer.recv(1)) == (0, b"x")


@pytest.mark.parametrize(("number", "poll"), [(0, 271), (63, 73), (3, None)])
def test_the_table_is_chosen_by_the_number_of_read(number, poll, monkeypatch):
    def status(*args, **kwargs):
        return io.BytesIO(b"%d 0x3" % number)

    monkeypatch.setattr(_linux, "open", status, raising=False)
    table = _linux._system_calls.__wrapped__()
    assert table == {} if poll is None else table[poll] is _linux._Names.POLL


@pytest.mark.parametrize(
    ("column", "header"),
    [(1, "x86_64-linux-gnu/asm/unistd_64.h"), (2, "asm-generic/unistd.h")],
)
def test_the_numbers_are_the_kernels(column, header):
    if not (path := Path("/usr/include", header)).exists():
        pytest.skip("needs the kernel's headers")
    numbers = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text()))
    for name, row in _linux.SYSCALLS.items():
        assert str(row[column]) == numbers.get(name, "None"), name
