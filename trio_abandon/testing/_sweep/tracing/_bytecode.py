"""What a frame's position says about its handlers. A trace event does not tell."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType, FrameType

_RETURNS = {dis.opmap.get(name) for name in ("RETURN_VALUE", "RETURN_CONST")}
_CATCH = dis.opmap["PUSH_EXC_INFO"]
_END_OF_HANDLER = bytes([dis.opmap["COPY"], 3, dis.opmap["POP_EXCEPT"]])


def is_returning(frame: FrameType) -> bool:
    """A "return" event also comes for an await, and for an error on its way out."""
    return frame.f_code.co_code[frame.f_lasti] in _RETURNS


def is_catching(frame: FrameType) -> bool:
    """Whether an error is arriving that `sys.exception` does not show yet."""
    return frame.f_code.co_code[frame.f_lasti] == _CATCH


def has_just_caught(frame: FrameType) -> bool:
    """Whether this is the first line of an ``except`` or a ``finally`` for an error."""
    return frame.f_code.co_code[frame.f_lasti - 2] == _CATCH


@lru_cache(maxsize=256)
def handlers_around(code: CodeType, offset: int) -> tuple[int, ...]:
    """Identify the handlers that are at work at `offset`, innermost first.

    A handler is an ``except``, a ``finally`` or the exit of a ``with``, with an error
    in hand. Each is guarded by a few instructions that put the previous error back.
    An instruction that cannot fail, such as a ``try:``, may seem to have none.
    """
    entries = getattr(dis.Bytecode(code), "exception_entries", ())
    seen: set[int] = set()
    handlers: list[int] = []
    only_ready = False  # a `try` that has caught nothing leads to such a guard too
    while True:
        target = next((e.target for e in entries if e.start <= offset < e.end), None)
        if target is None or target in seen:
            return tuple(handlers)
        seen.add(offset := target)
        if code.co_code[target] == _CATCH:
            only_ready = True
        elif code.co_code.startswith(_END_OF_HANDLER, target):
            if not only_ready:
                handlers.append(target)
            only_ready = False
