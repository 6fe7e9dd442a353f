"""Workers that depend on a socket of their own without being blocked on it."""

import contextlib
import queue
import select
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import requests

from trio_abandon.to_thread._sockets import _procfs

from ...helpers import PATIENCE, posix_only
from ..tools import Gate, counts, settle, wait_for
from .tools import (
    cancel_in_vain,
    disconnected,
    intact,
    is_asleep,
    methods,
    read_request,
    watched,
)

pytestmark = posix_only

shared = None


@methods("both", "portable")
def test_a_loop_that_polls_and_sleeps(method, server):
    def work():
        with socket.create_connection(server.address) as sock:
            sock.sendall(b"?")
            sock.setblocking(False)
            while True:
                time.sleep(0.02)
                with contextlib.suppress(BlockingIOError):
                    return sock.recv(1)

    future = watched(work)
    assert (peer := server.accept()).recv(1)
    future.cancel()
    assert disconnected(peer)


@methods("both")
def test_a_loop_that_polls_by_number(method, server):
    def work():
        with socket.create_connection(server.address) as sock:
            sock.sendall(b"?")
            number = sock.fileno()
            while not select.select([number], [], [], 0)[0]:
                time.sleep(0.02)

    future = watched(work)
    assert (peer := server.accept()).recv(1)
    future.cancel()
    assert disconnected(peer)


@methods("both", "portable")
def test_a_thread_of_its_own_does_the_reading(method, server):
    class Client:
        __slots__ = ("closed", "sock")

        def read(self):
            self.sock.sendall(b"?")
            self.sock.recv(1)
            self.sock.close()
            self.closed.set()

    def work():
        client = Client()
        client.sock = socket.create_connection(server.address)
        client.closed = threading.Event()
        reader = threading.Thread(target=client.read, daemon=True)
        reader.start()
        client.closed.wait()

    future = watched(work)
    assert (peer := server.accept()).recv(1)
    future.cancel()
    assert disconnected(peer)


@methods("both", "portable")
def test_an_executor_of_its_own_does_the_reading(method, server):
    def work():
        with socket.create_connection(server.address) as sock:
            with ThreadPoolExecutor() as executor:
                executor.submit(lambda: (sock.send(b"?"), sock.recv(1))).result()

    future = watched(work)
    assert (peer := server.accept()).recv(1)
    future.cancel()
    assert disconnected(peer)


@pytest.mark.parametrize("reader_is_older", [False, True])
def test_a_socket_that_it_handed_to_another_thread(reader_is_older, method, server):
    handed, got, gate = queue.SimpleQueue(), [], Gate()

    def read():
        sock = handed.get()
        got.append(sock.recv(1))

    reader = threading.Thread(target=read)

    def work(known):
        with socket.create_connection(server.address) as sock:
            handed.put(sock)
            gate()

    if reader_is_older:
        reader.start()
    future = watched(work, reader if reader_is_older else None)
    assert gate.entered.wait(PATIENCE)
    if not reader_is_older:
        reader.start()
    wait_for(lambda: is_asleep(reader.native_id))
    cancel_in_vain(future)
    server.accept().send(b"!")
    reader.join()
    assert got == [b"!"]
    gate.open()


@methods("both", "portable")
@pytest.mark.parametrize("client", ["urllib", "requests", "httpx"])
def test_a_reader_that_is_slower_than_the_server(client, method, server):
    gate = Gate()

    def work():
        if client == "urllib":
            with urllib.request.urlopen(server.url()) as response:
                gate(response.read(1))
        elif client == "requests":
            with requests.get(server.url(), stream=True) as response:
                for _ in response.iter_content():
                    return gate()
        else:
            with httpx.Client(verify=False) as pool:
                with pool.stream("GET", server.url()) as response:
                    for _ in response.iter_raw():
                        return gate()
        return None

    future = watched(work)
    read_request(peer := server.accept())
    peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\nfirst")
    assert gate.entered.wait(PATIENCE)
    peer.sendall(b"more")
    future.cancel()
    assert disconnected(peer)
    assert counts() == (0, 0, 1)
    gate.open()


def test_a_socket_in_a_global_is_everyones(method, server):
    gate = Gate()

    def work():
        global shared
        sock = shared = socket.create_connection(server.address)
        gate(sock)

    future = watched(work)
    assert gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    with shared:
        assert intact(shared, server.accept())
    gate.open()


@methods("both")
def test_no_code_of_the_users_objects_is_run(method, server):
    gate, calls = Gate(), []

    class Hostile:
        __hash__ = None

        def __getattribute__(self, *name):
            calls.append(name)

        __bool__ = __eq__ = __len__ = __repr__ = __getattribute__

    def work():
        holder = Hostile()
        with socket.create_connection(server.address) as sock:
            gate(holder, sock)

    future = watched(work)
    assert gate.entered.wait(PATIENCE)
    future.cancel()
    assert disconnected(server.accept())
    assert (calls, counts()) == ([], (0, 0, 1))
    gate.open()


@methods("kernel")
def test_with_no_evidence_what_the_call_opened_is_shut_down(
    method, server, monkeypatch
):
    """As on a free-threaded Python on another system than Linux."""
    monkeypatch.setattr(_procfs, "_kinds", dict)
    future = watched(server.receive)
    assert (peer := server.accept()).recv(1)
    future.cancel()
    settle()
    assert disconnected(peer)
