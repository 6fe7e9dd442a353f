"""The watcher's life and cost, and the systems on which it knows less."""

import contextlib
import ctypes
import itertools
import os
import re
import socket
import sys
import types
import weakref

import pytest

from trio_abandon.to_thread._sockets import (
    _bystanders,
    _procfs,
    _search,
    _target,
    _watcher,
)

from ...helpers import ROOT, logged, posix_only, run_script
from ..tools import Gate, settle, wait_for
from .tools import (
    blocked,
    cancel_in_vain,
    disconnected,
    linux_only,
    methods,
    needs_gil,
)

pytestmark = posix_only


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(a) or real(*a))
    return calls


def test_one_watcher_exists_only_while_a_worker_is_abandoned(monkeypatch):
    runs = spy(monkeypatch, _watcher._Watcher, "run")
    for round_ in [1, 2]:
        gates = [Gate() for _ in range(3)]
        futures = [blocked(gate) for gate in gates]
        assert _watcher._watcher is None
        for future in futures:
            cancel_in_vain(future)
        assert len(runs) == round_
        for gate in gates:
            gate.open()
        wait_for(lambda: _watcher._watcher is None)


def test_the_watcher_backs_off(monkeypatch):
    slow = spy(monkeypatch, _watcher._Watcher, "_slow_round")
    cancel_in_vain(blocked(gate := Gate()))
    wait_for(lambda: slow)
    quick, before = spy(monkeypatch, _watcher._Watcher, "_quick_round"), len(slow)
    wait_for(lambda: len(slow) > before + 3)
    assert quick == []
    gate.open()


@linux_only
def test_a_worker_that_has_not_run_is_not_looked_at_again(monkeypatch):
    cancel_in_vain(blocked(gate := Gate()))
    looks = spy(monkeypatch, _search.Search, "look")
    rounds = spy(monkeypatch, _watcher._Watcher, "_slow_round")
    wait_for(lambda: len(rounds) > 10)
    assert len(looks) <= 1
    gate.open()


def test_a_failure_is_logged_once_and_the_watcher_goes_on(server, monkeypatch, caplog):
    error = ValueError("broken")

    def waiters(*args):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(_bystanders.Survey, "waiters", waiters)
        cancel_in_vain(blocked(server.receive))
    settle()
    assert logged(caplog) == [("ERROR", error)]


@needs_gil
def test_no_python_code_runs_between_the_last_check_and_the_shutdown(
    method, server, monkeypatch
):
    """Otherwise the interpreter could switch to the worker there."""
    (ours, peer), events, real = server.pair(), [], _target.Target.shut_down

    def trace(frame, event, arg):
        frame.f_trace_opcodes = True
        events.append("shut" if is_shut(ours) else "python")
        return trace

    def is_shut(sock):
        return ctypes.PyDLL(None).send(sock.fileno(), b"", 0, 0) == -1

    def shut_down(self):
        witness, before = self._witness, sys.gettrace()

        @contextlib.contextmanager
        def recording():
            with witness() as unmoved:
                marks = map(events.append, itertools.repeat("checked"))
                yield map(max, unmoved, map(bool, marks))

        self._witness = recording
        sys.settrace(trace)
        try:
            return real(self)
        finally:
            sys.settrace(before)

    monkeypatch.setattr(_target.Target, "shut_down", shut_down)
    blocked(ours.recv, 1).cancel()
    assert disconnected(peer)
    settle()
    assert events[events.index("shut") - 1] == "checked"


def test_the_audit_hooks_keep_no_event_s_arguments_alive(server):
    blocked(server.receive).cancel()
    settle()
    argument = Gate()
    reference = weakref.ref(argument)
    sys.audit("tests.event", argument)
    del argument
    assert reference() is None


@linux_only
def test_a_reply_that_comes_with_the_shutdown_is_dropped(server):
    """Or the worker would take its dead connection for a good one."""
    (ours, peer), target = server.pair(), _target.Target()
    target.provided(lambda: contextlib.nullcontext([True]), drain=True)
    target.add_socket(ours)
    peer.send(b"reply")
    assert ours.recv(1, socket.MSG_PEEK)
    assert target.shut_down()
    target.clear()
    assert ours.recv(5) == b""


