"""A command's processes on Windows: a job object.

A process that is in a job starts its children in that job, and this one lets none break
away. Windows also kills them all when our handle closes, even if we are killed.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import wintypes
from typing import TYPE_CHECKING, Any

import trio
from trio.abc import ReceiveStream

assert sys.platform == "win32" or not TYPE_CHECKING

_CREATE_SUSPENDED = 0x4
_PROCESS_TERMINATE = 0x1
_PROCESS_SET_QUOTA = 0x100
_PROCESS_SUSPEND_RESUME = 0x800
_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000
_JOB_OBJECT_BASIC_ACCOUNTING_INFORMATION = 1
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9


async def open_tree(command: Any, options: dict[str, Any]) -> Job:
    """Start ``command``. Once it has started, only a failure is a checkpoint."""
    # It starts suspended, or it could start a child before it is in the job.
    flags = options.get("creationflags", 0)
    options["creationflags"] = flags | _CREATE_SUSPENDED
    handle = _create_job()
    try:
        process = await trio.lowlevel.open_process(command, **options)
        try:
            _assign(handle, process.pid, resume=not flags & _CREATE_SUSPENDED)
        except OSError:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
            raise
    except BaseException:
        _kernel32().CloseHandle(handle)
        raise
    return Job(process, handle)


async def read_what_is_left(stream: ReceiveStream) -> bytes:
    """Read a pipe to its end, which comes at once: all its writers were in the job."""
    return b"".join([chunk async for chunk in stream])


class Job:
    def __init__(self, process: trio.Process, handle: wintypes.HANDLE) -> None:
        self.process = process
        self._handle = handle

    async def let_finish(self, grace: float) -> bool:
        """The shells here wait for every program of a pipeline."""
        return False

    async def stop(self) -> None:
        """Kill, as Trio does, since Windows has no general request to stop.

        Ctrl-Break is none. It reaches only programs on our console, and many of those
        take it for something else: Java prints its threads, and a batch file asks a
        question. A caller who knows the program can send it from ``deliver_cancel``.
        """
        await self.kill()

    async def kill(self) -> None:
        """Kill every process, and wait until all have gone."""
        _check(_kernel32().TerminateJobObject(self._handle, 1))
        await self.process.wait()
        delay = 0.001
        while self._count_processes() > 0:
            await trio.sleep(delay)
            delay = min(delay * 2, 0.02)

    def close(self) -> None:
        _kernel32().CloseHandle(self._handle)

    def _count_processes(self) -> int:
        counts = _Accounting()
        _check(
            _kernel32().QueryInformationJobObject(
                self._handle,
                _JOB_OBJECT_BASIC_ACCOUNTING_INFORMATION,
                ctypes.byref(counts),
                ctypes.sizeof(counts),
                None,
            )
        )
        return int(counts.ActiveProcesses)


def _create_job() -> wintypes.HANDLE:
    handle = wintypes.HANDLE(_check(_kernel32().CreateJobObjectW(None, None)))
    limits = _ExtendedLimits()
    limits.BasicLimitInformation.LimitFlags = _JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    try:
        _check(
            _kernel32().SetInformationJobObject(
                handle,
                _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION,
                ctypes.byref(limits),
                ctypes.sizeof(limits),
            )
        )
    except OSError:
        _kernel32().CloseHandle(handle)
        raise
    return handle


def _assign(job: wintypes.HANDLE, pid: int, *, resume: bool) -> None:
    # Trio holds a handle to the process, so no other process can have its number.
    access = _PROCESS_TERMINATE | _PROCESS_SET_QUOTA | _PROCESS_SUSPEND_RESUME
    process = wintypes.HANDLE(_check(_kernel32().OpenProcess(access, False, pid)))
    try:
        _check(_kernel32().AssignProcessToJobObject(job, process))
        if resume:
            # `subprocess` has closed the thread's handle, which `ResumeThread` needs.
            status = _ntdll().NtResumeProcess(process)
            if status < 0:
                raise ctypes.WinError(_ntdll().RtlNtStatusToDosError(status))
    finally:
        _kernel32().CloseHandle(process)


def _check(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


@functools.cache
def _kernel32() -> ctypes.WinDLL:
    library = ctypes.WinDLL("kernel32", use_last_error=True)
    library.CreateJobObjectW.restype = wintypes.HANDLE
    library.OpenProcess.restype = wintypes.HANDLE
    return library


@functools.cache
def _ntdll() -> ctypes.WinDLL:
    return ctypes.WinDLL("ntdll")


class _Accounting(ctypes.Structure):
    """``JOBOBJECT_BASIC_ACCOUNTING_INFORMATION``"""

    _fields_ = (
        ("Times", wintypes.LARGE_INTEGER * 4),
        ("TotalPageFaultCount", wintypes.DWORD),
        ("TotalProcesses", wintypes.DWORD),
        ("ActiveProcesses", wintypes.DWORD),
        ("TotalTerminatedProcesses", wintypes.DWORD),
    )


class _BasicLimits(ctypes.Structure):
    """``JOBOBJECT_BASIC_LIMIT_INFORMATION``"""

    _fields_ = (
        ("TimeLimits", wintypes.LARGE_INTEGER * 2),
        ("LimitFlags", wintypes.DWORD),
        ("WorkingSetSizes", ctypes.c_size_t * 2),
        ("ActiveProcessLimit", wintypes.DWORD),
        ("Affinity", ctypes.c_size_t),
        ("PriorityClass", wintypes.DWORD),
        ("SchedulingClass", wintypes.DWORD),
    )


class _ExtendedLimits(ctypes.Structure):
    """``JOBOBJECT_EXTENDED_LIMIT_INFORMATION``"""

    _fields_ = (
        ("BasicLimitInformation", _BasicLimits),
        ("IoInfo", ctypes.c_ulonglong * 6),
        ("MemorySizes", ctypes.c_size_t * 4),
    )
