"""Checking, naming and polling the files that callers give us."""

from __future__ import annotations

import io
import os
import selectors
import sys
from typing import Any

from ..._util._checks import check_hook
from ..._util._errors import safe_getattr, safe_repr

CHUNK_SIZE = 65536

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
        safe_getattr(file, "encoding"), str
    ):
        raise TypeError(
            f"file must be binary, not the text file {safe_repr(file)}:"
            f" {advice_for_text}"
        )
    check_method(file, method)
    if isinstance(file, _BUILT_IN) and (
        file.closed or not (file.readable() if method == "read" else file.writable())
    ):
        raise ValueError(f"file must be open to {method}, and {safe_repr(file)} is not")


def check_method(file: object, method: str) -> None:
    if (bound := safe_getattr(file, method)) is None:
        raise TypeError(
            f"file must have a {method}() method, and {safe_repr(file)} has none"
        )
    check_hook(f"file.{method}", bound)


def describe(file: object) -> str:
    """Name `file` without running its code, which may need a stuck worker's lock."""
    kind = type(file).__name__
    if isinstance(file, _BUILT_IN):
        name = safe_getattr(file, "name")
        return kind if name is None else f"{kind} {name}"
    name = safe_getattr(file, "__qualname__")  # a generator has its function's
    return name if type(name) is str else kind


def poll(file: Any, event: int, timeout: float | None = None) -> bool:
    """Wait until `file`, or a descriptor, is ready for a `selectors` event."""
    with _Selector() as selector:
        selector.register(file, event)
        return bool(selector.select(timeout))
