"""What must survive an abandoned worker's interruption."""

import asyncio
import contextlib
import logging
import logging.handlers
import os
import queue
import select
import socket
import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace

import httpx
import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.to_thread._sockets import (
    _audit,
    _bystanders,
    _references,
    _target,
    _watch,
)

from ...helpers import PATIENCE, ROOT, posix_only
from ..tools import Gate, settle, wait_for
from .tools import (
    answer,
    blocked,
    cancel_in_vain,
    disconnected,
    intact,
    is_asleep,
    linux_only,
    methods,
    read_request,
    watched,
)

pytestmark = posix_only


@pytest.mark.parametrize("in_use", [False, True])
def test_a_connection_that_went_back_to_an_httpx_pool(in_use, method, server):
    gate = Gate()
    with httpx.Client(timeout=None, verify=False) as client:

        def work():
            response = client.get(server.url())
            gate(response)

        first = watched(work)
        read_request(peer := server.accept())
        answer(peer)
        assert gate.entered.wait(PATIENCE)
        if not in_use:
            cancel_in_vain(first)
        second = to_thread.submit(client.get, server.url())
        read_request(peer)
        if in_use:
            cancel_in_vain(first)
        answer(peer)
        assert second.result(PATIENCE).text == "ok"
        gate.open()


@methods("both")
def test_a_finished_httpx_response_leads_nowhere(method, server):
    """Its connection now has unread data for a stream that is on no thread's stack."""
    gate, clients = Gate(), [httpx.Client(timeout=None, verify=False)]
    fetch, streams = lambda: clients[0].get(server.url()), []

    def work():
        response = fetch()
        gate(response)

    def open_stream():
        request = clients[0].build_request("GET", server.url())
        streams.append(clients[0].send(request, stream=True))

    first = watched(work)
    read_request(peer := server.accept())
    answer(peer)
    assert gate.entered.wait(PATIENCE)
    second = to_thread.submit(open_stream)
    read_request(peer)
    peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")
    second.result(PATIENCE)
    peer.sendall(b"o")
    cancel_in_vain(first)
    peer.sendall(b"k")
    assert streams[0].read() == b"ok"
    gate.open()
    clients[0].close()


@pytest.mark.parametrize("pool_type", [queue.Queue, queue.SimpleQueue])
@pytest.mark.parametrize("borrowed", [False, True])
def test_a_pooled_socket_still_in_a_variable(borrowed, pool_type, method, server):
    pool, gate, borrower = pool_type(), Gate(), Gate()

    def work():
        sock = socket.create_connection(server.address)
        pool.put(sock)
        gate(sock)

    def borrow():
        sock = pool.get()
        borrower()
        pool.put(sock)

    future = watched(work)
    assert gate.entered.wait(PATIENCE)
    if borrowed:
        to_thread.submit(borrow)
        assert borrower.entered.wait(PATIENCE)
    cancel_in_vain(future)
    borrower.open()
    with pool.get(timeout=PATIENCE) as sock:
        assert intact(sock, server.accept())
    gate.open()


class Database:
    """Its pool is in no variable and no global, like one in another module."""

    idle = queue.SimpleQueue()

    @staticmethod
    @contextlib.contextmanager
    def connection(server):
        yield (sock := socket.create_connection(server.address))
        Database.idle.put(sock)


@methods("both", "portable")
def test_a_pool_that_the_workers_variables_do_not_lead_to(method, server):
    gate = Gate()

    def work():
        for _ in range(1):
            with Database.connection(server) as sock:
                sock.sendall(b"")
            gate()

    future = watched(work)
    assert gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    gate.open()
    with Database.idle.get() as sock:
        assert intact(sock, server.accept())


@methods("both")
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_big_result_does_not_hide_the_pool(kind, method, server, monkeypatch):
    monkeypatch.setattr(_references, "SEARCH_LIMIT", 500)
    client, gate = SimpleNamespace(pool=SimpleNamespace(idle=queue.Queue())), Gate()

    def work():
        client.pool.idle.put(sock := socket.create_connection(server.address))
        rows = kind(SimpleNamespace(tags=[]) for _ in range(499))
        gate(client, sock, rows)

    future = watched(work)
    assert gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    gate.open()
    with client.pool.idle.get() as sock:
        assert intact(sock, server.accept())


