"""`sweep_cancellation`: the plain run, then every run with one deviation, and so on.

The runs form a tree. Its root is the plain run, and the children of a run are those
that make the same deviations and then one more, at a later choice. The search takes
the tree level by level, so the first failure is a smallest one. It walks down from the
root again for each level, which needs no list of the runs that are still to come.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from ..._util._checks import call_async, check_callable
from ..._util._frames import Frame
from ._choices import (
    FORWARD,
    KINDS,
    MAX_PERMUTED,
    REVERSED,
    Choice,
    Choices,
    Deviation,
    Habit,
    Plan,
    fingerprint,
    from_text,
    habits,
    to_text,
)
from ._options import MAX_DELAY, MAX_POINTS, THREAD_WAIT, Options
from ._report import (
    CancellationBug,
    Finding,
    SweepReport,
    deviations,
    judge,
    real_errors,
    warning,
    warnings_of,
    write_up,
)
from ._run import Run, Setup, Subject, in_scenario, open_run_thread
from ._trial import Trial

#: The search saves work by remembering the choices that runs came to, and which runs
#: would repeat others. It keeps at most this many of each, so its memory is bounded.
MAX_REMEMBERED = 10_000
#: The most runs that are spent on making the story of one bug shorter.
MAX_SHRINKING = 200
#: How often a replay is tried, where real threads or I/O can make it miss.
MAX_REPLAYS = 20
#: Real seconds before the first line of progress, and between two of them.
PROGRESS_AFTER = 2.0
PROGRESS_EVERY = 0.2


def sweep_cancellation(
    scenario: Callable[[Trial], Awaitable[object]],
    *,
    depth: int = 1,
    stalls: bool = False,
    ctrl_c: bool = False,
    seed: int = 0,
    schedules: int = 1,
    only: int | str | None = None,
    max_points: int = MAX_POINTS,
    max_delay: float = MAX_DELAY,
    thread_wait: float = THREAD_WAIT,
    slow_threads: bool = False,
    keep_going: bool = False,
    ignore: Iterable[str] = (),
) -> SweepReport:
    """Search the ways in which a scenario can run for one that shows a bug.

    ``await scenario(trial)`` sets things up, does the work inside
    ``with trial.cancellable():``, and then asserts what must hold however far the work
    got::

        async def scenario(trial):
            pool = Pool()
            with trial.cancellable():
                await pool.query("select 1")
            assert pool.is_whole()

        print(sweep_cancellation(scenario, depth=2, stalls=True))

    The first run is the plain one. Each other run differs from it by *deviations*: the
    block or `Trial.token` is cancelled at some point, one batch of runnable tasks takes
    another order, or a `Trial.maybe_fail` raises. The search tries every run with one
    deviation, then every run with two, up to ``depth``.

    Each run is a fresh Trio run, on a virtual clock and a daemon thread. This function
    blocks meanwhile, and is no checkpoint if called from a Trio task. A long search
    shows its progress on a terminal, and Ctrl-C prints what it has covered.

    Args:
        depth: The most deviations in one run. Each one more multiplies the number of
            runs by about the number of steps in the scenario.
        stalls: Add a deviation: the loop stalls past a timer, so that the code's own
            timeouts fire and near timers share a batch.
        ctrl_c: Add a deviation: `KeyboardInterrupt` is raised at an await of the task
            that is in the block. The scenario may catch it or let it out.
        seed: Decides the random order of tasks that is tried beside the fixed ones.
        schedules: Try this many random orders, with seeds that count up from ``seed``.
        only: Try just one run beside the plain one: the text from a bug's ``replay``,
            or n for the nth run with one deviation.
        max_points: Stop after this many runs beside the plain one.
        max_delay: Virtual seconds that the block may take to exit once cancelled.
        thread_wait: Real seconds that the clock waits for a thread or for outside I/O,
            and that a thread may outlive the scenario.
        slow_threads: Add a deviation: a thread call does not return until the next
            timer has fired.
        keep_going: Search on after a bug, and raise at the end with all of them.
        ignore: Modules and packages whose ``swallowed`` and ``leaked resource``
            findings are only warnings.

    Raises:
        CancellationBug: At the first bug, or with ``keep_going`` at the end. A run that
            never ends is left parked on its thread, with whatever it holds.
        ValueError: If ``only`` names no run of this scenario.
    """
    __tracebackhide__ = True
    check_callable("scenario", scenario)
    options = Options(
        depth=depth,
        stalls=stalls,
        ctrl_c=ctrl_c,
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
    return Search(_ScenarioSubject(scenario), options).run()


class _ScenarioSubject:
    has_fixtures = False

    def __init__(self, scenario: Callable[[Trial], Awaitable[object]]) -> None:
        self._scenario = scenario

    def set_up(self, trial: Trial) -> Setup:
        return Setup(lambda: call_async("scenario", self._scenario, (trial,)))

    def tear_down(self) -> None:
        pass

    def replay_command(self, replay: dict[str, Any]) -> str:
        arguments = [f"{name}={value!r}" for name, value in replay.items()]
        return f"sweep_cancellation({', '.join(['scenario', *arguments])})"

    def write(self, text: str, *, is_progress: bool) -> None:
        if sys.stderr is not None and (sys.stderr.isatty() or not is_progress):
            print(text, end="", file=sys.stderr, flush=True)


class _Stop(Exception):
    """The search is to try nothing more."""


class Search:
    def __init__(self, subject: Subject, options: Options) -> None:
        self._subject = subject
        self._options = options
        self._kinds = options.kinds()
        self._habits = habits(range(options.seed, options.seed + options.schedules))
        self._plain: Run | None = None
        #: What the plain run leaves open.
        self._usual_leaks: Counter[object] = Counter()

        #: The choices that a run came to after its last deviation.
        self._later: dict[tuple[Habit, Plan], list[Choice]] = {}
        self._room = MAX_REMEMBERED
        #: For a plan, a bit for each habit under which it would repeat an earlier run.
        self._repeats: dict[Plan, int] = {}
        #: The most tasks that were runnable at once, if ever more than one was.
        self._largest_batch = 0

        self._depth = options.depth
        #: The level that is being searched, and the last that was completed.
        self._level = self._completed = 0
        self._tried = 0
        #: Runs that never came to one of their deviations: those where real threads or
        #: I/O explain that, and the others.
        self._outrun = self._missed = 0
        self._truncated = self._delivered = False
        #: The timeouts and the calls of `maybe_fail`, and whether each was ever tried.
        self._timeouts: dict[Frame, bool] = {}
        self._failures: dict[Frame, bool] = {}
        self._warnings: dict[str, None] = {}
        self._bugs: dict[object, CancellationBug] = {}

        self._next_progress = time.monotonic() + PROGRESS_AFTER
        self._progress = ""

    def run(self) -> SweepReport:
        __tracebackhide__ = True
        if sys.implementation.name != "cpython":
            raise RuntimeError(
                "a sweep needs CPython: it reads reference counts to find leaks, and"
                " bytecode to find swallowed cancellations"
            )
        try:
            with open_run_thread() as self._thread:
                self._run_plain()
                if self._options.only is None:
                    self._search()
                else:
                    self._replay(self._options.only)
        except _Stop:
            pass
        except KeyboardInterrupt:
            self._show_progress("")
            so_far = self._first_bug() if self._bugs else self._summary()
            text = f"\nThe sweep was interrupted. {so_far}\n"
            self._subject.write(text, is_progress=False)
            raise
        finally:
            self._show_progress("")
        if self._bugs:
            raise self._first_bug()
        return self._report()

    # Which runs to try.

    def _run_plain(self) -> None:
        __tracebackhide__ = True
        run, found = self._attempt(FORWARD, (), listing=True)
        if run.error is not None:
            errors = real_errors(run.error)
            if run.refused:  # a bad argument, or a fixture that cannot be set up
                raise run.error
            if not any(map(_is_failure, errors)):  # the likes of pytest.skip()
                raise errors[0]
        if found is None and not run.target.entered and run.target.token is None:
            summary = "the scenario never entered `with trial.cancellable():`"
            found = Finding("never cancellable", summary, [], [])
        if found is not None:
            self._note_bug(found, run)
            raise _Stop
        self._plain = run
        self._remember(FORWARD, (), run, _in_order(run.choices.later))

    def _search(self) -> None:
        __tracebackhide__ = True
        while self._level < self._depth:
            self._level += 1
            tried_before = self._tried
            for plan in self._plans(FORWARD, (), self._level):
                self._try(FORWARD, plan)
            if self._tried == tried_before:  # no run is long enough for that many
                self._completed = self._depth
                return
            self._completed = self._level
            # What is guaranteed has been done. The other habits go beyond that.
            if self._largest_batch:
                self._try_other_habits()

    def _try_other_habits(self) -> None:
        __tracebackhide__ = True
        for habit in self._habits[1:] if self._level == 1 else [REVERSED]:
            plans: Iterable[Plan] = self._plans(habit, (), self._level)
            if self._level == 1:
                plans = itertools.chain([()], plans)
            for plan in plans:
                if self._bugs and not self._options.keep_going:
                    return
                self._try(habit, plan)

    def _plans(self, habit: Habit, start: Plan, length: int) -> Iterator[Plan]:
        """Each plan of `length` deviations that begins with `start`."""
        __tracebackhide__ = True
        if len(start) == length:
            yield start
            return
        # Another habit is a change of order already. Turning one batch as well is worth
        # its cost only in Trio's own second habit, where Trio may really do it.
        with_orders = habit == FORWARD or (habit == REVERSED and length == 1)
        for choice in self._choices_after(habit, start):
            if with_orders or choice.kind != "order":
                for deviation in choice.deviations():
                    yield from self._plans(habit, (*start, deviation), length)

    def _choices_after(self, habit: Habit, plan: Plan) -> list[Choice]:
        """If they were not remembered, it takes a run that has been tried before."""
        __tracebackhide__ = True
        later = self._later.get((habit, plan))
        if later is None:
            run, found = self._attempt(habit, plan, listing=True)
            later = self._conclude(habit, run, found)
        return later

    def _try(self, habit: Habit, plan: Plan) -> None:
        __tracebackhide__ = True
        if self._repeats.get(plan, 0) & (1 << self._habits.index(habit)):
            return
        if self._tried == self._options.max_points:
            self._truncated = True
            raise _Stop
        listing = len(plan) < self._options.depth and self._room > 0
        run, found = self._attempt(habit, plan, listing=listing)
        self._tried += 1
        later = self._conclude(habit, run, found)
        if found is not None:  # no other habit need show the same bug again
            self._note_repeats(plan, -1)
        elif run.choices.followed_plan():
            self._remember(habit, plan, run, later if listing else None)
        elif run.used_real_time():
            self._outrun += 1
        else:
            self._missed += 1

    def _conclude(self, habit: Habit, run: Run, found: Finding | None) -> list[Choice]:
        """Note the run's bug, if it has one. Return the choices that lead further."""
        __tracebackhide__ = True
        if found is None:
            return _in_order(run.choices.later)
        if habit != FORWARD:
            run, found = self._shrink(run, found)
        self._note_bug(found, run)
        if not self._options.keep_going:
            # Another habit can find a bug that is several levels down. A smaller one
            # would be easier to understand, so look on in the levels between.
            self._depth = min(self._depth, len(run.choices.story) - 1)
            if habit == FORWARD or self._depth <= self._completed:
                raise _Stop
        return []

    def _remember(
        self, habit: Habit, plan: Plan, run: Run, later: list[Choice] | None
    ) -> None:
        """Note what saves runs later on: this run's choices, and who would repeat it.

        A habit that would have put each batch in the same order gives the same run.
        """
        batches = run.scheduler.batches
        for forward, _, _ in batches:
            self._largest_batch = max(self._largest_batch, len(forward))
        alike, bits = [habit], 0
        end = len(self._habits) if len(plan) < 2 else 2
        for index in range(self._habits.index(habit) + 1, end):
            arrange = self._habits[index].start()
            if all(arrange(a, b) == order for a, b, order in batches):
                bits |= 1 << index
                alike.append(self._habits[index])
        self._note_repeats(plan, bits)
        if later is not None:
            self._room -= len(later) + 1
            # Only Trio's own two habits go beyond the first level.
            for each in alike:
                if not plan or each in (FORWARD, REVERSED):
                    self._later[each, plan] = later

    def _note_repeats(self, plan: Plan, bits: int) -> None:
        if bits and len(self._repeats) < MAX_REMEMBERED:
            self._repeats[plan] = self._repeats.get(plan, 0) | bits

    def _shrink(self, run: Run, found: Finding) -> tuple[Run, Finding]:
        """Tell a failure under another habit with as few changes of order as we can.

        The habit may have turned every batch, where one mattered. So repeat the run
        with each turn as a deviation, then leave out as many as still let it fail: all
        of them, each half, each quarter, and so on.
        """
        __tracebackhide__ = True
        budget = iter(range(MAX_SHRINKING))

        def still_fails(plan: Plan) -> bool:
            nonlocal run, found
            if next(budget, None) is None:
                return False
            again, found_again = self._attempt(FORWARD, plan, listing=False)
            if found_again is None or found_again.kind != found.kind:
                return False
            run, found = again, found_again
            return True

        def orders() -> list[Deviation]:
            return [each for each in run.choices.made() if each.kind == "order"]

        if not any(still_fails(run.choices.made()) for _ in range(3)):
            return run, found  # real timing took part, so keep the run that we have
        size = len(orders())
        while size:
            start = 0
            while left_out := orders()[start : start + size]:
                rest = (each for each in run.choices.made() if each not in left_out)
                if not still_fails(tuple(rest)):
                    start += size
            size //= 2
        return run, found

    def _replay(self, only: int | str) -> None:
        __tracebackhide__ = True
        if isinstance(only, str):
            plan, expected = from_text(only)
        else:
            plans = list(itertools.islice(self._plans(FORWARD, (), 1), only))
            if len(plans) < only:
                raise ValueError(
                    f"only is {only}, but the scenario has {len(plans)} runs with one"
                    " deviation"
                )
            plan, expected = plans[-1], None
        for _ in range(MAX_REPLAYS):
            run, found = self._attempt(FORWARD, plan, listing=False)
            same_lines = expected in (None, fingerprint(run.choices.story))
            if run.choices.followed_plan() and same_lines:
                self._tried = 1
                self._conclude(FORWARD, run, found)
                if self._bugs or isinstance(only, int):
                    break
            # Threads or I/O may have come at another time than in the run that failed.
            if not run.used_real_time():
                break
        if not self._tried:
            raise ValueError(
                f"only={only!r} no longer fits: the run did not come to the same"
                " places. The scenario, the code under test or this package has"
                " changed, so sweep again without it."
            )

    # One run.

    def _attempt(
        self, habit: Habit, plan: Plan, *, listing: bool
    ) -> tuple[Run, Finding | None]:
        options = self._options
        for _ in range(2):
            choices = Choices(plan, self._kinds if listing else frozenset())
            run = Run(self._subject, options, choices, habit, self._plain)
            run.execute(self._thread)
            leaks = []
            if self._plain is None:
                self._usual_leaks = run.resources.usual(options.thread_wait)
            elif run.hang is None:
                leaks = run.resources.leaks(self._usual_leaks, options.thread_wait)
            run.resources.forget()
            found = judge(run, leaks, options)
            if found is None or not found.needs_repeat:
                break

        target = run.target
        self._warnings |= dict.fromkeys(warnings_of(run, leaks, options))
        if target.analysis is not None and target.analysis.delivered:
            self._delivered = True
        for place, fired in target.timeouts.items():
            self._timeouts[place] = fired or self._timeouts.get(place, False)
        for place, raised in target.failures.items():
            self._failures[place] = raised or self._failures.get(place, False)
        if time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + PROGRESS_EVERY
            self._show_progress(
                f"Sweeping: {self._tried + 1:,} runs, now at depth"
                f" {max(self._level, 1)} of {options.depth}"
            )
        return run, found

    # What to say.

    def _show_progress(self, line: str) -> None:
        """Write `line` over the last one, and leave what stood before that alone."""
        if line or self._progress:
            width = len(self._progress)
            erase = "\b" * width + " " * width + "\b" * width
            self._progress = line
            self._subject.write(erase + line, is_progress=True)

    def _note_bug(self, found: Finding, run: Run) -> None:
        story = run.choices.story
        replay = self._options.replay(to_text(story) if story else "")
        bug = write_up(found, run, replay, self._subject.replay_command(replay))
        if not self._options.keep_going:
            self._bugs.clear()  # which can only hold a larger one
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

    def _summary(self) -> str:
        if self._plain is None:
            return "The plain run had not ended."
        if self._options.only is not None:
            return "No bug in the plain run or in the one that was replayed."
        runs = f"{self._tried + 1} runs" if self._tried else "1 run"
        if self._completed:
            covered = f"all with up to {deviations(self._completed)}"
        else:
            covered = "the plain one"
        if self._level > self._completed:
            covered += f", and only some with {deviations(self._level)}"
        if lost := self._outrun + self._missed:
            covered += f", but for {lost} that never came to their point"
        summary = f"No bug in {runs}: {covered}."
        if self._largest_batch > MAX_PERMUTED:
            summary += (
                f" Batches of more than {MAX_PERMUTED} tasks took only some of their"
                " orders."
            )
        return summary

    def _report(self) -> SweepReport:
        warnings = list(self._warnings)
        if self._options.only is None:
            warnings += self._gaps()
        return SweepReport(
            self._tried, self._truncated, tuple(warnings), self._summary()
        )

    def _gaps(self) -> Iterator[str]:
        """Warnings of what the search has not covered."""
        assert self._plain is not None
        options = self._options
        if self._truncated:
            text = (
                f"max_points={options.max_points} cut the sweep short. Depth"
                f" {self._completed} was completed."
            )
            if self._completed == options.depth:
                text += " Only its repeats under other standing orders were left."
            yield text
        if self._missed:
            yield (
                f"{self._missed} of the runs never came to their point, because the"
                " scenario does not do the same each time."
            )
        if self._plain.target.entered and not self._delivered:
            yield "no await in the block was ever cancelled."
        if options.ctrl_c and not self._plain.target.entered:
            yield "Ctrl-C was never tried: it needs `with trial.cancellable():`."
        deeper = f"depth={options.depth + 1} may reach it"
        if self._completed < options.depth:
            deeper = "a larger max_points may reach it"
        advice = deeper if options.stalls else "stalls=True tries that"
        for place, fired in self._timeouts.items():
            if not fired:
                yield warning(f"a timeout never fired; {advice}:", [place])
        for place, raised in self._failures.items():
            if not raised:
                yield warning(f"trial.maybe_fail() never raised; {deeper}:", [place])


def _in_order(choices: list[Choice]) -> list[Choice]:
    """By kind, and with the points of system tasks last, since threads move those."""
    return sorted(choices, key=lambda c: (KINDS.index(c.kind), len(c.point) == 2))


def _is_failure(error: BaseException) -> bool:
    # What `pytest.fail` and `pytest.raises` raise is no `Exception`.
    return isinstance(error, Exception) or type(error).__name__ == "Failed"
