"""The sweep's options, its reports, and what it leaves behind."""

import contextvars
import gc
import json
import math
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import trio

from trio_abandon.testing import sweep_cancellation
from trio_abandon.testing._sweep import _clock, _run, _trial

from ...helpers import PATIENCE, posix_only, run_script
from .tools import blamed, bug_in


async def sleeps(trial):
    with trial.cancellable():
        await trio.sleep(1)
        await trio.sleep(1)


def test_both_moments_of_each_await_are_tried():
    outcomes = []

    async def scenario(trial):
        event, steps = trio.Event(), []
        async with trio.open_nursery() as outside:

            @outside.start_soon
            async def wake():
                await trio.sleep(1)
                event.set()

            with trial.cancellable() as block:
                await event.wait()
                steps.append("woken")
                await trio.lowlevel.checkpoint()
                steps.append("done")
        outcomes.append((steps, block.cancelled_caught))

    report = sweep_cancellation(scenario)
    assert outcomes[:6] == [
        (["woken", "done"], False),
        ([], True),  # on entry
        ([], True),  # blocked
        ([], True),  # before the task outside begins
        ([], True),  # before it sets the event
        (["woken"], True),
    ]
    assert (report.points, report.truncated) == (len(outcomes) - 1, False)
    assert str(report) == (
        f"No bug in {len(outcomes)} runs: all with up to 1 deviation."
    )


def test_tasks_outside_the_block_have_no_points():
    async def scenario(trial):
        async with trio.open_nursery() as outside:
            for _ in range(5):
                outside.start_soon(trio.sleep, 10)
            await sleeps(trial)

    assert sweep_cancellation(scenario).points == sweep_cancellation(sleeps).points == 5


@pytest.mark.parametrize(("limit", "truncated"), [(3, True), (5, False)])
def test_max_points(limit, truncated):
    report = sweep_cancellation(sleeps, schedules=3, max_points=limit)
    assert (report.points, report.truncated) == (limit, truncated)
    assert (f"max_points={limit} cut the sweep short" in str(report)) == truncated


def test_a_scenario_that_fails_by_itself():
    async def scenario(trial):
        await sleeps(trial)
        async with trio.open_nursery():
            raise KeyError("oops")

    bug = bug_in(scenario, seed=3, max_delay=1)
    assert (bug.kind, bug.replay) == ("fails uncancelled", {"max_delay": 1})
    assert isinstance(bug, AssertionError)
    assert isinstance(bug.__cause__.exceptions[0], KeyError)
    assert str(bug).splitlines()[2].strip() == 'raise KeyError("oops")'
    assert "KeyError: 'oops'" in str(bug)


def test_a_scenario_with_no_block():
    bug = bug_in(lambda trial: trio.sleep(1))
    assert (bug.kind, bug.filename, bug.lineno) == ("never cancellable", None, None)


def test_a_scenario_with_two_blocks():
    async def scenario(trial):
        await sleeps(trial)
        await sleeps(trial)

    assert "only once" in str(bug_in(scenario))


def test_a_scenario_that_sweeps():
    async def scenario(trial):
        sweep_cancellation(sleeps)

    assert "cannot be called from a scenario" in str(bug_in(scenario))


def test_a_skip_goes_through():
    async def scenario(trial):
        pytest.skip("no server")

    with pytest.raises(pytest.skip.Exception):
        sweep_cancellation(scenario)


def test_a_block_with_no_await_is_a_warning():
    async def scenario(trial):
        with trial.cancellable():
            pass

    assert str(sweep_cancellation(scenario)) == (
        "No bug in 2 runs: all with up to 1 deviation.\n"
        "Warning: no await in the block was ever cancelled."
    )


def test_a_scenario_that_varies_is_a_warning():
    runs = []

    async def scenario(trial):
        runs.append(trial)
        with trial.cancellable():
            for _ in range(2 if len(runs) == 1 else 1):
                await trio.sleep(1)

    [warning] = sweep_cancellation(scenario).warnings
    assert warning.startswith("2 of the runs never came to their point")


def test_an_erased_error_is_a_warning():
    async def scenario(trial):
        with pytest.raises((OSError, LookupError)):
            with trial.cancellable():
                try:
                    raise OSError("disk full")
                finally:
                    await trio.sleep(0.25)
            raise LookupError

    [warning] = sweep_cancellation(scenario).warnings
    assert "replaced the OSError" in warning
    assert warning.endswith("await trio.sleep(0.25)")


