"""Judging a run, and putting the outcome of a sweep into words.

The words hold no address and no real time, so that one scenario gives one report.
"""

from __future__ import annotations

import linecache
import os
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import trio

from ..._util._frames import Frame, is_backend, is_own, most_telling
from .._stacks import Stack, render, stack_of
from ._choices import Event
from ._clock import exceeds
from ._options import Options
from ._resources import Leak
from ._run import Run

#: The most stacks that a report shows under one heading.
MAX_STACKS = 4


@final
@dataclass(frozen=True)
class SweepReport:
    """What a sweep that found no bug has covered.

    ``str()`` gives a summary, such as "No bug in 412 runs: all with up to 2
    deviations.", and then the warnings.
    """

    __module__ = "trio_abandon.testing"

    #: How many runs were tried beside the plain one.
    points: int
    #: Whether ``max_points`` left some untried.
    truncated: bool
    #: What may be a bug, or has weakened the sweep.
    warnings: tuple[str, ...]
    _summary: str = field(default="No bug.", repr=False, compare=False)

    def __str__(self) -> str:
        warnings = [f"Warning: {each}" for each in self.warnings]
        return "\n".join([self._summary, *warnings])


@final
class CancellationBug(AssertionError):
    """A sweep found a bug. The scenario's own error, if any, is the ``__cause__``.

    ``str()`` gives the line to look at, the way to replay the run, and then its story:
    each deviation in turn, with the task and the line at which it came.
    """

    __module__ = "trio_abandon.testing"

    #: ``"failed"``, ``"swallowed"``, ``"late exit"``, ``"no exit"``,
    #: ``"leaked thread"`` or ``"leaked resource"``; ``"fails uncancelled"`` if that
    #: took no more than an order of tasks; or ``"never cancellable"``.
    kind: str
    #: The file to look at first, or ``None`` if there is no such place.
    filename: str | None
    #: The line in that file, or ``None`` likewise.
    lineno: int | None
    #: The keyword arguments with which `sweep_cancellation` repeats just that run. They
    #: hold for one version of the scenario and of this package.
    replay: dict[str, Any]
    #: With ``keep_going``, a bug for each distinct kind and line, this one first.
    #: Otherwise only this one.
    bugs: tuple[CancellationBug, ...]


################################################################
# Judging a run
################################################################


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
    found = _find_fault(run, leaks, options)
    if run.choices.disturbed:
        return found
    if found is not None:
        summary = f"with no cancellation at all, {found.summary}"
        return found._replace(kind="fails uncancelled", summary=summary)
    return None


def _find_fault(run: Run, leaks: list[Leak], options: Options) -> Finding | None:
    target = run.target
    swallowed = []
    if target.analysis is not None:
        swallowed = [s for s in target.analysis.swallowed_at if not options.ignores(s)]
    handler = [stack[-1:] for stack in swallowed[:1]]
    swallower = _section("It was caught and not raised again:", handler)

    if run.hang is not None:
        why, stacks = run.hang
        details = swallower + _section("Still waiting:", stacks)
        if target.host is None or not target.cancelled:
            summary = f"the scenario never ends: {why}"
            return Finding("no exit", summary, _suspects(run, stacks), details)
        summary = f"the cancelled block never exits: {why}"
        return Finding("no exit", summary, handler or stacks, details)
    if swallowed:
        place = most_telling(*handler)
        if place is not None and not is_own(place):
            advice = f"ignore=[{place.module!r}] makes this a warning"
            swallower.append(f"That is an installed package: {advice}.")
            if is_backend(place):
                handler = _suspects(run, handler)
        return Finding("swallowed", "trio.Cancelled was swallowed", handler, swallower)
    if run.error is not None:
        summary = f"the scenario failed: {one_line(run.error)}"
        return Finding("failed", summary, _suspects(run, [error_stack(run.error)]), [])
    if exceeds(target.delay, options.max_delay):
        summary = (
            f"the block exited {target.delay:g} s after it was cancelled,"
            f" and max_delay is {options.max_delay:g} s"
        )
        stacks = run.overdue_at or []
        details = _section(f"Still waiting after {options.max_delay:g} s:", stacks)
        return Finding("late exit", summary, stacks + _suspects(run, []), details)
    if run.leaked_threads:
        summary = (
            f"a thread was still alive {options.thread_wait:g} s after the scenario"
        )
        details = []
        for name, stack in run.leaked_threads[:MAX_STACKS]:
            details += ["", f"Still running: {name}", *render(stack)]
        suspects = _suspects(run, [stack for _, stack in run.leaked_threads])
        return Finding("leaked thread", summary, suspects, details, needs_repeat=True)
    if leaks := [leak for leak in leaks if not options.ignores(leak.opened_at)]:
        first = leaks[0]
        details = _section(f"The {first.what} was opened here:", [first.opened_at])
        suspects = [first.opened_at, *_suspects(run, [])]
        return Finding(
            "leaked resource", first.describe(), suspects, details, not first.lost
        )
    return None


