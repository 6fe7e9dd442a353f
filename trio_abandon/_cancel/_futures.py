"""Cancelling a `concurrent.futures.Future` when a token is cancelled."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import Any

from trio.lowlevel import start_thread_soon

from .._util._log import logger
from ._latch import Latch


def cancel_when_set(
    latch: Latch[Any], future: Future[Any], cancel: Callable[[], object]
) -> None:
    """Call `cancel` when `latch` is set, unless `future` is done by then."""

    def cancel_and_log() -> None:
        try:
            cancel()
        except Exception:
            logger.exception("could not cancel %r", future)

    def listener(direct: bool) -> None:
        # A handler may have interrupted `future.result()` between its look at the
        # state and its wait. The future's lock is reentrant, so a cancel from here
        # would get in and notify nobody. Another thread has to wait its turn.
        if in_signal_handler():
            start_thread_soon(cancel_and_log, lambda _: None, "cancel a future")
        else:
            cancel_and_log()

    key = object()
    latch.add(key, listener)
    future.add_done_callback(lambda _: latch.remove(key))


def in_signal_handler() -> bool:
    """Look for a handler's mark: it is passed the very frame that it was called on."""
    if threading.current_thread() is not threading.main_thread():
        return False
    frame: FrameType = sys._getframe()
    while (below := frame.f_back) is not None:
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount]
        values = [frame.f_locals.get(name) for name in names]
        if code.co_flags & inspect.CO_VARARGS:
            name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
            if type(varargs := frame.f_locals.get(name)) is tuple:
                values += varargs
        if any(value is below for value in values):
            return True
        frame = below
    return False
