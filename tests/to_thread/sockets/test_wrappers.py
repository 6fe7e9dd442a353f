"""The wrappers beside other code that wraps the same methods, and in a new process."""

import functools
import socket
from unittest import mock

import pytest

from trio_abandon.to_thread._sockets import _wrappers

from ...helpers import PATIENCE, ROOT, posix_only, run_script
from ..tools import wait_for
from .tools import (
    disconnected,
    error_once_abandoned,
    is_interrupted,
    needs_proc,
    watched,
)

pytestmark = pytest.mark.usefixtures("no_proc")


@pytest.fixture
def unwrapped(monkeypatch):
    """As in a process that has not used the option yet."""
    _wrappers.wrap_methods()
    for owner, name, *_ in _wrappers._METHODS:
        original = vars(owner)[name]
        while hasattr(original, "_is_interruptible"):
            original = original.__wrapped__
        monkeypatch.setattr(owner, name, original)


def plain(real, calls):
    def recv(self, *args):
        calls.append(args)
        return real(self, *args)

    return recv


def with_wraps(real, calls):
    return functools.wraps(real)(plain(real, calls))


def descriptor(real, calls):
    return functools.partialmethod(plain(real, calls))


def is_freed(server):
    ours, _ = server.pair()
    return is_interrupted(error_once_abandoned(lambda: ours.recv(1)))


@pytest.mark.parametrize("theirs", ["first", "second"])
@pytest.mark.parametrize("wrap", [plain, with_wraps, descriptor])
def test_another_wrapper_comes_and_goes(wrap, theirs, server, unwrapped):
    calls = []
    if theirs == "second":
        assert is_freed(server)
    with mock.patch.object(socket.socket, "recv", wrap(socket.socket.recv, calls)):
        assert is_freed(server)
        once = vars(socket.socket)["recv"]
        assert is_freed(server)
        assert vars(socket.socket)["recv"] is once
        ours, peer = server.pair()
        peer.send(b"x")
        assert ours.recv(2) == b"x"
    assert is_freed(server)
    assert calls == [(1,), (1,), (2,)]


def test_a_plugin_that_forbids_the_network_still_does(server, unwrapped):
    forbid = mock.Mock(side_effect=RuntimeError("no network"))
    with mock.patch.object(socket.socket, "connect", forbid), socket.socket() as sock:
        error = watched(lambda: sock.connect(server.address)).exception(PATIENCE)
    assert str(error) == "no network"
    forbid.assert_called_once_with(server.address)
    watched(server.connect).result(PATIENCE)


@pytest.mark.parametrize("how", ["method", "partial", "TLS"])
def test_a_method_that_was_bound_before_the_first_use(how, server, request, unwrapped):
    ours, peer = server.pair()
    if how == "TLS":
        tls = request.getfixturevalue("tls")
        options = {"server_hostname": "127.0.0.1", "do_handshake_on_connect": False}
        ours = server.stack.enter_context(tls[1].wrap_socket(ours, **options))
        call = [ours.do_handshake]
    else:
        call = [ours.recv, 1] if how == "method" else [functools.partial(ours.recv, 1)]
    future = watched(*call)
    wait_for(lambda: future._call._sockets._wait)
    assert future.cancel()
    assert disconnected(peer)


def test_a_subclass_may_run_its_parents_method(server, unwrapped):
    class Subclass(socket.socket):
        def recv(self, size):
            return watched(super().recv, size).result(PATIENCE).upper()

    ours, peer = server.pair()
    peer.send(b"x")
    with Subclass(fileno=ours.detach()) as sock:
        assert sock.recv(1) == b"X"


def output(body):
    prelude = """
    import os, socket, warnings
    from tests.to_thread.sockets.tools import *
    from tests.to_thread.tools import Gate
    warnings.simplefilter("ignore", DeprecationWarning)  # fork with threads

    def is_freed():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            gate, errors = Gate(), []
            # A send that blocks only later needs the watcher.
            send = lambda: gate() or ours.sendall(bytes(1 << 24))
            future = watched(caught, send, discard=errors.append)
            gate.entered.wait()
            future.cancel()
            gate.open()
            wait_for(lambda: errors)
            return is_interrupted(errors[0])
    """
    done = run_script(prelude + body, cwd=ROOT)
    assert done.stderr == ""
    return done.stdout.split()


@posix_only
@pytest.mark.slow
def test_a_forked_child_frees_its_own_workers_and_not_its_parents():
    assert output("""
    ours, theirs = socket.socketpair()
    reader = blocked(ours.recv, 1)
    cancel_in_vain(blocked(Gate()))
    if (pid := os.fork()) == 0:
        reader.cancel()
        os._exit(not is_freed())
    print(os.waitpid(pid, 0)[1], is_freed())
    with ours, theirs:
        theirs.send(b"x")
        print(reader.result(30))
    """) == ["0", "True", "b'x'"]


@needs_proc
@pytest.mark.slow
def test_a_process_that_may_no_longer_read_its_own_threads():
    assert output("""
    import ctypes
    if os.getuid() == 0:
        os.seteuid(65534)
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE, as a change of user does
    ours, theirs = socket.socketpair()
    with ours, theirs:
        cancel_in_vain(blocked(os.read, ours.fileno(), 1))
        print(is_freed())
    os.seteuid(os.getuid())  # coverage has a file to write
    """) == ["True"]


def test_ctrl_c_in_a_sockets_finalizer_is_not_lost():
    done = run_script("""
        import gc, signal, socket, trio
        from trio_abandon import to_thread

        def finalize(sock):
            signal.raise_signal(signal.SIGINT)

        async def main():
            sock = socket.socket()
            sock.close()
            socket.socket.__del__ = finalize
            await to_thread.run_sync(int, interrupt_sockets=True)
            try:
                del sock
                gc.collect()
                await trio.lowlevel.checkpoint()
            except KeyboardInterrupt:
                print("interrupted")
            del socket.socket.__del__

        trio.run(main)
    """)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")
