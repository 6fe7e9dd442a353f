"""A command's processes on Linux: its whole session.

``timeout``, ``ninja`` and a shell with job control all put their children in process
groups of their own, which stay in the session. No system call signals a session, so we
search for its members.
"""

from __future__ import annotations

import ctypes
import fcntl
import functools
import itertools
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import trio

from .._util._errors import logger

assert sys.platform == "linux" or not TYPE_CHECKING

from ._posix import ASK_TO_STOP, MOMENT, ProcessGroup, start_in_session  # noqa: E402


async def open_tree(command: Any, options: dict[str, Any]) -> ProcessGroup:
    """Start ``command``. Once it has started, there is no checkpoint."""
    if _can_search_sessions():
        return _Session(await start_in_session(command, options), options["stdin"])
    return ProcessGroup(await start_in_session(command, options))


class _Session(ProcessGroup):
    """Every process of the command's session, whichever group it is in."""

    def __init__(self, process: trio.Process, stdin: Any) -> None:
        super().__init__(process)
        stdin = process.stdin or stdin or 0
        fd = stdin if isinstance(stdin, int) else stdin.fileno()
        self._input = _pipe_at("self", fd)
        self._leader = _UncollectedChild(process)
        self._lifeline = _open_lifeline(process.pid)

    async def let_finish(self, grace: float) -> bool:
        # Here we can also tell a filter that needs longer, such as a `sort`.
        deadline = trio.current_time() + grace
        while True:
            with trio.move_on_at(min(trio.current_time() + MOMENT, deadline)):
                await self._wait_for_all({self.process.pid}, await self._members())
                return True
            if not any(map(self._is_finishing, sorted(await self._members()))):
                return False
            if trio.current_time() >= deadline:
                self._warn("wait for a filter", "it outlasted the grace")
                return False

    def _is_finishing(self, pid: int) -> bool:
        """Whether it reads a pipe of the command's making that has no writer left."""
        if _pipe_at(pid, 0) in (None, self._input):
            return False
        try:
            pipe = os.open(f"/proc/{pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            poll = select.poll()
            poll.register(pipe, select.POLLHUP)
            return bool(poll.poll(0))
        finally:
            os.close(pipe)

    async def stop(self) -> None:
        # One signal to the group reaches even a child that is being forked just
        # then. Each process is asked once: to many, a second SIGTERM means "skip
        # your cleanup". One that starts later is probably a part of that cleanup.
        self._signal_group(*ASK_TO_STOP)
        ended = self._known_to_have_ended()
        members = await self._members()
        for pid in members - ended:
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != self.process.pid:
                    self._signal(pid, *ASK_TO_STOP)
        await self._wait_for_all(ended, members)

    async def _wait_for_all(self, ended: set[int], members: set[int]) -> None:
        # A process may fork after our search and then exit. So we are done only
        # when a search finds none but those that had ended before it began.
        while members - ended:
            for pid in members - ended:
                await self._wait(pid)
            ended, members = members, await self._members()
        await self.process.wait()

    async def kill(self) -> None:
        self._signal_group(signal.SIGKILL)
        ended = self._known_to_have_ended()
        members = await self._members()
        while members - ended:
            killed = [
                pid for pid in members - ended if self._signal(pid, signal.SIGKILL)
            ]
            for pid in killed:
                await self._wait(pid)
            ended, members = members, await self._members()
        await self.process.wait()

    def close(self) -> None:
        # A search takes time, and can miss a process that keeps handing over to a
        # new child. A signal to the group cannot.
        self._signal_group(signal.SIGKILL)
        self._lifeline.close()
        self._leader.collect()

    def _owns_number(self) -> bool:
        return self._leader.holds_its_number() or super()._owns_number()

    def _known_to_have_ended(self) -> set[int]:
        if self.process.returncode is None:
            return set()
        return {self.process.pid}

    async def _members(self) -> set[int]:
        try:
            sessions = await _search.sessions()
        except OSError as error:  # such as having no file descriptor to spare
            self._warn("search for the processes", error)
            return set()
        if not self._owns_number():
            return set()
        return sessions.get(self.process.pid, set())

    @contextmanager
    def _opened(self, pid: int) -> Iterator[int]:
        """Give a pidfd for a member, or raise `ProcessLookupError`.

        Since the search, the member may have exited and a stranger may have got
        its number. A pidfd stays with one process. So we open it first and check
        the session second: it is then either a member's or a dead process's.
        """
        pidfd = _system_call(_PIDFD_OPEN, pid, 0)
        try:
            if os.getsid(pid) != self.process.pid:
                raise ProcessLookupError
            yield pidfd
        finally:
            os.close(pidfd)

    def _signal(self, pid: int, *signals: int) -> bool:
        try:
            with self._opened(pid) as pidfd:
                for number in signals:
                    _system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)
        except ProcessLookupError:
            return False
        except OSError as error:  # such as another user's process, under `sudo`
            self._warn(f"signal process {pid}", error)
            return False
        return True

    async def _wait(self, pid: int) -> None:
        if pid == self.process.pid:
            await self.process.wait()
            return
        with suppress(OSError), self._opened(pid) as pidfd:
            await trio.lowlevel.wait_readable(pidfd)

    def _warn(self, what: str, error: OSError | str) -> None:
        logger.warning(
            "run_process could not %s of %r: %s", what, self.process.args, error
        )


