"""One look at an abandoned worker: which sockets keep it from ending?

The first kind of evidence that has an answer decides:

1. Its innermost frame is in a socket's method. That names the very object.
2. The kernel says that it waits on a descriptor. That covers clients written in C.
3. It has had time to end, and still holds sockets that it opened.
"""

from __future__ import annotations

import operator
import socket
from itertools import repeat
from types import FrameType

from . import _frames, _procfs
from ._audit import Worker
from ._bystanders import Survey, serves_the_process
from ._connections import sole_connection
from ._held import held_alone
from ._target import Target


class Search:
    """Looks at one worker again and again, and remembers enough to do it cheaply."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        #: The worker's CPU time when a look found nothing. Until it runs, none will.
        self._nothing_at: int | None = None
        #: Where the last patient look found it sending, if the system cannot say more.
        self._sending_in: FrameType | None = None

    def is_pointless(self) -> bool:
        then = self._nothing_at
        return then is not None and then == _procfs.cpu_time(self._worker.native_thread)

    def look(self, target: Target, survey: Survey, *, patient: bool) -> None:
        """Add what is found to `target`. `patient` allows the third kind."""
        worker = self._worker
        cpu_time = _procfs.cpu_time(worker.native_thread)
        wait = _procfs.wait_of(worker.native_thread)
        own = worker.own_sockets()
        if (
            (wait and wait.descriptors)
            or (patient and own)
            or _frames.socket_call(survey.frames.get(worker.thread))
        ):
            self._look_closely(target, cpu_time, wait, patient)
        conclusive = wait and not target.sockets and (patient or not own)
        self._nothing_at = cpu_time if conclusive else None

    def _look_closely(
        self,
        target: Target,
        cpu_time: int | None,
        wait: _procfs.Wait | None,
        patient: bool,
    ) -> None:
        worker = self._worker
        frames = _frames.innermost_frames()  # the survey's may be out of date
        if (frame := frames.get(worker.thread)) is None:
            return
        # Before the frame is read, so that any move after that is noticed.
        target.provided(_frames.stays_at(worker.thread, frame), frame)
        call = _frames.socket_call(frame)
        if call and call.sock.fileno() == -1:
            return  # closed under the worker, and its number may be another's by now
        if call and self._is_stuck_in(call, frame, wait, patient):
            target.add_socket(call.sock)
        elif wait and (descriptors := self._blocking(wait, frame)):
            times = _procfs.cpu_times(worker.native_thread)
            target.provided(map(operator.eq, times, repeat(cpu_time)))
            for fd in descriptors:
                target.add_descriptor(fd, wait.descriptors[fd])
        elif patient:
            for sock in self._held(frames, wait):
                target.add_socket(sock)

    def _is_stuck_in(
        self,
        call: _frames.SocketCall,
        frame: FrameType,
        wait: _procfs.Wait | None,
        patient: bool,
    ) -> bool:
        sock, fd = call.sock, call.sock.fileno()
        if fd in self._worker.own_sockets():
            return True
        timeout = sock.gettimeout()
        if timeout == 0 or (timeout and sock.type != socket.SOCK_STREAM):
            return False  # it does not block, or a shutdown would make it spin
        if serves_the_process(fd, frame):
            return False
        if not call.sends:
            return True
        # Most sends never block, such as a metric's on a socket that all threads share.
        if wait:
            return fd in wait.descriptors
        if not patient:
            return False
        before, self._sending_in = self._sending_in, frame
        return before is frame

    def _blocking(self, wait: _procfs.Wait, frame: FrameType) -> list[int]:
        """The descriptors to shut down, of those that the kernel says it waits on."""
        found = list(wait.descriptors.keys() & self._worker.own_sockets())
        if not found:
            fd = sole_connection(wait)
            found = [] if fd is None or serves_the_process(fd, frame) else [fd]
        return [fd for fd in found if not self._worker.is_newer_than_wait(fd)]

    def _held(
        self, frames: dict[int, FrameType], wait: _procfs.Wait | None
    ) -> list[socket.socket]:
        own = list(self._worker.own_sockets().values())
        if not own or not _frames.can_read_variables():
            # With no evidence of any kind, who opened a socket is all we can go by.
            return [] if wait else own
        threads = self._worker.own_threads()
        ours = [frame for thread, frame in frames.items() if thread in threads]
        others = [frame for thread, frame in frames.items() if thread not in threads]
        return held_alone(own, ours, others)
