"""Workers that keep their sockets where a pool would, and are still using them."""

import concurrent.futures
import contextlib
import queue
import select
import selectors
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from trio_abandon import to_thread
from trio_abandon.to_thread._sockets import _search, _watcher

from ...helpers import PATIENCE, posix_only
from ..tools import Gate, settle, wait_for
from .tools import (
    blocked,
    cancel_in_vain,
    disconnected,
    intact,
    is_asleep,
    methods,
    watched,
)

pytestmark = posix_only

kept = None


def receive(sock):
    with contextlib.suppress(BlockingIOError):
        return sock.recv(1, socket.MSG_DONTWAIT)


def receive_kept():
    with contextlib.suppress(BlockingIOError):
        return kept.recv(1, socket.MSG_DONTWAIT)


def polls_a_list(connect):
    socks = [connect()]
    while not select.select(socks, [], [], 0)[0]:
        time.sleep(0.01)


def polls_each_in_a_dict(connect):
    socks = {"a": connect()}
    while True:
        for sock in socks.values():
            try:
                return sock.recv(1, socket.MSG_DONTWAIT)
            except BlockingIOError:
                time.sleep(0.01)


def polls_in_a_comprehension(connect):
    socks = {connect()}
    while all(receive(sock) is None for sock in socks):
        threading.Event().wait(0.01)


def polls_a_global_in_a_function(connect):
    global kept
    kept = connect()
    while receive_kept() is None:
        time.sleep(0.01)


def polls_in_a_closure(connect):
    socks = [connect()]

    def is_ready():
        return select.select(socks, [], [], 0)[0]

    while not is_ready():
        time.sleep(0.01)


def polls_in_a_method(connect):
    class Client:
        def is_ready(self):
            return select.select(self.socks, [], [], 0)[0]

    client = Client()
    client.socks = [connect()]
    while not client.is_ready():
        time.sleep(0.01)


def polls_a_selector(connect):
    with selectors.DefaultSelector() as selector:
        selector.register(connect(), selectors.EVENT_READ)
        while not selector.select(0):
            time.sleep(0.01)


def sends_heartbeats(connect):
    socks = [connect()]
    while True:
        time.sleep(0.01)
        for sock in socks:
            sock.sendall(b".")


def joins_a_reader(connect):
    socks = [connect()]
    reader = threading.Thread(target=lambda: socks[0].recv(1))
    reader.start()
    reader.join()


def takes_from_a_readers_queue(connect):
    socks, replies = [connect()], queue.Queue()

    def read():
        for sock in socks:
            replies.put(sock.recv(1))

    reader = threading.Thread(target=read)
    reader.start()
    replies.get()


def maps_over_an_executor(connect):
    socks = [connect()]
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda sock: sock.recv(1), socks))


def leaves_an_executor(connect):
    socks = [connect()]
    with ThreadPoolExecutor() as executor:
        executor.submit(socks[0].recv, 1)


def polls_descriptors(connect):
    socks = [connect() for _ in range(1)]
    poll = select.poll()
    poll.register(socks[0], select.POLLIN)
    while not poll.poll(0):
        time.sleep(0.01)


def rotates_a_queue(connect):
    socks = queue.Queue()
    socks.put(connect())
    while receive(sock := socks.get()) is None:
        socks.put(sock)
        time.sleep(0.01)


def polls_a_nameless_reader(connect):
    socks = [connect()]
    replies = []
    threading.Thread(target=lambda: replies.append(socks[0].recv(1))).start()
    while not replies:
        time.sleep(0.01)


def waits_for_a_child(connect):
    subprocess.run(["cat"], stdin=connect(), check=True)


def check_freed(work, server):
    def connect():
        sock = server.connect()
        sock.sendall(b"?")
        return sock

    future = watched(work, connect)
    assert (peer := server.accept()).recv(1)
    future.cancel()
    settle()
    assert disconnected(peer)


@methods("both", pytest.param("portable", marks=pytest.mark.slow))
@pytest.mark.parametrize(
    "work",
    [
        polls_a_list,
        polls_each_in_a_dict,
        polls_in_a_comprehension,
        polls_a_global_in_a_function,
        polls_in_a_closure,
        polls_in_a_method,
        polls_a_selector,
        sends_heartbeats,
        joins_a_reader,
        takes_from_a_readers_queue,
        maps_over_an_executor,
        leaves_an_executor,
        polls_descriptors,
        rotates_a_queue,
        polls_a_nameless_reader,
        waits_for_a_child,
    ],
)
def test_it_is_freed(work, method, server):
    check_freed(work, server)


