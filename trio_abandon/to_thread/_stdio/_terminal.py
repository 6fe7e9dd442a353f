"""Where terminals and pipes differ between systems: long lines, and typing ahead."""

from __future__ import annotations

import os
import stat
import sys

if sys.platform == "win32":  # pragma: no cover
    import _winapi
    import ctypes
    import msvcrt
    import struct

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

    def end_console_read() -> None:
        """Press Enter for the user, so that a worker's read returns the line so far.

        ``CancelIoEx`` would free the worker too. But the console can go on editing the
        cancelled read's line, and then swallows the next answer.
        """
        # An INPUT_RECORD: a key event, key down, once, VK_RETURN and its scan code, the
        # character, and no modifiers.
        enter = struct.pack("HxxiHHHHI", 1, True, 1, 0x0D, 0x1C, ord("\r"), 0)
        with open("CONIN$", "r+b", buffering=0) as console:  # stdin may be read-only
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(console.fileno()))
            written = ctypes.byref(ctypes.c_ulong())
            if not ctypes.windll.kernel32.WriteConsoleInputW(handle, enter, 1, written):
                raise ctypes.WinError()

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

    def end_console_read() -> None:
        """No read stays behind on POSIX, where a terminal can be polled."""
