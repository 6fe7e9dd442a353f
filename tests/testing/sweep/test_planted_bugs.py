import json
import os
import sys
from functools import partial

import pytest

from trio_abandon.testing import CancellationBug, sweep_cancellation

from ...helpers import ROOT, run_python
from . import planted_bugs
from .planted_bugs import BUGS
from .tools import bug_in, concerns

# The others leave a thread behind, so they are swept in a subprocess only.
TIDY = [name for name in BUGS if BUGS[name].kind not in ("no exit", "leaked thread")]


def reports(*names, python=(), **options):
    done = run_python(*python, "-m", planted_bugs.__name__, *names, cwd=ROOT, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def found():
    return reports()


@pytest.mark.parametrize("name", BUGS)
def test_the_bug_is_found_at_its_line(name, found):
    kind, filename, lineno, text = found[name]
    assert (kind, filename) == (BUGS[name].kind, planted_bugs.__file__), text
    assert lineno in BUGS[name].blamed_lines(), text
    assert f"line {lineno}," in text.splitlines()[1]
    assert text.splitlines()[2].endswith("# blamed")


@pytest.mark.parametrize("name", BUGS)
def test_the_fixed_twin_passes(name):
    report = BUGS[name].sweep(fixed=True, schedules=2, thread_wait=10)
    assert report.points > 2
    assert concerns(report) == []


@pytest.mark.parametrize("name", TIDY)
def test_the_arguments_in_the_report_replay_it(name):
    with pytest.raises(CancellationBug) as first:
        BUGS[name].sweep(fixed=False)
    runs = []

    async def counted(trial):
        runs.append(trial)
        await BUGS[name].scenario(trial, fixed=False)

    with pytest.raises(CancellationBug) as again:
        sweep_cancellation(counted, **first.value.replay)
    assert len(runs) == 2
    assert (again.value.kind, again.value.lineno, again.value.replay) == (
        first.value.kind,
        first.value.lineno,
        first.value.replay,
    )


def test_one_schedule_can_miss_what_many_or_a_deeper_search_find():
    planted = BUGS["needs_a_particular_order"]
    scenario = partial(planted.scenario, fixed=False)
    assert sweep_cancellation(scenario).points
    # A random order turns many batches. The story keeps the one that matters.
    for options in {"schedules": 20}, {"depth": 2}:
        assert "by 2 deviations" in str(bug_in(scenario, **options))


@pytest.mark.slow
@pytest.mark.parametrize("hash_seed", range(20))
def test_every_process_gives_the_same_report(found, hash_seed):
    names = ["needs_a_particular_order", "bug_in_a_child_task"]
    env = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    assert reports(*names, env=env) == {name: found[name] for name in names}


@pytest.mark.parametrize("core", ["ctrace", "pytrace", "sysmon"])
@pytest.mark.slow
def test_coverage_and_the_sweep_both_see_everything(core, found, tmp_path):
    coverage = pytest.importorskip("coverage")
    if core == "sysmon" and not hasattr(sys, "monitoring"):
        pytest.skip("needs sys.monitoring")
    names = [name for name in BUGS if BUGS[name].kind == "swallowed"]
    (tmp_path / "rc").write_text(f"[run]\ncore={core}\ndisable_warnings=no-ctracer\n")
    data = tmp_path / "data"
    command = ["-m", "coverage", "run", f"--rcfile={tmp_path / 'rc'}"]
    command += [f"--data-file={data}", f"--include={planted_bugs.__file__}"]
    env = {k: v for k, v in os.environ.items() if not k.startswith("COVERAGE")}
    got = reports(*names, python=command, env=env)
    assert got == {name: found[name] for name in names}

    measured = coverage.CoverageData(str(data))
    measured.read()
    lines = set(measured.lines(planted_bugs.__file__))
    measured.close()
    # Only a cancelled run gets to the line after this `except`.
    [handler] = BUGS["swallowed_by_a_catch_all"].blamed_lines()
    assert {handler, handler + 1} <= lines
    assert handler - 1 not in lines
