"""``discard``: what becomes of the values that nobody will get.

Ctrl-C must be able to interrupt a ``discard`` that is stuck, so the last steps before
it are open to Ctrl-C too. An interrupt that lands in those steps is held back until
``discard`` has had the value.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Container
from types import CoroutineType
from typing import Any, TypeAlias

import trio
from trio.lowlevel import enable_ki_protection

from .._util._checks import check_hook_result
from .._util._ctrl_c import (
    await_interruptibly,
    call_interruptibly,
    came_before_the_call,
)
from .._util._errors import log_error, logger
from ._failures import combine
from ._subtask import Subtask, SubtaskState

Discard: TypeAlias = Callable[[Any], object]

DISCARD_TIMEOUT = 5.0


@enable_ki_protection
async def discard_value(
    discard: Discard, value: object, timeout: float, subtask_name: str
) -> None:
    """Run ``discard`` shielded, and log its errors. Ctrl-C and its like come out."""
    interrupts: list[KeyboardInterrupt] = []
    try:
        with trio.move_on_after(timeout, shield=True) as limit:
            while not await _try_discard(discard, value, interrupts):
                pass
    except Exception as error:
        message = "discard failed on the value of subtask %r"
        log_error(logging.ERROR, error, message, subtask_name)
    if limit.cancelled_caught:
        message = "discard timed out after %g s on the value of subtask %r"
        logger.error(message, timeout, subtask_name)
    if interrupts:
        raise interrupts.pop()


async def _try_discard(
    discard: Discard, value: object, interrupts: list[KeyboardInterrupt]
) -> bool:
    """False if Ctrl-C came before any code of ``discard`` ran: it is still owed."""
    unsent = iter([value])
    results: list[object] = []
    try:
        # Taking the value, calling `discard` and storing its result are one call into
        # C. In Python, Ctrl-C could land between them, and lose a coroutine or leave
        # us unable to tell whether `discard` had been called.
        call_interruptibly(results.extend, map(discard, unsent))
    except KeyboardInterrupt as interrupt:
        interrupts.append(interrupt)
        if not results:
            was_taken = not list(unsent)
            return was_taken and not came_before_the_call(interrupt)
    if not results:
        raise RuntimeError("discard raised StopIteration")  # which `map` hides
    [result] = results
    if not inspect.isawaitable(result):
        check_hook_result("discard", discard, (value,), result)
        return True
    while True:
        try:
            await await_interruptibly(lambda: result)
            return True
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
            if _is_unstarted(result):
                continue
            if not inspect.iscoroutinefunction(discard):
                return True  # the plain function that returned this has had the value
            return not came_before_the_call(interrupt)


def _is_unstarted(awaitable: object) -> bool:
    return (
        isinstance(awaitable, CoroutineType)
        and inspect.getcoroutinestate(awaitable) == inspect.CORO_CREATED
    )


class OwnedValues:
    """The values that a scope with ``discard`` answers for.

    Each is kept until the caller gets it, or else goes to ``discard``.
    """

    def __init__(self, discard: Discard, timeout: float) -> None:
        self._discard = discard
        self._timeout = timeout
        self._subtasks: dict[Subtask[Any], None] = {}  # a set, in finish order

    def add(self, subtask: Subtask[Any]) -> None:
        self._subtasks[subtask] = None

    def forget(self, subtask: Subtask[Any]) -> None:
        self._subtasks.pop(subtask, None)

    async def discard(self, value: object, subtask_name: str) -> None:
        await discard_value(self._discard, value, self._timeout, subtask_name)

    async def release(
        self, unused: Container[Subtask[Any]] | None
    ) -> BaseException | None:
        """Discard the late values and the ``unused`` ones, or all if that is None.

        The result is Ctrl-C or its like, if that came out of ``discard``.
        """
        waiting, self._subtasks = list(self._subtasks), {}
        kept = []
        interrupts = None
        for subtask in waiting:
            late = subtask.state is SubtaskState.CANCELLED
            if unused is not None and subtask not in unused and not late:
                kept.append(subtask)
                continue
            try:
                await self.discard(subtask._take_for_discard(), subtask.name)
            except BaseException as interrupt:
                # Now the block raises after all, so the caller gets no value.
                interrupts, unused = combine(interrupts, interrupt), None
                waiting += kept
                kept = []
        return interrupts
