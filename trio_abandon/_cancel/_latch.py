"""A value that is set once, from any thread or signal handler, and its listeners.

There is no lock here. A signal handler runs between two bytecodes of the main
thread, so it would deadlock on a lock that thread holds, and walk straight through
a reentrant one. Each race is settled by one atomic dict operation instead:
``setdefault`` picks the winner, and ``pop`` picks who calls a listener.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import trio
from trio.lowlevel import current_trio_token, enable_ki_protection

from .._util._ctrl_c import longest_lock_wait
from .._util._fork import process_id

T = TypeVar("T")

# The argument, `direct`, says that this is ordinary task code, where Trio objects
# may be touched. A listener that sets another latch returns it, and does not notify
# it, so that a long chain of tokens needs no recursion.
Listener: TypeAlias = Callable[[bool], "Latch[Any] | None"]


class Latch(Generic[T]):
    """Each listener is called exactly once, by whichever thread gets to it first.

    A forked child keeps the value, and drops the listeners when it first looks at them.
    """

    __slots__ = ("_box", "_listeners", "_process")

    def __init__(self) -> None:
        self._box: dict[None, T] = {}
        self._listeners: dict[object, Listener] = {}
        self._process: int | None = None  # where the listeners were added

    def get(self) -> T | None:
        return self._box.get(None)

    def claim(self, value: T) -> bool:
        """Store `value` if it is the first. The winner must see to `notify`."""
        return self._box.setdefault(None, value) is value

    def set(self, value: T) -> None:
        if self.claim(value) and self._listeners:
            self.notify(False)

    @enable_ki_protection
    def notify(self, direct: bool) -> None:
        """Call the listeners, and those of the latches that they set, depth first."""
        interrupt: BaseException | None = None
        stack = [self._take_listeners()]
        while stack:
            listener = next(stack[-1], None)
            if listener is None:
                stack.pop()
                continue
            try:
                chained = listener(direct)
            except BaseException as exc:
                # Ctrl-C or sys.exit() in one listener must not strand the others.
                if interrupt is None:
                    interrupt = exc
            else:
                if chained is not None:
                    stack.append(chained._take_listeners())
        if interrupt is not None:
            raise interrupt

    def _take_listeners(self) -> Iterator[Listener]:
        if self._process != process_id():
            self._drop_parents_listeners()
        for key in self._listeners.copy():
            listener = self._listeners.pop(key, None)
            if listener is not None:
                yield listener

    def add(self, key: object, listener: Listener, direct: bool = False) -> None:
        """Have `listener` called exactly once, now if the latch is already set."""
        if self._process is None:
            self._process = process_id()
        elif self._process != process_id():
            self._drop_parents_listeners()
        # We race with whoever sets the value. We insert and then look at the value;
        # they store it and then look at the listeners. So at least one side sees the
        # other, and `pop` lets only one of them call.
        self._listeners[key] = listener
        if self._box:
            self.call_now(key, direct)

    def call_now(self, key: object, direct: bool = False) -> None:
        """Call one listener of a set latch, unless the thread that set it got there."""
        self._before_listeners()
        if (listener := self._listeners.pop(key, None)) is not None:
            listener(direct)

    def _before_listeners(self) -> None:
        """Finish setting the latch, which the thread that set it may not have yet."""

    def _survives_fork(self, key: object) -> bool:
        """Whether the listener under this key still means something in a child."""
        return False

    def _drop_parents_listeners(self) -> None:
        """In a forked child, the tasks, threads and resources behind them are gone."""
        if self._process is not None:
            # Copy first and look second: a thread that has beaten us here may have
            # added a listener of the child's own, but only after it set `_process`.
            inherited = self._listeners.copy()
            if self._process != process_id():
                for key in inherited:
                    if not self._survives_fork(key):
                        self._listeners.pop(key, None)
        self._process = process_id()

    def remove(self, key: object) -> None:
        self._listeners.pop(key, None)

    def wait_sync(self, timeout: float | None = None) -> bool:
        """Block this thread until the latch is set. False if the time ran out."""
        # A bare lock, because `threading.Event.set` deadlocks in a signal handler.
        gate = threading.Lock()
        gate.acquire()
        try:
            self.add(gate, lambda _: gate.release())
            step = longest_lock_wait()
            end = math.inf if timeout is None else time.monotonic() + timeout
            while (left := end - time.monotonic()) > 0:
                if gate.acquire(timeout=min(left, step)):
                    break
        finally:
            self.remove(gate)
        return bool(self._box)

    def wait_until(self, deadline: float) -> bool:
        """Like `wait_sync`, with a deadline on `time.monotonic`."""
        return self.wait_sync(max(0, deadline - time.monotonic()))

    @enable_ki_protection
    async def wait(self) -> T:
        """Wait in a task, and return the value. This is a checkpoint."""
        event = trio.Event()
        listener = TrioListener(self, event.set)
        try:
            await event.wait()
        finally:
            listener.close()
        return self._box[None]


class TrioListener:
    """Calls `action` on this Trio run's thread when `latch` is set, until closed.

    Create and close it under Ctrl-C protection. `action` must not raise: inside
    ``run_sync_soon``, that would end the run with ``TrioInternalError``.
    """

    __slots__ = ("_action", "_latch", "_run")

    def __init__(self, latch: Latch[Any], action: Callable[[], object]) -> None:
        self._latch = latch
        self._action: Callable[[], object] | None = action
        self._run = current_trio_token()
        latch.add(self, self.notify, True)

    def notify(self, direct: bool) -> None:
        if direct and current_trio_token() is self._run:
            self._act()
            return
        try:
            self._run.run_sync_soon(self._act)
        except trio.RunFinishedError:
            pass

    def _act(self) -> None:
        if self._action is not None:
            self._action()

    def close(self) -> None:
        self._action = None
        self._latch.remove(self)
