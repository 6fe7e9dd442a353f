"""`@pytest.mark.sweep`, in a pytest of its own that finds the plugin by entry point."""

import argparse
import re
import shlex
from xml.etree import ElementTree

import pytest

from trio_abandon.testing._swept_test import parse_replay

from ..helpers import run_python

TESTS = """
import logging, os, socket, sqlite3, threading
import pytest, trio
from hypothesis import given, strategies
from trio_abandon import to_thread

sweep = pytest.mark.sweep
events = []

def note(text):
    with open("runs.txt", "a") as file:
        print(text, file=file)

@pytest.fixture(scope="module")
def shared():
    events.append(("shared", threading.current_thread().name))

@pytest.fixture
def slots():
    slots = trio.Semaphore(1)
    yield slots
    assert slots.value == 1, "a slot is missing"

@pytest.fixture
async def lock(nursery):
    nursery.start_soon(trio.sleep_forever)
    yield (lock := trio.Lock())
    await trio.sleep(1)
    assert not lock.locked(), "still locked"

@pytest.fixture
async def ticks(nursery):
    async def tick():
        for _ in range(2):
            await trio.sleep(0.4)
    nursery.start_soon(tick)

@pytest.fixture
def db(request):
    events.append("up")
    db = sqlite3.connect(":memory:")  # it works only on the thread that made it
    request.addfinalizer(db.close)
    yield db
    events.append("down")

@sweep
async def test_sound(trial, db, shared, tmp_path, monkeypatch, caplog, autojump_clock):
    events.append("run")
    assert trio.lowlevel.current_clock() is autojump_clock
    assert not (list(tmp_path.iterdir()) or caplog.records or os.getenv("SWEPT"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("SWEPT", "yes")
    logging.getLogger("app").warning("once")
    db.execute("create table t (x)")
    with trial.cancellable():
        await trio.sleep(1)

def test_each_run_had_its_own_fixtures():
    assert events == [("shared", "MainThread"), *["up", "run", "down"] * 4]

@sweep
async def test_sound_with_trio_fixtures(trial, lock, ticks, slots, nursery):
    with trial.cancellable():
        async with lock, slots:
            await trio.sleep(1)

@sweep
async def test_sync_fixture(trial, slots):
    with trial.cancellable():
        await slots.acquire()
        await trio.sleep(1)
        slots.release()

@sweep(max_delay=2)
class TestClass:
    @sweep(seed=3)
    @pytest.mark.parametrize("kind", ["no bug", "a bug"])
    async def test_it(self, trial, lock, ticks, kind):
        note(kind)
        with trial.cancellable():
            await lock.acquire()
            try:
                await trio.sleep(1)
            except trio.Cancelled:
                if kind == "no bug" or trio.current_time() < 0.5:
                    lock.release()
                raise
            lock.release()

@pytest.fixture
def pool():
    yield (sockets := [])
    for sock in sockets:
        sock.close()

@sweep(thread_wait=30)
async def test_teardown_frees(trial, pool, stuck_call):
    with trial.cancellable() as block, trio.move_on_after(1):
        await to_thread.run_sync(stuck_call)
    if block.cancelled_caught:
        pool.append(socket.socket())

@sweep(thread_wait=0.05)
async def test_hang(trial, slots):
    with trial.cancellable():
        await slots.acquire()
        await trio.sleep(1)
        slots.release()
    async with slots:
        pass

@pytest.fixture
def fake(trial):
    return lambda: trial.maybe_fail(OSError("disk full"))

@sweep
async def test_trial_in_a_fixture(trial, fake):
    with trial.cancellable():
        fake()

@sweep(ignore=["test_it"])
async def test_ignored(trial):
    with trial.cancellable():
        try:
            await trio.sleep(1)
        except trio.Cancelled:
            pass

@sweep
async def test_skip(trial):
    pytest.skip("no server")

@sweep
async def test_unknown_fixture(trial, nowhere): ...

@sweep
@given(n=strategies.integers())
async def test_given(trial, n): ...

@sweep
def test_sync(trial): ...

@sweep
async def test_no_trial(): ...

async def test_no_mark(trial): ...

@sweep(3)
async def test_positional(trial): ...

@sweep(seeds=3)
async def test_unknown_option(trial): ...

@sweep(schedules=0)
async def test_bad_option(trial): ...
"""


