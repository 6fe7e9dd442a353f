"""The portable evidence: the socket whose method a thread's innermost frame is calling.

The frame's bytecode names what it calls, such as ``self._sock.recv``. Looking those
names up gives the socket itself, so a socket that is merely in a variable is not taken
for it, and neither is a new socket that has a closed one's number.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import inspect
import logging
import operator
import selectors
import socket
import sys
from collections.abc import Iterator
from itertools import repeat
from types import BuiltinMethodType, CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple, TypeGuard

#: Without the GIL, reading the variables of a running frame can crash the interpreter.
can_read_variables = getattr(sys, "_is_gil_enabled", lambda: True)

_SENDS = {"send", "sendall", "sendto", "sendmsg", "write"}
SOCKET_METHODS = {
    *_SENDS,
    *("recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into"),
    *("read", "connect", "connect_ex", "_accept", "do_handshake", "shutdown"),
}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")


class SocketCall(NamedTuple):
    sock: socket.socket
    sends: bool
    frame: FrameType


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """On Python 3.11, a collection inside `sys._current_frames` can deadlock."""
    pause = sys.version_info < (3, 12) and gc.isenabled()
    try:
        if pause:
            gc.disable()
        yield
    finally:
        if pause:
            gc.enable()


def innermost_frames() -> dict[int, FrameType]:
    with _collector_paused():
        return sys._current_frames()


@contextlib.contextmanager
def stays_at(thread: int, frame: FrameType, place: str) -> Iterator[Iterator[bool]]:
    """A witness that the thread is still where `place`, the frame's `repr`, says.

    That has the line, and the address, which is unique while we hold `frame`.
    """
    snapshots = map(operator.call, repeat(sys._current_frames))
    places = map(repr, map(operator.methodcaller("get", thread), snapshots))
    with _collector_paused():
        yield map(place.__eq__, places)


@contextlib.contextmanager
def is_back_at(thread: int, lines: list[object]) -> Iterator[Iterator[bool]]:
    """A witness that the thread is at these `lines_of`, if only for another round."""
    if (frame := innermost_frames().get(thread)) is None:
        yield repeat(False)
        return
    with stays_at(thread, frame, repr(frame)) as unmoved:
        yield unmoved if lines_of(frame) == lines else repeat(False)


def lines_of(frame: FrameType) -> list[object]:
    return [(each.f_code, each.f_lineno) for each in stack(frame)]


@contextlib.contextmanager
def stays_in(thread: int, call: SocketCall, quiet: bool) -> Iterator[Iterator[bool]]:
    """A witness that the thread is still in `call`, and if `quiet`, has no data yet."""
    has_data = quiet and is_readable(call.sock)
    with stays_at(thread, call.frame, repr(call.frame)) as unmoved:
        # A loop may be back on the same line with another socket.
        now = socket_call(call.frame)
        same = now is not None and now.sock is call.sock
        yield unmoved if same and not has_data else repeat(False)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_logging(frame: FrameType | None) -> bool:
    return any(
        each.f_code.co_name == "handle" and each.f_globals is vars(logging)
        for each in stack(frame)
    )


def is_log_connect(frame: FrameType | None) -> bool:
    """Whether a `logging.handlers.SocketHandler` is making the socket that it keeps."""
    return any(
        each.f_code.co_name == "createSocket"
        and each.f_globals.get("__name__") == "logging.handlers"
        for each in stack(frame)
    )


def socket_call(frame: FrameType | None) -> SocketCall | None:
    """The socket method that `frame` is in the middle of calling, if any."""
    if frame is None or not can_read_variables():
        return None
    names = callee(frame.f_code, frame.f_lasti)
    if not names:
        return None
    value: Any = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    method = names[-1]
    if len(names) == 1 or method not in SOCKET_METHODS:
        # Such as `fn(*args)` or `job.fn(*args)`, where `fn` is `sock.recv`.
        value, names = functools.reduce(attribute, names[1:], value), ()
        while type(value) is functools.partial:
            value = value.func
        if type(value) is not BuiltinMethodType or value.__name__ not in SOCKET_METHODS:
            return None
        value, method = value.__self__, value.__name__
    # It may be on the way: TLS calls `self._sslobj.read`, where `self` is the socket.
    for name in names[1:-1]:
        if not is_socket(value):
            value = attribute(value, name)
    return SocketCall(value, method in _SENDS, frame) if is_socket(value) else None


def is_socket(value: object) -> TypeGuard[socket.socket]:
    return issubclass(type(value), socket.socket)  # a mock can fool `isinstance`


def is_readable(sock: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        try:
            selector.register(sock, selectors.EVENT_READ)
        except (OSError, ValueError):  # the worker has closed it
            return False
        return bool(selector.select(0))


def attribute(value: object, name: str) -> Any:
    """Look it up without running a property or any other code of the user's."""
    found = inspect.getattr_static(value, name, None)
    if type(found) is MemberDescriptorType:
        try:
            return found.__get__(value)
        except (AttributeError, TypeError):  # an empty slot, or `value` is the class
            return None
    return found


@functools.lru_cache(maxsize=256)
def callee(code: CodeType, offset: int) -> tuple[str, ...]:
    """``("a", "b", "c")`` if the instruction at `offset` is the call ``a.b.c(...)``."""
    before = [
        each
        for each in dis.get_instructions(code)
        if each.offset <= offset and each.opname != "EXTENDED_ARG"
    ]
    if not before or not before[-1].opname.startswith(("CALL", "PRECALL")):
        return ()
    call = before.pop()
    # The arguments come last. What is called starts where the call does, in the source.
    while before and not (
        before[-1].opname.startswith((*_ATTRIBUTE_LOADS, *_VARIABLE_LOADS))
        and source_start(before[-1]) == source_start(call)
    ):
        before.pop()
    names: list[str] = []
    for each in reversed(before):
        if each.opname in _ATTRIBUTE_LOADS and not each.is_jump_target:
            names.insert(0, each.argval)
        elif any(load in each.opname for load in _VARIABLE_LOADS):
            # From Python 3.13, one instruction may handle two variables.
            last = each.argval if isinstance(each.argval, str) else each.argval[-1]
            return (last, *names)
        else:
            break
    return ()


def source_start(instruction: dis.Instruction) -> object:
    place = instruction.positions
    return place and (place.lineno, place.col_offset)
