"""What a sweep gives back: `SweepReport`, or else `CancellationBug`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, final


@final
@dataclass(frozen=True)
class SweepReport:
    """What a sweep that found no bug has covered. ``str()`` is a summary."""

    __module__ = "trio_abandon.testing"

    #: How many points were tried, over all the schedules.
    points: int
    #: Whether ``max_points`` left some untried.
    truncated: bool
    #: What may be a bug, or has weakened the sweep.
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        summary = f"No bug at {self.points} point{'s' * (self.points != 1)}."
        return "\n".join([summary, *(f"Warning: {each}" for each in self.warnings)])


@final
class CancellationBug(AssertionError):
    """A sweep found a bug. The scenario's own error, if any, is the ``__cause__``."""

    __module__ = "trio_abandon.testing"

    #: ``"failed"``, ``"swallowed"``, ``"late exit"``, ``"no exit"``,
    #: ``"leaked thread"`` or ``"leaked resource"``; or, for a scenario that cannot be
    #: swept, ``"fails uncancelled"`` or ``"never cancellable"``.
    kind: str
    #: The file to look at first, or ``None`` if there is no such place.
    filename: str | None
    #: The line in that file, or ``None`` likewise.
    lineno: int | None
    #: The keyword arguments with which `sweep_cancellation` repeats just that run.
    replay: dict[str, Any]
    #: With ``keep_going``, a bug for each distinct kind and line, this one first.
    #: Otherwise only this one.
    bugs: tuple[CancellationBug, ...]
