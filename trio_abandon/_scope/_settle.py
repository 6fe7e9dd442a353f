"""Settling a scope whose subtasks have ended: its answer, its error and its values."""

from __future__ import annotations

from typing import Any

import trio

from .._cancel._errors import cancel_reason
from .._cancel._token import TokenCancelled
from ._discard import discard_value
from ._errors import NoResult
from ._failures import group_failures, log_failures
from ._guard import NOTHING
from ._scope import Scope
from ._subtask import CANCELLED, Subtask


def ask_joiner(scope: Scope[Any]) -> tuple[Any, set[Subtask[Any]] | None]:
    """Get the answer, or `NOTHING`, and the subtasks whose values it leaves out."""
    joiner = scope._joiner
    partial = scope._stop_cause in ("timeout", "cancel")
    try:
        answer = joiner.partial_result() if partial else joiner.result()
        return answer, None if scope._discard is None else set(joiner.unused())
    except NoResult as exc:
        scope._no_answer = str(exc)
        if not partial and any(not each.late for each in scope._failures.values()):
            scope._broken = True
    except Exception as exc:
        scope._break(exc, "the joiner's result")
    return NOTHING, None


def choose_error(
    scope: Scope[Any], escaped: BaseException | None, answered: bool
) -> BaseException | None:
    """Pick what the block raises, and log each failure that is not part of it.

    `escaped` is an enclosing scope's `trio.Cancelled`, or Ctrl-C and its like.
    """
    failures = list(scope._failures.values())
    scope._failures.clear()
    if escaped is not None and scope._reason is None:
        scope._reason = cancel_reason(escaped)

    error: BaseException | None = None
    if scope._broken:
        error, failures = group_failures(scope._label, failures), []
    elif scope._misuse is not None:
        error, scope._misuse = scope._misuse, None
    elif escaped is not None:
        pass
    elif scope._token is not None and scope._token.cancelled:
        error = TokenCancelled(scope._token)
        if scope._reason is None:
            scope._reason = error.reason
    elif scope._stop_cause == "timeout" and not answered:
        error = trio.TooSlowError(f"{scope._label} timed out after {scope._timeout} s")
        if so_far := [each for each in failures if not each.late]:
            error.__cause__ = group_failures(scope._label, so_far)
            failures = [each for each in failures if each.late]
    log_failures(scope._label, failures)
    return combine(error, escaped)


def combine(
    error: BaseException | None, escaped: BaseException | None
) -> BaseException | None:
    if error is None or escaped is None:
        return escaped if error is None else error
    rest = escaped.exceptions if isinstance(escaped, BaseExceptionGroup) else [escaped]
    return BaseExceptionGroup("Exceptions from a scope", [error, *rest])


async def discard_values(
    scope: Scope[Any], unused: set[Subtask[Any]] | None, error: BaseException | None
) -> BaseException | None:
    """Discard the late and `unused` values, or all if that is None."""
    assert scope._discard is not None
    owned, scope._owned = list(scope._owned), {}
    kept = []
    for subtask in owned:
        late = subtask._state is CANCELLED
        if unused is not None and subtask not in unused and not late:
            kept.append(subtask)
            continue
        value = subtask._take_for_discard()
        try:
            await discard_value(
                scope._discard, value, scope._discard_timeout, subtask._name
            )
        except BaseException as interrupt:
            # Now the block raises after all, so the caller gets no value.
            error, unused = combine(error, interrupt), None
            owned += kept
            kept = []
    return error
