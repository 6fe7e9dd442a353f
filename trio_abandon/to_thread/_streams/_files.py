"""Blocking reads and writes that behave alike on every kind of binary file."""

from __future__ import annotations

import io
import os
import selectors
import socket
import sys
from typing import Any

from ..._util._checks import check_sync_fn

#: Whether pipes and terminals can be polled. If not, a worker just blocks in them.
CAN_POLL = os.name == "posix"

# epoll refuses regular files, macOS cannot poll a terminal, and Windows has no poll.
if sys.platform == "linux":
    _Selector = selectors.PollSelector
else:  # pragma: no cover
    _Selector = selectors.SelectSelector

_BUILT_IN = (io.FileIO, io.BufferedReader, io.BufferedWriter)


def check_binary_file(file: Any, method: str, advice_for_text: str) -> None:
    """Accept an open binary file that has `method`, which is "read" or "write"."""
    # A temporary file's wrapper is no `TextIOBase`, but it has an encoding.
    if isinstance(file, io.TextIOBase) or isinstance(
        getattr(file, "encoding", None), str
    ):
        raise TypeError(
            f"file must be binary, not the text file {file!r}: {advice_for_text}"
        )
    if not hasattr(file, method):
        raise TypeError(f"file must have a {method}() method, and {file!r} has none")
    check_sync_fn(f"file.{method}", getattr(file, method))
    if isinstance(file, _BUILT_IN) and (
        file.closed or not (file.readable() if method == "read" else file.writable())
    ):
        raise ValueError(f"file must be open to {method}, and {file!r} is not")


def describe(file: object) -> str:
    """Name `file` without running its code, which may need a stuck worker's lock."""
    if isinstance(file, _BUILT_IN):
        return f"{type(file).__name__} {getattr(file, 'name', '')}"
    return str(getattr(file, "__qualname__", type(file).__name__))


def poll(file: Any, event: int, timeout: float | None = None) -> bool:
    """Wait until `file`, or a descriptor, is ready for a `selectors` event."""
    with _Selector() as selector:
        selector.register(file, event)
        return bool(selector.select(timeout))


def read_some(file: Any, size: int) -> bytes:
    """Wait for the first bytes and no longer. Empty only at the end of the file."""
    read = getattr(file, "read1", file.read)
    if getattr(type(file), "read1", None) is io.BufferedIOBase.read1:
        read = file.read  # the base class's only raises
    while True:
        chunk = read(size)
        if chunk == b"" and _is_buffered_and_nonblocking(file):
            chunk = file.read(size)  # unlike `read1`, it tells "not yet" from the end
        if chunk is not None:
            return chunk if type(chunk) is bytes else bytes(memoryview(chunk))
        poll(file, selectors.EVENT_READ)


def _is_buffered_and_nonblocking(file: object) -> bool:
    return (
        sys.platform != "win32"
        and isinstance(file, io.BufferedReader)
        and isinstance(file.raw, (io.FileIO, socket.SocketIO))
        and not os.get_blocking(file.fileno())
    )


def write_all(file: Any, data: bytes) -> None:
    """Write the whole of `data` through to the OS."""
    if type(file) is io.BufferedWriter:
        # A thread that is stuck with the buffer's lock aborts the interpreter's exit.
        file.flush()
        file = file.raw
    rest: bytes | memoryview = data
    while rest:
        count = file.write(rest)
        if count is None and isinstance(file, io.RawIOBase):
            poll(file, selectors.EVENT_WRITE)
        elif type(count) is not int:  # it does not count, so it takes everything
            break
        elif count <= 0:
            raise OSError(f"write() took none of {len(rest)} bytes")
        else:
            rest = memoryview(rest)[count:]
    if hasattr(file, "flush"):
        file.flush()