@pytest.mark.parametrize("ends", [False, True])
def test_the_worker_finishes_after_it_was_seen(ends, method, server, monkeypatch):
    """It was blocked when we looked, and has given the connection back since."""
    (ours, peer), gate, real = server.pair(), Gate(), _bystanders.Survey.waiters
    done = threading.Event()

    def waiters(*args):
        peer.send(b"!")
        assert gate.entered.wait(PATIENCE)
        if ends:
            gate.open()
        done.set()
        return real(*args)

    monkeypatch.setattr(_bystanders.Survey, "waiters", waiters)
    blocked(lambda: gate(ours.recv(1))).cancel()
    assert done.wait(PATIENCE)
    gate.open()
    settle()
    assert intact(ours, peer)


def test_the_threads_next_job(method, server):
    """A visit that was under way when the call ended finds the thread elsewhere."""
    (ours, peer), watch = server.pair(), _watch.SocketWatch("old", None)
    interruption = _watch._Interruption(watch)
    job = blocked(
        lambda: (watch.begin(), watch.end(), ours.recv(1)), interrupt_sockets=False
    )
    interruption.visit(_bystanders.Survey())
    peer.send(b"!")
    assert job.result(PATIENCE)[2] == b"!"


@pytest.mark.parametrize("read", ["recv", "os.read"])
def test_a_number_that_was_reused_under_the_worker(read, method, server):
    ours, peer = server.pair()
    number = ours.fileno()
    future = blocked(ours.recv, 1) if read == "recv" else blocked(os.read, number, 1)
    ours.close()
    while (new := server.connect()).fileno() < number:
        pass
    assert new.fileno() == number
    cancel_in_vain(future)
    assert new.send(b"x") == 1
    peer.close()


@methods("kernel")
def test_its_socket_is_not_taken_for_a_newer_one(method, server, monkeypatch):
    """It connects and blocks while another thread is midway through making a socket."""
    gate, real, main = Gate(), _audit.cpu_time, threading.current_thread()

    def cpu_time(thread):
        if threading.current_thread() is main and not gate.opened.is_set():
            gate.open()
            assert server.accept().recv(1)
            wait_for(lambda: is_asleep(thread))
        return real(thread)

    future = blocked(lambda: (gate(), server.receive()))
    monkeypatch.setattr(_audit, "cpu_time", cpu_time)
    socket.socket().close()
    future.cancel()
    settle()


@methods("both", "portable")
def test_a_number_that_c_code_reused_under_the_worker(method, server):
    (ours, peer), (other, other_peer) = server.pair(), server.pair()
    number, future = ours.fileno(), blocked(ours.recv, 1)
    ours.close()
    server.stack.callback(os.close, os.dup2(other.fileno(), number))
    cancel_in_vain(future)
    assert intact(other, other_peer)
    peer.close()


@methods("both")
def test_a_thread_stuck_on_a_closed_socket_protects_nothing(method, server):
    (old, old_peer), (new, peer) = server.pair(), server.pair()
    number, stuck = old.fileno(), blocked(old.recv, 1, interrupt_sockets=False)
    old.close()
    with socket.socket(fileno=os.dup2(new.fileno(), number)) as ours:
        blocked(ours.recv, 1).cancel()
        assert disconnected(peer)
    old_peer.close()
    assert stuck.result(PATIENCE) == b""


@pytest.mark.parametrize("also_watched", [False, True])
def test_a_socket_is_spared_while_another_thread_waits(also_watched, method, server):
    ours, peer = server.pair()
    other = blocked(ours.recv, 1, socket.MSG_PEEK, interrupt_sockets=also_watched)
    cancel_in_vain(blocked(ours.recv, 2, socket.MSG_PEEK | socket.MSG_WAITALL))
    peer.send(b"!")
    assert other.result(PATIENCE) == b"!"
    assert disconnected(peer)


@linux_only
def test_a_socket_that_a_trio_task_waits_on(server):
    ours, peer = server.pair()
    waiting = threading.Event()

    async def main():
        trio.lowlevel.current_trio_token().run_sync_soon(waiting.set)
        await trio.lowlevel.wait_readable(ours)
        return ours.recv(1, socket.MSG_PEEK)

    loop = blocked(trio.run, main, interrupt_sockets=False)
    assert waiting.wait(PATIENCE)
    cancel_in_vain(blocked(ours.recv, 1, socket.MSG_PEEK))
    peer.send(b"!")
    assert loop.result(PATIENCE) == b"!"


