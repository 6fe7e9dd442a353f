"""What a function can ask while it runs in a worker thread."""

from __future__ import annotations

import math

from ..._cancel._token import CancelToken
from ..._util._checks import check_number
from ._call import Call, current


def _current_call(what: str) -> Call:
    if current.call is None:
        raise RuntimeError(
            f"to_thread.{what}() works only in a function that"
            " trio_abandon.to_thread is running"
        )
    return current.call


def current_token() -> CancelToken:
    """Return this worker's token, which is cancelled with the caller's reason."""
    return _current_call("current_token").worker_token()


def sleep(seconds: float) -> None:
    """Like `time.sleep`, but wake and raise `TokenCancelled` once abandoned."""
    check_number("seconds", seconds)
    token = _current_call("sleep").worker_token()
    token.wait_cancelled_sync(seconds)
    token.raise_if_cancelled()


def time_remaining() -> float:
    """Count down to 0, towards the deadline that the caller had at the call.

    It is `math.inf` if there was none. Use it for a driver's own timeout, or for a
    deadline header.
    """
    deadline = _current_call("time_remaining").deadline
    if deadline is None:
        return math.inf
    now, when = deadline
    return max(0.0, when - now())
