"""The sockets, files and subprocesses that a run opens, and which it leaves open.

For the length of a run, the functions that open them are wrapped. An audit hook could
never be removed, and is not shown the file or the process.
"""

from __future__ import annotations

import builtins
import gc
import io
import os
import socket
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import update_wrapper
from types import MethodType
from typing import Any, NamedTuple

from .._places import Place, Stack, current_stack


class Leak(NamedTuple):
    what: str
    opened_at: Stack
    #: Whether nothing refers to it any more. Otherwise a pool or a cache may have it.
    lost: bool

    def key(self) -> tuple[str, Place | None]:
        return self.what, self.opened_at[-1] if self.opened_at else None


class _Resource:
    """Keeps the object alive: once finalized, it would look properly closed."""

    what = "file"

    def __init__(self, value: Any, opened_at: Stack) -> None:
        self.value = value
        self.opened_at = opened_at

    def is_open(self) -> bool:
        try:
            return not self.value.closed
        except ValueError:  # detached
            return False

    def is_lost(self) -> bool:
        return self._references() == _ONLY_OURS

    def _references(self) -> int:
        return sys.getrefcount(self.value)

    def close(self) -> None:
        with suppress(OSError):
            self.value.close()


_ONLY_OURS = _Resource(object(), [])._references()


class _Socket(_Resource):
    what = "socket"

    def is_open(self) -> bool:
        return bool(self.value.fileno() != -1)


class _Process(_Resource):
    what = "subprocess"

    def is_open(self) -> bool:
        # No `poll`: whether it has ended by now is a race, and who waited is not.
        return self.value.returncode is None

    def close(self) -> None:
        self.value.kill()
        self.value.wait()


class _Descriptor(_Resource):
    """A bare number, which another file may have by now."""

    what = "file descriptor"

    def __init__(self, value: int, opened_at: Stack) -> None:
        super().__init__(value, opened_at)
        self._stat = os.fstat(value)

    def is_open(self) -> bool:
        try:
            return os.path.samestat(self._stat, os.fstat(self.value))
        except OSError:
            return False

    def is_lost(self) -> bool:
        return False


class _Opener(threading.local):
    #: The run that this thread works for, and where that run started the work.
    resources: Resources | None = None
    started_at: Stack | None = None


_opener = _Opener()


class Resources:
    def __init__(self) -> None:
        #: Sockets and files that were open when last looked at.
        self.objects: dict[_Resource, None] = {}
        self._processes: list[_Resource] = []
        self._descriptors: dict[int, _Resource] = {}
        self._lost: list[Leak] = []

    def watch_this_thread(self, started_at: Stack) -> None:
        _opener.resources, _opener.started_at = self, started_at

    def leave_this_thread(self) -> None:
        _opener.resources = _opener.started_at = None

    def add(self, value: object, opened_at: Stack) -> None:
        if isinstance(value, subprocess.Popen):
            self._processes.append(_Process(value, opened_at))
        elif isinstance(value, int):
            self._descriptors[value] = _Descriptor(value, opened_at)
        elif isinstance(value, tuple):  # a pipe
            for end in value:
                self.add(end, opened_at)
        elif isinstance(value, socket.socket):
            self._descriptors.pop(value.fileno(), None)
            self.objects[_Socket(value, opened_at)] = None
        elif isinstance(value, io.IOBase):
            buffer = getattr(value, "buffer", value)
            raw = getattr(buffer, "raw", buffer)
            if isinstance(raw, io.FileIO) and raw.closefd:
                self._descriptors.pop(raw.fileno(), None)
                self.objects[_Resource(value, opened_at)] = None

    def close_lost(self) -> None:
        """Close what only we keep alive, as its finalizer would have.

        Code may count on that: a peer for its end of file, a reader for a flush.
        """
        for each in list(self.objects):
            lost = each.is_lost()
            if each.is_open():
                if not lost:
                    continue
                # A worker thread may be here too, and only one may count it.
                if self.objects.pop(each, False) is None:
                    self._lost.append(Leak(each.what, each.opened_at, True))
                    each.close()
            self.objects.pop(each, None)

    def left_open(self) -> list[Leak]:
        self.close_lost()
        held = [*self._processes, *self.objects, *self._descriptors.values()]
        leaks = [Leak(e.what, e.opened_at, e.is_lost()) for e in held if e.is_open()]
        # A subprocess comes first, since its pipes leak with it.
        return sorted(self._lost + leaks, key=lambda leak: leak.what != _Process.what)

    def leaks(self, usual: Counter[object]) -> list[Leak]:
        """What is left open beyond the `usual` count for each `Leak.key`."""
        if not _beyond(self.left_open(), usual):
            return []
        gc.collect()  # an error's traceback often holds the last reference, in a cycle
        # Without a GIL, a reference that it dropped to another thread's object counts
        # until the next collection.
        gc.collect()
        leaks = _beyond(self.left_open(), usual)
        for process in self._processes:
            if (
                process.is_lost()
                and Leak(process.what, process.opened_at, True) in leaks
            ):
                process.close()
            process.value = None  # which lets go of its pipes
        self._processes.clear()
        self.close_lost()
        return leaks

    def forget(self) -> None:
        self.objects.clear()
        self._processes.clear()


def _beyond(leaks: list[Leak], usual: Counter[object]) -> list[Leak]:
    counts = Counter(leak.key() for leak in leaks)
    return [leak for leak in leaks if counts[leak.key()] > usual[leak.key()]]


class _Watched:
    """Stands in for a built-in function. Like one, it does not bind as a method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        update_wrapper(self, function, updated=())

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        resources = _opener.resources
        if resources is None:
            return self._function(*args, **kwargs)
        resources.close_lost()
        result = self._function(*args, **kwargs)
        opened_at = (_opener.started_at or []) + current_stack()
        resources.add(self._opened(args, result), opened_at)
        return result

    def _opened(self, args: tuple[object, ...], result: object) -> object:
        return result


class _WatchedInit(_Watched):
    def __get__(self, instance: object, owner: object = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def _opened(self, args: tuple[object, ...], result: object) -> object:
        return args[0]


_OPENERS: list[tuple[Any, str, type[_Watched]]] = [
    (builtins, "open", _Watched),
    (io, "open", _Watched),
    (os, "open", _Watched),
    (os, "pipe", _Watched),
    (socket.socket, "__init__", _WatchedInit),
    (subprocess.Popen, "__init__", _WatchedInit),
]


@contextmanager
def watched_openers() -> Iterator[None]:
    """Threads that no `Resources` watches notice nothing but an extra call."""
    replaced = []
    try:
        for owner, name, watch in _OPENERS:
            original = getattr(owner, name)
            replaced.append((owner, name, original, watched := watch(original)))
            setattr(owner, name, watched)
        yield
    finally:
        for owner, name, original, watched in replaced:
            if getattr(owner, name) is watched:  # or else a mock has its place
                setattr(owner, name, original)
