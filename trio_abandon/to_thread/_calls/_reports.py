"""What the log says of an abandoned call."""

from __future__ import annotations

import logging

import trio

from ..._cancel._errors import Interrupted, find_cancellation
from ..._cancel._token import CancelToken
from ..._util._errors import safe_repr
from ..._util._log import log_error, logger

#: Abandonments are routine and errors are not, so an operator can set them apart.
abandonments = logger.getChild("to_thread")


def log_abandoned(name: str, age: float, reason: str) -> None:
    # A record's own `name` is its logger's.
    fields = {"call_name": name, "call_age": age, "call_reason": reason}
    abandonments.info(
        "abandoned %r after %.3f s, with reason %r", name, age, reason, extra=fields
    )


def may_be_lost_connection(error: BaseException) -> bool:
    """Each client has its own errors for that. A `KeyError` is more likely a bug."""
    kind = type(error)
    if isinstance(find_cancellation(error), Interrupted):
        return True
    return issubclass(kind, (OSError, EOFError)) or kind.__module__ not in (
        "builtins",
        "trio",
        "trio_abandon",
    )


def log_interrupted(name: str, error: BaseException) -> None:
    """Log an error that only shows that an interrupt worked, on one line."""
    if logger.isEnabledFor(logging.INFO):
        text = " ".join(safe_repr(error).splitlines())
        logger.info("the abandoned call %r was interrupted: %s", name, text)


def log_failed(name: str, token: CancelToken, error: BaseException) -> None:
    """Log an error that a caller has missed."""
    # A worker that stops as asked, at `token` or `check_cancelled`, has not failed.
    rest = token._without_own(error)
    if rest is not None and not issubclass(type(rest), trio.Cancelled):
        log_error(logging.INFO, error, "the abandoned call %r failed", name)