@methods("both", "portable")
@pytest.mark.parametrize(
    "wait", [lambda job: job.result(), lambda job: concurrent.futures.wait([job])]
)
def test_its_job_in_a_shared_executor(wait, method, server):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        check_freed(lambda connect: wait(executor.submit(connect().recv, 1)), server)


@methods("both", "portable")
def test_anothers_job_on_a_thread_that_it_started(method, server):
    pool, gate, threads = queue.SimpleQueue(), Gate(), []

    def work(executor):
        pool.put(server.connect())
        threads.append(executor.submit(threading.get_native_id).result())
        gate()

    def borrow():
        sock = pool.get()
        sock.sendall(b"?")
        return sock.recv(1)

    with ThreadPoolExecutor(1) as executor:
        future = watched(work, executor)
        assert gate.entered.wait(PATIENCE)
        job = executor.submit(borrow)
        with server.accept() as peer:
            assert peer.recv(1)
            wait_for(lambda: is_asleep(threads[0]))
            cancel_in_vain(future)
            gate.open()
            peer.sendall(b"!")
            assert job.result(PATIENCE) == b"!"


@methods("both")
@pytest.mark.parametrize("kind", ["list", "queue"])
def test_a_loop_that_borrows_from_a_pool_each_time(kind, method, server):
    idle, pool, gate = [], queue.Queue(), Gate()

    def with_list():
        idle.append(server.connect())
        for _ in range(2):
            sock = idle.pop()
            sock.sendall(b"")
            idle.append(sock)
            gate()

    def with_queue():
        pool.put(server.connect())
        for _ in range(2):
            sock = pool.get()
            sock.sendall(b"")
            pool.put(sock)
            gate()

    future = watched(with_list if kind == "list" else with_queue)
    assert gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    assert intact([*idle, *pool.queue][0], server.accept())
    gate.open()


@methods("both")
def test_a_socket_that_another_thread_will_use_too(method, server):
    socks, gates = [], [Gate(), Gate()]

    def use(gate):
        gate()
        return socks[0].send(b"x")

    future = watched(lambda: (socks.append(server.connect()), use(gates[0])))
    other = to_thread.submit(use, gates[1])
    assert all(gate.entered.wait(PATIENCE) for gate in gates)
    cancel_in_vain(future)
    gates[1].open()
    assert other.result(PATIENCE) == 1
    gates[0].open()


@methods("both")
def test_a_shared_clients_reader_that_it_started(method, server):
    """The worker is stuck on something else, and the reader serves everyone."""
    socks, got, gate = [], [], Gate()

    def read():
        sock = socks[0]
        got.append(sock.recv(1))

    def work():
        socks.append(server.connect())
        reader = threading.Thread(target=read)
        reader.start()
        gate()

    future = watched(work)
    assert gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    server.accept().sendall(b"!")
    wait_for(lambda: got)
    assert got == [b"!"]
    gate.open()


@methods("both")
@pytest.mark.parametrize("how", ["published", "returned", "passed", "defaulted"])
def test_a_list_in_a_variable_may_still_be_a_pool(how, method, server):
    pools, gate = [[]], Gate()

    def published():
        idle = [server.connect()]
        pools[0] = idle
        gate()

    def returned(find=lambda: pools[0]):
        idle = find()
        idle.append(server.connect())
        gate()

    def passed(idle=pools[0]):
        if idle is None:
            idle = []
        idle.append(server.connect())
        gate()

    def defaulted(find=lambda: pools[0]):
        find().append(sock := server.connect())
        idle = find() or []
        gate(idle, sock)

    future = watched(locals()[how])
    assert gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    assert intact(pools[0][0], server.accept())
    gate.open()


@methods("both")
def test_it_need_not_wait_for_a_slow_round(method, server, monkeypatch):
    """Rounds are seconds apart when many workers are stuck."""
    gate = Gate()

    def work():
        socks = [server.connect()]
        gate()
        socks[0].recv(1)

    def slow_round(self):
        self._slow = [each for each in self._slow if not each.worker.ended]
        return 0

    monkeypatch.setattr(_watcher._Watcher, "_slow_round", slow_round)
    monkeypatch.setattr(_search, "LINGER", 0.05)
    blocked(work).cancel()
    assert disconnected(server.accept())
    gate.open()
