"""The sockets that a thread will read, write or poll when it goes on.

A poll takes microseconds, so no look ever catches a thread in one. And where the socket
is kept, such as in a list or a global, does not tell it from one that is idle in a
pool. The code that the thread has yet to run does: it names the way to the socket.
"""

from __future__ import annotations

import dis
import functools
import gc
import re
import selectors
import socket
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from ._frames import SOCKET_METHODS, attribute, callee, socket_call, source_start
from ._references import is_followed, reach, referents, users_frames

#: How many objects have their attributes looked up for one frame, nearest first.
_NAMED_LIMIT = 500

_PAUSES = {"sleep", "wait", "acquire", "select", "poll"}
_USES = {*SOCKET_METHODS, "select", "poll", "readline", "readinto"} - {"shutdown"}
#: What takes a connection out of a list that is a pool.
_BORROWS = {"pop", "popleft", "popitem"}
#: What hands a socket on by its number, so that its variable is never read again.
_BY_NUMBER = {"fileno", "register", "Popen"}
_COLLECTIONS = (list, dict, set, frozenset, tuple, deque)
_NEVER_FALL_THROUGH = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD"),
)


class _Ahead(NamedTuple):
    """The names in the code that can follow an instruction."""

    #: The variables whose present value it reads.
    variables: frozenset[str]
    #: Those, and attributes.
    names: frozenset[str]


def is_pausing(frame: FrameType) -> bool:
    """Whether the thread waits by choice, and not for its turn on a busy machine."""
    names = callee(frame.f_code, frame.f_lasti)
    return bool(_PAUSES.intersection(names[-1:]) or socket_call(frame))


def next_used(
    sockets: list[socket.socket], innermost: list[FrameType]
) -> list[socket.socket]:
    """Those of `sockets` that these stacks are using, or will use next."""
    found = {id(call.sock) for call in map(socket_call, innermost) if call}
    for frame in users_frames(innermost):
        found.update(_used_by(frame, frame in innermost))
    return [sock for sock in sockets if id(sock) in found]


def still_needed(innermost: list[FrameType]) -> Iterator[object]:
    """The values of the variables that these stacks have not finished with."""
    for frame in users_frames(innermost):
        code, scope = frame.f_code, frame.f_locals
        if _BY_NUMBER.intersection(code.co_names):
            yield from list(scope.values())
        else:
            ahead = _ahead(code, frame.f_lasti, with_call=True)
            yield from _values(ahead.variables, scope)


def _used_by(frame: FrameType, is_innermost: bool) -> dict[int, object]:
    # The call that is under way may itself be the use, as `socks[0].recv(1)` is.
    ahead = _ahead(frame.f_code, frame.f_lasti, with_call=is_innermost)
    names = set(ahead.names)
    roots = list(_values(ahead.variables, frame.f_locals, frame.f_globals))
    # The poll may be in a function or method that the frame calls. Any deeper, and we
    # would come to the insides of a client's pool.
    for function in _named(roots, names).values():
        if type(function) is FunctionType:
            inside = _ahead(function.__code__, 0)
            names |= inside.names
            roots += _values(inside.variables, function.__globals__)
            roots += reach(function.__closure__ or ()).values()
    if not names & _USES:
        return {}
    named = _named(roots, names).values()
    selecting = [
        x for x in named if any(k is selectors.BaseSelector for k in type(x).__mro__)
    ]
    return reach(named) | reach(selecting, containers=True)


def _named(roots: list[object], names: set[str]) -> dict[int, object]:
    """What `roots` lead to through collections, and the attributes called `names`."""
    found: dict[int, object] = {}
    todo = deque(roots)
    while todo and len(found) < _NAMED_LIMIT:
        value = todo.popleft()
        if id(value) in found or not gc.is_tracked(value):
            continue
        found[id(value)] = value
        if issubclass(type(value), _COLLECTIONS):
            todo.extend(() if names & _BORROWS else referents(value))
        elif is_followed(value):
            todo.extend(attribute(value, name) for name in names)
    return found


def _values(names: frozenset[str], *scopes: Mapping[str, object]) -> Iterator[object]:
    for name in names:
        yield next((scope[name] for scope in scopes if name in scope), None)


@functools.lru_cache(maxsize=256)
def _ahead(code: CodeType, offset: int, *, with_call: bool = False) -> _Ahead:
    """Follows every jump, but not the way into an exception handler."""
    steps = list(dis.get_instructions(code))
    places = {step.offset: place for place, step in enumerate(steps)}
    variables: set[str] = set()
    names: set[str] = set()
    #: For each place that was reached, the variables set on every way to it.
    seen: dict[int, frozenset[str]] = {}
    first = places[max(each for each in places if each <= max(offset, 0))]
    if with_call:  # it is compiled from left to right, so it begins where its text does
        starts = list(map(source_start, steps[: first + 1]))
        first = starts.index(starts[first])
    todo = [(first, frozenset[str]())]
    while todo:
        place, stored = todo.pop()
        if place == len(steps) or (place in seen and seen[place] <= stored):
            continue
        stored = seen[place] = stored & seen.get(place, stored)
        step = steps[place]
        if type(step.argval) is CodeType:  # a comprehension or a lambda
            inside = _ahead(step.argval, 0)
            variables |= inside.variables - stored
            names |= inside.names
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.add(step.argval)
        elif step.opcode in (*dis.haslocal, *dis.hasfree, *dis.hasname):
            # From Python 3.13, one instruction may handle two variables.
            both = [step.argval] if isinstance(step.argval, str) else step.argval
            for action, name in zip(
                re.findall("LOAD|STORE", step.opname), both, strict=False
            ):
                if action == "STORE":
                    stored |= set() if step.opname == "STORE_ATTR" else {name}
                elif name not in stored:
                    variables.add(name)
        if step.opcode in dis.hasjrel:
            todo.append((places[step.argval], stored))
        if not step.opname.startswith(_NEVER_FALL_THROUGH):
            todo.append((place + 1, stored))
    return _Ahead(frozenset(variables), frozenset(names | variables))
