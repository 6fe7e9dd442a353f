"""`sweep_cancellation`: one run without a cancellation, then one for each point."""

from __future__ import annotations

import math
from typing import Any

from ..._util._checks import check_callable, check_count, check_number
from ._report import SweepReport
from ._run import Run, Scenario, in_scenario
from ._verdict import Finding, erased_errors, judge, judge_uncancelled, write_up

MAX_DELAY = 5.0
THREAD_WAIT = 1.0


def sweep_cancellation(
    scenario: Scenario,
    *,
    seed: int = 0,
    schedules: int = 1,
    only: int | None = None,
    max_points: int = 10_000,
    max_delay: float = MAX_DELAY,
    thread_wait: float = THREAD_WAIT,
) -> SweepReport:
    """Cancel a block at every point where that can happen, and look for bugs.

    ``await scenario(trial)`` sets things up, does the work inside
    ``with trial.cancellable():``, and then asserts what must hold however far the work
    got. It runs once uncancelled, and then once for each point in each task inside
    the block: while it is blocked, and when it has been woken but has not yet run.

    Each run is a fresh, seeded Trio run on a daemon thread and a virtual clock. This
    function blocks meanwhile, and is no checkpoint if called from a Trio task.

    Args:
        seed: Decides the order in which runnable tasks run.
        schedules: Sweep under this many seeds, counting up from `seed`.
        only: Try just the point with this number, as given in a report.
        max_points: Stop after this many points, over all the schedules.
        max_delay: Virtual seconds that the block may take to exit once cancelled.
        thread_wait: Real seconds that the clock waits for a thread or for outside I/O,
            and that a thread may outlive the scenario.

    Raises:
        CancellationBug: At the first bug. A run that never ends is left parked on its
            thread, with whatever it holds.
    """
    __tracebackhide__ = True
    check_callable("scenario", scenario)
    _check_int("seed", seed)
    check_count("schedules", schedules)
    if only is not None:
        _check_int("only", only)
        check_number("only", only, positive=True)
    check_count("max_points", max_points)
    check_number("max_delay", max_delay)
    check_number("thread_wait", thread_wait, positive=True)
    if thread_wait == math.inf:
        raise ValueError(
            "thread_wait must be finite, or a stuck thread hangs the sweep"
        )
    if in_scenario.get():
        raise RuntimeError("sweep_cancellation() cannot be called from a scenario")

    sweep = _Sweep(scenario, only, max_points, max_delay, thread_wait)
    for each in range(seed, seed + schedules):
        if sweep.truncated:
            break
        sweep.run_schedule(each)
    return sweep.report()


def _check_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {value!r}")


def _is_failure(error: BaseException) -> bool:
    # What `pytest.fail` and `pytest.raises` raise is no `Exception`.
    return (
        isinstance(error, (Exception, BaseExceptionGroup))
        or type(error).__name__ == "Failed"
    )


class _Sweep:
    def __init__(
        self,
        scenario: Scenario,
        only: int | None,
        max_points: int,
        max_delay: float,
        thread_wait: float,
    ) -> None:
        self.truncated = False
        self._scenario = scenario
        self._only = only
        self._max_points = max_points
        self._max_delay = max_delay
        self._thread_wait = thread_wait
        self._tried = self._missed = 0
        self._delivered = False
        self._warnings: dict[str, None] = {}

    def run_schedule(self, seed: int) -> None:
        __tracebackhide__ = True
        baseline, found = self._attempt(seed)
        error = baseline.error
        if error is not None and (baseline.refused or not _is_failure(error)):
            raise error  # a bad argument, or the likes of pytest.skip()
        if (found := judge_uncancelled(baseline, found)) is not None:
            raise write_up(found, baseline, self._replay(seed=seed))

        points = baseline.block.points
        if self._only is not None and self._only > len(points):
            raise ValueError(
                f"only is {self._only}, but with seed {seed} the scenario has"
                f" {len(points)} points"
            )
        for number, point in enumerate(points, 1):
            if self._only not in (None, number):
                continue
            if self._tried == self._max_points:
                self.truncated = True
                return
            run, found = self._attempt(seed, point, baseline)
            if found is not None:
                replay = self._replay(seed=seed, only=number)
                raise write_up(found, run, replay, len(points))
            self._tried += 1
            self._missed += run.block.moment is None
            self._delivered |= bool(run.block.analysis and run.block.analysis.delivered)
            self._warnings |= dict.fromkeys(erased_errors(run))

    def _attempt(self, seed: int, *aim: Any) -> tuple[Run, Finding | None]:
        run, found = self._run(seed, *aim)
        if found is not None and found.kind == "leaked thread":
            # Someone else may have started a thread meanwhile, or the scenario a
            # pool that lasts. A leak happens again.
            run, found = self._run(seed, *aim)
        return run, found

    def _run(self, seed: int, *aim: Any) -> tuple[Run, Finding | None]:
        run = Run(self._scenario, seed, self._max_delay, self._thread_wait, *aim)
        run.execute()
        return run, judge(run, self._max_delay, self._thread_wait)

    def _replay(self, **replay: Any) -> dict[str, Any]:
        if self._max_delay != MAX_DELAY:
            replay["max_delay"] = self._max_delay
        if self._thread_wait != THREAD_WAIT:
            replay["thread_wait"] = self._thread_wait
        return replay

    def report(self) -> SweepReport:
        warnings = list(self._warnings)
        if self.truncated:
            warnings.append(f"max_points={self._max_points} cut the sweep short.")
        if self._missed:
            warnings.append(
                f"{self._missed} of the runs never came to their point, because the"
                " scenario does not do the same each time."
            )
        if not self._delivered and self._only is None:
            warnings.append("no await in the block was ever cancelled.")
        return SweepReport(self._tried, self.truncated, tuple(warnings))
