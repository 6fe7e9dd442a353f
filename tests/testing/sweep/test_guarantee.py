"""The search has tried every run within its depth, as brute force enumerates them.

`BruteForce` knows nothing of points, habits, or runs that may be skipped. It numbers
every gap between two steps, offers every permutation of a batch, and tries them all.
Each thing that a task sees goes into a log, and every log must turn up in the sweep.
"""

import itertools
import math
import random
from contextlib import contextmanager, suppress

import pytest
import trio
import trio.testing

from trio_abandon import CancelToken
from trio_abandon.testing import sweep_cancellation
from trio_abandon.testing._sweep import _search
from trio_abandon.testing._sweep._trio_internals import hooks, hooks_installed


class BruteForce(trio.abc.Instrument):
    """One run, and its own `Trial`. `decisions` maps a choice's index to an option."""

    def __init__(self, decisions):
        self.decisions, self.widths = decisions, []
        self.clock = trio.testing.MockClock(autojump_threshold=0)
        self.scope = self._token = None
        self.in_block, self.batch = False, []
        self.tick, self.turn, self.last_ran, self.ours = 0, {}, {}, set()

    def choose(self, width):
        self.widths.append(width)
        return self.decisions.get(len(self.widths) - 1, 0)

    @contextmanager
    def cancellable(self):
        self.runner = trio._core._run.GLOBAL_RUN_CONTEXT.runner
        with trio.CancelScope() as self.scope:
            self.in_block = True
            self.gap()
            try:
                yield self.scope
            finally:
                self.in_block = self.runner.ki_pending = False

    def token(self):
        self._token = CancelToken()
        self.gap()
        return self._token

    def maybe_fail(self, error):
        if self.choose(2):
            raise error

    @trio.lowlevel.disable_ki_protection
    def gap(self):
        if self.in_block and not self.scope.cancel_called and self.choose(2):
            self.scope.cancel()
        if self.in_block and not self.runner.ki_pending and self.choose(2):
            self.runner.ki_pending = True
            self.runner.main_task._attempt_delivery_of_pending_ki()
        if self._token and not self._token.cancelled and self.choose(2):
            self._token.cancel()

    def arrange(self, batch):
        ours = sorted(self.ours.intersection(batch), key=self.turn.get)
        orders = list(itertools.permutations(ours))
        order = orders[self.choose(len(orders))]
        batch[:] = [*reversed(order), *(t for t in batch if t not in self.ours)]
        self.batch = batch

    def task_spawned(self, task):
        parent = task.parent_nursery and task.parent_nursery.parent_task
        if task.name.endswith("scenario") or parent in self.ours:
            self.ours.add(task)

    def task_scheduled(self, task):
        self.turn[task] = self.tick, len(self.ours), self.last_ran.get(task, -1)

    def before_task_step(self, task):
        self.tick += 1
        self.last_ran[task] = self.tick
        if task in self.ours:
            self.gap()

    def after_task_step(self, task):
        self.tick += 1
        if task not in self.ours:
            return
        self.gap()
        if self.scope is not None and not self.batch:
            now = self.clock.current_time()
            entries = self.runner.deadlines._heap
            times = sorted({t for t, _, s in entries if s._registered_deadline == t})
            times = [now, *(t for t in times if now < t < math.inf)]
            self.clock.jump(times[self.choose(len(times))] - now)


def brute_force(scenario, depth, decisions=None):
    run = BruteForce(decisions or {})
    hooks.arrange = run.arrange
    trio.run(scenario, run, clock=run.clock, instruments=[run])
    if len(run.decisions) < depth:
        for index in range(max(run.decisions, default=-1) + 1, len(run.widths)):
            for option in range(1, run.widths[index]):
                brute_force(scenario, depth, run.decisions | {index: option})


OPERATIONS = [
    *("sleep", "nap", "yield", "lock", "set"),
    *("wait", "timeout", "fail", "tidy", "token"),
]