def run_pytest(folder, *args):
    """Give pytest's output, and the message of each test: "" if it passed."""
    options = ["-p", "no:anyio", "--strict-markers", "--junitxml=out.xml"]
    done = run_python("-m", "pytest", *options, *args, cwd=folder)
    assert done.stderr == ""
    return done.stdout, {
        case.get("name"): "".join(each.get("message") for each in case)
        for case in ElementTree.parse(folder / "out.xml").iter("testcase")
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    (folder / "test_it.py").write_text(TESTS)
    (folder / "pytest.ini").write_text("[pytest]\ntrio_mode = true\n")
    return folder


EXPECTED = {
    "test_sound": "^$",
    "test_each_run_had_its_own_fixtures": "^$",
    "test_sound_with_trio_fixtures": "^$",
    "test_sync_fixture": r"\[failed\] .*: a slot is missing \(test_it.py:\d+\)\n",
    "test_it[no bug]": "^$",
    "test_it[a bug]": r"\[failed\] .*: still locked \(test_it.py:\d+\)\n",
    "test_teardown_frees": "^$",
    "test_hang": r"\[no exit\]",
    "test_trial_in_a_fixture": r"\[failed\] .*OSError: disk full",
    "test_ignored": "^$",
    "test_skip": "^no server$",
    "test_unknown_fixture": "nowhere",
    "test_given": "does not work with Hypothesis's `@given`",
    "test_sync": "must be an `async def`",
    "test_no_trial": "must take the fixture `trial`",
    "test_no_mark": "is for async tests with `@pytest.mark.sweep`",
    "test_positional": "keyword arguments only",
    "test_unknown_option": "has no option 'seeds'",
    "test_bad_option": "schedules must be 1 or more",
}


def check(output, messages, expected):
    assert messages.keys() == expected.keys(), output
    for name, pattern in expected.items():
        assert re.search(pattern, messages[name]), output
    assert re.findall(r"sweep warnings: (\S+) -+\n(\w+)", output) == [
        ("test_it.py::test_ignored", "ignored")
    ]


@pytest.mark.slow
def test_a_suite_and_the_replay_of_one_failure(folder):
    output, messages = run_pytest(folder)
    check(output, messages, EXPECTED)

    failure = messages["test_it[a bug]"]
    command = shlex.split(re.search("Replay it with: pytest (.*)", failure)[1])
    assert command[1].startswith("--sweep-replay=only=cancel:")
    (folder / "runs.txt").unlink()
    assert run_pytest(folder, *command)[1] == {"test_it[a bug]": failure}
    assert (folder / "runs.txt").read_text() == "a bug\n" * 2


@pytest.mark.slow
def test_under_xdist_and_without_trio_mode(folder):
    left_out = "test_each_run_had_its_own_fixtures"
    options = "-n2", "-o", "trio_mode=false", "-k", f"not {left_out}"
    expected = {name: EXPECTED[name] for name in EXPECTED.keys() - {left_out}}
    check(*run_pytest(folder, *options), expected)


def test_without_pytest_trio_and_beside_a_projects_own_names(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = sweep: a grid search\n")
    (tmp_path / "test_own.py").write_text("""
import pytest

@pytest.fixture
def trial():
    return "mine"

@pytest.mark.sweep("grid")
def test_own(trial):
    assert trial == "mine"
""")
    (tmp_path / "test_swept.py").write_text("""
import pytest, trio

@pytest.mark.sweep
async def test_swept(trial):
    with trial.cancellable() as block:
        await trio.sleep(1)
    assert not block.cancelled_caught
""")
    left_out = "-pno:trio", "-pno:hypothesispytest", "-pno:xdist"
    output, messages = run_pytest(tmp_path, *left_out)
    assert messages["test_own"] == "", output
    assert "[failed]" in messages["test_swept"]


def test_the_replay_option():
    assert parse_replay("seed=-1,only=20") == {"seed": -1, "only": 20}
    assert parse_replay("only=cancel+fail:0@12ab") == {"only": "cancel+fail:0@12ab"}
    assert parse_replay("seed=4") == {"seed": 4}
    for text in "3", "seed=1,only=0", "only=x", "seed=a", "seed=1,other=2":
        with pytest.raises(argparse.ArgumentTypeError, match="such as only="):
            parse_replay(text)