def test_a_report_shows_only_a_few_stacks():
    async def scenario(trial):
        with trial.cancellable() as block:
            async with trio.open_nursery() as nursery:
                for number in range(6):
                    source = "\n" * number + "async def f(): await trio.sleep(1)"
                    exec(source, space := {"trio": trio})
                    nursery.start_soon(space["f"])
        assert not block.cancelled_caught

    assert "And in 2 more." in str(bug_in(scenario))


def test_a_long_cleanup_is_no_endless_loop(monkeypatch):
    monkeypatch.setattr(_run, "MAX_TRACED_STEPS", 20)

    async def scenario(trial):
        with trial.cancellable():
            try:
                await trio.sleep(1)
            except trio.Cancelled:
                with trio.CancelScope(shield=True):
                    for _ in range(100):
                        await trio.lowlevel.checkpoint()
                raise

    assert sweep_cancellation(scenario).warnings == ()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("seed", "1", TypeError),
        ("schedules", 0, ValueError),
        ("only", 1.0, TypeError),
        ("only", 0, ValueError),
        ("only", 6, ValueError),
        ("only", "cancel:x", ValueError),
        ("depth", 0, ValueError),
        ("depth", 1.5, TypeError),
        ("stalls", 1, TypeError),
        ("ctrl_c", "yes", TypeError),
        ("max_points", True, TypeError),
        ("max_delay", math.nan, ValueError),
        ("thread_wait", 0, ValueError),
        ("thread_wait", math.inf, ValueError),
    ],
)
def test_bad_option(name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        sweep_cancellation(sleeps, **{name: value})


def test_bad_scenario():
    with pytest.raises(TypeError, match="scenario must be an async function"):
        sweep_cancellation(lambda trial: None)
    with pytest.raises(TypeError, match="not the coroutine object"):
        sweep_cancellation(sleeps(None))


def orders(seed=0, at_each_step=lambda: None, max_points=12, steps=2):
    """The order of some tasks in each run of a sweep."""
    runs = []

    async def scenario(trial):
        runs.append([])

        async def note(number):
            for _ in range(steps):
                runs[-1].append(number)
                at_each_step()
                await trio.lowlevel.checkpoint()

        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                for number in range(3):
                    nursery.start_soon(note, number)

    sweep_cancellation(scenario, seed=seed, max_points=max_points)
    return runs


def test_the_seed_decides_the_random_order():
    first, again, other = (
        orders(seed, max_points=1000, steps=1) for seed in (1, 1, -1)
    )
    assert first == again
    assert first != other


def test_system_tasks_do_not_change_the_order():
    def noise():
        trio.lowlevel.spawn_system_task(trio.lowlevel.checkpoint)

    assert orders(at_each_step=noise)[0] == orders()[0]


@pytest.mark.parametrize("switch", [False, True])
def test_trios_switch_is_left_as_it_was(switch, monkeypatch):
    scheduler = trio._core._run
    monkeypatch.setattr(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", switch)
    state = scheduler._r.getstate(), dict(vars(scheduler._r))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(orders, [1, 2, 1, 2]))
    assert together == [orders(1), orders(2)] * 2
    assert scheduler._ALLOW_DETERMINISTIC_SCHEDULING is switch
    assert (scheduler._r.getstate(), vars(scheduler._r)) == state


async def test_from_inside_trio_beside_busy_tasks():
    """This run shuffles two tasks between any two steps of the sweep's."""
    run, finished, ran = trio.lowlevel.current_trio_token(), threading.Semaphore(0), []

    async def note(name):
        ran.append(name)
        finished.release()

    def start_both():
        nursery.start_soon(note, "a")
        nursery.start_soon(note, "b")

    def take_a_turn():
        run.run_sync_soon(start_both)
        assert finished.acquire(timeout=PATIENCE) and finished.acquire(timeout=PATIENCE)

    async with trio.open_nursery() as nursery:
        beside = await trio.to_thread.run_sync(orders, 0, take_a_turn)
    assert beside == orders()
    assert set(ran[::2]) == {"a", "b"}


def test_runs_inherit_context_and_leave_no_thread_or_tracer():
    variable, seen = contextvars.ContextVar("variable"), []

    async def scenario(trial):
        tracer = sys.gettrace()
        await sleeps(trial)
        assert sys.gettrace() == tracer
        seen.append((variable.get(), threading.current_thread()))
        variable.set("changed")

    variable.set("outer")
    sweep_cancellation(scenario)
    assert {(value, t.is_alive(), t.daemon) for value, t in seen} == {
        ("outer", False, True)
    }


def test_a_debugger_that_takes_over_causes_no_alarm():
    def debugger(frame, event, arg):
        return None

    async def scenario(trial):
        before = sys.gettrace()
        with trial.cancellable():
            try:
                await trio.sleep(1)
            finally:
                sys.settrace(debugger)
        after = sys.gettrace()
        sys.settrace(before)
        assert after is debugger

    assert sweep_cancellation(scenario).points == 3


ENDLESS = """
    import json, threading, trio
    from trio_abandon.testing import CancellationBug, sweep_cancellation
    from trio_abandon.testing._sweep import _run

    async def uncancelled(trial):
        with trial.cancellable():
            while True:
                await trio.sleep(1)

    async def in_cleanup(trial):
        with trial.cancellable() as block:
            await trio.sleep(1)
        while block.cancel_called:
            await trio.sleep(2)

    async def system(trial):
        async def tick():
            while True:
                await trio.sleep(1)
        trio.lowlevel.spawn_system_task(tick)
        await trio.sleep_forever()

    async def thread(trial):
        await trio.to_thread.run_sync(threading.Event().wait)

    async def abandoned(trial):
        with trial.cancellable(), trio.move_on_after(1):
            wait = threading.Event().wait
            await trio.to_thread.run_sync(wait, abandon_on_cancel=True)

    async def frozen(trial):
        _run.MAX_FREEZE = 1
        lock = threading.Lock()
        with trial.cancellable():
            lock.acquire()
            await trio.sleep(1)
            lock.release()
        lock.acquire()

    _run.MAX_STEPS, _run.MAX_TRACED_STEPS = 200, 50
    for scenario in uncancelled, in_cleanup, system, thread, abandoned, frozen:
        try:
            sweep_cancellation(scenario, thread_wait=0.02)
        except CancellationBug as bug:
            print(json.dumps([scenario.__name__, str(bug)]))
"""


@pytest.mark.slow
def test_endless_runs_are_parked_and_the_process_goes_on():
    done = run_script(ENDLESS)
    assert (done.returncode, done.stderr) == (0, "")
    texts = dict(map(json.loads, done.stdout.splitlines()))
    alone = "[fails uncancelled] with no cancellation at all,"
    never = "the scenario never ends:"
    firsts = {name: text.splitlines()[0] for name, text in texts.items()}
    place = r" \(<string>:\d+\)$"
    assert all(re.search(place, firsts[name]) for name in firsts.keys() - {"abandoned"})
    assert {name: re.sub(place, "", line) for name, line in firsts.items()} == {
        "uncancelled": f"{alone} {never} its tasks keep running",
        "in_cleanup": f"[no exit] {never} its tasks keep running",
        "system": f"{alone} {never} only system tasks keep running",
        "thread": f"{alone} {never} every task is blocked, and no deadline is left",
        "abandoned": f"{alone} a thread was still alive 0.02 s after the scenario",
        "frozen": f"[no exit] {never} a task blocks the Trio thread",
    }


@posix_only
@pytest.mark.slow
def test_ctrl_c_stops_the_sweep_and_its_run():
    done = run_script("""
        import signal, threading, trio
        from trio_abandon.testing import sweep_cancellation

        async def scenario(trial):
            await trio.sleep(1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            caught.wait()
            await trio.sleep(1)
            went_on.set()

        caught, went_on = threading.Event(), threading.Event()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            sweep_cancellation(scenario)
        except KeyboardInterrupt:
            caught.set()
        print(went_on.wait(0.1), trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING)
    """)
    assert (done.returncode, done.stdout) == (0, "False False\n")
    assert done.stderr == "\nThe sweep was interrupted. The plain run had not ended.\n"


@pytest.mark.slow
def test_it_works_without_pytest():
    done = run_script("""
        import sys
        sys.modules["pytest"] = None
        from trio_abandon.testing import *
        print(sweep_cancellation.__name__, StuckCall.__name__)
    """)
    assert (done.stdout, done.stderr) == ("sweep_cancellation StuckCall\n", "")


def test_a_report_points_past_installed_packages(tmp_path):
    source = "async def a(): await b()\nasync def b(): await c()\n"
    source += "async def c(): await d()\nasync def d(): await trio.sleep(1)\n"
    filename = str(tmp_path / "site-packages" / "client.py")
    exec(compile(source, filename, "exec"), client := {"trio": trio})

    async def scenario(trial):
        with trial.cancellable() as block:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client["a"])
        assert not block.cancelled_caught

    bug = bug_in(scenario, only=4)
    assert blamed(bug) == "async with trio.open_nursery() as nursery:"
    assert "[2 more frames in installed packages]" in str(bug)
    assert f'File "{filename}", line 4, in d' in str(bug)


