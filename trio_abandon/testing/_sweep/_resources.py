"""The sockets, files and subprocesses that a run opens, and which it leaves open.

For the length of a sweep, the functions that open them are wrapped. An audit hook could
never be removed, and is not shown the file or the process.
"""

from __future__ import annotations

import builtins
import gc
import io
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, update_wrapper
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple

from ..._util._frames import Frame
from .._stacks import Stack, current_stack
from ._clock import SETTLE

#: The variable by which the descendants of a subprocess are known once it has ended.
_MARK = "TRIO_ABANDON_SWEEP"
_marks = itertools.count()

_ORPHANS = "parent of orphans"


class Leak(NamedTuple):
    what: str
    opened_at: Stack
    #: Whether nothing refers to it any more. Otherwise a pool or a cache may have it.
    lost: bool

    def key(self) -> tuple[str, Frame | None]:
        return self.what, self.opened_at[-1] if self.opened_at else None

    def describe(self) -> str:
        if self.what == _ORPHANS:
            return "a subprocess ended, but processes that it had started still ran"
        if self.what == _Process.what:
            return "a subprocess was never waited for"
        if self.what == _Directory.what:
            return "a temporary directory was not removed"
        return f"a {self.what} was left open"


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
        return self._references() == _only_ours()

    def _references(self) -> int:
        return sys.getrefcount(self.value)

    def close(self) -> None:
        with suppress(OSError):
            self.value.close()


@cache
def _only_ours() -> int:
    return _Resource(object(), [])._references()


class _Socket(_Resource):
    what = "socket"

    def is_open(self) -> bool:
        return bool(self.value.fileno() != -1)


# The next three close what they own in a finalizer, which would hide the leak.


class _NamedFile(_Resource):
    """The part of a `tempfile.NamedTemporaryFile` that its methods keep alive."""

    def is_open(self) -> bool:
        return not (self.value.close_called or self.value.file.closed)

    def close(self) -> None:
        with suppress(OSError):
            self.value.close()
            if sys.version_info >= (3, 12):  # which may put off deleting the file
                self.value.cleanup()


class _Directory(_Resource):
    what = "temporary directory"

    def is_open(self) -> bool:
        return bool(self.value._finalizer.alive) and os.path.exists(self.value.name)

    def close(self) -> None:
        with suppress(OSError):
            self.value.cleanup()


class _Archive(_Resource):
    def is_open(self) -> bool:
        return self.value.fp is not None and not self.value._filePassed


class _Process(_Resource):
    what = "subprocess"

    def __init__(self, value: Any, opened_at: Stack, mark: str) -> None:
        super().__init__(value, opened_at)
        self._pid = value.pid
        self._mark = f"{_MARK}={mark}".encode()
        status = _status_of(value.pid)
        self._started = None if status is None else status.started

    def is_open(self) -> bool:
        # No `poll`: whether it has ended by now is a race, and who waited is not.
        return self.value.returncode is None

    def close(self) -> None:
        self.value.kill()
        self.value.wait()
        self.kill_descendants()

    def descendants(self) -> list[int]:
        """The living processes that it started, or that those did. Only Linux tells.

        An orphan has another parent by now. It is known by the group or the session
        that this process led, or else by the mark in its environment.
        """
        if self._started is None:
            return []
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            status = _status_of(pid)
            if status is None or status.has_ended or status.started < self._started:
                continue
            if self._pid in status.leaders or self._mark in _environment_of(pid):
                found.append(pid)
        return found

    def kill_descendants(self) -> None:
        if sys.platform != "win32":
            for pid in self.descendants():
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)


class _Status(NamedTuple):
    has_ended: bool
    #: The process group and the session.
    leaders: tuple[int, int]
    #: In clock ticks since the system's start.
    started: int


def _status_of(pid: int) -> _Status | None:
    if sys.platform == "linux":
        with suppress(OSError):
            # See proc_pid_stat(5). The second field is a name, which may hold anything.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            leaders = int(fields[2]), int(fields[3])
            return _Status(fields[0] in (b"Z", b"X"), leaders, int(fields[19]))
    return None


