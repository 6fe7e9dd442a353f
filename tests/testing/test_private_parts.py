"""What `trio_abandon.testing` needs of others that they do not promise.

When one of these fails, its message names the module that must follow the change.
"""

import dis
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest_trio.plugin
import trio

from trio_abandon.testing._sweep import _threads
from trio_abandon.testing._sweep._swallowing import handlers_around, is_returning
from trio_abandon.testing._sweep._trio_internals import (
    CtrlC,
    Timers,
    hooks,
    hooks_installed,
    scopes_around,
)

from ..helpers import PATIENCE


def test_trios_scheduling_switch(monkeypatch):
    message = "Trio has changed how it orders a batch of tasks: see _trio_internals.py"
    for name in "_ALLOW_DETERMINISTIC_SCHEDULING", "_r":
        assert hasattr(trio._core._run, name), message

    async def note(number):
        ran.append(number)

    async def main():
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(note, number)

    ran = []
    monkeypatch.setattr(hooks, "arrange", lambda batch: None)
    with hooks_installed():
        trio.run(main)
    assert ran == [5, 4, 3, 2, 1, 0], message


async def test_trios_thread_cache(monkeypatch):
    message = "Trio has changed how it starts a job: see _trio_internals.py"
    assert hasattr(trio._core._thread_cache, "ThreadCache"), message
    seen = []
    monkeypatch.setattr(hooks, "wrap_job", lambda job, how: seen.append(how) or job)
    with hooks_installed():
        await trio.to_thread.run_sync(int)
        trio.lowlevel.start_thread_soon(int, lambda result: None)
    assert seen == [True, False], message


def test_trios_table_of_deadlines():
    message = "Trio has changed how it keeps deadlines: see _trio_internals.py"

    async def main():
        timers = Timers(lambda _, frame: set_by.append(frame.f_back), fired.append)
        with trio.move_on_after(1) as outer, trio.move_on_after(2) as inner:
            assert timers.pending == {outer: 1, inner: 2}, message
            task = trio.lowlevel.current_task()
            assert list(scopes_around(task))[:2] == [inner, outer], message
            await trio.sleep(3)
        assert (timers.pending, fired) == ({}, [outer]), message
        assert set_by == [sys._getframe()] * 2, message

    set_by, fired = [], []
    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def test_how_trio_delivers_ctrl_c():
    message = "Trio has changed how it delivers Ctrl-C: see _trio_internals.py"
    ctrl_c, raised = CtrlC(trio.lowlevel.current_task()), False
    try:
        ctrl_c.press()
        assert ctrl_c.is_pending(), message
        await trio.lowlevel.checkpoint()
    except KeyboardInterrupt:
        raised = not ctrl_c.is_pending()
    finally:
        ctrl_c.withdraw()
    assert raised, message


async def test_the_frames_in_which_trio_waits():
    message = "Trio's waits have other frames now: see _sweep/_clock.py, _threads.py"
    limiter = trio.CapacityLimiter(1)
    await limiter.acquire()
    ours, theirs = trio.socket.socketpair()
    with ours, theirs:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ours.recv, 1)
            nursery.start_soon(lambda: trio.to_thread.run_sync(int, limiter=limiter))
            await trio.testing.wait_all_tasks_blocked()
            first_arguments = {
                frame.f_code: frame.f_locals.get(frame.f_code.co_varnames[0])
                for task in nursery.child_tasks
                for frame, _ in task.iter_await_frames()
            }
            nursery.cancel_scope.cancel()
        waited = first_arguments.get(trio.lowlevel.wait_readable.__code__)
        assert waited is not None and waited.fileno() == ours.fileno(), message
    assert trio.to_thread.run_sync.__code__ in first_arguments, message
    assert "acquire_on_behalf_of" in {each.co_name for each in first_arguments}, message


def test_thread_pool_executor():
    message = "ThreadPoolExecutor has changed: see _sweep/_threads.py"

    def look():
        thread = threading.current_thread()
        assert _threads._belongs_to_executor(thread), message
        assert thread._args[0]() is pool, message
        assert queued.wait(PATIENCE)
        assert _threads.has_work_coming(thread), message
        assert not _threads.is_idle_executor(thread), message

    queued = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(look)
        pool.submit(int)
        queued.set()
        future.result()
        assert isinstance(getattr(pool._idle_semaphore, "_value", None), int), message
        assert len(getattr(pool, "_threads", ())) == 1, message


def test_cpythons_exception_tables():
    message = "CPython compiles handlers differently: see _sweep/_swallowing.py"

    def depth():
        frame = sys._getframe(1)
        return len(handlers_around(frame.f_code, frame.f_lasti))

    def handle():
        depths.append(depth())
        try:
            raise KeyError
        except KeyError:
            depths.append(depth())
            try:
                raise OSError
            except OSError:
                depths.append(depth())
        return sys._getframe()

    assert hasattr(dis.Bytecode(handle), "exception_entries"), message
    depths = []
    assert is_returning(handle()), message
    assert depths == [0, 1, 2], message


def test_pytests_setup_of_fixtures(request):
    message = "pytest has changed how it sets fixtures up: see _swept_test.py"
    item = request.node
    for owner, name in [
        (item, "_initrequest"),
        (item.stash, "_storage"),
        (getattr(item, "_fixtureinfo", None), "name2fixturedefs"),
        (getattr(item, "_fixtureinfo", None), "argnames"),
        (getattr(item.session, "_setupstate", None), "setup"),
        (getattr(item.session, "_setupstate", None), "teardown_exact"),
    ]:
        assert hasattr(owner, name), message
    teardown = item.session._setupstate.teardown_exact
    assert list(inspect.signature(teardown).parameters) == ["nextitem"], message


def test_pytest_trios_record_of_a_fixtures_users():
    message = "pytest-trio has changed how a fixture waits: see _swept_test.py"
    fixture = pytest_trio.plugin.TrioFixture("fixture", trio.sleep_forever, {})
    assert getattr(fixture, "user_done_events", None) == set(), message
