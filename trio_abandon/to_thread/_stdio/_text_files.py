"""What `sys.stdin` and `sys.stdout` may have been replaced with."""

from __future__ import annotations

import io
from typing import Any

from ..._util._errors import safe_getattr
from .._streams._wrapping import bypasses


def own_buffer(file: object, method: str) -> Any:
    """The binary side of a text file, or None if that would skip its `method`.

    A tee that forwards ``buffer`` along with everything else has no binary side, nor
    has one that keeps some text of its own under that name.
    """
    if bypasses(file, "buffer", method):
        return None
    buffer = safe_getattr(file, "buffer")
    usable = safe_getattr(buffer, "write" if method == "write" else "read") is not None
    return buffer if usable and not isinstance(buffer, io.TextIOBase) else None
