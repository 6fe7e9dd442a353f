"""The calls that are not closed, and what becomes of them at exit and in a fork."""

from __future__ import annotations

from typing import Generic, Protocol, TypeVar

from ..._cancel._latch import Latch
from ..._util._exit import (
    flush_standard_streams,
    is_ending,
    keep_files_open,
    wait_at_exit,
)
from ..._util._fork import reset_in_child
from ._interrupt import due_blocks, open_blocks
from ._slots import forget_parent, lock


class _Call(Protocol):
    @property
    def done(self) -> Latch[bool]: ...
    def wait_for_cleanup(self, deadline: float) -> None: ...
    def forget(self) -> None: ...


CallT = TypeVar("CallT", bound=_Call)


class OpenCalls(Generic[CallT]):
    def __init__(self) -> None:
        #: Oldest first, under `lock`. A worker removes its own, so this stays right
        #: when the Trio run that made the call is long gone.
        self.calls: dict[CallT, None] = {}

    def watch_exit_and_fork(self) -> None:
        """Calling this again does nothing."""
        wait_at_exit(self._wait_for_cleanups)
        reset_in_child(self._forget_parent, lock)

    def _wait_for_cleanups(self, deadline: float) -> None:
        """Workers are daemon threads, which would die with their cleanup half done."""
        with lock:
            left = list(self.calls)
        if left and is_ending():
            keep_files_open(left)  # a worker may be stuck in `sys.stdin`
        for call in left:
            call.wait_for_cleanup(deadline)
        with lock:  # these include the blocks of idle streams, which have no call
            blocks = [each for token in list(open_blocks) for each in due_blocks(token)]
        for block in blocks:
            block.tried.wait_until(deadline)
        if left and is_ending():  # or in `sys.stdout`
            deadline = flush_standard_streams()
            for call in left:
                call.done.wait_until(deadline)

    def _forget_parent(self) -> None:
        for call in list(self.calls):
            call.forget()
        open_blocks.clear()
        forget_parent()
