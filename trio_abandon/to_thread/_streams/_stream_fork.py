"""Keeps a forked child from hanging on a lock that a worker of its parent's holds.

A worker that is blocked in a buffered file holds that file's lock, and in a child
nobody is left to release it. Each `multiprocessing` child closes `sys.stdin` and
flushes `sys.stdout`, so it would hang without ever having touched our streams.
"""

from __future__ import annotations

import io
import socket
import sys
import threading
from typing import Any

from ..._util._errors import safe_getattr

#: By thread id, the file that each worker is in right now, and whether it writes.
files_in_use: dict[int, tuple[object, bool]] = {}

_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_RAW = (io.FileIO, socket.SocketIO)


def unlock_files_in_use() -> None:
    """Run this in the child."""
    for thread in files_in_use.keys() - {threading.get_ident()}:
        for buffer in _buffers_under(*files_in_use.pop(thread)):
            # CPython gives a buffered file a new lock when it is initialised again.
            # That also empties it, of input and output that are the parent's.
            kind: Any = next(each for each in _BUFFERED if isinstance(buffer, each))
            kind.__init__(buffer, buffer.raw)


def _buffers_under(file: object, writes: bool) -> list[Any]:
    if type(file) in _RAW:
        return []
    if (buffer := _system_buffer(file)) is not None:
        return [buffer]
    # A generator or a `gzip` file hides what it reads or writes. Assume the worst,
    # except of a stdin that is a regular file, in which no read stays stuck.
    files = [sys.stdin, sys.__stdin__]
    if writes:
        files = [sys.stdout, sys.__stdout__, sys.stderr, sys.__stderr__]
    buffers = [each for each in map(_system_buffer, files) if each is not None]
    return [each for each in buffers if writes or not each.raw.seekable()]


def _system_buffer(file: object) -> Any:
    """The buffer that `file` is or has, if that is right over an open descriptor."""
    buffer = file if isinstance(file, _BUFFERED) else safe_getattr(file, "buffer")
    raw = safe_getattr(buffer, "raw")
    if issubclass(type(buffer), _BUFFERED) and isinstance(raw, _RAW) and not raw.closed:
        return buffer
    return None
