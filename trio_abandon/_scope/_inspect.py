"""What `dump` may know about scopes. Nothing here changes one."""

from __future__ import annotations

from typing import NamedTuple

import trio
from trio.lowlevel import Task

from ._manager import open_scopes
from ._scope import SUBTASK_CODE


class ScopeDescription(NamedTuple):
    name: str | None
    #: Why it stopped, as far as it has noticed yet.
    reason: object


def describe_scope(nursery: trio.Nursery) -> ScopeDescription | None:
    """Describe the open scope that `nursery` belongs to, if there is one."""
    manager = open_scopes.get(nursery)
    return None if manager is None else ScopeDescription(*manager.name_and_reason())


def is_subtask(task: Task) -> bool:
    frame = task.coro.cr_frame
    return frame is not None and frame.f_code is SUBTASK_CODE
