"""`stdout`, `stderr` and `print`.

A write to a full pipe or a paused terminal blocks, and on the Trio thread it would stop
every task. So each write goes to a worker, and a lock per file keeps their order.
"""

from __future__ import annotations

import builtins
import codecs
import io
import os
import selectors
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import outcome
import trio
from trio.lowlevel import Abort, RaiseCancelT, enable_ki_protection

from ..._cancel._latch import TrioListener
from ..._util._checks import require_trio
from ..._util._fork import reset_in_child
from .._calls._slots import lock
from .._streams import _files
from .._streams._files import (
    built_in_owner,
    check_method,
    describe,
    descriptor_of,
    flush_if_possible,
    poll,
    write_all,
)
from .._streams._operation import Operation
from .._streams._worker import SerialWorker, unless_closed
from .._streams._writer import Writer
from ._text_files import FileLock, newline_of, own_buffer

_writers: dict[str, Writer] = {}

#: Each file's lock, by the file's id. Whoever holds or waits for the lock also holds
#: the file, so the id cannot be reused while its entry lives.
_locks: weakref.WeakValueDictionary[int, FileLock] = weakref.WeakValueDictionary()


def _forget_parent() -> None:
    """A forked child would queue for ever behind a write of its parent's."""
    _writers.clear()
    _locks.clear()


class TextWritable(Protocol):
    def write(self, text: str, /) -> object: ...


def stdout() -> Writer:
    """Return the process's stream of bytes to `sys.stdout`.

    It is a stream as from `wrap_writer`, good across `trio.run` calls, and it follows
    `sys.stdout` when that is replaced. Closing it leaves the descriptor open, and the
    next call returns a new stream.

    A ``send_all`` that is cancelled sends nothing. One that returns has only accepted
    its data, so flush before you use the built-in `print`::

        await to_thread.stdout().send_all(report)
        await to_thread.stdout().flush()

    The interpreter's exit waits for accepted data, however slow the reader is. If a
    call was cancelled while it waited for that data, the exit waits only one second.
    """
    return _standard_writer("stdout")


def stderr() -> Writer:
    """Return the process's stream of bytes to `sys.stderr`.

    It works as `stdout` does, so a cancelled ``send_all`` sends nothing.
    """
    return _standard_writer("stderr")


@enable_ki_protection
def _standard_writer(name: str) -> Writer:
    reset_in_child(_forget_parent, lock)
    with lock:
        if name not in _writers or _writers[name]._worker.closed.get():
            _writers[name] = _new_writer(name)
        return _writers[name]


def _new_writer(name: str) -> Writer:
    worker = SerialWorker(f"to_thread.{name}()", None, writes=True, capped=False)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")

    def write(file: Any, data: bytes) -> None:
        if (buffer := own_buffer(file, "write")) is not None:
            _write_bytes(file, buffer, data)
        else:
            _write_text(file, decoder.decode(data))

    async def start_write(data: bytes) -> None:
        file = getattr(sys, name)
        if file is not None:
            await unless_closed(worker, _start_under_lock, worker, write, file, data)

    return Writer(worker, start_write)


async def print(
    *objects: object,
    sep: str | None = " ",
    end: str | None = "\n",
    file: TextWritable | None = None,
    flush: bool = True,
) -> None:
    """Like the built-in `print`, but wait for a slow reader without blocking Trio.

    The built-in blocks when its pipe is full or its terminal is paused, and no task
    runs meanwhile, not even the one that watches the stop key. This one waits in a
    thread::

        async for word in reply:
            await to_thread.print(word, end="")

    It always flushes, whatever ``flush`` says. Concurrent calls queue, in order, and
    never interleave. Errors are the built-in's own, such as `BrokenPipeError`.

    If it raises `trio.Cancelled`, nothing was written. A cancellation that comes once
    the write has begun makes it *return* at once: the write goes on, and the next
    checkpoint raises.
    """
    require_trio("to_thread.print()")
    text = io.StringIO()
    builtins.print(*objects, sep=sep, end=end, file=text)
    if file is None:
        file = sys.stdout
    else:
        check_method(file, "write")
    if file is None:  # no console
        await trio.lowlevel.checkpoint()
    else:
        await write_and_wait(file, text.getvalue())


