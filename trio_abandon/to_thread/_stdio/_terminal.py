"""Where terminals and pipes differ between systems: long lines, and typing ahead."""

from __future__ import annotations

import os
import stat
import sys
import time

from ..._cancel._latch import Latch

if sys.platform == "win32":  # pragma: no cover
    import _winapi
    import ctypes
    import msvcrt

    def cut_line_length(fd: int, line: bytes) -> int | None:
        return None

    def drop_typed_ahead(fd: int) -> bytes:
        handle = msvcrt.get_osfhandle(fd)
        if os.isatty(fd):
            ctypes.windll.kernel32.FlushConsoleInputBuffer(ctypes.c_void_p(handle))
        elif stat.S_ISFIFO(os.fstat(fd).st_mode):
            try:
                size = _winapi.PeekNamedPipe(handle)[0]
            except BrokenPipeError:  # it is empty, and its writer has gone
                return b""
            assert isinstance(size, int)
            return os.read(fd, size) if size else b""
        return b""

    def cancel_console_read(fd: int, ended: Latch[bool], timeout: float) -> bool:
        """Break off the read that a worker is in, and say whether it has ended."""
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(fd))
        deadline = time.monotonic() + timeout
        # Again and again, because a cancel is lost if it comes before the read begins.
        while not ended.get() and time.monotonic() < deadline:
            ctypes.windll.kernel32.CancelIoEx(handle, None)
            ended.wait_sync(0.01)
        return bool(ended.get())

else:
    import fcntl
    import termios

    #: The most bytes of a line that a terminal keeps, without the newline.
    _LONGEST_LINE = 4095 if sys.platform == "linux" else 1023

    def cut_line_length(fd: int, line: bytes) -> int | None:
        """The terminal's limit, if ``line`` has reached it and so may have been cut.

        While a terminal lets its user edit a line, it keeps that line in a buffer of a
        fixed size. It drops what does not fit, and tells nobody.
        """
        if len(line.removesuffix(b"\n")) != _LONGEST_LINE:
            return None
        local_modes = termios.tcgetattr(fd)[3]
        return _LONGEST_LINE if local_modes & termios.ICANON else None

    def drop_typed_ahead(fd: int) -> bytes:
        """Return what was dropped from a pipe. A terminal does not show it."""
        mode = os.fstat(fd).st_mode
        if os.isatty(fd):
            termios.tcflush(fd, termios.TCIFLUSH)
        elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            size = fcntl.ioctl(fd, termios.FIONREAD, bytes(4))
            return os.read(fd, int.from_bytes(size, sys.byteorder))
        return b""

    def cancel_console_read(fd: int, ended: Latch[bool], timeout: float) -> bool:
        """No read stays behind on POSIX, where a terminal can be polled."""
        return False
