"""The wrappers around the methods of `socket.socket` and `ssl.SSLSocket`.

They are put on the classes when the option is first used, and stay. In any thread but
a worker with the option, they call straight through.
"""

from __future__ import annotations

import enum
import functools
import inspect
import socket
import ssl
import threading
from collections.abc import Callable
from types import BuiltinMethodType, MethodType
from typing import Any

from trio.lowlevel import enable_ki_protection


class Kind(enum.Enum):
    """What a method waits for, or how it ends the connection."""

    READ = enum.auto()
    SEND = enum.auto()
    #: A connect or a TLS handshake.
    CONNECT = enum.auto()
    ACCEPT = enum.auto()
    CLOSE = enum.auto()
    SHUTDOWN = enum.auto()


#: Each method's kind, and which of its arguments can hold ``MSG_DONTWAIT``. The other
#: methods, and the files of ``makefile``, end up in one of these.
_SOCKET_METHODS: dict[str, tuple[Kind, int | None]] = {
    "recv": (Kind.READ, 1),
    "recv_into": (Kind.READ, 2),
    "recvfrom": (Kind.READ, 1),
    "recvfrom_into": (Kind.READ, 2),
    "recvmsg": (Kind.READ, 2),
    "recvmsg_into": (Kind.READ, 2),
    "send": (Kind.SEND, 1),
    "sendall": (Kind.SEND, 1),
    "sendto": (Kind.SEND, 1),
    "sendmsg": (Kind.SEND, 2),
    "sendfile": (Kind.SEND, None),
    "connect": (Kind.CONNECT, None),
    "connect_ex": (Kind.CONNECT, None),
    "accept": (Kind.ACCEPT, None),
    "close": (Kind.CLOSE, None),
    "__del__": (Kind.CLOSE, None),
    "shutdown": (Kind.SHUTDOWN, None),
}
_TLS_METHODS: dict[str, tuple[Kind, int | None]] = {
    "read": (Kind.READ, None),
    "unwrap": (Kind.READ, None),
    "send": (Kind.SEND, None),
    "write": (Kind.SEND, None),
    "do_handshake": (Kind.CONNECT, None),
}
_METHODS = [
    (owner, name, kind, flags_at)
    for owner, table in [
        (socket.socket, _SOCKET_METHODS),
        (ssl.SSLSocket, _TLS_METHODS),
    ]
    for name, (kind, flags_at) in table.items()
    if hasattr(owner, name)  # Windows has no ``recvmsg``
]
_MSG_DONTWAIT = getattr(socket, "MSG_DONTWAIT", 0)


class _Current(threading.local):
    #: In a worker with the option: ``run(kind, sock, may_block, call)``, which makes
    #: the call in the wrapper's place.
    run: Callable[[Kind, socket.socket, bool, Callable[[], Any]], Any] | None = None


current = _Current()


def wrap_methods() -> None:
    """Wrap each method that is not wrapped already.

    Every call with the option checks them all. A test plugin or a tracing agent that
    had wrapped a method before us takes our wrapper away when it restores the original.
    If two threads race here, or someone's wrapper hides ours, a method is wrapped
    twice. That does no harm, since a wrapper inside another calls straight through.
    """
    for owner, name, kind, flags_at in _METHODS:
        method = getattr(owner, name)
        # `functools.wraps` and wrapt both show the mark through a wrapper of theirs.
        if getattr(method, "_is_interruptible", None) is not True:
            method = inspect.getattr_static(owner, name)
            wrapper = _wrap(method, kind, flags_at)
            if name == "__del__":
                wrapper = _holding_off_ctrl_c(wrapper)
            setattr(owner, name, wrapper)


def _wrap(method: Any, kind: Kind, flags_at: int | None) -> Callable[..., Any]:
    inner = method
    if not (inspect.isfunction(method) or isinstance(method, type(str.join))):
        inner = functools.partial(_call_as_attribute, method)
    local = current  # at exit, a socket may be closed after our globals are cleared

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Every thread of the process pays for these lines, so they do no more.
        if local.run is None:
            return inner(*args, **kwargs)
        return in_worker(*args, **kwargs)

    def in_worker(sock: socket.socket, /, *args: Any, **kwargs: Any) -> Any:
        flags = kwargs.get("flags")
        if flags_at is not None and flags_at < len(args):
            flags = args[flags_at]
        may_block = sock.gettimeout() != 0
        if isinstance(flags, int) and flags & _MSG_DONTWAIT:
            may_block = False
        run = current.run
        assert run is not None
        current.run = None  # ``sendfile`` calls ``send``, and that is all one wait
        try:
            call = functools.partial(inner, sock, *args, **kwargs)
            return run(kind, sock, may_block, call)
        finally:
            current.run = run

    vars(wrapper)["_is_interruptible"] = True
    return wrapper


def _holding_off_ctrl_c(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Python drops what a finalizer raises, so have Trio raise a Ctrl-C after it.

    The socket's own finalizer is C code, in which none can land. The other wrappers
    stay open to Ctrl-C, since their calls may block.
    """

    @functools.wraps(wrapper)
    @enable_ki_protection
    def finalize(sock: socket.socket) -> None:
        wrapper(sock)

    return finalize


def _call_as_attribute(
    method: Any, sock: socket.socket, /, *args: Any, **kwargs: Any
) -> Any:
    """Call someone else's stand-in as Python would: a mock, for one, gets no `sock`."""
    if hasattr(type(method), "__get__"):
        method = method.__get__(sock, type(sock))
    return method(*args, **kwargs)


def rebound(fn: Callable[..., object]) -> Callable[..., object]:
    """Return `fn`, with its wrapper if it is a socket's method that lacks one.

    In the first ``run_sync(sock.recv, 100, interrupt_sockets=True)`` of a process, the
    method is bound before there are any wrappers.
    """
    if type(fn) is functools.partial:
        return functools.partial(rebound(fn.func), *fn.args, **fn.keywords)
    if type(fn) is BuiltinMethodType or type(fn) is MethodType:
        sock = fn.__self__
        if isinstance(sock, socket.SocketType):
            inner = getattr(type(sock), getattr(fn, "__name__", ""), None)
            # The name alone is not enough: `fn` may be a subclass's ``super().recv``.
            while (inner := getattr(inner, "__wrapped__", None)) is not None:
                if hasattr(inner, "__get__") and inner.__get__(sock) == fn:
                    method: Callable[..., object] = getattr(sock, fn.__name__)
                    return method
    return fn
