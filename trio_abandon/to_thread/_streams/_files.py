"""Blocking reads and writes that behave alike on every kind of binary file.

Python's files agree on little beyond the names of their methods. A buffered ``read``
waits for the full size, and a raw one does not. A non-blocking file says "not yet" with
None, with ``b""`` or with an error. A ``write`` may take only a part. The functions
here run in a worker, and hide those differences from the streams.
"""

from __future__ import annotations

import functools
import io
import math
import os
import selectors
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from ..._util._checks import check_hook

CHUNK_SIZE = 65536

#: Whether pipes and terminals can be polled. If not, a worker just blocks in them.
CAN_POLL = os.name == "posix"

#: On POSIX, `select` refuses this descriptor and all above it.
_FD_SETSIZE = 1024

#: Seconds between reads of a silent serial port, whose own timeout may be 0.
_SERIAL_PAUSE = 0.005

_BUILT_IN = (io.FileIO, io.BufferedReader, io.BufferedWriter)

#: Files that have moved no data when they say that they would block.
_UNBUFFERED = (io.RawIOBase, socket.socket)


# Checking, naming and polling a file.


def check_binary_file(file: Any, method: str, advice_for_text: str) -> None:
    """Accept an open binary file that has ``method``, which is "read" or "write"."""
    # A temporary file's wrapper is no `TextIOBase`, but it has an encoding.
    has_encoding = isinstance(getattr(file, "encoding", None), str)
    if isinstance(file, io.TextIOBase) or has_encoding:
        raise TypeError(
            f"file must be binary, not the text file {file!r}: {advice_for_text}"
        )
    check_method(file, method)
    if isinstance(file, _BUILT_IN):
        allows_method = file.readable if method == "read" else file.writable
        if file.closed or not allows_method():
            raise ValueError(f"file must be open to {method}, and {file!r} is not")


def check_method(file: object, method: str) -> None:
    bound = getattr(file, method, None)
    if bound is None:
        raise TypeError(f"file must have a {method}() method, and {file!r} has none")
    check_hook(f"file.{method}", bound)


def describe(file: object) -> str:
    """Name ``file`` without its ``repr``, which may need a stuck worker's lock."""
    kind = type(file).__name__
    if isinstance(file, _BUILT_IN):
        name = getattr(file, "name", None)
        return kind if name is None else f"{kind} {name}"
    name = getattr(file, "__qualname__", None)  # a generator has its function's
    return name if isinstance(name, str) else kind


