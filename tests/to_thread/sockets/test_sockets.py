"""Sockets that the call opens itself, and the refusal of new ones."""

import errno
import http.client
import os
import queue
import socket
import sys
import urllib.request
import weakref

import httpx
import pytest
import requests

from trio_abandon import is_cancellation, to_thread
from trio_abandon.to_thread._sockets import _audit

from ...helpers import PATIENCE, logged, posix_only
from ..tools import Gate, abandon, counts, no_threads, settle, wait_for
from .tools import (
    answer,
    blocked,
    cancel_in_vain,
    descriptors,
    disconnected,
    intact,
    needs_gil,
    read_request,
    watched,
)

pytestmark = posix_only


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", ["urllib", "requests", "pooled requests", "httpx"])
async def test_a_request_ends_and_the_server_sees_it(client, scheme, server, tls):
    url, context = server.url(scheme), tls[0] if scheme == "https" else None
    before = descriptors()
    with requests.Session() as session, httpx.Client(verify=tls[1]) as modern:

        def get():
            if client == "urllib":
                return urllib.request.urlopen(url, context=tls[1])
            if client == "httpx":
                return modern.get(url, timeout=None)
            return session.get(url, verify=tls[2])

        def serve():
            peer = server.accept(context)
            if client == "pooled requests":
                read_request(peer)
                answer(peer)
            read_request(peer)
            return peer

        serving = to_thread.submit(serve)
        if client == "pooled requests":
            assert get().text == "ok"
        await abandon(
            get, when=serving.done, interrupt_sockets=True, wait_on_abandon=PATIENCE
        )
        assert counts() == (0, 0, 0)
        with serving.result() as peer:
            assert disconnected(peer)
    assert descriptors() <= before


def test_a_tls_handshake_ends(server, tls):
    future = watched(
        lambda: urllib.request.urlopen(server.url("https"), context=tls[1])
    )
    assert (peer := server.accept()).recv(1)
    future.cancel()
    assert disconnected(peer)


@pytest.mark.skipif(sys.platform != "linux", reason="Linux drops the SYN")
def test_a_connect_that_hangs_ends(server):
    server.listener.listen(0)
    server.connect()  # fills the backlog
    future = watched(server.receive)
    wait_for(lambda: _audit._owners)
    future.cancel()
    settle()


def test_without_the_option_nothing_is_touched(server):
    got = []
    watched(abs, 1).result()
    future = to_thread.submit(server.receive, discard=got.append)
    (peer := server.accept()).recv(1)
    future.cancel()
    peer.send(b"!")
    settle()
    assert got == [b"!"]


def test_a_call_that_ends_keeps_its_sockets(server):
    future = watched(server.connect)
    ours = future.result()
    assert not future.cancel()
    assert intact(ours, server.accept())


def test_closed_and_dropped_sockets_are_not_held(server):
    gate, refs = Gate(), []

    def work():
        for _ in range(200):
            with socket.create_connection(server.address) as sock:
                refs.append(weakref.ref(sock))
        with pytest.raises(OSError, match="Bad file"):
            sock.connect(server.address)
        gate()

    before, future = descriptors(), watched(work)
    for _ in range(200):
        with server.accept() as peer:
            assert peer.recv(1) == b""
    gate.entered.wait(PATIENCE)
    assert descriptors() <= before
    assert sum(ref() is not None for ref in refs) == 1
    assert len(_audit._owners) < 10
    future.cancel()
    gate.open()


def test_other_sockets_are_not_touched(server, tls, caplog):
    gate, made = Gate(), queue.Queue()
    mine, my_peer = server.connect(), server.accept()

    def work():
        with socket.create_connection(server.address) as sock:
            number = sock.fileno()
        # Its old number now leads to a connection that the worker did not make.
        other = socket.socket(fileno=os.dup2(mine.fileno(), number))
        with tls[1].wrap_socket(
            other, server_hostname="127.0.0.1", do_handshake_on_connect=False
        ):
            made.put(socket.socketpair())
            gate()

    future = watched(work)
    assert gate.entered.wait(PATIENCE)
    server.accept()
    neighbour = watched(server.receive)
    (peer := server.accept()).recv(1)
    future.cancel()
    left, right = made.get()
    with left, right:
        assert intact(left, right)
    assert intact(mine, my_peer)
    peer.send(b"!")
    assert neighbour.result(PATIENCE) == b"!"
    assert logged(caplog) == []
    gate.open()


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("also_watched", [False, True])
def test_a_pooled_connection_goes_to_its_next_sender(also_watched, scheme, server, tls):
    with requests.Session() as session:

        def get():
            return session.get(server.url(scheme), verify=tls[2]).text

        gate = Gate()
        first = watched(lambda: gate(get()))
        read_request(peer := server.accept(tls[0] if scheme == "https" else None))
        answer(peer)
        gate.entered.wait(PATIENCE)
        second = to_thread.submit(get, interrupt_sockets=also_watched)
        read_request(peer)
        first.cancel()
        gate.open()
        answer(peer)
        assert second.result(PATIENCE) == "ok"