def test_a_fault_in_the_sweep_itself_is_no_pass(monkeypatch):
    monkeypatch.setattr(_trial, "task_stack", None)
    with pytest.raises(RuntimeError, match="lost track of a run"):
        sweep_cancellation(sleeps)


async def test_straight_from_a_trio_task():
    assert sweep_cancellation(sleeps).points == 5
    assert orders() == await trio.to_thread.run_sync(orders)


def test_a_pytest_failure_in_the_plain_run_replays_with_its_options():
    async def scenario(trial):
        await sleeps(trial)
        pytest.fail("wrong")

    bug = bug_in(scenario, seed=7, thread_wait=2)
    assert bug.kind == "fails uncancelled"
    assert str(bug).endswith("sweep_cancellation(scenario, thread_wait=2)")


@pytest.mark.parametrize("start", [0, 3.3])
def test_an_exit_at_max_delay_is_in_time(start):
    async def scenario(trial):
        await trio.sleep(start)
        with trial.cancellable(), trio.CancelScope(shield=True):
            await trio.sleep(5)

    assert sweep_cancellation(scenario).points == 3
    bug = bug_in(scenario, max_delay=4.999)
    assert (bug.kind, bug.replay["max_delay"]) == ("late exit", 4.999)


def test_with_no_deadline_a_thread_gets_several_times_thread_wait(monkeypatch):
    now = 0
    monkeypatch.setattr(_clock, "time", SimpleNamespace(monotonic=lambda: now))
    for name in "has_timer", "has_call_from_thread":
        monkeypatch.setattr(_clock, name, lambda: False)

    for busy, patience in ([], 2), ([("thread", math.inf)], 10):
        clock, verdicts = _clock.PatientClock(2, busy.copy), []
        for seconds in 0, patience, patience + 1:
            now = seconds
            verdicts.append(clock.on_idle(clock.mock.autojump_threshold))
        assert verdicts == [False, False, True]