@linux_only
@pytest.mark.parametrize("library", [trio, asyncio])
def test_the_wake_up_pair_of_an_event_loop_in_the_worker(library):
    wake, got = queue.Queue(), []

    async def main():
        event = library.Event()
        if library is trio:
            soon = trio.lowlevel.current_trio_token().run_sync_soon
        else:
            soon = asyncio.get_running_loop().call_soon_threadsafe
        wake.put(lambda: soon(event.set))
        return await event.wait() or True

    def work():
        return trio.run(main) if library is trio else asyncio.run(main())

    future = blocked(work, discard=got.append)
    waker = wake.get(timeout=PATIENCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_watch.Target, "shut_down", lambda self: got.append("hit"))
        cancel_in_vain(future)
    waker()
    settle()
    assert got == [True]


@linux_only
def test_several_connections_that_the_call_did_not_open(server):
    pairs = [server.pair(), server.pair()]
    cancel_in_vain(blocked(select.select, [ours for ours, _ in pairs], [], []))
    assert all(intact(ours, peer) for ours, peer in pairs)
    pairs[0][1].close()


@linux_only
def test_an_epoll_set_with_one_connection_among_other_things(server):
    (ours, peer), (left, right) = server.pair(), socket.socketpair()
    with left, right, select.epoll() as epoll:
        epoll.register(ours, select.EPOLLIN)
        epoll.register(left, select.EPOLLIN)
        cancel_in_vain(blocked(epoll.poll))
        assert intact(ours, peer)
        right.send(b"!")
        settle()


def test_a_listener_that_a_server_loop_polls(method, server):
    cancel_in_vain(blocked(select.select, [server.listener], [], []))
    ours = server.connect()
    settle()
    assert intact(ours, server.accept())


def test_a_datagram_socket_with_a_timeout(method):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        sock.settimeout(PATIENCE)
        cancel_in_vain(blocked(sock.recv, 1))
        assert sock.sendto(b"!", sock.getsockname()) == 1
        settle()


def test_a_socket_in_a_variable_of_a_worker_that_waits_for_a_lock(method, server):
    (ours, peer), lock = server.pair(), threading.Lock()

    def work(sock):
        lock.acquire(bool(sock.fileno()))

    with lock:
        cancel_in_vain(blocked(work, ours))
    assert intact(ours, peer)


def test_a_log_handlers_socket(method, server):
    handler = logging.handlers.SocketHandler(*server.address)
    handler.sock, peer = server.pair()
    record = logging.makeLogRecord({"msg": "x" * (1 << 24)})
    cancel_in_vain(blocked(handler.handle, record))
    wait_for(lambda: peer.recv(1 << 24, socket.MSG_PEEK))
    with peer.makefile("rb") as file:
        size = int.from_bytes(file.read(4))
        assert len(file.read(size)) == size
    settle()
    assert intact(handler.sock, peer)
    handler.close()


@pytest.mark.parametrize("connects", ["before", "after"])
def test_a_log_handler_that_the_worker_connects(connects, method, server):
    """After a failure it would drop every thread's records, for up to 30 s."""
    handler, gate = logging.handlers.SocketHandler(*server.address), Gate()
    record = logging.makeLogRecord({})

    def work():
        if connects == "before":
            handler.handle(record)
        gate(handler)
        handler.handle(record)

    with contextlib.closing(handler):
        future = watched(work)
        assert gate.entered.wait(PATIENCE)
        cancel_in_vain(future)
        gate.open()
        settle()
        assert handler.sock is not None, "hit, or renamed: see `_frames.is_log_connect`"
        assert handler.sock.send(b"x") == 1


@linux_only
@pytest.mark.slow
def test_stdio_that_is_a_socket(server):
    source = """
    import os, sys
    from tests.to_thread.sockets.tools import blocked, cancel_in_vain

    for fd in [0, os.dup(0)]:
        cancel_in_vain(blocked(os.read, fd, 1))
    os.write(0, b"intact")
    """
    ours, peer = server.pair()
    command = [sys.executable, "-c", textwrap.dedent(source)]
    subprocess.run(command, stdin=ours, check=True, timeout=100, cwd=ROOT)
    assert peer.recv(6) == b"intact"


@methods("both", "kernel")
def test_a_reply_between_the_last_check_and_the_shutdown(method, server, monkeypatch):
    """A `recv` takes it without the GIL, and a dead connection would go to the pool."""
    (ours, peer), got, real = server.pair(), [], _target.Target._steps

    def steps(self, fd):
        peer.send(b"reply")
        wait_for(lambda: got or is_asleep(threads[0]))
        yield from real(self, fd)

    def work():
        threads.append(threading.get_native_id())
        got.append(ours.recv(5))

    threads = []
    monkeypatch.setattr(_target.Target, "_steps", steps)
    blocked(work).cancel()
    settle()
    assert got == [b""]
    assert disconnected(peer)
