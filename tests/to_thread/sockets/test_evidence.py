"""How sure we must be that a worker is blocked, one visit at a time."""

import select
import socket
import sys
import threading

import pytest

from trio_abandon.to_thread._sockets import _audit, _frames, _procfs, _search, _watch
from trio_abandon.to_thread._sockets._bystanders import Survey

from ...helpers import PATIENCE, posix_only
from ..tools import Gate, settle, wait_for
from .tools import blocked, disconnected, is_asleep, linux_only, methods, needs_gil

pytestmark = posix_only


def the_worker():
    [worker] = _audit.workers.values()
    return worker


@methods("portable")
def test_a_frame_must_stay_for_a_while(method, server, monkeypatch):
    monkeypatch.setattr(_search, "READ_STAY", 1000)
    monkeypatch.setattr(_search, "LINGER", 1000)
    ours, peer = server.pair()
    future = blocked(ours.recv, 1)
    interruption = _watch._Interruption(the_worker())
    for _ in range(3):
        interruption.visit(Survey())
    interruption.close()
    assert ours.send(b"?") == peer.send(b"!") == 1
    assert future.result(PATIENCE) == b"!"


@methods("portable")
def test_a_lingering_worker_that_keeps_reading_need_not_stay(
    method, server, monkeypatch
):
    monkeypatch.setattr(_search, "READ_STAY", 0)
    monkeypatch.setattr(_search, "LINGER", 0)
    monkeypatch.setattr(_frames, "is_readable", lambda sock: True)  # a fast server
    ours, peer = server.pair()
    blocked(ours.recv, 1).cancel()
    assert disconnected(peer)


@needs_gil
def test_a_loop_that_has_gone_on_to_another_socket(server):
    pairs = [server.pair(), server.pair()]

    def work():
        for sock, _ in pairs:
            sock.recv(1)

    def current():
        return _frames.socket_call(_frames.innermost_frames()[worker.thread])

    def stays_in(call):
        with _frames.stays_in(worker.thread, call, True) as unmoved:
            return next(unmoved)

    blocked(work)
    worker = the_worker()
    first = current()
    assert stays_in(first)
    pairs[0][1].send(b"!")
    wait_for(lambda: (now := current()) and now.sock is pairs[1][0])
    assert not stays_in(first)
    pairs[1][1].send(b"!")


def test_a_frame_that_is_no_longer_the_innermost():
    thread, frame = threading.get_ident(), sys._getframe()

    def stays():
        with _frames.stays_at(thread, frame, repr(frame)) as unmoved:
            return next(unmoved)

    assert not stays()


@linux_only
def test_a_thread_that_was_woken_but_has_not_run(server, monkeypatch, tmp_path):
    ours, peer = server.pair()
    blocked(ours.recv, 1)
    thread = the_worker().native_thread

    def stays_asleep():
        with _procfs.stays_asleep(thread, _procfs.cpu_time(thread)) as unmoved:
            return next(unmoved)

    wait_for(lambda: is_asleep(thread) and stays_asleep())
    (tmp_path / "syscall").write_text("running\n")
    monkeypatch.setattr(_procfs, "_syscall_file", lambda _: str(tmp_path / "syscall"))
    assert not stays_asleep()
    peer.close()


@pytest.mark.parametrize("blocking", [False, True])
def test_a_call_on_a_non_blocking_socket_is_no_wait(blocking, server):
    """Such as the send with which a worker wakes Trio."""
    sock, search = server.connect(), _search.Search(_audit.Worker("name"))
    sock.setblocking(blocking)
    assert search._may_lose(_frames.SocketCall(sock, True, sys._getframe())) == blocking


@linux_only
@needs_gil
def test_a_sleeping_worker_gets_nothing_more(server):
    """A reply would make it take its dead connection for a good one."""
    (ours, peer), got = server.pair(), []
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 100)  # so it sleeps on
    peer.send(b"reply")
    future = blocked(
        lambda: select.select([ours], [], []) and ours.recv(5), discard=got.append
    )
    future.cancel()
    settle()
    assert got == [b""]


def test_the_error_of_a_freed_worker_has_no_traceback(method, server, caplog):
    ours, _ = server.pair()
    blocked(lambda: ours.recv(1) or ours.send(b"?")).cancel()
    settle()
    assert "BrokenPipeError" in caplog.text
    assert "Traceback" not in caplog.text


@methods("both", "portable")
def test_one_sighting_of_a_held_socket_is_not_enough(method, server, monkeypatch):
    gate = Gate()

    def work():
        with socket.create_connection(server.address) as sock:
            gate(sock)

    blocked(work)
    assert gate.entered.wait(PATIENCE)
    monkeypatch.setattr(_search, "LINGER", 0)
    interruption = _watch._Interruption(the_worker())
    monkeypatch.setattr(_search, "LINGER", 1000)
    interruption.visit(Survey())
    assert not the_worker().has_interrupted
    monkeypatch.setattr(_search, "LINGER", 0)
    interruption.visit(Survey())
    assert the_worker().has_interrupted
    gate.open()
