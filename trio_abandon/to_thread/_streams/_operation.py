"""One read, write or close of a stream, and what becomes of it at exit and in a fork.

An `Operation` is a `Call`, so it is listed, capped and interrupted like any other. It
differs in that its result outlives a cancelled caller: the next caller resumes it.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import selectors
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import outcome
from trio.lowlevel import current_task

from ..._cancel._latch import Latch
from ..._cancel._token import CancelToken, cancel_reason
from ..._util._exit import (
    flush_standard_streams,
    is_ending,
    keep_files_open,
    wait_after_run,
    wait_at_exit,
)
from ..._util._fork import process_id, reset_in_child
from .._calls._call import Call
from .._calls._hooks import Hooks
from .._calls._limiter import AbandonLimiter
from .._calls._registry import snapshot
from .._calls._slots import lock
from . import _files
from ._files import descriptor_of, poll

#: Runs a job on another thread and then delivers its outcome, as Trio's
#: `start_thread_soon` does.
StartJob: TypeAlias = Callable[
    [Callable[[], None], Callable[[outcome.Outcome[None]], None]], None
]

#: A read may idle for days, so streams take no running slot from anyone. Each running
#: operation has a stream of its own, which leaves only the abandoned ones to cap.
limiter = AbandonLimiter(max_running=math.inf)
_uncapped = AbandonLimiter(max_running=math.inf, max_abandoned=math.inf)


class Operation(Call):
    """Runs ``step``, which keeps its own result and does not raise.

    Unlike a plain call, it always runs once it is launched, even if it is abandoned
    first: a write has been promised by then, and a close is owed.

    Args:
        writes: Whether its stream is a writer, which loses data if it does not end.
        closes: Whether ``step`` is the close.
        refusable: Whether `TooManyAbandoned` may refuse it.
    """

    def __init__(
        self,
        step: Callable[[], None],
        name: str,
        hooks: Hooks,
        stream_token: CancelToken,
        *,
        file: object,
        writes: bool,
        closes: bool,
        refusable: bool,
    ) -> None:
        slots = limiter._slots if refusable else _uncapped._slots
        super().__init__(self._steps, (step,), name, hooks, slots)
        #: Set when the worker is out of the file.
        self.ready: Latch[bool] = Latch()
        self.file = file
        self.writes = writes
        #: Whether the exit waits for it. A read is of no use to anyone by then.
        self.is_owed: bool = writes or closes
        #: Whether the exit has said that it gave up on it.
        self.is_given_up = False
        self._on_begin: Latch[bool] | None = None  # made only if someone must wait
        self._stream_token = stream_token
        self._pid = process_id()
        self._takes_more = True
        self._last_step: Callable[[], None] | None = None

    def worker_token(self) -> CancelToken:
        # Abandoning cancels `token`. A generator that sleeps on `current_token()` would
        # die of one impatient reader, so the worker sees the stream's token instead.
        return self._stream_token

    def launch(self, start_job: StartJob) -> None:
        """Start it, or raise `TooManyAbandoned` or the OS's refusal of a thread."""
        self.enter()  # which admits it, since running operations have no cap
        if self.is_owed:
            wait_after_run()
        try:
            start_job(self.work, self._settle)
        except BaseException:
            self.withdraw()
            self.ready.set(True)
            raise

    def _steps(self, step: Callable[[], None]) -> None:
        if self._on_begin is not None:
            self._on_begin.set(True)
        step()
        # We race with `append`. Under the lock, either it has stored its step by now,
        # or it finds that it is too late and launches an operation of its own.
        with lock:
            self._takes_more = False
        if self._last_step is not None:
            self.is_owed = True
            self._last_step()

    def _settle(self, job: outcome.Outcome[None]) -> None:
        self.take()
        self.ready.set(True)
        job.unwrap()  # a bug of ours, which Trio then prints

    def append(self, step: Callable[[], None]) -> bool:
        """Have the worker run ``step`` too, once it is free. False if too late."""
        with lock:
            if self._takes_more:
                self._last_step = step
            return self._takes_more

    def lost_in_fork(self) -> bool:
        return self._pid != process_id() and not self.ready.get()

    def leave(self, why: BaseException | str) -> None:
        """Abandon it, unless it has ended."""
        if isinstance(why, BaseException):
            reason = cancel_reason(why) or type(why).__name__
        else:
            reason = why
        # A call that is abandoned before it starts never runs. Its thread is already
        # on the way, so this waits for the OS's scheduler and not for the file.
        with lock:
            if self.is_starting():
                self._on_begin = Latch()
        if self._on_begin is not None:
            self._on_begin.wait_sync()
        self.task: object = None  # `abandon` does nothing the second time
        self.abandon(reason, f"task {current_task().name!r}")

    def _report(self, log: Callable[[], None]) -> None:
        if self.is_owed:
            # The stuck file may be the one that the log goes to, as stderr often is.
            # Logging now would then block the task that is trying to leave.
            # One key, so that a task that polls the write piles up no lines.
            self.ready.add("log", lambda _: log())
        else:
            log()


