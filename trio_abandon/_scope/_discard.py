"""Handing a value that nobody will get to the user's ``discard``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import trio
from trio.lowlevel import disable_ki_protection

from .._util._log import exc_info, logger

Discard: TypeAlias = Callable[[Any], object]

DISCARD_TIMEOUT = 5.0


@disable_ki_protection
async def discard_value(
    discard: Discard, value: object, timeout: float, subtask_name: str
) -> None:
    """Run `discard` shielded. Only Ctrl-C and its like come out."""
    with trio.move_on_after(timeout, shield=True) as limit:
        try:
            result = discard(value)
            if inspect.isawaitable(result):
                await result
        except* Exception as errors:
            # Raised bare, an error arrives here in a nameless group of one.
            bare = not errors.message and len(errors.exceptions) == 1
            logger.error(
                "discard failed on the value of subtask %r",
                subtask_name,
                exc_info=exc_info(errors.exceptions[0] if bare else errors),
            )
    if limit.cancelled_caught:
        logger.error(
            "discard timed out after %g s on the value of subtask %r",
            timeout,
            subtask_name,
        )