def _environment_of(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return []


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
        self._processes: list[_Process] = []
        self._descriptors: dict[int, _Resource] = {}
        self._lost: list[Leak] = []
        self._orphans: list[Leak] = []

    def watch_this_thread(self, started_at: Stack) -> None:
        _opener.resources, _opener.started_at = self, started_at

    def leave_this_thread(self) -> None:
        _opener.resources = _opener.started_at = None

    def add(self, value: object, opened_at: Stack) -> None:
        if isinstance(value, _Resource):
            value.opened_at = opened_at
            if isinstance(value, _Process):
                self._processes.append(value)
            else:
                self.objects[value] = None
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

    def usual(self, patience: float) -> Counter[object]:
        """Count what is left open, for each `Leak.key`. Call it for the plain run."""
        self._wait_for_orphans(Counter(), patience)
        return Counter(leak.key() for leak in self._left_open())

    def leaks(self, usual: Counter[object], patience: float) -> list[Leak]:
        """What is left open beyond the `usual` count."""
        if not (self.objects or self._processes or self._descriptors or self._lost):
            return []
        self._wait_for_orphans(usual, patience)
        leaks = _beyond(self._left_open(), usual)
        if not leaks:
            return []
        # An error's traceback often holds the last reference, in a cycle. That is young
        # as a rule, and a full collection takes as long as the process is large. It may
        # take two: without a GIL, a reference that one dropped to another thread's
        # object counts until the next.
        for generation in 1, 2, 2:
            if all(leak.lost for leak in leaks):
                break
            gc.collect(generation)
            leaks = _beyond(self._left_open(), usual)
        for process in self._processes:
            if Leak(_ORPHANS, process.opened_at, True) in leaks:
                process.kill_descendants()
            if (
                process.is_lost()
                and Leak(process.what, process.opened_at, True) in leaks
            ):
                process.close()
            process.value = None  # which lets go of its pipes
        if self._processes:
            # Without a GIL, that takes a collection for the `Popen`, and one for them.
            gc.collect(0)
            gc.collect(0)
        self._processes.clear()
        self.close_lost()
        return leaks

    def _wait_for_orphans(self, usual: Counter[object], patience: float) -> None:
        """A process that has been told to stop takes a moment to do so."""
        deadline = time.monotonic() + patience
        while True:
            self._orphans = [
                Leak(_ORPHANS, process.opened_at, True)
                for process in self._processes
                if not process.is_open() and process.descendants()
            ]
            if not _beyond(self._orphans, usual) or time.monotonic() > deadline:
                return
            time.sleep(SETTLE)

    def _left_open(self) -> list[Leak]:
        self.close_lost()
        held = [*self._processes, *self.objects, *self._descriptors.values()]
        leaks = [Leak(e.what, e.opened_at, e.is_lost()) for e in held if e.is_open()]
        leaks = self._orphans + self._lost + leaks
        # A subprocess comes first, since its pipes leak with it.
        return sorted(leaks, key=lambda leak: leak.what != _Process.what)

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
        result, opened = self._open(args, kwargs)
        resources.add(opened, (_opener.started_at or []) + current_stack())
        return result

    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Make the call. Return its result, and what it has opened."""
        __tracebackhide__ = True
        result = self._function(*args, **kwargs)
        return result, result


class _WatchedInit(_Watched):
    def __init__(
        self, function: Callable[..., Any], kind: type[_Resource] | None = None
    ) -> None:
        super().__init__(function)
        self._kind = kind

    def __get__(self, instance: object, owner: object = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        __tracebackhide__ = True
        self._function(*args, **kwargs)
        if self._kind is None:
            return None, args[0]
        return None, self._kind(args[0], [])


class _WatchedPopen(_WatchedInit):
    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        __tracebackhide__ = True
        mark = f"{os.getpid()}.{next(_marks)}"
        # An environment that the scenario chose stays as it is. As a positional
        # argument, it is the twelfth.
        if sys.platform == "linux" and kwargs.get("env") is None and len(args) < 12:
            kwargs["env"] = os.environ | {_MARK: mark}
        self._function(*args, **kwargs)
        return None, _Process(args[0], [], mark)


_OPENERS: list[tuple[Any, str, Callable[[Any], _Watched]]] = [
    (builtins, "open", _Watched),
    (io, "open", _Watched),
    (os, "open", _Watched),
    (os, "pipe", _Watched),
    (socket.socket, "__init__", _WatchedInit),
    (subprocess.Popen, "__init__", _WatchedPopen),
    *(
        (owner, "__init__", partial(_WatchedInit, kind=kind))
        for owner, kind in [
            (vars(tempfile)["_TemporaryFileCloser"], _NamedFile),
            (tempfile.SpooledTemporaryFile, _Resource),
            (tempfile.TemporaryDirectory, _Directory),
            (zipfile.ZipFile, _Archive),
        ]
    ),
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
