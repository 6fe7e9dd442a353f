"""Running an ``on_abandon`` callback beside the worker that it is meant to free."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from trio.lowlevel import in_trio_run, start_thread_soon

from ..._cancel._latch import Latch
from ..._cancel._token import CancelToken
from ..._util._log import log_error
from ._hooks import run_hook


class Interrupt:
    """Calls `callback` once, or every `repeat_every` seconds, until it is stopped."""

    def __init__(
        self, call_name: str, callback: Callable[[], object], repeat_every: float | None
    ) -> None:
        #: Set when the first round has ended, or there will be none.
        self.tried: Latch[bool] = Latch()
        self._call_name = call_name
        self._callback = callback
        self._repeat_every = repeat_every
        self._has_begun = False
        self._stopped: Latch[bool] = Latch()
        # Reentrant, because the callback may close a generator that holds its block.
        self._in_round = threading.RLock()

    def run(self, may_repeat: bool) -> None:
        every = self._repeat_every if may_repeat else None
        while True:
            with self._in_round:
                if not self._stopped.get():
                    self._has_begun = True
                    run_hook("on_abandon", self._call_name, self._callback)
            self.tried.set(True)
            if every is None or self._stopped.wait_sync(every):
                return

    def wait_for_effect(self, deadline: float) -> None:
        """One that repeats may lose any round, so only its end shows that it worked."""
        effect = self.tried if self._repeat_every is None else self._stopped
        effect.wait_until(deadline)

    def wait_if_not_begun(self) -> None:
        """Wait for the first round, unless it has begun: this may be inside it."""
        if not self._has_begun:
            self.tried.wait_sync()

    def stop(self) -> None:
        """Let no further round begin. One that has begun goes on."""
        self._stopped.set(True)

    def stop_and_wait(self) -> None:
        self.stop()
        # `run` looks at `_stopped` under this lock, so a round is either over by the
        # time we have had it, or never begins.
        with self._in_round:
            self.tried.set(True)

    def caused(self, error: BaseException) -> bool:
        """Whether this ran a library's method, and `error` is that library's own.

        So it is with ``conn.interrupt`` and `sqlite3.OperationalError`. Of any other
        pair we cannot tell, and the error may be a bug.
        """
        if not self._has_begun:
            return False
        try:
            owner = self._callback.__self__  # type: ignore[attr-defined]
            ours, its = (type(each).__module__.split(".")[0] for each in (owner, error))
        except Exception:  # not a method; an object's `__getattr__` may raise anything
            return False
        return ours == its and ours not in ("builtins", "__main__")


#: The interrupts of the open ``with on_abandon`` blocks, under their worker's token. A
#: stream's token outlasts its steps, as a block in a generator does. Guarded by `lock`.
open_blocks: dict[CancelToken, list[Interrupt]] = {}


def due_blocks(token: CancelToken) -> list[Interrupt]:
    return list(open_blocks.get(token, ())) if token.cancelled else []


def start_interrupting(call_name: str, job: Callable[[bool], object]) -> bool:
    """Run ``job(may_repeat)`` on another thread. False if it could not be run at all.

    If the OS refuses a thread it runs here, once, unless this is a Trio thread: it may
    wait for the stuck worker, and would then stop every task.
    """
    try:
        start_helper(call_name, lambda: job(True))
    except RuntimeError as exc:
        if in_trio_run():
            log_error(logging.ERROR, exc, "no thread for on_abandon of %r", call_name)
            return False
    else:
        return True
    job(False)
    return True


def start_helper(call_name: str, job: Callable[[], object]) -> None:
    """Raises `RuntimeError` if the OS refuses a thread, or Python 3.12 is exiting."""
    start_thread_soon(job, lambda result: result.unwrap(), f"cleanup of {call_name}")
