"""What the tests of ``interrupt_sockets`` share."""

import os
import select
import socket
import ssl
import sys
import threading
import time

import pytest

from trio_abandon import to_thread
from trio_abandon.to_thread._sockets import _linux, _watch

from ...helpers import PATIENCE
from ..tools import Gate, settle, wait_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_proc = pytest.mark.skipif(not _linux.CAN_LOOK, reason="needs CPython on Linux")


class Server:
    """The test plays the server, one step at a time."""

    def __init__(self, stack):
        self.stack = stack
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.listener.settimeout(PATIENCE)
        self.address = self.listener.getsockname()

    def url(self, scheme="http"):
        return f"{scheme}://127.0.0.1:{self.address[1]}/"

    def accept(self, context=None):
        peer, _ = self.listener.accept()
        peer.settimeout(PATIENCE)
        if context is not None:
            peer = context.wrap_socket(peer, server_side=True)
        return self.stack.enter_context(peer)

    def connect(self):
        return self.stack.enter_context(socket.create_connection(self.address))

    def pair(self):
        return self.connect(), self.accept()

    def receive(self):
        with socket.create_connection(self.address) as sock:
            sock.sendall(b"?")
            return sock.recv(1)


def read_request(peer):
    data = b""
    while not data.endswith(b"\r\n\r\n"):
        data += (byte := peer.recv(1))
        assert byte


def answer(peer):
    peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")


def disconnected(peer):
    try:
        while peer.recv(65536):
            pass
    except (ConnectionError, ssl.SSLError):
        pass
    return True  # a connection that stays open raises TimeoutError


def intact(ours, peer):
    ours.sendall(b"x")
    return peer.recv(1) == b"x"


def watched(fn, *args, **options):
    return to_thread.submit(fn, *args, interrupt_sockets=True, **options)


def descriptors():
    return len(os.listdir("/dev/fd"))


def is_asleep(native_id):
    if sys.platform != "linux":
        time.sleep(0.05)
        return True
    # A thread that waits for the GIL sleeps too, so we let go of the GIL in between.
    for _ in range(4):
        time.sleep(0.001)
        with open(f"/proc/self/task/{native_id}/stat") as stat:
            if stat.read().rpartition(")")[2].split()[0] != "S":
                return False
    return True


def blocked(fn, *args, interrupt_sockets=True, **options):
    """Submit `fn`, and return its future once it is inside its system call."""
    threads = []

    def work():
        threads.append(threading.get_native_id())
        return fn(*args)

    future = to_thread.submit(work, interrupt_sockets=interrupt_sockets, **options)
    wait_for(lambda: threads and is_asleep(threads[0]))
    assert not future.done(), future.result()
    return future


def caught(fn, *args):
    """Return what `fn` raises."""
    try:
        value = fn(*args)
    except BaseException as exc:
        return exc
    return AssertionError(f"it returned {value!r}")


def error_once_abandoned(fn, *args):
    """Abandon `fn` where it blocks, and return its error."""
    errors = []
    assert blocked(caught, fn, *args, discard=errors.append).cancel()
    settle()
    return errors[0]


def after_abandonment(fn, *args):
    """Return the value of `fn`, in a worker that is abandoned before it gets there."""
    gate, values = Gate(), []
    future = watched(lambda: gate() or fn(*args), discard=values.append)
    assert gate.entered.wait(PATIENCE)
    assert future.cancel()
    gate.open()
    settle()
    return values[0]


def is_interrupted(error):
    return type(error) is to_thread.Interrupted and error.reason == "future cancelled"


def cancel_in_vain(future):
    """Cancel, and return when the watcher has looked at the worker several times."""
    looks, real = [], _watch.SocketWatch.look
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_watch.SocketWatch, "look", lambda self: looks.append(real(self)))
        assert future.cancel()
        wait_for(lambda: len(looks) > 3 or not to_thread.statistics().abandoned)
    assert to_thread.statistics().abandoned, "the worker was freed"


def fill_backlog(stack):
    """A listener on which a connect hangs."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    for _ in range(200):
        sock = stack.enter_context(socket.socket())
        sock.setblocking(False)
        sock.connect_ex(listener.getsockname())
        if not select.select([], [sock], [], 0.05)[1]:
            sock.close()
            return listener
    pytest.skip("this system's backlog does not fill")
