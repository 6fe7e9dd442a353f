"""Tasks that run beside a block which has opened no nursery for them.

A nursery has to be opened before the app starts, so even the requests that need no task
would pay for one. These are system tasks, which `stop` joins as a nursery would.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import copy_context

import trio
from trio.lowlevel import spawn_system_task

from .._util._errors import raise_as_is


class SideTasks:
    def __init__(self) -> None:
        self._running: set[trio.CancelScope] = set()
        self._done = trio.Event()
        self._errors: list[BaseException] = []

    def start(self, async_fn: Callable[[], Awaitable[None]], name: str) -> None:
        # Shielded, or the end of the run would stop it while its block goes on.
        scope = trio.CancelScope(shield=True)
        spawn_system_task(self._run, async_fn, scope, name=name, context=copy_context())
        self._running.add(scope)

    async def _run(
        self, async_fn: Callable[[], Awaitable[None]], scope: trio.CancelScope
    ) -> None:
        try:
            with scope:
                await async_fn()
        except BaseException as error:  # it would end the whole run
            self._errors.append(error)
        self._running.remove(scope)
        if not self._running:
            self._done.set()

    async def stop(self) -> None:
        """Cancel the tasks and wait for them, then raise the first error of theirs."""
        if self._running:
            for scope in self._running:
                scope.cancel("request ended")
            with trio.CancelScope(shield=True):
                await self._done.wait()
        if self._errors:
            raise_as_is(self._errors.pop(0))