def watch_exit_and_fork() -> None:
    """Calling this again does nothing."""
    wait_at_exit(_finish_at_exit)
    reset_in_child(_unlock_files_in_use)


# Exit. Workers are daemon threads, which would die with a write half done.

#: Seconds between looks at whether another thread has cancelled a write.
_LOOK_AGAIN = 0.1


def _finish_at_exit(deadline: float) -> None:
    """Wait for the writes and closes: without limit, unless they were cancelled."""
    operations = [call for call in snapshot() if isinstance(call, Operation)]
    buffers = [each.file for each in operations]
    buffers = [each for each in buffers if isinstance(each, io.BufferedIOBase)]
    if buffers and is_ending():
        keep_files_open(operations, buffers)
    owed = [each for each in operations if each.is_owed]
    try:
        for operation in owed:
            # The built-in `print` would wait for a slow reader too, however long.
            while not operation.abandoned and not operation.ready.get():
                operation.ready.wait_sync(_LOOK_AGAIN)
        for operation in owed:
            operation.ready.wait_until(deadline)
        stuck = [each for each in owed if not each.ready.get()]
        if stuck and is_ending():
            deadline = flush_standard_streams()
            for operation in stuck:
                operation.ready.wait_until(deadline)
    finally:  # Ctrl-C gives up on the others as well
        _report_given_up(
            [each for each in owed if each.writes and not each.ready.get()]
        )


def _report_given_up(writes: list[Operation]) -> None:
    """Say on stderr that data is lost, unless that would make us stuck as well.

    This goes straight to the descriptor. The stuck worker may hold the lock of
    `sys.stderr` or of a log handler, and a log's configuration could hide the line.
    """
    for operation in writes:
        if operation.is_given_up:
            continue
        operation.is_given_up = True
        line = (
            f"trio_abandon: gave up waiting for {operation.name!a};"
            " some of its data was not written\n"
        )
        with contextlib.suppress(OSError):  # there may be no stderr
            if _files.CAN_POLL:
                has_room = poll(2, selectors.EVENT_WRITE, _LOOK_AGAIN)
            else:
                has_room = not any(_shares_stderr(each.file) for each in writes)
            if has_room:
                os.write(2, line.encode())


def _shares_stderr(file: object) -> bool:
    fd = descriptor_of(file)
    return fd == 2 or (fd is not None and os.isatty(fd) and os.isatty(2))


# Fork. A worker that is blocked in a buffered file holds that file's lock, and in a
# child nobody is left to release it. Each `multiprocessing` child closes `sys.stdin`
# and flushes `sys.stdout`, so it would hang without ever having touched our streams.

#: By thread id, the file that each worker is in right now, and whether it writes.
files_in_use: dict[int, tuple[object, bool]] = {}

_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_RAW = (io.FileIO, socket.SocketIO)


def _unlock_files_in_use() -> None:
    for thread in files_in_use.keys() - {threading.get_ident()}:
        for buffer in _buffers_under(*files_in_use.pop(thread)):
            reset_buffer(buffer)


def reset_buffer(buffer: Any) -> None:
    """In a forked child: give a buffered file a new lock, and empty it.

    CPython does both when the file is initialised again. What it held, input or
    output, is the parent's.
    """
    kind: Any = next(each for each in _BUFFERED if isinstance(buffer, each))
    kind.__init__(buffer, buffer.raw)


def _buffers_under(file: object, writes: bool) -> list[Any]:
    if type(file) in _RAW:
        return []
    if (buffer := _system_buffer(file)) is not None:
        return [buffer]
    # A generator or a `gzip` file hides what it reads or writes. Assume the worst,
    # except of a stdin that is a regular file, in which no read stays stuck.
    if writes:
        files = [sys.stdout, sys.__stdout__, sys.stderr, sys.__stderr__]
    else:
        files = [sys.stdin, sys.__stdin__]
    buffers = [each for each in map(_system_buffer, files) if each is not None]
    return [each for each in buffers if writes or not each.raw.seekable()]


def _system_buffer(file: object) -> Any:
    """The buffer that ``file`` is or has, if that is right over an open descriptor."""
    try:
        buffer = file if isinstance(file, _BUFFERED) else getattr(file, "buffer", None)
        if isinstance(buffer, _BUFFERED) and isinstance(buffer.raw, _RAW):
            return None if buffer.raw.closed else buffer
    except ValueError:  # it has been detached
        pass
    return None
