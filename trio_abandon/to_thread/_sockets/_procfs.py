"""What Linux says of a thread: the descriptors that it waits on, and whether it ran."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import operator
import os
import re
import struct
import sys
import threading
import time
from collections.abc import Iterator
from itertools import repeat, starmap
from typing import NamedTuple

from ._libc import checked, libc


class Kind(enum.Enum):
    """How a system call names what it waits on."""

    DIRECT = enum.auto()  # its first argument
    POLL = enum.auto()  # an array of `struct pollfd`
    SELECT = enum.auto()  # three sets of bits
    EPOLL = enum.auto()  # a set in the kernel, which outlives the wait


class Wait(NamedTuple):
    kind: Kind | None
    #: Each descriptor, with its inode. Outside an epoll set, only a socket has one.
    descriptors: dict[int, int | None]


RUNNING = Wait(None, {})

#: The numbers of system calls: on x86-64, and in the table that Arm64, RISC-V and
#: LoongArch share.
SYSCALLS = {
    "read": (Kind.DIRECT, 0, 63),
    "write": (Kind.DIRECT, 1, 64),
    "readv": (Kind.DIRECT, 19, 65),
    "writev": (Kind.DIRECT, 20, 66),
    "sendfile": (Kind.DIRECT, 40, 71),
    "connect": (Kind.DIRECT, 42, 203),
    "sendto": (Kind.DIRECT, 44, 206),
    "recvfrom": (Kind.DIRECT, 45, 207),
    "sendmsg": (Kind.DIRECT, 46, 211),
    "recvmsg": (Kind.DIRECT, 47, 212),
    "recvmmsg": (Kind.DIRECT, 299, 243),
    "sendmmsg": (Kind.DIRECT, 307, 269),
    "accept": (Kind.DIRECT, 43, 202),
    "accept4": (Kind.DIRECT, 288, 242),
    "poll": (Kind.POLL, 7, None),
    "ppoll": (Kind.POLL, 271, 73),
    "select": (Kind.SELECT, 23, None),
    "pselect6": (Kind.SELECT, 270, 72),
    "epoll_wait": (Kind.EPOLL, 232, None),
    "epoll_pwait": (Kind.EPOLL, 281, 22),
    "epoll_pwait2": (Kind.EPOLL, 441, 441),
}

_POLLFD = struct.Struct("ihh")
_EPOLL_ENTRY = re.compile(rb"tfd: *(\d+) events: *(\w+) .* ino:(\w+)")
_EPOLLIN_OR_OUT = 0x1 | 0x4
_CHUNK = 4096


@functools.cache
def _kinds() -> dict[int | None, Kind]:
    """This kernel's table, or an empty one if we do not know it.

    A thread that reads its own entry finds itself in ``read``, whose number tells the
    tables apart. The machine's name would mislead us under an emulator.
    """
    with open(_syscall_file(threading.get_native_id()), "rb", buffering=0) as file:
        number = int(file.read(_CHUNK).split()[0])
    for column, read in enumerate(SYSCALLS["read"][1:]):
        if number == read:
            return {numbers[column]: kind for kind, *numbers in SYSCALLS.values()}
    return {}


def wait_of(thread: int) -> Wait | None:
    """What the thread with this native id waits on, or None if the system cannot say.

    Linux refuses once the process has changed its user. The parts are read one after
    another, so they only fit together if the thread stood still meanwhile.
    """
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    try:
        return _read_wait(thread) if _kinds() else None
    except OSError:
        return None


def _read_wait(thread: int) -> Wait:
    number, *fields = _read_file(_syscall_file(thread)).split()
    if number == b"running":
        return RUNNING
    if (kind := _kinds().get(int(number))) is None:
        return Wait(None, {})
    args = [int(field, 16) for field in fields]
    first = ctypes.c_int(args[0]).value  # the rest of an int's register is undefined
    if kind is Kind.EPOLL:
        entries = _EPOLL_ENTRY.findall(_read_file(f"/proc/self/fdinfo/{first}"))
        armed = [entry for entry in entries if int(entry[1], 16) & _EPOLLIN_OR_OUT]
        return Wait(kind, {int(fd): int(inode, 16) for fd, _, inode in armed})
    descriptors = [first]
    if kind is Kind.POLL:
        array = _read_memory(args[0], ctypes.c_uint(args[1]).value * _POLLFD.size)
        descriptors = [fd for fd, _, _ in _POLLFD.iter_unpack(array) if fd >= 0]
    elif kind is Kind.SELECT:
        bits = 0
        for address in filter(None, args[1:4]):
            bits |= int.from_bytes(_read_memory(address, (first + 7) // 8), "little")
        descriptors = [fd for fd in range(first) if bits >> fd & 1]
    return Wait(kind, {fd: socket_inode(fd) for fd in descriptors})


def socket_inode(fd: int) -> int | None:
    """What identifies the socket behind `fd`. None for other files, and off Linux."""
    if sys.platform != "linux":
        return None
    # Not `fstat`, which blocks on a file whose mount hangs.
    link = ctypes.create_string_buffer(64)
    libc().readlink(b"/proc/self/fd/%d" % fd, link, ctypes.c_size_t(63))
    found = re.fullmatch(rb"socket:\[(\d+)\]", link.value)
    return int(found[1]) if found else None


def cpu_time(thread: int) -> int | None:
    """A thread's CPU clock. Two readings are equal only if it did not run between."""
    try:
        return next(_cpu_times(thread))
    except OSError:
        return None


def _cpu_times(thread: int) -> Iterator[int]:
    if sys.platform != "linux":
        raise OSError("no clock for a native thread id")
    # As `pthread_getcpuclockid` has it, which may crash on a thread that has exited.
    return map(time.clock_gettime_ns, repeat(~thread << 3 | 6))


@contextlib.contextmanager
def stays_asleep(thread: int, then: int | None) -> Iterator[Iterator[bool]]:
    """A witness that the thread has not been woken since its CPU time was `then`."""
    fd, buffer = _open(_syscall_file(thread)), ctypes.create_string_buffer(16)
    try:
        # A thread that was woken may not have had a core yet.
        args = fd, buffer, ctypes.c_size_t(len(buffer)), ctypes.c_int64(0)
        asleep = map(len("running\n").__lt__, starmap(libc().pread, repeat(args)))
        has_not_run = map(operator.eq, _cpu_times(thread), repeat(then))
        yield map(operator.and_, asleep, has_not_run)
    finally:
        libc().close(fd)


def _syscall_file(thread: int) -> str:
    return f"/proc/self/task/{thread}/syscall"


def _open(path: str) -> int:
    flags = os.O_RDONLY | os.O_CLOEXEC  # type: ignore[attr-defined, unused-ignore]
    return checked(libc().open(path.encode(), flags))


def _read_file(path: str) -> bytes:
    fd, buffer, chunks = _open(path), ctypes.create_string_buffer(_CHUNK), []
    try:
        while size := checked(libc().read(fd, buffer, ctypes.c_size_t(_CHUNK))):
            chunks.append(buffer[:size])
    finally:
        libc().close(fd)
    return b"".join(chunks)  # type: ignore[arg-type]


def _read_memory(address: int, size: int) -> bytes:
    """Through the kernel, so that memory which was freed meanwhile cannot crash us."""
    buffer, fd = ctypes.create_string_buffer(size), _open("/proc/self/mem")
    try:
        checked(
            libc().pread(fd, buffer, ctypes.c_size_t(size), ctypes.c_int64(address))
        )
    finally:
        libc().close(fd)
    return buffer.raw