def descriptor_of(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except Exception:  # a file with no descriptor may say so in any way
        return None


def poll(file: Any, event: int, timeout: float | None = None) -> bool:
    """Wait until ``file``, or a descriptor, is ready for a `selectors` event."""
    fd = file if isinstance(file, int) else file.fileno()
    with _selector_for(fd) as selector:
        selector.register(fd, event)
        return bool(selector.select(timeout))


def _selector_for(fd: int) -> selectors.BaseSelector:
    """No one selector takes every descriptor.

    epoll refuses regular files, and Windows has only ``select``. On macOS, ``poll``
    refuses terminals and kqueue refuses ``/dev/tty``, so ``select`` is the best there
    as far as it goes.
    """
    if sys.platform == "linux":
        return selectors.PollSelector()
    elif os.name == "nt" or fd < _FD_SETSIZE:  # noqa: RET505
        return selectors.SelectSelector()
    else:
        return selectors.DefaultSelector()


# Telling when a file may be reached by another way than its main method.
#
# We like to call `read1` for `read`, or to use the layer under a file. A subclass
# inherits such ways and a `__getattr__` wrapper forwards them, often unawares. Taking
# one would then skip the decoding, counting or copying that the class exists for.


def owner_of(method: object) -> Any:
    """The object that a method is bound to, which for a wrapper is the inner file."""
    return getattr(method, "__self__", None)


def built_in_owner(file: object, name: str, kind: type) -> Any:
    """If ``file``'s method ``name`` is ``kind``'s own, the object that it acts on."""
    method = getattr(file, name, None)
    owner = owner_of(method)
    if isinstance(owner, kind) and method == getattr(kind, name).__get__(owner, kind):
        return owner
    return None


def bypasses(file: object, shortcut: str, main: str) -> bool:
    """Whether ``file`` has changed its method ``main``, but not ``shortcut``."""
    main_depth, shortcut_depth = _depth(file, main), _depth(file, shortcut)
    if main_depth != math.inf or shortcut_depth != math.inf:
        return main_depth < shortcut_depth
    # Both are forwarded, so the file that they come from decides.
    inner = owner_of(getattr(file, main, None))
    return inner is None or inner is file or bypasses(inner, shortcut, main)


def _depth(file: object, name: str) -> float:
    """How far Python looks for ``name``: the instance, each class, ``__getattr__``."""
    try:
        if name in object.__getattribute__(file, "__dict__"):
            return 0
    except AttributeError:  # it has slots
        pass
    classes = enumerate(type(file).__mro__, 1)
    return next((depth for depth, each in classes if name in vars(each)), math.inf)


# Reading.


def chunk_reader(file: Any) -> Callable[[int], bytes | None]:
    """Return a function that waits for ``file``'s first bytes, and no longer.

    It gives ``b""`` only at the end of the file, and None for "ask again".
    """
    serial = getattr(sys.modules.get("serial"), "SerialBase", None)  # pyserial
    if isinstance(serial, type) and isinstance(owner_of(file.read), serial):
        return functools.partial(_read_serial_port, file)
    method = "read1" if _has_read1(file) else "read"
    return functools.partial(_read_some, file, method)


def _has_read1(file: Any) -> bool:
    """A buffered ``read`` waits for the full size, where ``read1`` does not."""
    if bypasses(file, "read1", "read"):
        return False
    read1 = getattr(file, "read1", None)
    owner = owner_of(file.read)
    if read1 is None or owner_of(read1) is not owner:
        return False
    # The base class has one that only raises.
    return getattr(type(owner), "read1", None) is not io.BufferedIOBase.read1


def _read_some(file: Any, method: str, size: int) -> bytes:
    # Looked up now, because `interrupt_sockets` may have wrapped it meanwhile.
    read = getattr(file, method)
    while True:
        try:
            chunk = read(size)
        except OSError as exc:
            # A buffered `read` drops what it had gathered when it raises.
            owner = owner_of(read)
            can_retry = isinstance(owner, _UNBUFFERED) or (
                isinstance(owner, io.BufferedReader) and method == "read1"
            )
            if not (can_retry and _wait_for_tls(file, exc)):
                raise
            continue
        if chunk == b"" and _may_be_idle(owner_of(read)):
            chunk = file.read(size)  # unlike `read1`, it tells "not yet" from the end
        if isinstance(chunk, bytes):
            return chunk
        if chunk is not None:  # a buffer, which the file may fill again
            return bytes(memoryview(chunk))
        poll(file, selectors.EVENT_READ)


def _may_be_idle(file: object) -> bool:
    """Whether ``b""`` from this file's ``read1`` can mean "not yet"."""
    return (
        isinstance(file, io.BufferedReader)
        and isinstance(file.raw, (io.FileIO, socket.SocketIO))
        and _is_nonblocking(file)
    )


def _is_nonblocking(file: Any) -> bool:
    return sys.platform != "win32" and not os.get_blocking(file.fileno())


def _read_serial_port(port: Any, size: int) -> bytes | None:
    """Its ``read`` waits for the full size, and gives ``b""`` on a timeout.

    A port has no end: one that is unplugged raises.
    """
    chunk = bytes(port.read(max(1, min(port.in_waiting, size))))
    if not chunk:
        time.sleep(_SERIAL_PAUSE)
    return chunk or None


def _wait_for_tls(file: Any, error: OSError) -> bool:
    """If ``error`` is non-blocking TLS saying "not yet", wait for what it needs."""
    ssl = sys.modules.get("ssl")
    if ssl is None or not isinstance(
        error, (ssl.SSLWantReadError, ssl.SSLWantWriteError)
    ):
        return False
    if isinstance(error, ssl.SSLWantReadError):
        poll(file, selectors.EVENT_READ)
    else:
        poll(file, selectors.EVENT_WRITE)
    return True


# Writing.


def write_all(file: Any, data: bytes) -> None:
    """Write the whole of ``data`` through to the OS."""
    target = file
    if (buffered := built_in_owner(file, "write", io.BufferedWriter)) is not None:
        # Go under the buffer: a thread that is stuck with the buffer's lock would
        # abort the interpreter's exit.
        buffered.flush()
        target = buffered.raw
    # After a short write, go on with `bytes`, as a wrapper may need their methods.
    # Copying all the rest each time would be quadratic.
    sent, piece = 0, data
    while piece:
        count = _write_some(target, piece)
        if count:  # after a wait for room, TLS insists on the very same piece
            sent += count
            piece = data[sent : sent + CHUNK_SIZE]
    flush_if_possible(file)


def _write_some(file: Any, data: bytes) -> int:
    """Return how much of ``data`` is done with, which is 0 after a wait for room."""
    write = file.write
    try:
        count = write(data)
    except OSError as exc:
        if isinstance(owner_of(write), _UNBUFFERED) and _wait_for_tls(file, exc):
            return 0
        raise
    if type(count) is int:
        if count <= 0:
            raise OSError(f"write() took none of {len(data)} bytes")
        return min(count, len(data))  # a wrapper may count what it made of them
    # From a raw file, None means "full". One that blocks is never full, so there it
    # comes from a subclass that returns nothing.
    raw = owner_of(write)
    if (
        count is None
        and isinstance(raw, io.RawIOBase)
        and (type(raw) in (io.FileIO, socket.SocketIO) or _is_nonblocking(raw))
    ):
        poll(raw, selectors.EVENT_WRITE)
        return 0
    return len(data)  # it does not count, so it takes everything


def flush_if_possible(file: object) -> None:
    if (flush := getattr(file, "flush", None)) is not None:
        flush()
