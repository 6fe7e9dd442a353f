"""Handing one value that nobody will get to the user's ``discard``.

Ctrl-C must be able to interrupt a ``discard`` that is stuck, so the last steps before
it are open to Ctrl-C too. An interrupt that lands in those steps is held back until
``discard`` has had the value.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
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
from .._util._log import log_error, logger

Discard: TypeAlias = Callable[[Any], object]

DISCARD_TIMEOUT = 5.0


@enable_ki_protection
async def discard_value(
    discard: Discard, value: object, timeout: float, subtask_name: str
) -> None:
    """Run `discard` shielded. Only Ctrl-C and its like come out."""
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
    """False if Ctrl-C came before any code of `discard` ran, so that it is owed."""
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
            return not (list(unsent) or came_before_the_call(interrupt))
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
            if not _is_unstarted(result):
                # A plain function that returned this coroutine has had the value.
                return not (
                    came_before_the_call(interrupt)
                    and inspect.iscoroutinefunction(discard)
                )


def _is_unstarted(awaitable: object) -> bool:
    return (
        isinstance(awaitable, CoroutineType)
        and inspect.getcoroutinestate(awaitable) == inspect.CORO_CREATED
    )
