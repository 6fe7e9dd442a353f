"""What the tests of ``interrupt_sockets`` share."""

import math
import os
import socket
import ssl
import sys
import threading
import time

import pytest

from trio_abandon import to_thread
from trio_abandon.to_thread._sockets import _search, _watch

from ...helpers import PATIENCE
from ..tools import wait_for

HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_gil = pytest.mark.skipif(not HAS_GIL, reason="reads another thread's variables")


def methods(*names):
    return pytest.mark.parametrize("method", names, indirect=True)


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


def cancel_in_vain(future):
    """Cancel, and return when the watcher has tried all that it knows, repeatedly."""
    visits, real, late = [], _watch._Interruption.visit, math.inf

    def visit(self, survey):
        start = time.monotonic()
        real(self, survey)
        visits.append(start > late)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_watch._Interruption, "visit", visit)
        assert future.cancel()
        late = time.monotonic() + 2 * _search.LINGER + _search.SEND_STAY
        wait_for(lambda: sum(visits) >= 3 or not to_thread.statistics().abandoned)
    assert to_thread.statistics().abandoned, "the worker was freed"
