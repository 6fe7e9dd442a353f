"""Running a subtask under its token, the scope's limiter, and ``accept``."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from trio.lowlevel import (
    checkpoint_if_cancelled,
    enable_ki_protection,
)

from .._cancel._bridge import Bridge
from .._cancel._token import CancelToken
from .._util._ctrl_c import await_interruptibly, call_interruptibly
from ._accept import Accept, check_accepted
from ._owned_values import OwnedValues
from ._types import NOTHING, Coro, Limiter


@enable_ki_protection
async def with_options(
    coro: Coro,
    name: str,
    token: CancelToken | None,
    limiter: Limiter | None,
    accept: Accept | None,
    values: OwnedValues | None,
) -> Any:
    """Await `coro`. The result is `NOTHING` if the token cut it short.

    A subtask with none of these options skips this frame.
    """
    value = NOTHING
    try:
        bridge = None if token is None else Bridge(token, 0, False, ancestors=True)
        with bridge or nullcontext():
            async with nullcontext() if limiter is None else limiter:
                if limiter is not None:
                    # A subtask that fails frees its slot just before it stops the
                    # scope, so we may have got the slot and been cancelled since.
                    await checkpoint_if_cancelled()
                if token is None or not token.cancelled:
                    value = await await_interruptibly(lambda: coro)
        if accept is not None and value is not NOTHING:
            call_interruptibly(check_accepted, accept, value)
    except BaseException:
        # `accept` refused the value, or it or the limiter's exit raised.
        if values is not None and value is not NOTHING:
            await values.discard(value, name)
        raise
    finally:
        coro.close()  # it may never have started
    return value
