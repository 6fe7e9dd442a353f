"""What a function can use while it runs in a worker thread."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

from ..._cancel._token import CancelToken
from ..._util._checks import check_hook, check_number
from ..._util._exit import wait_after_run
from ..._util._fork import process_id
from ._call import Call, current
from ._hooks import Interrupt, context_for_thread, open_blocks, start_interrupting
from ._slots import lock


def _current_call(what: str) -> Call:
    if current.call is None:
        raise RuntimeError(
            f"to_thread.{what}() works only in a function that"
            " trio_abandon.to_thread is running"
        )
    return current.call


def current_token() -> CancelToken:
    """Return this worker's token, which is cancelled when its call is abandoned.

    Check it between steps of long work, so that the thread ends once nobody waits::

        for row in rows:
            to_thread.current_token().raise_if_cancelled()
            process(row)

    The token has the caller's reason. A worker that stops with its `TokenCancelled` is
    not logged as a failure.

    Raises:
        RuntimeError: This thread is not a worker of ours.
    """
    return _current_call("current_token").worker_token()


def sleep(seconds: float) -> None:
    """In a worker: like `time.sleep`, but wake as soon as the call is abandoned.

    Use it for a backoff, or in a loop that polls::

        while not job.is_done():
            to_thread.sleep(1)

    Raises:
        TokenCancelled: The call is abandoned, before the sleep or during it.
        RuntimeError: This thread is not a worker of ours.
    """
    check_number("seconds", seconds)
    token = _current_call("sleep").worker_token()
    token.wait_cancelled_sync(seconds)
    token.raise_if_cancelled()


def time_remaining() -> float:
    """In a worker: the seconds until the deadline that the caller had at the call.

    It counts down to 0, and is `math.inf` if there was no deadline. Many drivers take
    neither of those, so keep their timeouts within bounds::

        timeout = min(60, max(0.001, to_thread.time_remaining()))

    It does not follow a deadline that moves later, nor drop to 0 when the call is
    abandoned for another reason. `current_token` tells you of that.

    Raises:
        RuntimeError: This thread is not a worker of ours.
    """
    deadline = _current_call("time_remaining").deadline
    if deadline is None:
        return math.inf
    now, when = deadline
    return max(0.0, when - now())


def on_abandon(
    callback: Callable[[], object], *, repeat_every: float | None = None
) -> AbstractContextManager[None, None]:
    """In a worker: run ``callback()`` if the call is abandoned during the block.

    ::

        with pool.connection() as conn, to_thread.on_abandon(conn.cancel_safe):
            return conn.execute(sql).fetchall()

    The callback runs on a thread of its own, so it may block, and its error is logged.
    Leaving the block waits for a callback that is due, and none starts afterwards,
    so it cannot hit the connection's next borrower. Blocks nest.

    In a stream's worker it is closing the stream that abandons. Outside a worker the
    block does nothing, so library code can use it unconditionally.

    Args:
        callback: Frees the worker, or stops its work at the other end.
        repeat_every: Run it again after this many seconds, until the block ends. An
            interrupt can be lost if it comes before the blocking call.

    Raises:
        TokenCancelled: On entering, if the call is already abandoned.
    """
    check_hook("callback", callback)
    if repeat_every is not None:
        check_number("repeat_every", repeat_every, positive=True)
    return _HookBlock(callback, repeat_every)


class _HookBlock:
    """One ``with on_abandon(...)`` block, which listens to the worker's token."""

    def __init__(
        self, callback: Callable[[], object], repeat_every: float | None
    ) -> None:
        self._callback = callback
        self._repeat_every = repeat_every
        self._open: tuple[CancelToken, Interrupt, int] | None = None

    def __enter__(self) -> None:
        if self._open is not None:
            raise RuntimeError(
                "this on_abandon() block is already open: call on_abandon() again"
            )
        call = current.call
        if call is None:
            return
        name, token, pid = call.name, call.worker_token(), process_id()
        interrupt = Interrupt(name, self._callback, self._repeat_every)
        context = context_for_thread()

        def job(may_repeat: bool) -> None:
            context.run(interrupt.run, may_repeat)

        def start(direct: bool) -> None:
            started = False
            try:
                wait_after_run()
                started = start_interrupting(name, job)
            finally:
                if not started:
                    interrupt.tried.set(True)

        # `abandon` cancels the token under this lock: it finds this block, or we raise.
        with lock:
            token.raise_if_cancelled()
            open_blocks.setdefault(token, []).append(interrupt)
        self._open = token, interrupt, pid
        token._state.add(interrupt, start)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: object
    ) -> None:
        if self._open is None:
            return
        (token, interrupt, pid), self._open = self._open, None
        if process_id() != pid:  # the thread that we would wait for is the parent's
            return
        if token.cancelled:
            # A worker that watches its token can get here before the callback's thread
            # has begun, and the work at the other end would then never be stopped.
            token._state.call_now(interrupt)
            interrupt.wait_if_not_begun()
        token._state.remove(interrupt)
        interrupt.stop_and_wait()
        with lock:
            open_blocks[token].remove(interrupt)
            if not open_blocks[token]:
                del open_blocks[token]
        if error is not None and current.call is not None and interrupt.caused(error):
            current.call.blame_interrupt(error)
