"""One read, write or close: a `Call` whose result outlives a cancelled caller."""

from __future__ import annotations

import math
from collections.abc import Callable

from trio.lowlevel import current_task

from ..._cancel._errors import cancel_reason
from ..._cancel._latch import Latch
from ..._cancel._token import CancelToken
from ..._util._exit import is_ending, wait_after_run
from ..._util._fork import process_id
from ..._util._log import logger
from .._calls._call import Call
from .._calls._hooks import Hooks
from .._calls._limiter import AbandonLimiter
from .._calls._slots import lock
from ._stream_exit import flush_standard_streams, text_files_to_keep

#: A read may idle for days, so streams take no running slot from anyone. Each running
#: operation has a stream of its own, which leaves only the abandoned ones to cap.
limiter = AbandonLimiter(max_running=math.inf)
_uncapped = AbandonLimiter(max_running=math.inf, max_abandoned=math.inf)


class Operation(Call):
    """Runs `step`, which keeps its own result and does not raise.

    Unlike a plain call, it always runs once it is started, even if it is abandoned
    first: a write has been promised by then, and a close is owed.
    """

    def __init__(
        self,
        step: Callable[[], None],
        name: str,
        hooks: Hooks,
        stream_token: CancelToken,
        *,
        file: object,
        drains: bool,
        refusable: bool,
    ) -> None:
        slots = (limiter if refusable else _uncapped)._slots
        super().__init__(self._steps, (step,), name, hooks, slots)
        #: Set when the worker is out of the file.
        self.ready: Latch[bool] = Latch()
        self._on_begin: Latch[bool] | None = None  # made only if someone must wait
        self._stream_token = stream_token
        self._file = file
        self._drains = drains
        self._pid = process_id()
        self._takes_more = True
        self._last_step: Callable[[], None] | None = None

    def worker_token(self) -> CancelToken:
        # Abandoning cancels `token`. A generator that sleeps on `current_token()` would
        # die of one impatient reader, so the worker sees the stream's token instead.
        return self._stream_token

    def launch(self) -> None:
        """Start it, or raise `TooManyAbandoned` or the OS's refusal of a thread."""
        self.enter()  # which admits it, since running operations have no cap
        if self._drains:
            wait_after_run()
        try:
            self.start(self._settle, for_user=False)
        except BaseException:
            self.withdraw()
            self.ready.set(True)
            raise

    def _steps(self, step: Callable[[], None]) -> None:
        if self._on_begin is not None:
            self._on_begin.set(True)
        step()
        with lock:
            self._takes_more = False
        if self._last_step is not None:
            self._drains = True
            self._last_step()

    def _settle(self) -> None:
        self.take()
        self.ready.set(True)

    def append(self, step: Callable[[], None]) -> bool:
        """Have the worker run `step` too, once it is free. False if it is too late."""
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
        if self._drains:
            # The stuck file may be the one that the log goes to, as stderr often is.
            # Logging now would then block the task that is trying to leave.
            # One key, so that a task that polls the write piles up no lines.
            self.ready.add("log", lambda _: log())
        else:
            log()

    def wait_for_cleanup(self, deadline: float) -> None:
        super().wait_for_cleanup(deadline)
        is_stuck = self._drains and not self.ready.wait_until(deadline)
        if not is_ending():
            return
        if is_stuck:
            logger.info("%r was still stuck at exit", self.name)
            flush_standard_streams(self.ready)
        self._kept = text_files_to_keep(self._file)  # for as long as the worker lives
