"""Judging a run, and putting the verdict into words.

The words hold no address and no real time, so that one seed gives one report.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._places import Stack, error_stack, most_telling, render
from ._report import CancellationBug
from ._run import Run
from .clock._clock import exceeds

#: The most stacks that a report shows under one heading.
MAX_STACKS = 4


class Finding(NamedTuple):
    kind: str
    summary: str
    #: Where the line to look at is to be found, likeliest first.
    suspects: list[Stack]
    details: list[str]


def judge(run: Run, max_delay: float, thread_wait: float) -> Finding | None:
    block = run.block
    cancelled = [] if block.moment is None else [block.moment[1]]
    swallowed = None
    if block.analysis is not None:
        cancelled = block.analysis.raised_at + cancelled
        swallowed = block.analysis.swallowed_at
    swallower = _section("It was caught and not raised again:", [swallowed or []])

    if run.hang is not None:
        why, stacks = run.hang
        details = swallower + _section("Still waiting:", stacks)
        if block.host is None or block.moment is None:
            summary = f"the scenario never ends: {why}"
            return Finding("no exit", summary, cancelled + stacks, details)
        summary = f"the cancelled block never exits: {why}"
        return Finding(
            "no exit", summary, [swallowed] if swallowed else stacks, details
        )
    if swallowed is not None:
        summary = "trio.Cancelled was swallowed"
        return Finding("swallowed", summary, [swallowed], swallower)
    if run.error is not None:
        suspects = [*cancelled, error_stack(run.error)]
        return Finding("failed", "the scenario failed", suspects, [])
    if exceeds(block.delay, max_delay):
        summary = (
            f"the block exited {block.delay:g} s after it was cancelled,"
            f" and max_delay is {max_delay:g} s"
        )
        stacks = run.overdue_at or []
        details = _section(f"Still waiting after {max_delay:g} s:", stacks)
        return Finding("late exit", summary, stacks + cancelled, details)
    if run.leaked:
        summary = f"a thread was still alive {thread_wait:g} s after the scenario"
        details = []
        for name, stack in run.leaked[:MAX_STACKS]:
            details += ["", f"Still running: {name}", *render(stack)]
        suspects = cancelled + [stack for _, stack in run.leaked]
        return Finding("leaked thread", summary, suspects, details)
    return None


def judge_uncancelled(run: Run, found: Finding | None) -> Finding | None:
    if found is not None:
        summary = f"with no cancellation at all, {found.summary}"
        return found._replace(kind="fails uncancelled", summary=summary)
    if run.block.entered_at is None:
        summary = "the scenario never entered `with trial.cancellable():`"
        return Finding("never cancellable", summary, [], [])
    return None


def write_up(
    found: Finding, run: Run, replay: dict[str, Any], total: int = 0
) -> CancellationBug:
    place = most_telling(*found.suspects)
    lines = [f"[{found.kind}] {found.summary}", *render([place] if place else [])]
    block = run.block
    if block.moment is not None:
        moment, stack = block.moment
        heading = (
            f"The cancellation came at point {replay['only']} of {total}, {moment}:"
        )
        lines += _section(heading, [stack])
        if block.analysis is not None and block.analysis.raised_at != [stack]:
            lines += _section("trio.Cancelled was raised:", block.analysis.raised_at)
    lines += found.details
    if run.error is not None:
        lines += ["", "The scenario raised:", *_describe(run.error)]
    arguments = ", ".join(f"{name}={value!r}" for name, value in replay.items())
    lines += ["", f"Replay it with: sweep_cancellation(scenario, {arguments})"]

    bug = CancellationBug("\n".join(lines))
    bug.kind, bug.replay = found.kind, replay
    bug.filename, bug.lineno = (None, None) if place is None else place[:2]
    bug.__cause__ = run.error
    return bug


def erased_errors(run: Run) -> Iterator[str]:
    for name, stack in run.block.analysis.erased if run.block.analysis else ():
        place = most_telling(stack)
        heading = (
            f"trio.Cancelled replaced the {name} being handled, which may be lost:"
        )
        yield "\n".join([heading, *render([place] if place else [])])


def _section(heading: str, stacks: list[Stack]) -> list[str]:
    stacks = [stack for stack in stacks if stack]
    lines: list[str] = []
    for stack in stacks[:MAX_STACKS]:
        lines += ["And:"] if lines else ["", heading]
        lines += render(stack)
    if len(stacks) > MAX_STACKS:
        lines.append(f"And in {len(stacks) - MAX_STACKS} more.")
    return lines


def _describe(error: BaseException) -> list[str]:
    lines = render(error_stack(error))
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return [*lines, "".join(traceback.format_exception_only(error)).rstrip()]
