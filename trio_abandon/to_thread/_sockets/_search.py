"""One look at an abandoned worker: which sockets keep it from ending?

Only a worker that is really blocked may lose a socket at once. One whose reply has just
come would succeed, and put the dead connection back in its pool for another thread. So
the weaker the evidence, the longer we wait:

1. The kernel says that it sleeps on the socket.
2. The system cannot say, but its innermost frame stays in one of the socket's methods.
3. It lingers, and has paused between two uses of a socket that it opened, or waits for
   a thread that uses one.
4. It lingers on, and keeps reading from the socket, or opened it and still holds it.
"""

from __future__ import annotations

import socket
import time
from functools import partial
from types import FrameType

from . import _frames, _procfs
from ._audit import Worker
from ._bystanders import Survey, serves_the_process
from ._connections import sole_connection
from ._frames import SocketCall
from ._held import held_alone
from ._helpers import helpers_of
from ._next_use import is_pausing, next_used
from ._target import Target

#: How long a frame must stay in a read, and in a send, to count as blocked. Most sends
#: never block, such as a metric's on a socket that all threads share.
READ_STAY = 0.01
SEND_STAY = 0.05
#: How long after its interrupt a worker counts as lingering, and how much longer it
#: must then be seen with the same socket.
LINGER = 0.25


class Search:
    """Looks at one worker again and again, and remembers enough to do it cheaply."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lingers_from = time.monotonic() + LINGER
        #: The worker's CPU time when a look found nothing. Until it runs, none will.
        self._nothing_at: int | None = None
        #: When each socket was first suspected on the fourth kind of evidence.
        self._suspects: dict[tuple[int, int], float] = {}
        self._is_undecided = False

    def is_pointless(self) -> bool:
        then = self._nothing_at
        return then is not None and then == _procfs.cpu_time(self._worker.native_thread)

    def decisive_times(self) -> list[float]:
        """When the worker starts to linger, and two chances to confirm that."""
        return [self._lingers_from + factor * LINGER for factor in (0, 1.2, 2.5)]

    def look(self, target: Target, survey: Survey) -> None:
        """Add what is found to `target`."""
        worker = self._worker
        lingers = time.monotonic() >= self._lingers_from
        cpu_time = _procfs.cpu_time(worker.native_thread)
        wait = _procfs.wait_of(worker.native_thread)
        own, self._is_undecided = worker.own_sockets(), False
        if wait and wait.descriptors:
            asleep = partial(_procfs.stays_asleep, worker.native_thread, cpu_time)
            target.provided(asleep, drain=True)
            self._ask_kernel(target, wait)
        if not target.sockets and (lingers or not wait):
            # The survey's frames are cheap, but may be out of date.
            if _frames.socket_call(survey.frames.get(worker.thread)):
                self._ask_frame(target, wait, lingers)
            if lingers and own and not target.sockets:
                self._ask_references(target, wait)
        asleep_elsewhere = wait and wait is not _procfs.RUNNING
        conclusive = asleep_elsewhere and not target.sockets and (lingers or not own)
        self._nothing_at = cpu_time if conclusive and not self._is_undecided else None

    def _ask_kernel(self, target: Target, wait: _procfs.Wait) -> None:
        worker = self._worker
        frame = _frames.innermost_frames().get(worker.thread)
        # The frame names the very socket. The kernel has only its number, which is
        # another socket's by now if someone has closed this one under the worker.
        if call := _frames.socket_call(frame):
            if call.sock.fileno() in wait.descriptors and self._may_lose(call):
                target.add_socket(call.sock)
            return
        found = list(wait.descriptors.keys() & worker.own_sockets())
        if not found:
            fd = sole_connection(wait)
            found = [] if fd is None or serves_the_process(fd, frame) else [fd]
        for fd in found:
            if not worker.is_newer_than_wait(fd):
                target.add_descriptor(fd, wait.descriptors[fd])

    def _ask_frame(
        self, target: Target, wait: _procfs.Wait | None, lingers: bool
    ) -> None:
        thread = self._worker.thread
        call = _frames.socket_call(_frames.innermost_frames().get(thread))
        if call is None or not self._may_lose(call):
            return
        keeps_reading = (
            lingers
            and not call.sends
            and _frames.is_readable(call.sock)
            and self._is_confirmed(call.sock)
        )
        if keeps_reading or not wait:
            stay = 0 if keeps_reading else SEND_STAY if call.sends else READ_STAY
            quiet = not (keeps_reading or call.sends)
            witness = partial(_frames.stays_in, thread, call, quiet)
            target.provided(witness, after=stay, drain=quiet)
            target.add_socket(call.sock)

    def _may_lose(self, call: SocketCall) -> bool:
        fd, timeout = call.sock.fileno(), call.sock.gettimeout()
        if timeout == 0:
            return False  # it does not block
        if fd in self._worker.own_sockets():
            return True
        if timeout and call.sock.type != socket.SOCK_STREAM:
            return False  # it would find the socket ready for ever, and spin
        return not serves_the_process(fd, call.frame)

    def _ask_references(self, target: Target, wait: _procfs.Wait | None) -> None:
        worker, frames = self._worker, _frames.innermost_frames()
        if (frame := frames.get(worker.thread)) is None:
            return
        witness = partial(_frames.is_back_at, worker.thread, _frames.lines_of(frame))
        # Draining under a read that is under way could leave a gap in what it gets.
        target.provided(witness, drain=not _frames.socket_call(frame))
        found = list(worker.own_sockets().values())
        if _frames.can_read_variables():
            found = self._depended_on(found, frames, target)
        elif wait:
            return
        else:  # with no evidence of any kind, we can only go by who opened a socket
            found = list(filter(self._is_confirmed, found))
        for sock in found:
            target.add_socket(sock)

    def _is_confirmed(self, sock: socket.socket) -> bool:
        """One sighting may be of a worker that is short of CPU, and about to finish."""
        now = time.monotonic()
        first = self._suspects.setdefault((id(sock), sock.fileno()), now)
        self._is_undecided = True
        return now - first >= LINGER

    def _depended_on(
        self, own: list[socket.socket], frames: dict[int, FrameType], target: Target
    ) -> list[socket.socket]:
        thread = self._worker.thread
        helpers, awaited = helpers_of(self._worker, frames)
        target.helpers = helpers
        # A helper may come to use a socket while the worker sleeps on.
        self._is_undecided |= bool(awaited)
        ours = [frames[each] for each in {thread, *helpers}]
        others = [frames[each] for each in frames.keys() - {thread, *helpers}]
        users = {thread, *awaited} if is_pausing(frames[thread]) else awaited
        needed = next_used(own, [frames[each] for each in users])
        shared = set(map(id, next_used(needed, others) if needed else []))
        needed = [sock for sock in needed if id(sock) not in shared]
        return needed or list(filter(self._is_confirmed, held_alone(own, ours, others)))
