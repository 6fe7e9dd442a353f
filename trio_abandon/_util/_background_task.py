"""A task that runs beside an ``async with`` block without changing its errors.

A plain nursery around the user's block would wrap that block's errors in a group. So
every context manager of ours that needs a side task gets it from here.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio

from ._checks import require_trio


class BackgroundTask:
    """Call `start` and `stop` under Ctrl-C protection, as the block's edges.

    With ``shield``, the task runs on while an enclosing scope is cancelled.
    """

    def __init__(self, name: str, *, shield: bool) -> None:
        require_trio(f"{name}()")
        self._name = name
        self._cancel_scope = trio.CancelScope(shield=shield)
        self._manager = trio.open_nursery(strict_exception_groups=True)

    async def start(self, async_fn: Callable[[], Awaitable[None]]) -> None:
        nursery = await self._manager.__aenter__()
        nursery.start_soon(self._run, async_fn, name=self._name)

    async def _run(self, async_fn: Callable[[], Awaitable[None]]) -> None:
        try:
            with self._cancel_scope:
                await async_fn()
        except trio.Cancelled:
            pass  # from an enclosing scope: the block gets its own

    async def stop(self) -> None:
        """End the task. The nursery never sees the block's error, so cannot wrap it."""
        self._cancel_scope.cancel("block exited")
        try:
            await self._manager.__aexit__(None, None, None)
        except BaseExceptionGroup as group:  # Ctrl-C, in either task
            raise group.exceptions[0] from None
