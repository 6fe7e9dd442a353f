"""Judging a run, and putting the verdict into words.

The words hold no address and no real time, so that one seed gives one report.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._places import Stack, is_own, most_telling, render
from ._errors import error_stack, full_text, one_line, real_errors
from ._options import Options
from ._report import CancellationBug
from ._resources import Leak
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
    #: Whether it is a bug only if the same run shows it again. Someone else may have
    #: started the thread, or the scenario a pool or a cache that is meant to last.
    needs_repeat: bool = False


def judge(run: Run, leaks: list[Leak], options: Options) -> Finding | None:
    block = run.block
    disturbed = [] if run.points.moment is None else [run.points.moment[1]]
    swallowed = []
    if block.analysis is not None:
        disturbed = block.analysis.raised_at + disturbed
        swallowed = [s for s in block.analysis.swallowed_at if not options.ignores(s)]
    handler = [stack[-1:] for stack in swallowed[:1]]
    swallower = _section("It was caught and not raised again:", handler)

    if run.hang is not None:
        why, stacks = run.hang
        details = swallower + _section("Still waiting:", stacks)
        if block.host is None or not block.cancelled:
            summary = f"the scenario never ends: {why}"
            return Finding("no exit", summary, disturbed + stacks, details)
        summary = f"the cancelled block never exits: {why}"
        return Finding("no exit", summary, handler or stacks, details)
    if swallowed:
        if (place := most_telling(*handler)) is not None and not is_own(place):
            advice = f"ignore=[{place.module!r}] makes this a warning"
            swallower.append(f"That is an installed package: {advice}.")
        return Finding("swallowed", "trio.Cancelled was swallowed", handler, swallower)
    if run.error is not None:
        summary = f"the scenario failed: {one_line(run.error)}"
        return Finding("failed", summary, [*disturbed, error_stack(run.error)], [])
    if exceeds(block.delay, options.max_delay):
        summary = (
            f"the block exited {block.delay:g} s after it was cancelled,"
            f" and max_delay is {options.max_delay:g} s"
        )
        stacks = run.overdue_at or []
        details = _section(f"Still waiting after {options.max_delay:g} s:", stacks)
        return Finding("late exit", summary, stacks + disturbed, details)
    if run.leaked_threads:
        summary = (
            f"a thread was still alive {options.thread_wait:g} s after the scenario"
        )
        details = []
        for name, stack in run.leaked_threads[:MAX_STACKS]:
            details += ["", f"Still running: {name}", *render(stack)]
        suspects = disturbed + [stack for _, stack in run.leaked_threads]
        return Finding("leaked thread", summary, suspects, details, needs_repeat=True)
    if leaks := [leak for leak in leaks if not options.ignores(leak.opened_at)]:
        first = leaks[0]
        details = _section(f"The {first.what} was opened here:", [first.opened_at])
        suspects = [first.opened_at] if first.opened_at else disturbed
        return Finding(
            "leaked resource", _left_open(first), suspects, details, not first.lost
        )
    return None


def _left_open(leak: Leak) -> str:
    if leak.what == "subprocess":
        return "a subprocess was never waited for"
    return f"a {leak.what} was left open"


def judge_uncancelled(run: Run, found: Finding | None) -> Finding | None:
    if found is not None:
        summary = f"with no cancellation at all, {found.summary}"
        return found._replace(kind="fails uncancelled", summary=summary)
    if run.block.entered_at is None:
        summary = "the scenario never entered `with trial.cancellable():`"
        return Finding("never cancellable", summary, [], [])
    return None


def write_up(
    found: Finding, run: Run, point: str, replay: dict[str, Any], command: str
) -> CancellationBug:
    """`point` names the run's point, such as "point 2 of 5"."""
    place = most_telling(*found.suspects)
    lines = [f"[{found.kind}] {found.summary}"]
    if place is not None:
        lines[0] += f" ({os.path.basename(place.filename)}:{place.lineno})"
        lines += render([place])
    how = f"Replay it with: {command}"
    details = _story(run, point) + found.details
    if run.error is not None:
        error = real_errors(run.error)[0]
        details += ["", "The scenario raised:", *render(error_stack(run.error))]
        details.append(full_text(error))
    # Once more at the end, which is all that a terminal shows of a long report.
    lines += [how, *details, "", how] if details else [how]

    bug = CancellationBug("\n".join(lines))
    bug.kind, bug.replay, bug.bugs = found.kind, replay, (bug,)
    bug.filename, bug.lineno = (None, None) if place is None else place[:2]
    bug.__cause__ = run.error
    return bug


def _story(run: Run, point: str) -> list[str]:
    """What the sweep did to the run."""
    if run.points.moment is None:
        return []
    moment, stack = run.points.moment
    if not run.block.cancelled:
        return ["", f"At {point}, with no cancellation, {moment}:", *render(stack)]
    lines = _section(f"The cancellation came at {point}, {moment}:", [stack])
    analysis = run.block.analysis
    if analysis is not None and analysis.raised_at != [stack]:
        lines += _section("trio.Cancelled was raised:", analysis.raised_at)
    return lines


def warnings_of(run: Run, leaks: list[Leak], options: Options) -> Iterator[str]:
    def warning(text: str, stack: Stack) -> str:
        return "\n".join([text, *render(stack)])

    if (analysis := run.block.analysis) is not None:
        for name, stack in analysis.erased:
            place = most_telling(stack)
            text = (
                f"trio.Cancelled replaced the {name} being handled, which may be lost:"
            )
            yield warning(text, [place] if place else [])
        for stack in filter(options.ignores, analysis.swallowed_at):
            yield warning(
                "ignored [swallowed] trio.Cancelled was swallowed:", stack[-1:]
            )
    for leak in leaks:
        if options.ignores(leak.opened_at):
            text = f"ignored [leaked resource] {_left_open(leak)}:"
            yield warning(text, leak.opened_at[-1:])


def _section(heading: str, stacks: list[Stack]) -> list[str]:
    stacks = [stack for stack in stacks if stack]
    lines: list[str] = []
    for stack in stacks[:MAX_STACKS]:
        lines += ["And:"] if lines else ["", heading]
        lines += render(stack)
    if len(stacks) > MAX_STACKS:
        lines.append(f"And in {len(stacks) - MAX_STACKS} more.")
    return lines
