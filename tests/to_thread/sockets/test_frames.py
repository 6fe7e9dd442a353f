"""Reading the called socket out of a frame. This leans on CPython's bytecode."""

import functools
import socket
import sys
import threading
import types

import pytest

from trio_abandon.to_thread._sockets import _frames

from ...helpers import posix_only
from ..tools import wait_for
from .tools import is_asleep, needs_gil

pytestmark = [posix_only, needs_gil]


class Slotted:
    __slots__ = ("empty", "sock")


class Computed:
    def __init__(self, sock):
        self._get = lambda: sock

    sock = property(lambda self: self._get())


def seen_in(statement, repeats=1):
    """Whether a thread that blocks in `statement` is found to wait on `sock`."""
    sock, peer = socket.socketpair()
    slotted = Slotted()
    slotted.sock = sock
    names = {
        "GLOBAL": sock,
        "holder": types.SimpleNamespace(inner=types.SimpleNamespace(sock=sock)),
        "slotted": slotted,
        "computed": Computed(sock),
        "partial": functools.partial,
    }
    source = f"def block(sock, size=1):\n for _ in range({repeats}):\n  {statement}"
    exec(source, names)
    thread = threading.Thread(target=names["block"], args=[sock])
    with sock, peer:
        peer.sendall(bytes(repeats - 1))
        thread.start()
        wait_for(lambda: is_asleep(thread.native_id))
        call = _frames.socket_call(_frames.innermost_frames()[thread.ident])
        peer.send(b"!")
        thread.join()
    return call is not None and call.sock is sock


@pytest.mark.parametrize("repeats", [1, 200], ids=["cold", "specialised"])
@pytest.mark.parametrize(
    "statement",
    [
        "sock.recv(1)",
        "data = sock.recv(size if size else len(holder.inner.sock.family.name))",
        "sock.recv(*[size])",
        "same = sock; same.recv(size)",
        "GLOBAL.recv(1)",
        "holder.inner.sock.recv(1)",
        "slotted.sock.recv(1)",
        "(holder.inner\n   .sock\n   .recv(\n   size))",
        "recv = sock.recv\n  recv(size)",
        "fn = partial(sock.recv, 1)\n  fn()",
        "(lambda: sock.recv(1))()",
        "len([size, sock.recv(1)])",
    ],
)
def test_the_called_socket_is_found(statement, repeats):
    assert seen_in(statement, repeats), (
        f"the bytecode of Python {sys.version} has changed: see `_frames.callee`"
    )


@pytest.mark.parametrize(
    "statement",
    [
        "[sock][0].recv(1)",
        "computed.sock.recv(1)",
        "(GLOBAL if size else sock).recv(1)",
        "import os; os.read(sock.fileno(), 1)",
        "from os import read; read(sock.fileno(), 1)",
    ],
)
def test_nothing_is_guessed(statement):
    assert not seen_in(statement)


def test_an_empty_slot():
    assert _frames.attribute(Slotted(), "empty") is None
