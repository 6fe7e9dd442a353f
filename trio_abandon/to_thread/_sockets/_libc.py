"""The C library, called without letting go of the GIL.

Each release would let the worker move on while we look at it, and would cost a switch
interval if any thread is busy. Only calls that cannot block may go through here.
"""

from __future__ import annotations

import ctypes
import functools
import os


@functools.cache
def libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None, use_errno=True)


def checked(result: int) -> int:
    """Raise `OSError` if `result` is that of a failed call."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
