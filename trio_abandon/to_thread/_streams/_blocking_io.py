"""Blocking reads and writes that behave alike on every kind of binary file."""

from __future__ import annotations

import functools
import io
import os
import selectors
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from ..._util._errors import safe_getattr
from ._files import CHUNK_SIZE, poll
from ._wrapping import built_in_owner, bypasses, owner_of

#: Seconds between reads of a silent serial port, whose own timeout may be 0.
_SERIAL_PAUSE = 0.005

#: Files that have moved no data when they say that they would block.
_UNBUFFERED = (io.RawIOBase, socket.socket)


def chunk_reader(file: Any) -> Callable[[int], bytes | None]:
    """Return a function that waits for `file`'s first bytes, and no longer.

    It gives ``b""`` only at the end of the file, and None for "ask again".
    """
    serial = safe_getattr(sys.modules.get("serial"), "SerialBase")  # pyserial
    if isinstance(serial, type) and isinstance(owner_of(file.read), serial):
        return functools.partial(_read_serial_port, file)
    read1 = _safe_read1(file)
    return functools.partial(_read_some, file, file.read if read1 is None else read1)


def _safe_read1(file: Any) -> Any:
    """A buffered ``read`` waits for the full size, where ``read1`` does not."""
    if bypasses(file, "read1", "read"):
        return None
    read1 = safe_getattr(file, "read1")
    owner = owner_of(file.read)
    if owner_of(read1) is not owner:
        return None
    if getattr(type(owner), "read1", None) is io.BufferedIOBase.read1:
        return None  # the base class's only raises
    return read1


def _read_some(file: Any, read: Callable[[int], Any], size: int) -> bytes:
    while True:
        try:
            chunk = read(size)
        except OSError as exc:
            # A buffered `read` drops what it had gathered when it raises.
            owner = owner_of(read)
            can_retry = isinstance(owner, _UNBUFFERED) or (
                isinstance(owner, io.BufferedReader) and read != file.read
            )
            if not (can_retry and _wait_for_tls(file, exc)):
                raise
            continue
        if type(chunk) is bytes and not chunk and _may_be_idle(owner_of(read)):
            chunk = file.read(size)  # unlike `read1`, it tells "not yet" from the end
        if chunk is not None:
            return chunk if type(chunk) is bytes else bytes(memoryview(chunk))
        poll(file, selectors.EVENT_READ)


def _may_be_idle(file: object) -> bool:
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
    """If `error` is non-blocking TLS saying "not yet", wait for what it needs."""
    ssl = sys.modules.get("ssl")
    if ssl is None or not isinstance(
        error, (ssl.SSLWantReadError, ssl.SSLWantWriteError)
    ):
        return False
    reads = isinstance(error, ssl.SSLWantReadError)
    poll(file, selectors.EVENT_READ if reads else selectors.EVENT_WRITE)
    return True


def write_all(file: Any, data: bytes) -> None:
    """Write the whole of `data` through to the OS."""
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
        if count := _write_some(target, piece):  # else TLS insists on the same piece
            sent += count
            piece = data[sent : sent + CHUNK_SIZE]
    flush_if_possible(file)


def _write_some(file: Any, data: bytes) -> int:
    """Return how much of `data` is done with, which is 0 after a wait for room."""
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
    if (flush := safe_getattr(file, "flush")) is not None:
        flush()
