"""What `trio_abandon.testing` needs of others that they do not promise.

When one of these fails, its message names the module that must follow the change.
"""

import dis
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import trio

from trio_abandon.testing._sweep._schedule import controlled_schedule
from trio_abandon.testing._sweep._thread_starts import wrapped_jobs
from trio_abandon.testing._sweep.clock import _executors
from trio_abandon.testing._sweep.tracing._bytecode import handlers_around, is_returning

from ..helpers import PATIENCE


def test_trios_scheduling_switch():
    message = "Trio has changed how it orders a batch of tasks: see _sweep/_schedule.py"
    for name in "_ALLOW_DETERMINISTIC_SCHEDULING", "_r":
        assert hasattr(trio._core._run, name), message

    async def note(number):
        ran.append(number)

    async def main():
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(note, number)

    ran = []
    with controlled_schedule(threading.current_thread(), lambda batch: None):
        trio.run(main)
    assert ran == [5, 4, 3, 2, 1, 0], message


async def test_trios_thread_cache():
    message = "Trio has changed how it starts a job: see _sweep/_thread_starts.py"
    assert hasattr(trio._core._thread_cache, "ThreadCache"), message
    seen = []
    with wrapped_jobs(
        threading.current_thread(), lambda *args: seen.append(args[1]) or args[0]
    ):
        await trio.to_thread.run_sync(int)
        trio.lowlevel.start_thread_soon(int, lambda result: None)
    assert seen == [True, False], message


async def test_the_frames_in_which_trio_waits():
    message = "Trio's waits have other frames now: see _sweep/clock/_io.py, _workers.py"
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
    message = "ThreadPoolExecutor has changed: see _sweep/clock/_executors.py"

    def look():
        thread = threading.current_thread()
        assert _executors._belongs_to_executor(thread), message
        assert thread._args[0]() is pool, message
        assert queued.wait(PATIENCE)
        assert _executors.has_work_coming(thread), message
        assert not _executors.is_idle_executor(thread), message

    queued = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(look)
        pool.submit(int)
        queued.set()
        future.result()
        assert isinstance(getattr(pool._idle_semaphore, "_value", None), int), message
        assert len(getattr(pool, "_threads", ())) == 1, message


def test_cpythons_exception_tables():
    message = "CPython compiles handlers differently: see _sweep/tracing/_bytecode.py"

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
