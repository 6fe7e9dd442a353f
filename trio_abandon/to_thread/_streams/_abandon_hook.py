"""A stream's ``on_abandon``, which runs once and ends before the file is closed."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable

from trio.lowlevel import start_thread_soon

from ..._cancel._latch import Latch
from ..._util._checks import call_hook, check_hook
from ..._util._fork import process_id
from .._calls._hooks import run_hook


class AbandonHook:
    """Two threads race to run it.

    One is the helper that an abandoned operation starts, which does nothing if that
    operation has just ended. The other is the worker, before it closes the file.
    """

    def __init__(self, on_abandon: Callable[[], object]) -> None:
        check_hook("on_abandon", on_abandon)
        #: Stays true once it has run, since the close must wait for its end.
        self.owed = False
        self._on_abandon: Callable[[], object] | None = on_abandon
        self._lock = threading.Lock()
        self._pid = process_id()

    def owe(self) -> None:
        # In a forked child it would kill a process or a connection of the parent's.
        self.owed = self._pid == process_id()

    def run(self) -> None:
        """Run it if it is owed, or wait for the thread that is running it."""
        if self.owed:
            with self._lock:
                on_abandon, self._on_abandon = self._on_abandon, None
                if on_abandon is not None:
                    call_hook("on_abandon", on_abandon)

    def finish(self, stream_name: str) -> None:
        """Have it run to its end, for a worker that is about to close the file.

        Not on the worker: ``interrupt_sockets`` may be cutting that thread's
        connections, and a database's cancel needs a new one.
        """
        ended: Latch[bool] = Latch()
        context = contextvars.copy_context()

        def run() -> None:
            context.run(run_hook, "on_abandon", stream_name, self.run)

        try:
            start_thread_soon(
                run, lambda _: ended.set(True), f"cleanup of {stream_name}"
            )
        except RuntimeError:  # no thread to be had
            run()
        else:
            ended.wait_sync()
