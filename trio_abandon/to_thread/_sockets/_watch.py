"""The life of one call's watch: look, spare what others use, shut down, and repeat."""

from __future__ import annotations

import errno
import logging
import os
import threading
import time

from ..._util._log import log_error, logger
from . import _watcher
from ._audit import Worker
from ._bystanders import Survey
from ._search import Search
from ._target import Target

_CLOSED_MEANWHILE = (errno.EBADF, errno.ENOTSOCK, errno.ENOTCONN)


class SocketWatch(Worker):
    """The sockets of one call. `begin` and `end` run on its worker."""

    _interruption: _Interruption | None = None

    def interrupt(self) -> None:
        """Refuse new connections, and free the worker from now on. Does not block."""
        self.refuse_connects()
        if self.ended or self._interruption is not None:
            return
        self._interruption = interruption = _Interruption(self)
        # The first look cannot be left to the watcher. The caller may close its client
        # next, which leaves the worker blocked on a socket that has no number any more.
        interruption.look(Survey())
        _watcher.watch(interruption)

    def end(self) -> None:
        Worker.end(self)
        if self._interruption is not None:
            self._interruption.close()
            self._interruption = None


class _Interruption:
    """What the watcher visits."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._search: Search | None = Search(worker)
        self._target = Target()
        self._has_logged = False
        # The worker's end waits for a visit, so that no duplicate outlives the call.
        self._lock = threading.RLock()
        self._process = os.getpid()

    def visit(self, survey: Survey) -> None:
        if not self._shut_down(survey) and not self._target.sockets:
            self.look(survey)
            self._shut_down(survey)

    def appointments(self) -> list[float]:
        search = self._search
        return search.decisive_times() if search and self.worker.own_sockets() else []

    def look(self, survey: Survey) -> None:
        search = self._search
        if search is None or not self.worker.thread or search.is_pointless():
            return
        try:
            with self._lock:
                search.look(self._target, survey)
                # The thread may have gone on to another call before we looked.
                if self.worker.ended or not self._target.sockets:
                    self._target.clear()
        except Exception as exc:
            self._fail(exc)

    def close(self) -> None:
        if self._process != os.getpid():  # its holder does not exist in a forked child
            self._lock = threading.RLock()
        with self._lock:
            self._search = None
            self._target.clear()

    def _shut_down(self, survey: Survey) -> bool:
        target = self._target
        if not target.sockets or time.monotonic() < target.due:
            return False
        try:
            with self._lock:
                ours = {self.worker.thread, *target.helpers}
                for duplicate, found in list(target.sockets.items()):
                    if survey.waiters(*found) - ours:
                        target.spare(duplicate)
                done = False
                if target.sockets:
                    self.worker.has_interrupted = True
                    done = target.shut_down()
                target.clear()
                return done
        except Exception as exc:
            self._fail(exc)
            return False

    def _fail(self, error: Exception) -> None:
        """Log once for each call, and not under the lock: a handler may block."""
        with self._lock:
            self._target.clear()
        code = error.errno if isinstance(error, OSError) else None
        if self._has_logged or code in _CLOSED_MEANWHILE:
            return
        self._has_logged = True
        message = "could not shut down a socket of %r"
        if code is None:
            log_error(logging.ERROR, error, message, self.worker.name)
        else:
            logger.error(f"{message}: %s", self.worker.name, str(error))
