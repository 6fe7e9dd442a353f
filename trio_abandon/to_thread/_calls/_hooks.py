"""What to do when a call is abandoned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import trio

from ..._cancel._token import CancelToken
from ..._util._checks import call_sync, check_number, check_sync_fn
from ..._util._log import exc_info, logger


class Hooks(NamedTuple):
    on_abandon: Callable[[], object] | None = None
    repeat_every: float | None = None
    discard: Callable[[Any], object] | None = None
    interrupt_sockets: bool = False


NO_HOOKS = Hooks()


def make_hooks(
    on_abandon: Callable[[], object] | None,
    repeat_every: float | None,
    discard: Callable[[Any], object] | None,
    interrupt_sockets: bool,
) -> Hooks:
    if on_abandon is not None:
        check_sync_fn("on_abandon", on_abandon)
    if repeat_every is not None:
        check_number("repeat_every", repeat_every, positive=True)
        if on_abandon is None:
            raise ValueError("repeat_every needs an on_abandon to repeat")
    if discard is not None:
        check_sync_fn("discard", discard)
    return Hooks(on_abandon, repeat_every, discard, bool(interrupt_sockets))


def dispose(
    call_name: str,
    hooks: Hooks,
    token: CancelToken,
    value: object,
    error: BaseException | None,
) -> None:
    """Discard the value, or log the error, that a caller has missed."""
    if error is None:
        if hooks.discard is not None:
            run_hook("discard", call_name, hooks.discard, value)
        return
    # A worker that stops as asked, at `token` or `check_cancelled`, has not failed.
    rest = token._without_own(error)
    if rest is not None and not isinstance(rest, trio.Cancelled):
        logger.info("the abandoned call %r failed", call_name, exc_info=exc_info(error))


def run_hook(
    kind: str, call_name: str, hook: Callable[..., object], *args: object
) -> None:
    try:
        call_sync(kind, hook, *args)
    except BaseException:  # on this thread, nobody else could see it
        logger.exception("%s of the abandoned call %r raised", kind, call_name)
