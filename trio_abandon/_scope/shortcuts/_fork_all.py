"""Forking for a shortcut, whose caller should get a bad function's error ungrouped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from trio.lowlevel import enable_ki_protection

from ..._util._checks import call_async, name_of
from .._guard import Accept, Coro
from .._scope import Scope
from .._subtask import Subtask


@enable_ki_protection
def fork_all(
    scope: Scope[Any],
    async_fns: Sequence[Callable[[], object]],
    accept: Accept | None = None,
    first_index: int = 0,
) -> None:
    """Fork every function, or none of them if calling one raises."""
    if not scope._is_open():
        return
    coros: list[Coro] = []
    try:
        for async_fn in async_fns:
            coros.append(call_async("each of async_fns", async_fn, ()))
    except Exception as exc:
        for coro in coros:
            coro.close()
        scope._abort(exc)
        return
    for index, coro in enumerate(coros, first_index):
        scope._start(Subtask(indexed_name(coro, index)), coro, None, accept)


def indexed_name(coro: Coro, index: int) -> str:
    return f"{getattr(coro, '__qualname__', None) or name_of(coro)}[{index}]"