def test_an_abandoned_worker_cannot_retry(server, caplog):
    gate, errors = Gate(), []
    pooled = http.client.HTTPConnection(*server.address)
    pooled.sock, peer = server.connect(), server.accept()

    def work():
        gate()
        for attempt in [server.receive, lambda: pooled.request("GET", "/")]:
            try:
                attempt()
            except OSError as exc:
                errors.append(exc)

    future = watched(work)
    gate.entered.wait(PATIENCE)
    future.cancel()
    gate.open()
    settle()
    assert [type(exc) for exc in errors] == [ConnectionAbortedError] * 2
    assert all(map(is_cancellation, errors))
    assert intact(pooled.sock, peer)


def test_hooks_can_still_connect(server):
    gate = Gate()
    future = watched(gate, discard=lambda _: server.connect().sendall(b"x"))
    gate.entered.wait(PATIENCE)
    future.cancel()
    gate.open()
    assert server.accept().recv(1) == b"x"


def pause_after(monkeypatch, method):
    gate, real = Gate(), getattr(_audit.Worker, method)
    monkeypatch.setattr(_audit.Worker, method, lambda *a: gate(real(*a)))
    return gate


@pytest.mark.slow
def test_abandoned_between_the_audit_event_and_the_connect(server, monkeypatch):
    gate = pause_after(monkeypatch, "_use")
    future = watched(server.receive)
    gate.entered.wait(PATIENCE)
    cancel_in_vain(future)
    gate.open()
    settle()


def test_no_thread_for_the_watcher_is_logged(server, monkeypatch, caplog):
    gate = pause_after(monkeypatch, "_use")
    future = watched(server.connect)
    gate.entered.wait(PATIENCE)
    with no_threads():
        assert future.cancel()
    assert [level for level, _ in logged(caplog)] == ["ERROR"]
    gate.open()
    settle()


@needs_gil
@pytest.mark.slow
def test_abandoned_while_tls_takes_over(server, tls, monkeypatch):
    gate = pause_after(monkeypatch, "_start_tls")

    def work():
        with socket.create_connection(server.address) as sock:
            tls[1].wrap_socket(sock, server_hostname="127.0.0.1").close()

    future = watched(work)
    gate.entered.wait(PATIENCE)
    future.cancel()
    assert disconnected(server.accept())
    gate.open()


@pytest.mark.parametrize("reused", [False, True])
def test_the_socket_closes_just_before_the_duplicate(
    reused, method, server, monkeypatch, caplog
):
    (ours, peer), (mine, my_peer), real = server.pair(), server.pair(), socket.dup

    def dup(fd):
        monkeypatch.setattr(socket, "dup", real)
        ours.close()
        if reused:  # by a new socket, as `socket.socket()` would have it
            server.stack.enter_context(socket.socket(fileno=os.dup2(mine.fileno(), fd)))
        return real(fd)

    future = blocked(ours.recv, 1)
    monkeypatch.setattr(socket, "dup", dup)
    cancel_in_vain(future)
    assert ours.fileno() == -1
    assert intact(mine, my_peer)
    assert logged(caplog) == []
    peer.close()


def test_no_descriptor_for_the_duplicate_is_logged(server, monkeypatch, caplog):
    def dup(fd):
        raise OSError(errno.EMFILE, "Too many open files")

    future = blocked(server.receive)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "dup", dup)
        cancel_in_vain(future)
    settle()  # it is tried again
    assert logged(caplog) == [("ERROR", None)]
    assert "Too many open files" in caplog.text


@pytest.mark.parametrize("has_fileno", [False, True])
def test_stand_ins_for_sockets_keep_working(has_fileno, server):
    sent, real = [], server.connect()

    class StandIn:
        sendall = sent.append
        if has_fileno:
            fileno = real.fileno

    conn = http.client.HTTPConnection(*server.address)
    conn.sock = StandIn()
    watched(conn.send, b"hello").result(PATIENCE)
    assert sent == [b"hello"]
