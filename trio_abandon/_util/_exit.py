"""Work that must be done before the process ends and kills the daemon threads.

`atexit` does not run in every process. A `multiprocessing` child ends with `os._exit`,
but shuts `threading` down first, so we listen there too. A child of a bare `os.fork`
usually calls `os._exit` itself, which nothing can observe. The last moment that we do
see there is the end of a Trio run.

A worker that is stuck in a buffered file holds that file's lock. Once Python is
finalizing, it gives such a lock one second, and then aborts the process. So it must not
need one by then, which `keep_files_open` and `flush_standard_streams` see to.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence

import trio

from ._fork import reset_in_child

#: How long the end of the process waits, in all, for the cleanup of cancelled work.
EXIT_WAIT = 1.0

_FIRST_PID = os.getpid()

_waits: dict[Callable[[float], object], None] = {}
_is_forked = False
_waited = 0.0
_is_ending = False
# Holds an item once a `multiprocessing` child is past its wait: `pop` picks one thread.
_past_last_wait: list[bool] = []


def wait_at_exit(wait: Callable[[float], object]) -> None:
    """Call ``wait(deadline)`` at exit. Calling this again does nothing.

    All such functions share the one deadline, which is on `time.monotonic`. Each may
    be called more than once.
    """
    if not _waits:
        _listen_for_exit()
    _waits[wait] = None


def wait_after_run() -> None:
    """Call this when work becomes owed, for the processes that need another wait.

    In the child of a bare fork, that is at the end of this Trio run. So it is in an
    `atexit` function, since ours may have run already, or be too late to register. In
    a child of `multiprocessing` whose target has returned, it is after its last thread.
    """
    if _past_last_wait:
        with contextlib.suppress(IndexError, RuntimeError):  # or no thread is to be had
            _past_last_wait.pop()
            threading.Thread(target=_wait_after_other_threads, daemon=False).start()
    is_last_chance = _in_atexit() or (_is_forked and not _in_multiprocessing_child())
    if is_last_chance and trio.lowlevel.in_trio_run():
        trio.lowlevel.add_instrument(_end_of_run)


def is_ending() -> bool:
    """False in a wait at the end of a Trio run, after which the process may go on."""
    return _is_ending


def keep_files_open(calls: Sequence[object], buffers: Sequence[object] = ()) -> None:
    """Keep the collection of a text file from closing a buffer under a stuck worker.

    The files are stored on each of ``calls``. A worker's stack refers to its call, and
    Python never clears the stack of a daemon thread, so they are never collected.

    We cannot tell which file a worker is in. So we keep the standard streams, and
    every text file that only reads, which loses nothing by staying open. Any other is
    kept only if it is over one of ``buffers``, since it may have text left to flush.
    """
    kept: list[object] = [sys.stdin, sys.stdout, sys.stderr]
    kept += [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    ids = {id(each) for each in buffers}
    for each in gc.get_objects():
        if type(each) is io.TextIOWrapper:
            with contextlib.suppress(ValueError):  # it is detached, or half built
                if type(each.buffer) is io.BufferedReader or id(each.buffer) in ids:
                    kept.append(each)
    for call in calls:
        vars(call).setdefault("_kept_open", []).append(kept)


def flush_standard_streams() -> float:
    """Do what the interpreter is about to, while a lock can still be waited for.

    If that takes a while, a worker was in the way and is now moving again. It may take
    the lock once more, so wait for the workers until the deadline that this returns.
    """
    start = time.monotonic()
    for file in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # its own flush reports those that matter
            file.flush()
    now = time.monotonic()
    return now + min(now - start, EXIT_WAIT)


def _listen_for_exit() -> None:
    global _is_forked
    _is_forked = os.getpid() != _FIRST_PID
    reset_in_child(_note_fork)
    atexit.register(_wait_before_exit)
    try:
        threading._register_atexit(_wait_if_multiprocessing)  # type: ignore[attr-defined]
    except RuntimeError:  # `threading` is shutting down already
        if _in_multiprocessing_child():
            _past_last_wait.append(True)


def _note_fork() -> None:
    global _is_ending, _is_forked, _waited
    _is_ending, _is_forked, _waited = False, True, 0.0
    _past_last_wait.clear()


def _in_atexit() -> bool:
    """The main thread counts as ended from before the first `atexit` function."""
    main = threading.main_thread()
    return main.ident == threading.get_ident() and not main.is_alive()


def _in_multiprocessing_child() -> bool:
    module = sys.modules.get("multiprocessing")
    parent = None if module is None else module.parent_process()
    return parent is not None


def _wait_if_multiprocessing() -> None:
    # Elsewhere `atexit` is the better moment: other threads have been joined by then.
    if _in_multiprocessing_child():
        _past_last_wait.append(True)
        _wait_before_exit()


def _wait_after_other_threads() -> None:
    """`threading` runs its hooks before it joins the threads, this one among them."""
    ours = threading.current_thread(), threading.main_thread()
    while others := [
        each
        for each in threading.enumerate()
        if each not in ours and not each.daemon and each.is_alive()
    ]:
        others[0].join()
    _wait_before_exit()


def _wait_before_exit() -> None:
    """Some children get here twice, and wait no longer for that."""
    global _is_ending, _waited
    _is_ending, start = True, time.monotonic()
    _run_waits(start + EXIT_WAIT - _waited)
    _waited += time.monotonic() - start


def _run_waits(deadline: float) -> None:
    for wait in list(_waits):
        wait(deadline)


class _EndOfRun(trio.abc.Instrument):
    def after_run(self) -> None:
        _run_waits(time.monotonic() + EXIT_WAIT)


_end_of_run = _EndOfRun()