@enable_ki_protection
async def write_and_wait(file: Any, text: str) -> None:
    """Write and flush ``text`` in its turn, with the cancellation rule of `print`."""
    capped = file is not sys.stdout and file is not sys.stderr
    worker = SerialWorker(
        f"to_thread.print({describe(file)})", file, writes=True, capped=capped
    )
    operation = await _start_under_lock(worker, _print, file, text)
    interrupt = await _wait_or_return(operation)
    if interrupt is None:
        error = worker.recover()
    else:
        operation.leave(interrupt)
        worker.unseen.log_from_now_on()
        # The next checkpoint raises `Cancelled` again, but Ctrl-C comes only once.
        error = None if isinstance(interrupt, trio.Cancelled) else interrupt
    try:
        if error is not None:
            raise error
    finally:
        del error, interrupt  # this frame is in the traceback: leave no cycle


def lock_for(file: object) -> FileLock:
    reset_in_child(_forget_parent, lock)
    with lock:
        file_lock = _locks.get(id(file))
        if file_lock is None:
            file_lock = _locks[id(file)] = FileLock()
        return file_lock


async def _start_under_lock(
    worker: SerialWorker, write: Callable[[Any, Any], None], file: object, data: object
) -> Operation:
    """Wait for a turn at ``file`` and start the write, whose end gives the turn up."""
    file_lock = lock_for(file)
    ticket = await file_lock.acquire()
    try:
        worker.file = file  # a standard stream's changes when that is replaced
        operation = worker.start(write, file, data)
    except BaseException:
        file_lock.release(ticket)
        raise
    operation.ready.add(ticket, lambda _: file_lock.release(ticket))
    return operation


async def _wait_or_return(operation: Operation) -> BaseException | None:
    """Wait for ``operation``, or return what would have interrupted the wait.

    `trio.Cancelled` must mean that nothing was sent, so it is not thrown into the task.
    Trio's way to refuse it is `Abort.FAILED`, and then we must wake the task ourselves.
    """
    operation.task = task = trio.lowlevel.current_task()
    asleep = False

    def abort(raise_cancel: RaiseCancelT) -> Abort:
        listener.close()
        interrupt = outcome.capture(raise_cancel).error
        trio.lowlevel.reschedule(task, outcome.Value(interrupt))
        return Abort.FAILED

    def wake() -> None:
        if asleep:
            trio.lowlevel.reschedule(task, outcome.Value(None))

    listener = TrioListener(operation.ready, wake)
    if operation.ready.get():
        listener.close()
        await trio.lowlevel.cancel_shielded_checkpoint()
        return None
    asleep = True
    result: BaseException | None = await trio.lowlevel.wait_task_rescheduled(abort)
    return result


# In the worker.


def _print(file: Any, text: str) -> None:
    # A thread that is stuck inside `sys.stdout` hangs the interpreter's exit, so write
    # to the layer below where we know what the text layer would.
    plain = built_in_owner(file, "write", io.TextIOWrapper)
    if plain is None or not _can_encode_for(plain):
        _write_text(file, text)
        return
    _wait_for_room(file, text)
    flush_if_possible(file)  # what the built-in has printed goes first
    newline = newline_of(plain)
    if newline is None:
        newline = os.linesep
    if newline:
        text = text.replace("\n", newline)
    write_all(plain.buffer, text.encode(plain.encoding, plain.errors))


def _can_encode_for(file: io.TextIOWrapper) -> bool:
    # Only the text layer knows whether it has sent its byte order mark yet.
    has_mark = "".encode(file.encoding) != b""
    return _is_standard(file) and not has_mark


def _write_bytes(file: Any, buffer: Any, data: bytes) -> None:
    _wait_for_room(file, data)
    flush_if_possible(file)  # what the built-in has printed goes first
    write_all(buffer, data)


def _write_text(file: Any, text: str) -> None:
    _wait_for_room(file, text)
    file.write(text)
    flush_if_possible(file)


def _wait_for_room(file: Any, data: bytes | str) -> None:
    """If the pipe is full, be stuck here and not with the file's lock."""
    if _files.CAN_POLL and data and _is_standard(file):
        poll(file, selectors.EVENT_WRITE)


def _is_standard(file: Any) -> bool:
    return descriptor_of(file) in (1, 2)
