"""Finding and resetting the one connection that a thread waits on in C, through /proc.

The system calls here keep the GIL, and none of them can block. Each release would let
the worker move on while we look at it, and cost a switch interval if a thread is busy.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import operator
import os
import re
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain, compress

CAN_LOOK = (
    sys.platform == "linux"
    and sys.implementation.name == "cpython"
    and sys.maxsize > 2**32
)


class _Names(enum.Enum):
    """How a system call names what it waits on."""

    DIRECT = enum.auto()  # its first argument
    POLL = enum.auto()  # an array of `struct pollfd`
    SELECT = enum.auto()  # three sets of bits
    EPOLL = enum.auto()  # a set in the kernel
    RESUMED = enum.auto()  # as the call that it goes on with does


#: The numbers of system calls: on x86-64, and in the table that Arm64, RISC-V and
#: LoongArch share.
SYSCALLS = {
    "read": (_Names.DIRECT, 0, 63),
    "write": (_Names.DIRECT, 1, 64),
    "readv": (_Names.DIRECT, 19, 65),
    "writev": (_Names.DIRECT, 20, 66),
    "sendfile": (_Names.DIRECT, 40, 71),
    "connect": (_Names.DIRECT, 42, 203),
    "sendto": (_Names.DIRECT, 44, 206),
    "recvfrom": (_Names.DIRECT, 45, 207),
    "sendmsg": (_Names.DIRECT, 46, 211),
    "recvmsg": (_Names.DIRECT, 47, 212),
    "poll": (_Names.POLL, 7, None),
    "ppoll": (_Names.POLL, 271, 73),
    "select": (_Names.SELECT, 23, None),
    "pselect6": (_Names.SELECT, 270, 72),
    "epoll_wait": (_Names.EPOLL, 232, None),
    "epoll_pwait": (_Names.EPOLL, 281, 22),
    "epoll_pwait2": (_Names.EPOLL, 441, 441),
    "restart_syscall": (_Names.RESUMED, 219, 128),
}
_POLLFD = struct.Struct("ihh")
_CHUNK = 4096


class NativeThread:
    """A worker, as the kernel sees it. Create it on that worker."""

    def __init__(self) -> None:
        self._id = threading.get_native_id()
        #: Its CPU time at the last look. Until it has run, another would find the same.
        self._looked_at: int | None = None
        #: Its CPU time when it was last spared, and the inode of what it waited on.
        self._spared = (-1, -1)

    def reset_connection(self, is_spared: Callable[[], bool]) -> int | None:
        """If the thread waits on just one connection, reset it and return its inode.

        `is_spared` is asked last. If the thread runs after that, nothing is reset.
        """
        if sys.platform != "linux" or not CAN_LOOK:
            return None
        # As `pthread_getcpuclockid` has it, which may crash once a thread has exited.
        read_clock = functools.partial(time.clock_gettime_ns, ~self._id << 3 | 6)
        try:
            cpu_time = read_clock()
            # Looking again is not just a waste. If someone has closed the socket under
            # the thread, its number is another connection's by now.
            if cpu_time == self._looked_at:
                return None
            self._looked_at = cpu_time
            # Linux refuses this without /proc, or once the process has changed user.
            with _opened(f"/proc/self/task/{self._id}/syscall") as status:
                descriptors = _awaited_descriptors(_read(status))
                # libcurl and event loops also wait on a descriptor that wakes them. The
                # first would send its request again, the others serve other threads.
                if len(descriptors) != 1:
                    return None
                with _connection(descriptors.pop()) as fd:
                    if fd is None:
                        return None
                    inode = os.fstat(fd).st_ino
                    if self._spared[0] == cpu_time and self._spared[1] != inode:
                        return None  # the same wait, and so the number has been reused
                    if is_spared():
                        self._looked_at, self._spared = None, (cpu_time, inode)
                    elif _reset_if_asleep(fd, status, read_clock, cpu_time):
                        return inode
        except (OSError, struct.error):
            self._looked_at = None  # the process may just be out of descriptors
        return None


def _reset_if_asleep(
    fd: int, status: int, read_clock: Callable[[], int], cpu_time: int
) -> bool:
    """Reset `fd`, unless the thread has been woken since it had used `cpu_time`.

    We race with the worker, whose reply may come at any moment. If it could run Python
    between our check and the reset, it could give the connection back to its pool, and
    we would cut off the next borrower. So both happen inside one call of `list`, which
    runs no bytecode and therefore keeps the GIL. A reply that arrives in between is
    dropped by the reset, so that the worker fails and does not pool a dead connection.
    """
    buffer = ctypes.create_string_buffer(16)
    args = status, buffer, ctypes.c_size_t(len(buffer)), ctypes.c_int64(0)
    # A thread that was woken and has not had a core yet shows only as "running".
    sizes = map(operator.call, [functools.partial(_libc().pread, *args)])
    is_asleep = map(len("running\n").__lt__, sizes)
    has_not_run = map(cpu_time.__eq__, map(operator.call, [read_clock]))
    is_unmoved = map(operator.and_, is_asleep, has_not_run)
    steps = reset_steps(fd.__int__)
    return bool(list(chain.from_iterable(compress([steps], is_unmoved))))


def reset_steps(get_fd: Callable[[], int]) -> Iterator[int]:
    """Resets the connection as it is iterated over, and runs no bytecode meanwhile.

    So no other thread can close the socket, and have its number reused, once `get_fd`
    has been asked. After a mere shutdown, a read in C would look like the end of the
    data. A connect to ``AF_UNSPEC`` makes it fail, at both ends. A Unix socket has only
    the shutdown.
    """
    nowhere = bytes(16)
    return chain(
        map(_libc().connect, map(operator.call, [get_fd]), [nowhere], [len(nowhere)]),
        map(_libc().shutdown, map(operator.call, [get_fd]), [int(socket.SHUT_RDWR)]),
    )


def _awaited_descriptors(status: bytes) -> set[int]:
    """Decode a thread's ``syscall`` file: the call's number, and then its arguments."""
    number, *fields = status.split()
    names = None if number == b"running" else _system_calls().get(int(number))
    if names is None:
        return set()
    args = [int(field, 16) for field in fields]
    first = ctypes.c_int(args[0]).value  # the rest of an int's register is undefined
    if names is _Names.RESUMED:
        # Once the process has been suspended, as by Ctrl-Z or a debugger, a `poll`, a
        # sleep and a timed wait for a lock all go on under this number, with their old
        # arguments. Only a `poll` can have 1 as its second: for `futex` that means
        # "wake", for `nanosleep` it is no address, and for `clock_nanosleep` it means
        # an absolute time, and such a sleep keeps its own number.
        if ctypes.c_uint(args[1]).value != 1:
            return set()
        names = _Names.POLL
    if names is _Names.DIRECT:
        return {first}
    if names is _Names.EPOLL:
        with _opened(f"/proc/self/fdinfo/{first}") as file:
            entries = re.findall(rb"tfd: *(\d+) .* ino:(\w+)", _read(file))
        # The set outlives the wait, and an entry can outlive its descriptor.
        if len(entries) == 1 and _inode(int(entries[0][0])) == int(entries[0][1], 16):
            return {int(entries[0][0])}
        return set()
    # Through the kernel, so that memory which was freed meanwhile cannot crash us.
    with _opened("/proc/self/mem") as memory:
        if names is _Names.POLL:
            array = _read(memory, ctypes.c_uint(args[1]).value * _POLLFD.size, args[0])
            return {fd for fd, _, _ in _POLLFD.iter_unpack(array) if fd >= 0}
        bits = 0
        for address in filter(None, args[1:4]):
            bits |= int.from_bytes(_read(memory, (first + 7) // 8, address), "little")
        return {fd for fd in range(first) if bits >> fd & 1}


@functools.cache
def _system_calls() -> dict[int | None, _Names]:
    """This kernel's table, or an empty one if we do not know it.

    A thread that reads its own entry finds itself in ``read``, whose number tells the
    tables apart. The machine's name would mislead us under an emulator.
    """
    with open("/proc/thread-self/syscall", "rb", buffering=0) as file:
        number = int(file.read(_CHUNK).split()[0])
    for column, read in enumerate(SYSCALLS["read"][1:]):
        if number == read:
            return {numbers[column]: names for names, *numbers in SYSCALLS.values()}
    return {}


@contextlib.contextmanager
def _connection(fd: int) -> Iterator[int | None]:
    """A duplicate of `fd`, or None unless it is a connection that a worker may lose."""
    # Under a service manager, standard output is a socket that the whole process needs.
    if sys.platform != "linux" or _inode(fd) in (None, *map(_inode, range(3))):
        yield None
        return
    # Without this flag, a default timeout would make the original non-blocking too.
    flags = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    with contextlib.closing(socket.SocketType(-1, flags, 0, os.dup(fd))) as sock:
        kind = sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
        listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        # An idle event loop waits on nothing but the pair that wakes it.
        wakes_a_loop = (
            sock.family == socket.AF_UNIX
            and not (sock.getsockname() or sock.getpeername())
            and not os.get_blocking(sock.fileno())
        )
        if kind != socket.SOCK_STREAM or listens or wakes_a_loop:
            yield None
        else:
            yield sock.fileno()


def _inode(fd: int) -> int | None:
    """What identifies the socket behind `fd`, or None if it is no socket."""
    # Not `fstat`, which blocks on a file whose mount hangs.
    link = ctypes.create_string_buffer(64)
    _libc().readlink(b"/proc/self/fd/%d" % fd, link, ctypes.c_size_t(63))
    found = re.fullmatch(rb"socket:\[(\d+)\]", link.value)
    return int(found[1]) if found else None


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    flags = os.O_RDONLY | os.O_CLOEXEC  # type: ignore[attr-defined, unused-ignore]
    fd = _checked(_libc().open(path.encode(), flags))
    try:
        yield fd
    finally:
        _libc().close(fd)


def _read(fd: int, size: int = _CHUNK, offset: int = 0) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    count = _libc().pread(fd, buffer, ctypes.c_size_t(size), ctypes.c_int64(offset))
    return buffer.raw[: _checked(count)]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.PyDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
