"""The options that say what to do when a call is abandoned, and running one of them."""

from __future__ import annotations

import contextvars
import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._util._checks import call_hook, check_hook, check_number
from ..._util._log import log_error


class Hooks(NamedTuple):
    on_abandon: Callable[[], object] | None = None
    repeat_every: float | None = None
    discard: Callable[[Any], object] | None = None
    interrupt_sockets: bool = False


NO_HOOKS = Hooks()
_SOCKETS_ONLY = Hooks(interrupt_sockets=True)


def make_hooks(
    on_abandon: Callable[[], object] | None,
    repeat_every: float | None,
    discard: Callable[[Any], object] | None,
    interrupt_sockets: bool,
) -> Hooks:
    if on_abandon is None and discard is None and repeat_every is None:
        return _SOCKETS_ONLY if interrupt_sockets else NO_HOOKS
    if on_abandon is not None:
        check_hook("on_abandon", on_abandon)
    if repeat_every is not None:
        check_number("repeat_every", repeat_every, positive=True)
        if on_abandon is None:
            raise ValueError("repeat_every needs an on_abandon to repeat")
    if discard is not None:
        check_hook("discard", discard)
    return Hooks(on_abandon, repeat_every, discard, bool(interrupt_sockets))


def run_hook(
    kind: str, call_name: str, hook: Callable[..., object], *args: object
) -> None:
    try:
        call_hook(kind, hook, *args)
    except BaseException as exc:  # on this thread, nobody else could see it
        message = "%s of the abandoned call %r raised"
        log_error(logging.ERROR, exc, message, kind, call_name)


def context_for_thread() -> contextvars.Context:
    """A copy of the current context, for a worker or a hook."""
    context = contextvars.copy_context()
    context.run(forget_event_loop)
    return context


def forget_event_loop() -> None:
    """A worker's context is a copy of the caller's, where anyio names its loop."""
    if sniffio := sys.modules.get("sniffio"):  # not a dependency of ours
        sniffio.current_async_library_cvar.set(None)