def _suspects(run: Run, symptoms: list[Stack]) -> list[Stack]:
    """Where to look for the cause of what showed at `symptoms`, likeliest first.

    If the last deviation raised an error at one await, the cause is around that await.
    An order, a stall or a token has no such place: the tasks that it met were merely
    waiting. Then the symptom is all that we know, and is better than a guess.
    """
    story, target = run.choices.story, run.target
    raised_at = [] if target.analysis is None else target.analysis.raised_at
    met = [stack for event in reversed(story) for _, stack in event.actors]
    last = story[-1].deviation.kind if story else None
    cause: Stack = []
    if last in ("fail", "slow"):
        cause = met[0]
    elif last == "ctrl-c":
        cause = target.interrupted_at
    elif last == "cancel" and target.analysis is not None:
        # The run that was cancelled one step earlier passed. So if several tasks were
        # cancelled, the one to blame is the one that took that step.
        awaits = target.analysis.raised_in
        if target.cancelled_beside in awaits:
            cause = awaits[target.cancelled_beside]
        elif len(set(map(tuple, awaits.values()))) == 1:
            cause = next(iter(awaits.values()))
        elif not awaits:  # a sleep that had just ended let its own `Cancelled` go on
            cause = met[0]
    return [_without_bare_sleep(cause), *symptoms, *raised_at, *met]


def _without_bare_sleep(stack: Stack) -> Stack:
    """Leave out a function that begins with a sleep, as a fake of a slow call does.

    It had done nothing yet, so whatever was left half done is its caller's.
    """
    own = [index for index, place in enumerate(stack) if is_own(place)]
    if len(own) > 1 and _is_opening_sleep(stack[own[-1]]):
        return stack[: own[-1]]
    return stack


def _is_opening_sleep(place: Frame) -> bool:
    if not re.match(r"\s*await [\w.]*(sleep\w*|checkpoint)\(", place.source()):
        return False
    above = linecache.getline(place.file, place.line - 1).strip()
    return above.startswith(("async def ", ") ->")) or above.endswith('"""')


def warnings_of(run: Run, leaks: list[Leak], options: Options) -> Iterator[str]:
    if (analysis := run.target.analysis) is not None:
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
            text = f"ignored [leaked resource] {leak.describe()}:"
            yield warning(text, leak.opened_at[-1:])


def warning(text: str, stack: Stack) -> str:
    return "\n".join([text, *render(stack)])


################################################################
# Writing up a bug
################################################################


def write_up(
    found: Finding, run: Run, replay: dict[str, Any], command: str
) -> CancellationBug:
    place = most_telling(*found.suspects)
    lines = [f"[{found.kind}] {found.summary}"]
    if place is not None:
        lines[0] += f" ({os.path.basename(place.file)}:{place.line})"
        lines += render([place])
    how = f"Replay it with: {command}"
    details = _story(run) + found.details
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


def _story(run: Run) -> list[str]:
    """What the sweep did to the run."""
    story, target = run.choices.story, run.target
    if not story:
        return []
    lines = ["", f"The run differs from the plain one by {deviations(len(story))}."]
    for number, event in enumerate(story, 1):
        lines += ["", *_told(number, event)]
    shown = [stack for event in story for _, stack in event.actors]
    if target.analysis is not None:
        raised_at = target.analysis.raised_at
        if any(stack not in shown for stack in raised_at):
            lines += _section("trio.Cancelled was raised:", raised_at)
    if target.interrupted_at not in shown:
        lines += _section("KeyboardInterrupt was raised:", [target.interrupted_at])
    return lines


def _told(number: int, event: Event) -> list[str]:
    if event.time is None:
        lines = [f"{number}. Then {event.words}."]
    else:
        lines = [f"{number}. At {event.time:g} s, {event.words}."]
    for caption, stack in event.actors:
        lines.append(f"   {caption[0].upper()}{caption[1:]}{':' if stack else '.'}")
        lines += [f"   {line}" for line in render(stack)]
    return lines


def deviations(count: int) -> str:
    return "1 deviation" if count == 1 else f"{count} deviations"


def _section(heading: str, stacks: list[Stack]) -> list[str]:
    stacks = [stack for stack in stacks if stack]
    lines: list[str] = []
    for stack in stacks[:MAX_STACKS]:
        lines += ["And:"] if lines else ["", heading]
        lines += render(stack)
    if len(stacks) > MAX_STACKS:
        lines.append(f"And in {len(stacks) - MAX_STACKS} more.")
    return lines


################################################################
# A scenario's error in words, whatever its methods do
################################################################

_MAX_MESSAGE = 200


def _paths(error: BaseException) -> Iterator[list[BaseException]]:
    """For each error that is no group, the groups around it and then itself."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from ([error, *path] for path in _paths(member))
    else:
        yield [error]


def real_errors(error: BaseException) -> list[BaseException]:
    """The errors in `error`'s groups, but for interruptions that came with them."""
    errors = [path[-1] for path in _paths(error)]
    interruptions = trio.Cancelled, KeyboardInterrupt
    return [e for e in errors if type(e) not in interruptions] or errors


def error_stack(error: BaseException) -> Stack:
    """The way that the first real error came, through the nurseries that grouped it."""
    first = real_errors(error)[0]
    path = next(path for path in _paths(error) if path[-1] is first)
    *groups, own = (stack_of(traceback.walk_tb(e.__traceback__)) for e in path)
    # A group that is raised again passes the line of its ``async with`` twice.
    return [*dict.fromkeys(place for stack in groups for place in stack), *own]


def full_text(error: BaseException) -> str:
    try:
        message = str(error).strip()
    except Exception:
        message = "<its str() failed>"
    return type(error).__name__ + (f": {message}" if message else "")


def one_line(error: BaseException) -> str:
    first, *others = real_errors(error)
    line = full_text(first).splitlines()[0]
    if len(line) > _MAX_MESSAGE:
        line = line[:_MAX_MESSAGE] + "..."
    return line + (f", and {len(others)} more" if others else "")
