"""The extras around one subtask: its token, the scope's limiter, and ``accept``."""

from __future__ import annotations

from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

from trio.lowlevel import checkpoint_if_cancelled

from .._cancel._bridge import Bridge
from .._cancel._token import CancelToken
from ._accept import Accept as Accept
from ._accept import check_accepted as check_accepted
from ._discard import Discard, discard_value

Coro: TypeAlias = Coroutine[Any, Any, Any]
Limiter: TypeAlias = AbstractAsyncContextManager[object, Any]

#: No value, where `None` would be one.
NOTHING: Any = object()


class Guard(NamedTuple):
    """Only a subtask that has one of the extras pays for this."""

    token: CancelToken | None
    limiter: Limiter | None
    accept: Accept | None
    discard: Discard | None
    discard_timeout: float

    async def run(self, coro: Coro, name: str) -> Any:
        """Await `coro`. The result is `NOTHING` if the token cut it short."""
        token, limiter = self.token, self.limiter
        value = NOTHING
        bridge = None if token is None else Bridge(token, 0, False, ancestors=True)
        with bridge or nullcontext():
            async with nullcontext() if limiter is None else limiter:
                if limiter is not None:
                    # A failing subtask hands its slot on just before the scope stops.
                    await checkpoint_if_cancelled()
                if token is None or not token.cancelled:
                    value = await coro
        coro.close()  # it may never have started
        if self.accept is not None and value is not NOTHING:
            try:
                check_accepted(self.accept, value)
            except BaseException:
                if self.discard is not None:
                    await discard_value(self.discard, value, self.discard_timeout, name)
                raise
        return value