class _UncollectedChild:
    """Keeps the command a zombie after it exits, until `collect` is called.

    Once the last process of a session has been collected, its number is free. A
    stranger could get it and start a session of its own before we look, and we
    would kill that. While the zombie is there, the number is ours.

    `trio.Process` collects its child whenever anyone asks for the exit status, even
    through `repr`, and has no public way to prevent that. It asks through `poll`
    and `wait` of its `subprocess.Popen`, so we replace those two on that object.
    """

    def __init__(self, process: trio.Process) -> None:
        self._popen: subprocess.Popen[bytes] = process._proc
        self._is_held = hasattr(os, "waitid")  # PyPy may lack it
        if self._is_held:
            vars(self._popen).update(poll=self._poll, wait=self._wait)

    def holds_its_number(self) -> bool:
        self._popen.poll()
        return self._is_held

    def _poll(self) -> int | None:
        return self._peek(os.WNOHANG)

    def _wait(self) -> int | None:
        return self._peek(0)

    def _peek(self, flags: int) -> int | None:
        popen = self._popen
        if popen.returncode is not None:
            return popen.returncode
        try:
            status = os.waitid(os.P_PID, popen.pid, os.WEXITED | os.WNOWAIT | flags)
        except ChildProcessError:
            # The program ignores SIGCHLD, or collects all children itself. The
            # status is lost, and `subprocess` then says 0.
            self._is_held = False
            popen.returncode = 0
        else:
            if status is not None and status.si_code == os.CLD_EXITED:
                popen.returncode = status.si_status
            elif status is not None:
                popen.returncode = -status.si_status
        return popen.returncode

    def collect(self) -> None:
        vars(self._popen).pop("poll", None)
        vars(self._popen).pop("wait", None)
        if self._is_held and self._popen.returncode is not None:
            with suppress(ChildProcessError):
                os.waitpid(self._popen.pid, os.WNOHANG)
        self._is_held = False


def _pipe_at(pid: int | str, fd: int) -> str | None:
    """Name the pipe that a process has open as ``fd``, if it is one."""
    with suppress(OSError):
        if (name := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("pipe:"):
            return name
    return None


def _open_lifeline(group: int) -> ExitStack:
    """Have the kernel send SIGTERM to ``group`` if this process dies.

    A closing terminal or a supervisor signals our process group, which the command
    has left. If that kills us, none of our code runs. But our files are closed, and
    a pipe can be told to signal a group when its other end closes. We hold both
    ends and arm both, since either may be closed first. The kernel remembers the
    group itself and not its number, so this reaches no stranger.
    """
    lifeline = ExitStack()
    with suppress(OSError):  # a sandbox may lack this; the command runs anyway
        ends = os.pipe()
        for end in ends:
            lifeline.callback(os.close, end)
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGTERM)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return lifeline


class _SessionSearch:
    """Finds each session's processes, by asking about every process there is.

    A cancel of 500 commands must not make 500 searches in one turn of the loop. So
    callers first let the others ask too, and then share a search. Any search will
    do that began after the caller asked.
    """

    def __init__(self) -> None:
        self._ticks = itertools.count(1)
        self._latest: tuple[int, dict[int, set[int]]] = (0, {})

    async def sessions(self) -> dict[int, set[int]]:
        asked = next(self._ticks)
        await trio.lowlevel.checkpoint()
        began, sessions = self._latest
        if began < asked:
            began, sessions = next(self._ticks), {}
            for name in os.listdir("/proc"):
                if name.isdigit():
                    pid = int(name)
                    try:
                        sessions.setdefault(os.getsid(pid), set()).add(pid)
                    except OSError:
                        pass  # it has gone since the listing
            self._latest = (began, sessions)
        return sessions


_search = _SessionSearch()

# Many builds of Python lack `os.pidfd_open`, having been compiled for old kernels.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _system_call(*args: int) -> int:
    result: int = _libc().syscall(*map(ctypes.c_long, args))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _can_search_sessions() -> bool:
    """It takes ``/proc`` and Linux 5.3, and a sandbox may withhold either."""
    try:
        os.close(_system_call(_PIDFD_OPEN, os.getpid(), 0))
    except OSError:
        return False
    return os.path.exists("/proc/self")
