"""`submit`: an abandonable call for code with no Trio running."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar, TypeVarTuple

from trio.lowlevel import enable_ki_protection

from ..._cancel._cancellation import describe_origin
from ..._cancel._futures import cancel_when_set
from ..._cancel._token import CancelToken
from ..._util._checks import check_number, check_type
from ..._util._ctrl_c import HoldCtrlC
from ._call import Call
from ._cleanup import dispose
from ._future import CallFuture
from ._hooks import Hooks, context_for_thread, make_hooks
from ._limiter import AbandonLimiter, current_default_limiter
from ._name import check_and_name

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


@enable_ki_protection
def submit(
    sync_fn: Callable[[*Ts], T],
    *args: *Ts,
    token: CancelToken | None = None,
    on_abandon: Callable[[], object] | None = None,
    repeat_every: float | None = None,
    discard: Callable[[T], object] | None = None,
    wait_on_abandon: float = 0,
    interrupt_sockets: bool = False,
    limiter: AbandonLimiter | None = None,
    thread_name: str | None = None,
) -> Future[T]:
    """Start ``sync_fn(*args)`` in a worker thread, and return a future. Never blocks.

    The future's ``cancel()`` succeeds even while the call runs. On that or on `token`,
    the worker is abandoned, whoever waits on the future wakes at once, and
    ``result()`` raises `~concurrent.futures.CancelledError` from `TokenCancelled`.
    From a signal handler, cancel the token and not the future.

    The other options are those of `run_sync`. With `wait_on_abandon`, it is
    ``result()`` and ``exception()`` that wait before they raise, within their own
    timeout.

    The call keeps its slot until the future's done-callbacks have returned. On a full
    limiter, a call that a worker makes borrows that worker's slot.

    Raises:
        TooManyAbandoned: The limiter is at ``max_abandoned``. A call that is refused
            later, while it waits for a slot, gets this error through its future.
    """
    name = check_and_name(sync_fn, thread_name)
    hooks = make_hooks(on_abandon, repeat_every, discard, interrupt_sockets)
    check_number("wait_on_abandon", wait_on_abandon)
    if token is not None:
        check_type("token", token, CancelToken)
    if limiter is None:
        limiter = current_default_limiter()
    check_type("limiter", limiter, AbandonLimiter)

    call = Call(sync_fn, args, name, hooks, limiter._slots)
    call.follows, call.context = token, context_for_thread()
    future: CallFuture[T] = CallFuture(call, wait_on_abandon)
    try:
        with HoldCtrlC():
            future._note_pending()
            if not future._follow_token():
                if call.enter(future._on_turn):
                    future._start()
                if token is not None:
                    cancel_when_set(token._state, future, future._follow_token)
    except BaseException as exc:  # the caller gets no future
        future._cancel(type(exc).__name__, describe_origin(None))
        future.add_done_callback(partial(_dispose_result, call, hooks))
        raise
    return future


def _dispose_result(call: Call, hooks: Hooks, future: Future[T]) -> None:
    if not future.cancelled():
        error = future.exception()
        value = future.result() if error is None else None
        dispose(call.name, hooks, call.token, (value, error))
