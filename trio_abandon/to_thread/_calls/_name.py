"""Checking the function of a call, and naming the call."""

from __future__ import annotations

from ..._util._checks import check_sync_fn, check_type, name_of


def check_and_name(sync_fn: object, thread_name: str | None) -> str:
    check_sync_fn("sync_fn", sync_fn)
    if thread_name is None:
        return name_of(sync_fn)
    check_type("thread_name", thread_name, str)
    return thread_name
