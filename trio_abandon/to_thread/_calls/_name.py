"""Checking the function of a call, and naming the call."""

from __future__ import annotations

from inspect import CO_COROUTINE
from types import FunctionType, MethodType

from ..._util._checks import check_sync_fn, check_type, name_of


def check_and_name(sync_fn: object, thread_name: str | None) -> str:
    fn = sync_fn.__func__ if type(sync_fn) is MethodType else sync_fn
    # The general check goes through `inspect`, which adds 3% to a trip to a thread.
    if type(fn) is FunctionType and not fn.__code__.co_flags & CO_COROUTINE:
        name = fn.__qualname__
    else:
        check_sync_fn("sync_fn", sync_fn)
        name = name_of(sync_fn)
    if thread_name is None:
        return name
    check_type("thread_name", thread_name, str)
    return thread_name
