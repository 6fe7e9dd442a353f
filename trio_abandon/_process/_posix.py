"""A command's processes on Unix: its process group.

The command starts as the leader of a new session, and so of a new process group. Both
have the command's process number, and its descendants inherit both, even as orphans.

A group alone would not do. It would be a background job of our terminal, where a read
stops a process until someone brings it to the foreground. A session has no terminal,
so opening ``/dev/tty`` fails at once.
"""

from __future__ import annotations

import array
import fcntl
import os
import signal
import sys
import termios
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import trio
from trio.abc import ReceiveStream

assert sys.platform != "win32" or not TYPE_CHECKING

#: A stopped process acts on SIGTERM only once it runs again.
ASK_TO_STOP = (signal.SIGTERM, signal.SIGCONT)
#: How long the processes that a command leaves get to end by themselves, in seconds.
MOMENT = 0.1


async def start_in_session(command: Any, options: dict[str, Any]) -> trio.Process:
    """Start ``command``. Once it has started, there is no checkpoint."""
    # Programs that kill a group by hand ask for one in these ways. They get it, but a
    # session leader that asked again would be refused.
    if options.get("preexec_fn") in (os.setsid, os.setpgrp):
        del options["preexec_fn"]
    joins_a_group = options.pop("process_group", None) not in (None, 0)
    if joins_a_group or not options.setdefault("start_new_session", True):
        raise ValueError(
            "run_process() finds a command's processes by their session, so it cannot"
            " take start_new_session=False or another process_group; use"
            " trio.run_process() for those"
        )
    return await trio.lowlevel.open_process(command, **options)


async def open_tree(command: Any, options: dict[str, Any]) -> ProcessGroup:
    return ProcessGroup(await start_in_session(command, options))


async def read_what_is_left(stream: ReceiveStream) -> bytes:
    """Take what is in a pipe now, without waiting for a daemon that has escaped."""
    assert isinstance(stream, trio.lowlevel.FdStream)
    size = array.array("i", [0])
    fcntl.ioctl(stream.fileno(), termios.FIONREAD, size)
    if size[0] == 0:
        return b""
    return os.read(stream.fileno(), size[0])


class ProcessGroup:
    """The command's process group, which is all that a portable program can reach.

    The system gives the group's number to no new process while the group has a member.
    So we stop using the number for good once another process is found to have it, and
    send nothing more once the group is found empty.
    """

    def __init__(self, process: trio.Process) -> None:
        self.process = process
        self._number_is_lost = False

    async def let_finish(self, grace: float) -> bool:
        """After a normal end, let filters finish. Return whether all have gone.

        A shell does not wait for the ``tee`` in ``exec > >(tee log)``, which has the
        last of the output still to write, and may not even have begun.
        """
        with trio.move_on_after(min(MOMENT, grace)) as moment:
            await self._wait_for_group()
        return not moment.cancelled_caught

    async def stop(self) -> None:
        """Ask every process to stop, and wait until all have."""
        self._signal_group(*ASK_TO_STOP)
        await self.process.wait()
        await self._wait_for_group()

    async def kill(self) -> None:
        """Kill every process, and wait until all have gone."""
        self._signal_group(signal.SIGKILL)
        await self.process.wait()
        # An orphan stays in the group until `init` collects it, which the first process
        # of a container may never do. It is dead all the same.
        with trio.move_on_after(1):
            await self._wait_for_group()

    def close(self) -> None:
        """Let go of what the tree holds, after `stop` or `kill`."""

    async def _wait_for_group(self) -> None:
        delay = 0.001
        while self._signal_group(0):
            await trio.sleep(delay)
            delay = min(delay * 2, 0.02)

    def _signal_group(self, *signals: int) -> bool:
        """Return whether the group has a member that we may signal."""
        if not self._owns_number():
            return False
        try:
            for number in signals:
                os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def _owns_number(self) -> bool:
        if self.process.returncode is not None and not self._number_is_lost:
            # The command is gone, so a process with its number is a stranger.
            with suppress(ProcessLookupError, PermissionError):
                os.getpgid(self.process.pid)
                self._number_is_lost = True
        return not self._number_is_lost
