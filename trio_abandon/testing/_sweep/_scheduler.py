"""Following the steps of a run's tasks, and coming to the choices between them.

Trio's loop takes all the tasks that are runnable as one *batch*, and runs each for one
*step*, up to its next await. Timers fire only between two batches. So an order is
chosen at the start of a batch, an interruption between two steps, and a stall at the
end of a batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import trio
import trio.testing
from trio.lowlevel import Task

from .._stacks import Stack
from ._choices import Choices, Deviation, Event, Habit, Order, Point
from ._trial import Target
from ._trio_internals import Timers, has_call_from_thread, scopes_around

_SLEEPS = {id(f.__code__) for f in (trio.sleep, trio.sleep_until, trio.sleep_forever)}

#: The story of a larger batch names only its first tasks, and its last.
_MAX_ACTORS = 4


class Progress:
    """What we know of one of the scenario's tasks."""

    __slots__ = ("last_ran", "number", "only_sleeps", "runnable", "steps", "turn")

    def __init__(self, number: int, task: Task) -> None:
        #: Such a task has nothing to hand over, and it does not matter when it runs.
        self.only_sleeps = id(getattr(task.coro, "cr_code", None)) in _SLEEPS
        self.number = number
        self.steps = 0
        self.last_ran = -1
        self.runnable = False
        #: Sorts the runnable tasks into the forward order.
        self.turn = (0, 0, 0)


