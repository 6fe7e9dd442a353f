"""`run_sync`: a blocking call that a cancelled task can walk away from."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import trio
from trio.lowlevel import (
    checkpoint_if_cancelled,
    current_clock,
    current_task,
    enable_ki_protection,
)

from ..._cancel._latch import Latch
from ..._cancel._token import cancel_reason
from ..._util._checks import (
    check_number,
    check_sync_fn,
    check_type,
    name_of,
    require_trio,
)
from ._call import Call
from ._hooks import make_hooks
from ._limiter import AbandonLimiter, current_default_limiter
from ._slots import TooManyAbandoned, lock

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


@enable_ki_protection
async def run_sync(
    sync_fn: Callable[[*Ts], T],
    *args: *Ts,
    on_abandon: Callable[[], object] | None = None,
    repeat_every: float | None = None,
    discard: Callable[[T], object] | None = None,
    wait_on_abandon: float = 0,
    interrupt_sockets: bool = False,
    limiter: AbandonLimiter | trio.CapacityLimiter | None = None,
    thread_name: str | None = None,
) -> T:
    """Run ``sync_fn(*args)`` in a worker thread, and leave at once if cancelled.

    Use it for blocking code that may get stuck::

        with trio.move_on_after(5):
            reply = await to_thread.run_sync(requests.get, url, interrupt_sockets=True)

    If it is cancelled, a call that has not started never starts. One that has is
    *abandoned*: Python cannot stop a thread, so it runs on and **keeps its side
    effects**. Its `current_token` is cancelled, and the options below can free it
    sooner. Its value then goes to ``discard``, and its error is logged at INFO.

    Context variables and `trio.from_thread` work as under `trio.to_thread.run_sync`
    with ``abandon_on_cancel=True``.

    Args:
        on_abandon: Frees the worker, as ``conn.interrupt`` does. It runs on another
            thread, so it may block. None starts after the worker has ended.
        repeat_every: Run ``on_abandon`` again after this many seconds, until the worker
            ends. An interrupt can be lost if it comes before the blocking call.
        discard: Gets a value that the caller missed, off the Trio thread, even after
            the run has ended.
        wait_on_abandon: Before leaving, wait this long at most, shielded, for the
            worker and the hooks. A shared resource is safe to reuse only after both.
        interrupt_sockets: On abandonment, hang up on the connection that the worker
            waits on, and have that socket call raise `Interrupted`. So does each later
            one that would wait, apart from 5 s of cleanup. A reply that is on its way
            is lost. A listener, a datagram socket and an HTTP/2 connection stay open.
        limiter: By default `current_default_limiter`. A `trio.CapacityLimiter` is held
            until the thread ends, as in Trio.
        thread_name: Names the thread, and the call in `abandoned_calls`.

    Raises:
        TooManyAbandoned: The limiter is at ``max_abandoned``.
    """
    name = check_and_name(sync_fn, thread_name)
    hooks = make_hooks(on_abandon, repeat_every, discard, interrupt_sockets)
    if wait_on_abandon != 0:  # `False` passes too, though it is no number
        check_number("wait_on_abandon", wait_on_abandon)
    if limiter is None:
        limiter = current_default_limiter()
    if isinstance(limiter, AbandonLimiter):
        call = Call(sync_fn, args, name, hooks, limiter._slots)
        slot: Any = _OwnSlot(call)
    elif isinstance(limiter, trio.CapacityLimiter):
        call = Call(sync_fn, args, name, hooks, None)
        slot = _TrioSlot(call, limiter)
    else:
        raise TypeError(
            "limiter must be an AbandonLimiter or a trio.CapacityLimiter,"
            f" not {limiter!r}"
        )
    try:
        call.task = task = current_task()
    except RuntimeError:
        require_trio("to_thread.run_sync()")
        raise
    deadline = trio.current_effective_deadline()
    if deadline != math.inf:
        call.deadline = (current_clock().current_time, deadline)

    try:
        # Only Trio's own workers can use `trio.from_thread`, so the call runs on one.
        # The result stays in `call`, because Trio would drop one that comes late.
        await trio.to_thread.run_sync(
            call.work_in_context, abandon_on_cancel=True, limiter=slot, thread_name=name
        )
    except BaseException as exc:
        call.abandon(cancel_reason(exc) or type(exc).__name__, f"task {task.name!r}")
        # A coroutine that is being closed cannot wait any more.
        if wait_on_abandon and call.abandoned and not isinstance(exc, GeneratorExit):
            with trio.move_on_after(wait_on_abandon, shield=True):
                await call.done.wait()
        raise
    result = call.take()
    assert result is not None
    if result[1] is None:
        value: T = result[0]
        return value
    try:
        raise result[1]
    finally:
        del result  # this frame is in the traceback: leave no cycle


class _OwnSlot:
    """Stands in for Trio's limiter, and does not yield when a slot is free."""

    def __init__(self, call: Call) -> None:
        self._call = call

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        with lock:  # or another thread could call `_on_turn` before there is a latch
            if self._call.enter(self._on_turn):
                return
            self._served: Latch[bool] = Latch()
        await self._served.wait()
        if self._refusal is not None:
            raise TooManyAbandoned(self._refusal)
        await checkpoint_if_cancelled()

    def _on_turn(self, refusal: TooManyAbandoned | None) -> None:
        # The error itself would be in a cycle with its traceback.
        self._refusal = None if refusal is None else str(refusal)
        self._served.set(True)

    def release_on_behalf_of(self, borrower: object) -> None:
        """The call gives its slot back itself, even after the run has ended."""


class _TrioSlot:
    """Admits the call once it has a token of the user's `trio.CapacityLimiter`."""

    def __init__(self, call: Call, limiter: trio.CapacityLimiter) -> None:
        self._call = call
        self._limiter = limiter

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        self._call.enter()
        await self._limiter.acquire_on_behalf_of(borrower)
        try:
            await checkpoint_if_cancelled()
        except BaseException:
            self._limiter.release_on_behalf_of(borrower)
            raise
        with lock:
            self._call.admit()

    def release_on_behalf_of(self, borrower: object) -> None:
        self._limiter.release_on_behalf_of(borrower)


def check_and_name(sync_fn: object, thread_name: str | None) -> str:
    """Check the function of a call, and return the call's name."""
    check_sync_fn("sync_fn", sync_fn)
    if thread_name is None:
        return name_of(sync_fn)
    check_type("thread_name", thread_name, str)
    return thread_name