@methods("portable")
def test_windows_cancels_the_read_too(method, server, monkeypatch):
    calls = []

    def library(name):
        return types.SimpleNamespace(
            shutdown=lambda handle, how: calls.append((name, handle.value, how)) or 0,
            CancelIoEx=lambda handle, io: calls.append((name, handle.value, io)) or 1,
        )

    target = _target.Target()
    target.provided(lambda: contextlib.nullcontext([True]), drain=True)
    target.add_socket(server.connect())
    [handle] = target.sockets
    monkeypatch.setattr(_target, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ctypes, "PyDLL", library)
    assert target.shut_down()
    target.clear()
    assert calls == [("ws2_32", handle, socket.SHUT_RDWR), ("kernel32", handle, None)]


@needs_gil
def test_another_system_than_linux(server, monkeypatch):
    monkeypatch.setattr(_procfs, "sys", types.SimpleNamespace(platform="darwin"))
    ours, peer = server.pair()
    assert blocked(ours.recv, 1).cancel()
    assert disconnected(peer)
    settle()


@linux_only
@pytest.mark.parametrize(
    ("read", "numbers"), [(0, [7, 45]), (63, [73, 207]), (3, []), (5000, [])]
)
def test_the_table_is_chosen_by_the_number_of_read(
    read, numbers, tmp_path, monkeypatch
):
    (tmp_path / "syscall").write_text(f"{read} 0x3 0x0")
    monkeypatch.setattr(_procfs, "_syscall_file", lambda _: tmp_path / "syscall")
    kinds = _procfs._kinds.__wrapped__()
    assert bool(kinds) == bool(numbers)
    expected = [_procfs.Kind.POLL, _procfs.Kind.DIRECT][: len(numbers)]
    assert [kinds[number] for number in numbers] == expected


@linux_only
@pytest.mark.parametrize(
    ("column", "header"),
    [(1, "x86_64-linux-gnu/asm/unistd_64.h"), (2, "asm-generic/unistd.h")],
)
def test_the_numbers_are_the_kernels(column, header):
    if not os.path.exists(path := f"/usr/include/{header}"):
        pytest.skip("needs the kernel's headers")
    with open(path) as file:
        found = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", file.read()))
    for name, row in _procfs.SYSCALLS.items():
        assert found.get(name) == (None if row[column] is None else str(row[column]))


def script(body):
    prelude = """
    import os, socket, threading, warnings
    from trio_abandon import to_thread
    from trio_abandon.to_thread._sockets import _procfs
    from tests.to_thread.tools import Gate, settle
    from tests.to_thread.sockets.tools import blocked, cancel_in_vain
    warnings.simplefilter("ignore", DeprecationWarning)  # fork with threads

    def is_freed():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            blocked(ours.recv, 1).cancel()
            theirs.settimeout(30)
            return theirs.recv(1) == b""
    """
    done = run_script(prelude + body, cwd=ROOT)
    assert done.stderr == ""
    return done.stdout.split()


@pytest.mark.slow
def test_a_forked_child_gets_a_watcher_of_its_own():
    assert script("""
    cancel_in_vain(blocked(Gate()))
    if (pid := os.fork()) == 0:
        os._exit(not is_freed())
    print(os.waitpid(pid, 0)[1], is_freed())
    """) == ["0", "True"]


@linux_only
@needs_gil
@pytest.mark.slow
def test_a_process_that_may_no_longer_read_its_own_threads():
    assert script("""
    import ctypes
    print(is_freed())
    if os.getuid() == 0:
        os.seteuid(65534)
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE, as a change of user does
    print(_procfs.wait_of(threading.get_native_id()), is_freed())
    os.seteuid(os.getuid())  # coverage has a file to write
    """) == ["True", "None", "True"]