class Scheduler:
    """Follows one run.

    `before_stall` is called just before the loop is made to stall. `is_deep` says that
    the search puts more than one deviation in a run.
    """

    def __init__(
        self,
        choices: Choices,
        habit: Habit,
        target: Target,
        before_stall: Callable[[], None],
        *,
        has_fixtures: bool,
        is_deep: bool,
    ) -> None:
        #: The scenario's task and its descendants, oldest first.
        self.tasks: dict[Task, Progress] = {}
        #: How many steps those have taken.
        self.count = 0
        #: How many steps of system tasks had something to do.
        self.system_steps = 0
        #: The progress of the one that is taking a step.
        self.current: Progress | None = None
        #: Each batch that the habit put in order: its forward order, whether the run
        #: had been disturbed, and the order that it was given.
        self.batches: list[tuple[Order, bool, Order]] = []

        self._choices = choices
        self._by_habit = habit.start()
        self._target = target
        self._before_stall = before_stall
        self._has_fixtures = has_fixtures
        self._is_deep = is_deep
        self._may_stall = "stall" in choices.listed or any(
            kind == "stall" for kind, _ in choices.pending
        )
        self._spawned = 0
        #: It goes up at the start and at the end of each step.
        self._tick = 0
        #: What is left of the current batch, and whether none of it has run yet.
        self._batch: list[Task] = []
        self._batch_is_new = False
        #: Whether a task has been woken since the last step of one of ours.
        self._has_woken = False
        #: Whether that step was in the block, and so had a point just after it.
        self._was_inside = False
        self._system_tasks: set[Task] = set()
        self._system_has_work = False
        #: A stall that differs from the usual run only if the clock does not jump.
        self._doubtful_stall: tuple[Point, float] | None = None

    def begin(self, main: Task, clock: trio.testing.MockClock) -> None:
        """Call it in the first step of the scenario's task."""
        self.tasks[main] = self.current = Progress(0, main)
        self.current.last_ran = self._tick
        self._target.numbers[id(main)] = 0
        self._main = main
        self._clock = clock
        target = self._target
        self._timers = Timers(target.on_timeout_set, target.on_timeout_fired)

    def on_spawned(self, task: Task) -> None:
        nursery = task.parent_nursery
        if nursery is not None and nursery.parent_task in self.tasks:
            self._spawned += 1
            self.tasks[task] = Progress(self._spawned, task)
            self._target.numbers[id(task)] = self._spawned
        elif self.tasks:
            self._system_tasks.add(task)
            self._target.numbers.pop(id(task), None)  # that of a task that has ended

    def on_scheduled(self, task: Task) -> None:
        # The forward order is that of Trio's queue, with one change. When an event is
        # set, a scope is cancelled or two timers tie, Trio queues the tasks by their
        # addresses, which no replay could repeat. So we take the tasks that one step
        # wakes in the order in which they began to wait, as a lock would.
        progress = self.tasks.get(task)
        if progress is not None:
            progress.turn = self._tick, self._spawned, progress.last_ran
            progress.runnable = self._has_woken = True

    # The start of a batch.

    def arrange(self, batch: list[Task]) -> None:
        """Put the runnable tasks in order. The last of them will run first."""
        self._batch, self._batch_is_new = batch, True
        if len(batch) < 2:
            return
        # System tasks wake whenever a thread happens to call in, so they must not
        # disturb the order of the others. They go first.
        first, ours = [], []
        for task in batch:
            progress = self.tasks.get(task)
            if progress is None or progress.only_sleeps:
                first.append(task)
            else:
                ours.append(task)
        if len(ours) > 1:
            ours = self._choose_order(ours)
        batch[:] = ours[::-1] + first

    def _choose_order(self, tasks: list[Task]) -> list[Task]:
        choices, known = self._choices, self.tasks
        tasks.sort(key=lambda task: known[task].turn)
        by_number = {known[task].number: task for task in tasks}
        forward = tuple(by_number)
        oldest = known[by_number[min(forward)]]
        point = oldest.number, oldest.steps, 0

        usual = self._by_habit(forward, choices.disturbed)
        order = choices.choose("order", point, usual)
        if order is not None and sorted(order) != sorted(forward):
            choices.misfit, order = True, None
        actors = []
        if order is None:
            # Most runs pass, so what a habit does is told without the cost of stacks.
            order = usual
            self.batches.append((forward, choices.disturbed, order))
        else:
            shown = order[:-1][: _MAX_ACTORS - 1] + order[-1:]
            for number in shown:
                caption, stack = self._target.actor_of(by_number[number])
                place = _ordinal(order.index(number) + 1)
                usual_place = _ordinal(forward.index(number) + 1)
                caption += f" ran {place}"
                if place != usual_place:
                    caption += f", and not {usual_place}"
                actors.append((caption, stack))
        if order != forward:
            words = f"{len(order)} runnable tasks ran in another order"
            deviation = Deviation("order", point, order)
            choices.tell(Event(deviation, self._clock.current_time(), words, actors))
        return [by_number[number] for number in order]

    # Between two steps.

    def before_step(self, task: Task, progress: Progress) -> None:
        self.count += 1
        self.current = progress
        self._tick += 1
        progress.last_ran = self._tick
        progress.runnable = False
        choices, target = self._choices, self._target
        point = progress.number, progress.steps, 0
        if not (choices.pending or choices.listed):
            return
        if self._doubtful_stall is not None:
            self._settle_stall()

        starts_batch, self._batch_is_new = self._batch_is_new, False
        follows_inside = self._was_inside
        self._was_inside = target.host is not None and target.contains(task)
        if not choices.cares_about(point):
            return

        # If nothing has happened since the point after the last step, this is that
        # point again, and is not listed. But a run that is aiming for it takes it: a
        # thread may have come at another time.
        is_new = self._has_woken or bool(choices.pending)
        if starts_batch and self._batch_edges_matter():
            is_new = True
        is_new_to_block = is_new or not follows_inside
        if progress.steps:
            moment = "when a task had been woken, but had not yet run"
        else:
            moment = "before a new task's first step"
        if self._was_inside:
            if is_new_to_block:
                target.at_point_of_block(point, moment, task)
        elif target.host is not None and not progress.only_sleeps:
            # Once the batch is made up, the tasks that a cancellation wakes must wait
            # for the next one. So this task is sure to run before they can clean up.
            outside = "just before a task outside the block ran"
            if is_new_to_block or starts_batch:
                target.at_point_of_block(point, outside, task)
        if is_new and target.token is not None:
            target.at_point_of_token(point, moment, task)

    def after_step(self, task: Task, progress: Progress) -> None:
        self.current = None
        self._tick += 1
        self._has_woken = False
        progress.steps += 1
        if self._has_fixtures and not self.count:
            self._number_by_name()
        choices, target = self._choices, self._target
        if task is target.host:
            self._was_inside = True
            target.follow_ctrl_c()
        point = progress.number, progress.steps - 1, 1
        if not choices.cares_about(point):
            return

        if task not in self.tasks:
            moment = "just after a task had ended, while others went on"
        elif progress.runnable:
            moment = "while a task was at a checkpoint"
        else:
            moment = "while a task was blocked"
        if target.host is not None:
            if self._was_inside:
                target.at_point_of_block(point, moment, task)
            elif not self._batch and (choices.pending or self._batch_edges_matter()):
                outside = "just after a task outside the block ran"
                target.at_point_of_block(point, outside, task)
        if self.tasks:
            if target.token is not None:
                target.at_point_of_token(point, moment, task)
            if self._may_stall and not self._batch:
                self._offer_stall(point)

    def _batch_edges_matter(self) -> bool:
        """Whether the end of one batch and the start of the next are two points.

        The tasks that a cancellation wakes join the next batch in the first case, and
        the one after in the second. They run in the same sequence either way, until a
        second deviation turns a batch, or stalls at its end.
        """
        return self._is_deep and len(self.tasks) > 1

    def before_system_step(self, task: Task) -> None:
        choices, target = self._choices, self._target
        self._tick += 1
        # Trio's own system task brings what threads send. It also wakes for nothing.
        self._system_has_work = bool(
            (choices.pending or choices.listed)
            and self.tasks
            and (task in self._system_tasks or has_call_from_thread())
        )
        if not self._system_has_work:
            return
        self._settle_stall()
        self.system_steps += 1
        point = self.system_steps, 0
        moment = "just before a thread's result or a system task came in"
        if target.host is not None:
            target.at_point_of_block(point, moment, target.host)
        target.at_point_of_token(point, moment, target.host or self._main)

    def after_system_step(self) -> None:
        self._tick += 1
        if self._system_has_work and self._may_stall and not self._batch:
            self._offer_stall((self.system_steps, 1))
        self._system_has_work = False

    def _number_by_name(self) -> None:
        """pytest-trio starts a task for each fixture, in an order that varies."""
        by_name = sorted(list(self.tasks)[1:], key=lambda task: task.name)
        for number, task in enumerate(by_name, 1):
            self.tasks[task] = progress = self.tasks.pop(task)
            progress.number, progress.turn = number, (0, number, 0)
            self._target.numbers[id(task)] = number

    # The end of a batch.

    def _offer_stall(self, point: Point) -> None:
        choices, target = self._choices, self._target
        if choices.pending and ("stall", point) not in choices.pending:
            return
        if not target.entered and target.token is None:
            return
        now, limit = self._clock.current_time(), self._first_guard()
        times = sorted({t for t in self._timers.pending.values() if now < t < limit})
        offer = range(len(times))
        if times and not choices.pending and not self._has_runnable_task():
            # The clock is about to jump to the first timer anyway, unless a thread or
            # a peer wakes a task first. The next step will show.
            self._doubtful_stall = point, times[0]
            offer = offer[1:]
        how = choices.choose("stall", point, offer)
        if how is None:
            return
        if len(how) == 1 and how[0] < len(times):
            self._stall(Deviation("stall", point, how), times[how[0]])
        else:
            choices.misfit = True

    def _has_runnable_task(self) -> bool:
        return any(progress.runnable for progress in self.tasks.values())

    def _settle_stall(self) -> None:
        if self._doubtful_stall is not None:
            point, first_timer = self._doubtful_stall
            self._doubtful_stall = None
            if self._clock.current_time() < first_timer:
                self._choices.choose("stall", point, range(1))

    def _first_guard(self) -> float:
        """The first timer that the scenario has set for itself, outside the block.

        Such a timer guards against a hang, or gives things time to settle. It belongs
        to the test and not to the code under test, so no stall reaches it.
        """
        target = self._target
        if target.entered_by is None:
            return math.inf
        scopes = list(scopes_around(target.entered_by))
        if target.host is None:
            scopes += scopes_around(self._main)
        else:
            del scopes[: scopes.index(target.scope)]
        pending = self._timers.pending
        return min((pending[s] for s in scopes if s in pending), default=math.inf)

    def _stall(self, deviation: Deviation, until: float) -> None:
        self._before_stall()
        clock, pending = self._clock, self._timers.pending
        start = clock.current_time()
        passed = [scope for scope in pending if pending[scope] <= until]
        passed.sort(key=pending.__getitem__, reverse=True)
        actors: list[tuple[str, Stack]] = []
        for scope in passed[:_MAX_ACTORS]:
            # The newest task in a scope is the one that is doing the work.
            for task in reversed(self.tasks):
                if scope in scopes_around(task):
                    caption, stack = self._target.actor_of(task)
                    what = self._timers.kind_of(scope)
                    due = f"{what} of {caption}, due at {pending[scope]:g} s"
                    actors.insert(0, (due, stack))
                    break
        timers = "a timer" if len(passed) == 1 else f"{len(passed)} timers"
        words = f"the loop stalled for {until - start:g} s, past {timers}"
        self._choices.tell(Event(deviation, start, words, actors))
        if self._target.cancelled:
            self._target.stalled += until - start
        clock.jump(until - start)
        while clock.current_time() < until:  # the sum was rounded down
            clock.jump(math.ulp(until))


def _ordinal(number: int) -> str:
    if 11 <= number % 100 <= 13:
        return f"{number}th"
    return f"{number}{ {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th') }"
