"""The lists, queues and events that a call made for itself, unlike a pool's."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import queue
import threading
from collections import defaultdict, deque
from types import CodeType, FrameType

from ._frames import callee
from ._references import users_frames

_KINDS = (
    *(list, dict, set, deque, defaultdict),
    *(queue.Queue, queue.LifoQueue, queue.SimpleQueue, threading.Event),
)
_CONSTRUCTORS = {kind.__name__ for kind in _KINDS}
#: What starts a display or a comprehension, which on Python 3.11 is a function.
_BUILDERS = ("BUILD_LIST", "BUILD_SET", "BUILD_MAP", "MAKE_FUNCTION")
_SKIPPED = ("EXTENDED_ARG", "POP_TOP", "POP_ITER")


def made_by(innermost: list[FrameType]) -> dict[int, object]:
    """Those in these stacks' variables that a display or a constructor put there."""
    values = (
        frame.f_locals.get(name)
        for frame in users_frames(innermost)
        for name in _made_variables(frame.f_code)
    )
    return {id(x): x for x in values if any(type(x) is kind for kind in _KINDS)}


@functools.lru_cache(maxsize=256)
def _made_variables(code: CodeType) -> set[str]:
    made: set[str] = set()
    borrowed: set[str] = set()
    steps = [x for x in dis.get_instructions(code) if x.opname not in _SKIPPED]
    displays = {step.positions for step in steps if step.opname in _BUILDERS}
    for before, step in itertools.pairwise(steps):
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            name = step.argval if isinstance(step.argval, str) else step.argval[0]
            called = callee(code, before.offset)[-1:] if "CALL" in before.opname else ()
            # Only a comprehension's loop leaves a value to store.
            is_display = before.positions in displays or before.opname == "END_FOR"
            is_new = is_display or _CONSTRUCTORS.intersection(called)
            # A jump brings another value, as in `pool = given or []`.
            (made if is_new and not step.is_jump_target else borrowed).add(name)
    # A parameter's value and a free variable are the caller's, but `**kwargs` is new.
    parameters, _, kwargs = inspect.getargs(code)
    made.update([kwargs] if kwargs else [])
    return made.difference(borrowed, parameters, code.co_freevars)
