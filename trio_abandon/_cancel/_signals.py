"""Cancelling a token on a signal."""

from __future__ import annotations

import signal
import sys
import threading
from contextlib import AbstractContextManager
from types import FrameType, MethodType
from typing import Any

from trio.lowlevel import enable_ki_protection

from .._util._checks import check_type
from .._util._fork import SignalsHeld, reset_in_child
from ._token import CancelToken, describe_origin

#: What a process gets when its terminal is closed.
if sys.platform == "win32":
    _TERMINAL_CLOSED = signal.SIGBREAK  # also Ctrl-Break
else:
    _TERMINAL_CLOSED = signal.SIGHUP


def cancel_on_signals(
    token: CancelToken, *signals: int
) -> AbstractContextManager[None, None]:
    """Cancel a token when one of ``signals`` arrives, during a ``with`` block.

    ::

        shutdown = CancelToken()
        with cancel_on_signals(shutdown), shutdown.move_on_cancel(grace=10):
            await serve(shutdown)

    The default is SIGINT, SIGTERM, and the signal of a closed terminal: SIGHUP, or on
    Windows SIGBREAK. Unless you name it, a signal that is being ignored stays so, as
    SIGHUP is under ``nohup``. So does a SIGHUP or SIGBREAK that the program handles
    itself, for example to reload its settings.

    The reason is the `signal.Signals` member. A second signal meets the earlier
    handler, so a second Ctrl-C still raises `KeyboardInterrupt`. A second SIGHUP does
    not end the process, since a closing terminal often sends two. The earlier handlers
    are restored on exit, and in a forked child.

    It works with or without Trio, on the main thread only. With Trio, enter it inside
    `trio.run`, or else a second Ctrl-C skips your async cleanup.
    """
    check_type("token", token, CancelToken)
    members = []
    for number in signals or (signal.SIGINT, signal.SIGTERM, _TERMINAL_CLOSED):
        if not isinstance(number, int):
            raise TypeError(f"signals must be signal numbers, not {number!r}")
        try:
            members.append(signal.Signals(number))
        except ValueError:
            raise ValueError(f"signals holds the unknown signal {number!r}") from None
    return _CancelOnSignals(token, list(dict.fromkeys(members)), named=bool(signals))


#: The blocks that are open, oldest first.
_open: list[_CancelOnSignals] = []


def _has_another_use(member: signal.Signals, handler: object) -> bool:
    """Whether a block that was given no signals leaves this one to its handler."""
    if handler is signal.SIG_IGN:
        return True
    if member is not _TERMINAL_CLOSED or handler is signal.SIG_DFL:
        return False
    # To many daemons SIGHUP means "reload". Only another block with the default
    # signals is known to mean "stop" by it.
    return not any(handler == block._handle and not block._named for block in _open)


class _CancelOnSignals:
    def __init__(
        self, token: CancelToken, signals: list[signal.Signals], *, named: bool
    ) -> None:
        self._named = named
        self._token = token
        self._signals = signals
        self._earlier: dict[int, Any] = {}
        self._first = threading.Lock()  # only ever tried, so safe in a handler

    @enable_ki_protection
    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("cancel_on_signals() works on the main thread only")
        if self in _open:
            raise RuntimeError("this cancel_on_signals() block is already open")
        reset_in_child(_close_parents_blocks, _held_during_fork)
        self._earlier.clear()
        _open.append(self)
        for member in self._signals:
            earlier = signal.getsignal(member)
            if not self._named and _has_another_use(member, earlier):
                continue
            # None is a handler that was installed from C and cannot be put back.
            self._earlier[member] = signal.SIG_DFL if earlier is None else earlier
            try:
                signal.signal(member, self._handle)
            except (OSError, ValueError) as exc:
                del self._earlier[member]
                self.__exit__()
                raise ValueError(
                    f"signals holds {member.name}, which cannot be caught"
                ) from exc

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._first.acquire(blocking=False):
            self._token._cancel(signal.Signals(number), describe_origin(frame))
            return
        # Pass it on instead of restoring the handlers here: a block nested in this
        # one may have installed its own since.
        earlier = self._earlier[number]
        if callable(earlier):
            earlier(number, frame)
        elif sys.platform != "win32" and number == signal.SIGHUP:
            # When a terminal closes, the shell sends SIGHUP to its jobs, and the kernel
            # sends another as the shell exits. Nobody is insisting: let cleanup finish.
            pass
        elif earlier == signal.SIG_DFL:
            ours = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, ours)  # the default action was not fatal

    @enable_ki_protection
    def __exit__(self, *exc_info: object) -> None:
        if self not in _open:  # this is a forked child
            return
        # Blocks in different tasks can end in any order. While a later one is open,
        # its handler stays, and restoring ours becomes its job.
        later = _open[_open.index(self) + 1 :]
        _open.remove(self)
        for number, earlier in self._earlier.items():
            for block in later:
                if number in block._earlier:
                    block._earlier[number] = earlier
                    break
            else:
                signal.signal(number, earlier)


_held_during_fork = SignalsHeld(
    lambda: {number for block in _open.copy() for number in block._signals}
)


def _close_parents_blocks() -> None:
    while _open:
        block = _open.pop()
        for number, earlier in block._earlier.items():
            # Leave a handler that the program has installed over ours.
            handler = signal.getsignal(number)
            if type(handler) is MethodType and handler.__self__ is block:
                signal.signal(number, earlier)
