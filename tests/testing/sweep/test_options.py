"""`maybe_fail`, `keep_going` and `ignore`: each with a bug to find or hide."""

import pickle
from contextlib import suppress
from functools import partial

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.testing import sweep_cancellation

from ...helpers import PATIENCE, Problems
from .tools import assert_replays, blamed, bug_in, module


def test_maybe_fail_finds_a_cleanup_that_handles_only_cancellation():
    async def scenario(trial, fake_fails=True, caught=trio.Cancelled):
        async def query():
            await trio.sleep(1)
            if fake_fails:
                trial.maybe_fail(OSError("reset"))

        pool = ["connection"]
        with suppress(OSError), trial.cancellable():
            connection = pool.pop()
            try:
                await query()
            except caught:
                pool.append(connection)
                raise
            pool.append(connection)
        assert pool

    plain = sweep_cancellation(partial(scenario, fake_fails=False))
    bug = bug_in(scenario)
    assert (bug.kind, blamed(bug)) == ("failed", 'trial.maybe_fail(OSError("reset"))')
    assert "1. At 1 s, trial.maybe_fail() raised OSError." in str(bug)
    assert_replays(scenario, bug)
    fixed = sweep_cancellation(partial(scenario, caught=BaseException))
    assert (fixed.points, fixed.warnings) == (plain.points + 1, ())


def test_each_call_of_maybe_fail_raises_in_exactly_one_run():
    async def scenario(trial):
        for error in errors:
            try:
                await to_thread.run_sync(trial.maybe_fail, error)
            except Exception as raised:
                seen.append(raised)
        with trial.cancellable():
            await trio.sleep(1)

    errors, seen = [Problems(), KeyError], []
    sweep_cancellation(scenario, thread_wait=PATIENCE)
    assert seen[0] is errors[0]
    assert [type(each) for each in seen] == [Problems, KeyError]


@pytest.mark.parametrize("error", ["oops", None, int])
def test_maybe_fail_needs_an_exception(error):
    async def scenario(trial):
        trial.maybe_fail(error)

    assert "TypeError: error must be an exception, not" in str(bug_in(scenario))


async def three_bugs(trial):
    state = "idle"
    with trial.cancellable():
        state = "busy"
        await trio.sleep(1)
        await trio.sleep(2)
        state = "idle"
        with suppress(BaseException):
            await trio.sleep(3)
    assert state == "idle"


def test_keep_going_gives_each_kind_and_line_once():
    first = bug_in(three_bugs)
    assert first.bugs == (first,)
    bug = bug_in(three_bugs, keep_going=True, schedules=2)
    assert [(each.kind, blamed(each)) for each in bug.bugs] == [
        ("failed", "await trio.sleep(1)"),
        ("failed", "await trio.sleep(2)"),
        ("swallowed", "with suppress(BaseException):"),
    ]
    assert bug.bugs[0] is bug
    assert str(bug).startswith(str(first))
    assert "\nBug 3 of 3: [swallowed]" in str(bug)
    for each in bug.bugs[1:]:
        assert_replays(three_bugs, each)
    copy = pickle.loads(pickle.dumps(bug))
    assert (str(copy), len(copy.bugs)) == (str(bug), 3)


def test_keep_going_raises_what_it_has_when_max_points_stops_it():
    assert len(bug_in(three_bugs, keep_going=True, max_points=2).bugs) == 1


CLIENT = """
async def request():
    try:
        await trio.sleep(1)
    except BaseException:
        pass
"""


def test_ignore_turns_a_packages_swallow_into_a_warning(tmp_path):
    request = module("vendor.client", CLIENT, tmp_path, trio=trio)["request"]

    async def scenario(trial, also=None):
        with trial.cancellable() as block:
            await request()
            with suppress(BaseException if also == "swallowed" else OSError):
                await trio.sleep(1)
        assert also != "failed" or not block.cancel_called

    assert bug_in(scenario).kind == "swallowed"
    [warning] = sweep_cancellation(scenario, ignore=iter(["vendor"])).warnings
    assert warning.startswith("ignored [swallowed]")
    assert warning.endswith("except BaseException:")
    for also in "swallowed", "failed":
        bug = bug_in(buggy := partial(scenario, also=also), ignore=["vendor"])
        assert bug.kind == also
        assert_replays(buggy, bug)


@pytest.mark.parametrize("folder", ["site-packages", "src"])
def test_ignore_is_offered_only_for_an_installed_package(tmp_path, folder):
    request = module("vendor.client", CLIENT, tmp_path / folder, trio=trio)["request"]

    async def scenario(trial):
        with trial.cancellable():
            await request()

    is_offered = "ignore=['vendor.client'] makes" in str(bug_in(scenario))
    assert is_offered == (folder == "site-packages")


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("ignore", "httpcore", TypeError),
        ("ignore", None, TypeError),
        ("ignore", [trio], TypeError),
        ("ignore", ["trio-websocket"], ValueError),
        ("slow_threads", "yes", TypeError),
        ("keep_going", None, TypeError),
    ],
)
def test_bad_option(name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        sweep_cancellation(three_bugs, **{name: value})
