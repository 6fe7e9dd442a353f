"""`OwnedValues`: the values that a scope with ``discard`` answers for."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from ._discard import Discard, discard_value
from ._errors import combine
from ._subtask import Subtask, SubtaskState


class OwnedValues:
    """Each is kept until the caller gets it, or else goes to ``discard``."""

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
        """Discard the late values and the `unused` ones, or all if that is None.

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
