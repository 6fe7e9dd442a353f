"""`sweep_cancellation`: one run without a cancellation, then one for each point."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from ..._util._checks import check_callable
from ._errors import real_errors
from ._options import MAX_DELAY, MAX_POINTS, THREAD_WAIT, Options
from ._order import FixedOrder, Order, SeededOrder
from ._points import Point
from ._report import CancellationBug, SweepReport
from ._run import Run, in_scenario
from ._subject import Scenario, ScenarioSubject, Subject
from ._verdict import Finding, judge, judge_uncancelled, warnings_of, write_up


def sweep_cancellation(
    scenario: Scenario,
    *,
    seed: int = 0,
    schedules: int = 1,
    only: int | None = None,
    max_points: int = MAX_POINTS,
    max_delay: float = MAX_DELAY,
    thread_wait: float = THREAD_WAIT,
    slow_threads: bool = False,
    keep_going: bool = False,
    ignore: Iterable[str] = (),
) -> SweepReport:
    """Cancel a block at every point where that can happen, and look for bugs.

    ``await scenario(trial)`` sets things up, does the work inside
    ``with trial.cancellable():``, and then asserts what must hold however far the work
    got. It runs once uncancelled, and then once for each point: while a task inside the
    block is blocked, when it has been woken but has not yet run, and just before a task
    outside the block runs. Where the order of tasks can matter, each point is tried in
    up to four more orders.

    Each run is a fresh, seeded Trio run on a daemon thread and a virtual clock. This
    function blocks meanwhile, and is no checkpoint if called from a Trio task.

    Args:
        seed: Decides the first order in which runnable tasks run.
        schedules: Sweep under this many seeds, counting up from `seed`.
        only: Try just the point with this number, as given in a report.
        max_points: Stop after this many points, over all the schedules.
        max_delay: Virtual seconds that the block may take to exit once cancelled.
        thread_wait: Real seconds that the clock waits for a thread or for outside I/O,
            and that a thread may outlive the scenario.
        slow_threads: For each thread call, also try the run in which the next timer
            fires before that call returns.
        keep_going: Sweep on after a bug, and raise at the end with all of them.
        ignore: Modules and packages whose ``swallowed`` and ``leaked resource``
            findings are only warnings.

    Raises:
        CancellationBug: At the first bug, or with `keep_going` at the end. A run that
            never ends is left parked on its thread, with whatever it holds.
    """
    __tracebackhide__ = True
    check_callable("scenario", scenario)
    options = Options(
        seed=seed,
        schedules=schedules,
        only=only,
        max_points=max_points,
        max_delay=max_delay,
        thread_wait=thread_wait,
        slow_threads=slow_threads,
        keep_going=keep_going,
        ignore=ignore,
    )
    if in_scenario.get():
        raise RuntimeError("sweep_cancellation() cannot be called from a scenario")
    return Sweep(ScenarioSubject(scenario), options).run()


def _is_failure(error: BaseException) -> bool:
    # What `pytest.fail` and `pytest.raises` raise is no `Exception`.
    return isinstance(error, Exception) or type(error).__name__ == "Failed"


class _Stop(Exception):
    """The sweep has nothing more to try."""


class Sweep:
    def __init__(self, subject: Subject, options: Options) -> None:
        self._subject = subject
        self._options = options
        self._seed = options.seed
        #: The number of the last point under this seed, and how many of them are at a
        #: step of the scenario's tasks in the seeded order.
        self._number = self._total = 0
        self._tried = self._missed = 0
        self._truncated = self._delivered = False
        #: What uncancelled runs leave open.
        self._usual_leaks: Counter[object] = Counter()
        self._warnings: dict[str, None] = {}
        self._bugs: dict[object, CancellationBug] = {}

    def run(self) -> SweepReport:
        __tracebackhide__ = True
        options = self._options
        seeds = range(options.seed, options.seed + options.schedules)
        try:
            for self._seed in seeds:
                self._sweep_seed(is_last=self._seed == seeds[-1])
        except _Stop:
            pass
        if self._bugs:
            raise self._first_bug()
        return self._report()

    def _sweep_seed(self, is_last: bool) -> None:
        """Saved replay arguments name these points by number: add new ones last."""
        __tracebackhide__ = True
        only = self._options.only
        seeded = partial(SeededOrder, self._seed)
        self._number = 0
        baseline = self._run_uncancelled(seeded)
        passed = baseline.points.passed
        points = passed["inside"] + passed["outside"]
        self._total = len(points)
        points += passed["failure"]
        if self._options.slow_threads:
            points += passed["slow thread"]
        points += passed["system"]  # real threads can change how many there are
        settled = set()
        for point in points:
            run = self._try(point, seeded, baseline)
            if run and not (run.steps.had_choice_before or run.steps.had_choice_after):
                settled.add(point)
        # The fixed orders are the same under every seed, so one seed tries them.
        if baseline.steps.spawned and (is_last or only is not None):
            self._sweep_fixed_orders(baseline, settled)
        if only is not None and only > self._number:
            raise ValueError(
                f"only is {only}, but with seed {self._seed} the scenario has"
                f" {self._number} points"
            )

    def _sweep_fixed_orders(self, baseline: Run, settled: set[Point]) -> None:
        """`settled` has the points at which no two tasks were ever runnable at once."""
        __tracebackhide__ = True
        has_choice = baseline.steps.had_choice_before
        for reverse in (False, True) if has_choice else (False,):
            same = partial(FixedOrder, reverse, reverse)
            turned = partial(FixedOrder, reverse, not reverse)
            if self._is_past_only():
                return
            if has_choice:
                self._number += 1
                if self._options.only in (None, self._number):
                    self._count_point()
                baseline = self._run_uncancelled(same)
            passed = baseline.points.passed
            for point in passed["inside"] + passed["outside"]:
                needless = point in settled and not has_choice
                run = self._try(point, same, baseline, needless)
                needless |= run is not None and not run.steps.had_choice_after
                self._try(point, turned, baseline, needless)

    def _is_past_only(self) -> bool:
        return self._options.only is not None and self._number >= self._options.only

    def _count_point(self) -> None:
        if self._tried == self._options.max_points:
            self._truncated = True
            raise _Stop
        self._tried += 1

    def _run_uncancelled(self, order: Callable[[], Order]) -> Run:
        __tracebackhide__ = True
        run, found = self._attempt(order)
        if run.error is not None:
            errors = real_errors(run.error)
            if run.refused:  # a bad argument, or a fixture that cannot be set up
                raise run.error
            if not any(map(_is_failure, errors)):  # the likes of pytest.skip()
                raise errors[0]
        if (found := judge_uncancelled(run, found)) is not None:
            self._note_bug(found, run)
            raise _Stop
        return run

    def _try(
        self,
        point: Point,
        order: Callable[[], Order],
        baseline: Run,
        needless: bool = False,
    ) -> Run | None:
        """Give `point` the next number, and run it unless it is to be left out."""
        self._number += 1
        only = self._options.only
        if needless if only is None else only != self._number:
            return None
        self._count_point()
        run, found = self._attempt(order, point, baseline)
        if found is not None:
            self._note_bug(found, run)
            if not self._options.keep_going:
                raise _Stop
        # Once is enough to say so, and system tasks are expected to vary.
        if isinstance(run.steps.order, SeededOrder) and point.kind != "system":
            self._missed += run.points.moment is None
        self._delivered |= bool(run.block.analysis and run.block.analysis.delivered)
        return run

    def _attempt(
        self,
        order: Callable[[], Order],
        point: Point | None = None,
        baseline: Run | None = None,
    ) -> tuple[Run, Finding | None]:
        for _ in range(2):
            run = Run(self._subject, self._options, order(), point, baseline)
            run.execute()
            leaks = []
            if point is None:
                left = run.resources.left_open()
                self._usual_leaks |= Counter(leak.key() for leak in left)
            elif run.hang is None:
                leaks = run.resources.leaks(self._usual_leaks)
            run.resources.forget()
            found = judge(run, leaks, self._options)
            if found is None or not found.needs_repeat:
                break
        self._warnings |= dict.fromkeys(warnings_of(run, leaks, self._options))
        return run, found

    def _note_bug(self, found: Finding, run: Run) -> None:
        which = {"only": self._number} if self._number else {}
        replay = self._options.replay(seed=self._seed, **which)
        point = f"point {self._number}"
        if self._number <= self._total:
            point += f" of {self._total}"
        elif isinstance(run.steps.order, FixedOrder):
            point += " (another order of the tasks)"
        bug = write_up(found, run, point, replay, self._subject.replay_command(replay))
        self._bugs.setdefault((bug.kind, bug.filename, bug.lineno), bug)

    def _first_bug(self) -> CancellationBug:
        first, *others = bugs = tuple(self._bugs.values())
        first.bugs = bugs
        lines = [str(first)]
        for number, bug in enumerate(others, 2):
            command = self._subject.replay_command(bug.replay)
            headline = str(bug).splitlines()[0]
            lines += ["", f"Bug {number} of {len(bugs)}: {headline}"]
            lines.append(f"Replay it with: {command}")
        first.args = ("\n".join(lines),)
        return first

    def _report(self) -> SweepReport:
        warnings = list(self._warnings)
        if self._truncated:
            limit = self._options.max_points
            warnings.append(f"max_points={limit} cut the sweep short.")
        if self._missed:
            warnings.append(
                f"{self._missed} of the runs never came to their point, because the"
                " scenario does not do the same each time."
            )
        if not self._delivered and self._options.only is None:
            warnings.append("no await in the block was ever cancelled.")
        return SweepReport(self._tried, self._truncated, tuple(warnings))