def test_time_in_a_debugger_does_not_count(monkeypatch):
    looks = threading.Semaphore(0)

    def look(frame):
        looks.release()
        return [(paused, 1)]

    async def scenario(trial):
        with trial.cancellable():
            for _ in range(3):  # one step, that lasts for several of the sweep's looks
                assert looks.acquire(timeout=PATIENCE)

    paused = SimpleNamespace(f_globals={"__name__": "pdb"})
    monkeypatch.setattr(_run, "MAX_FREEZE", 0.01)
    monkeypatch.setattr(_run, "thread_frames", look)
    assert sweep_cancellation(scenario).points == 1


@pytest.mark.slow
def test_a_loop_that_waits_in_real_time_is_endless_too():
    done = run_script("""
        import socket, trio
        from trio_abandon.testing import CancellationBug, sweep_cancellation
        from trio_abandon.testing._sweep import _run

        async def scenario(trial):
            with trial.cancellable() as block:
                await trio.sleep(1)
            with trio.socket.socket() as sock:
                await sock.connect(silent.getsockname())
                while block.cancel_called:
                    with trio.move_on_after(1):
                        await sock.recv(1)

        _run.MAX_FREEZE, _run.MAX_SECONDS = 1, 0
        with socket.create_server(("127.0.0.1", 0)) as silent:
            try:
                sweep_cancellation(scenario, thread_wait=0.05)
            except CancellationBug as bug:
                print(bug.kind, bug.replay["only"][:7])
    """)
    assert (done.stdout, done.stderr) == ("no exit cancel@\n", "")


def test_a_line_tracer_such_as_coverage_changes_no_verdict():
    """It shows trusted code handling a cancellation that we never saw raised."""
    trusted = {"__name__": "trio.cleanup", "trio": trio}
    source = """
async def clean_up():
    try:
        await trio.sleep_forever()
    except trio.Cancelled:
        with trio.CancelScope(shield=True):
            await trio.sleep(0.1)
"""
    exec(source, trusted)

    def tracer(frame, event, arg):
        return tracer

    async def scenario(trial):
        before = sys.gettrace()
        sys.settrace(tracer)
        try:
            with trial.cancellable():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(trusted["clean_up"])
                    await trio.sleep(1)
                    nursery.cancel_scope.cancel()
        finally:
            sys.settrace(before)

    assert sweep_cancellation(scenario).points > 1


def test_no_run_is_kept_by_the_thread_that_serves_them_all():
    async def scenario(trial):
        tracers.append(weakref.WeakSet())
        with trial.cancellable():
            try:
                for _ in range(3):
                    await trio.sleep(1)
            except trio.Cancelled:
                tracers[-1].add(trial._target._tracer)
                raise
        if len(tracers) == 6:
            gc.collect()
            kept.extend(map(len, tracers))

    tracers, kept = [], []
    sweep_cancellation(scenario)
    assert kept[:4] == [0, 0, 0, 0]