def program(seed, logs):
    """A host and two more tasks, of which one may be outside the block."""
    rng = random.Random(seed)
    scripts = [rng.choices(OPERATIONS, k=rng.choice([1, 2])) for _ in range(3)]
    has_outsider = rng.random() < 0.5

    async def scenario(trial):
        log, lock, event = [], trio.Lock(), trio.Event()
        token = trial.token() if any("token" in each for each in scripts) else None

        async def do(operation):
            if operation in ("sleep", "nap"):
                await trio.sleep(2 if operation == "sleep" else 1)
            elif operation == "yield":
                await trio.lowlevel.checkpoint()
            elif operation == "lock":
                async with lock:
                    await trio.sleep(1)
            elif operation == "set":
                event.set()
            elif operation == "wait":
                with trio.move_on_after(4):
                    await event.wait()
            elif operation == "timeout":
                with trio.move_on_after(3) as scope:
                    await trio.sleep(1)
                return scope.cancelled_caught
            elif operation == "fail":
                with suppress(OSError):
                    trial.maybe_fail(OSError)
                    return "sound"
            elif operation == "token":
                with token.move_on_cancel() as scope:
                    await trio.sleep(1)
                return scope.cancelled_caught
            else:
                try:
                    await trio.sleep(1)
                finally:
                    with trio.move_on_after(2, shield=True):
                        await trio.sleep(1)
            return None

        async def work(number):
            for operation in scripts[number]:
                try:
                    result = await do(operation)
                except BaseException as error:
                    result = type(error).__name__
                    raise
                finally:
                    log.append((number, operation, result, trio.current_time()))

        try:
            async with trio.open_nursery() as outside:
                if has_outsider:
                    outside.start_soon(work, 2)
                with trial.cancellable():
                    async with trio.open_nursery() as inside:
                        inside.start_soon(work, 1)
                        if not has_outsider:
                            inside.start_soon(work, 2)
                        await work(0)
        except* KeyboardInterrupt:
            log.append("Ctrl-C")
        logs.add(tuple(log))

    return scenario


@pytest.fixture
def enumerate_logs(monkeypatch):
    monkeypatch.setattr(hooks, "arrange", None)

    def enumerate_logs(seed, depth):
        with hooks_installed():
            brute_force(program(seed, logs := set()), depth)
        return logs

    return enumerate_logs


def sweep_logs(seed, **options):
    options = {"stalls": True, "ctrl_c": True, "max_points": 10**6, **options}
    report = sweep_cancellation(program(seed, logs := set()), max_delay=99, **options)
    return report, logs


@pytest.fixture
def only_the_guarantee(monkeypatch):
    """The other habits might find by luck what the search itself has missed."""
    monkeypatch.setattr(_search.Search, "_try_other_habits", lambda self: None)


slow = pytest.mark.slow


@pytest.mark.usefixtures("only_the_guarantee")
@pytest.mark.parametrize(
    ("seed", "depth"),
    [
        *((seed, 1) for seed in range(3)),
        *(pytest.param(seed, 1, marks=slow) for seed in range(3, 20)),
        *(pytest.param(seed, 2, marks=slow) for seed in range(3)),
    ],
)
def test_the_search_makes_the_runs_that_brute_force_does(seed, depth, enumerate_logs):
    expected = enumerate_logs(seed, depth)
    report, logs = sweep_logs(seed, depth=depth)
    assert len(expected) > 5
    assert logs == expected
    assert f"all with up to {depth} deviation" in str(report)


@slow
@pytest.mark.usefixtures("only_the_guarantee")
def test_so_it_does_with_no_room_to_remember_anything(monkeypatch):
    remembering = sweep_logs(0, depth=2, ctrl_c=False)
    monkeypatch.setattr(_search, "MAX_REMEMBERED", 0)
    assert sweep_logs(0, depth=2, ctrl_c=False) == remembering


@slow
@pytest.mark.parametrize("seed", range(4))
def test_the_runs_that_are_skipped_under_other_habits_do_not_differ(seed, monkeypatch):
    report, logs = sweep_logs(seed, stalls=False, ctrl_c=False)
    monkeypatch.setattr(_search, "MAX_REMEMBERED", 0)
    full_report, all_logs = sweep_logs(seed, stalls=False, ctrl_c=False)
    assert logs == all_logs
    assert report.points < full_report.points


@slow
@pytest.mark.usefixtures("only_the_guarantee")
def test_a_search_that_is_cut_short_has_completed_what_it_says(enumerate_logs):
    report, logs = sweep_logs(0, depth=2, max_points=150)
    assert report.truncated
    assert str(report).startswith(
        "No bug in 151 runs: all with up to 1 deviation, and only some with 2"
    )
    assert "max_points=150 cut the sweep short. Depth 1 was completed." in str(report)
    assert logs > enumerate_logs(0, 1)

    report, logs = sweep_logs(0, depth=2, max_points=5)
    assert str(report).startswith("No bug in 6 runs: the plain one, and only some")
    assert "Depth 0 was completed." in str(report)


def orders_of(count):
    async def scenario(trial):
        async def work(number):
            order.append(number)

        order = []
        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                for number in range(count):
                    nursery.start_soon(work, number)
        orders.add(tuple(order))

    orders = set()
    return str(sweep_cancellation(scenario)), orders


@pytest.mark.usefixtures("only_the_guarantee")
def test_a_small_batch_takes_every_order():
    summary, orders = orders_of(4)
    assert orders == set(itertools.permutations(range(4)))
    assert "only some" not in summary


@pytest.mark.usefixtures("only_the_guarantee")
def test_a_large_batch_has_any_three_tasks_in_every_order_and_the_report_says_so():
    summary, orders = orders_of(6)
    triples = {each for order in orders for each in itertools.combinations(order, 3)}
    assert triples == set(itertools.permutations(range(6), 3))
    assert "Batches of more than 4 tasks took only some of their orders." in summary
