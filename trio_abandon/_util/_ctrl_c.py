"""Ctrl-C and other signals: kept out of our own code, and let into the user's.

Inside a Trio run, our entry points carry ``@enable_ki_protection``. That would cover
the user's code under them too, which could then not be interrupted: call such code
through the two functions here. Where no run is active, `HoldCtrlC` protects.
"""

from __future__ import annotations

import dis
import inspect
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from types import CodeType, FrameType
from typing import TypeVar, TypeVarTuple

from trio.lowlevel import disable_ki_protection

from ._fork import reset_in_child

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

#: The main thread's lock waits end this often, in seconds. Until one ends, Python runs
#: no handler for a signal that came just before it or landed on another thread, and on
#: Windows before Python 3.14 none for any signal.
_SIGNAL_CHECK = 0.1


def longest_lock_wait() -> float:
    """The most seconds that this thread may block on a lock in one go."""
    on_main = threading.current_thread() is threading.main_thread()
    return _SIGNAL_CHECK if on_main else threading.TIMEOUT_MAX


@disable_ki_protection
def call_interruptibly(fn: Callable[[*Ts], T], *args: *Ts) -> T:
    return fn(*args)


@disable_ki_protection
async def await_interruptibly(async_fn: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
    return await async_fn(*args)


def came_before_the_call(interrupt: KeyboardInterrupt) -> bool:
    """Whether `call_interruptibly` or its twin ran no statement of the user's.

    What was owed to that function, such as a value, is then still owed.
    """
    ours = call_interruptibly.__code__, await_interruptibly.__code__
    catcher = interrupt.__traceback__
    entry = None if catcher is None else catcher.tb_next
    if entry is None or entry.tb_frame.f_code not in ours:
        return True  # it came before our function began
    if entry.tb_lasti < _offset_of("CALL_FUNCTION_EX", entry.tb_frame.f_code):
        return True  # it came in our function, before the call
    # CPython runs signal handlers at the instruction that starts a function.
    called = entry.tb_next
    if called is None:
        return False  # it came during a call into C, or after the call
    return called.tb_lasti <= _offset_of("RESUME", called.tb_frame.f_code)


def _offset_of(opname: str, code: CodeType) -> int:
    found = (each for each in dis.get_instructions(code) if each.opname == opname)
    return next((each.offset for each in found), -1)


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
            reset_in_child(_stop_holding)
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


def _stop_holding() -> None:
    """Another thread forked during the block, which the child will never leave."""
    if isinstance(signal.getsignal(signal.SIGINT), HoldCtrlC):
        signal.signal(signal.SIGINT, signal.default_int_handler)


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
