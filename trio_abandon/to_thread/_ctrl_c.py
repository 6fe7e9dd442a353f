"""Ctrl-C protection for the main thread when no Trio run provides it."""

from __future__ import annotations

import signal
import threading
from types import FrameType


class HoldCtrlC:
    """Put off a `KeyboardInterrupt` until the block ends. A second one gets through.

    As in Trio, only Python's default handler is replaced.
    """

    _installed = False
    _pending = False

    def __enter__(self) -> None:
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            self._installed = True
            signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._pending:
            self.__exit__()
        self._pending = True

    def __exit__(self, *exc_info: object) -> None:
        if self._installed and signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt
