"""Planted bugs. Each scenario is its own fixed twin when `fixed` is true.

A ``# blamed`` comment marks the line that the report must point at. As a program, this
prints the report of each bug that is named in its arguments, as JSON.
"""
# ruff: noqa: B030

import inspect
import json
import sqlite3
import sys
import threading
import time
from contextlib import aclosing, asynccontextmanager, closing, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import trio

import trio_abandon
from trio_abandon import to_thread
from trio_abandon.testing import CancellationBug, StuckCall, sweep_cancellation


class Planted(NamedTuple):
    scenario: object
    kind: str
    options: dict

    def sweep(self, fixed, **options):
        options = options if fixed else self.options | options
        return sweep_cancellation(partial(self.scenario, fixed=fixed), **options)

    def blamed_lines(self):
        lines, first = inspect.getsourcelines(self.scenario)
        return [n for n, line in enumerate(lines, first) if "# blamed" in line]


BUGS = {}


def planted(kind, **options):
    def register(scenario):
        BUGS[scenario.__name__] = Planted(scenario, kind, options)

    return register


def shielded_if(fixed):
    return trio.move_on_after(2, shield=True) if fixed else nullcontext()


@planted("failed")
async def leaked_lock(trial, fixed):
    lock = trio.Lock()
    with trial.cancellable():
        if fixed:
            async with lock:
                await trio.sleep(1)
        else:
            await lock.acquire()
            await trio.sleep(1)  # blamed
            lock.release()
    assert not lock.locked()


@planted("failed")
async def semaphore_released_but_never_acquired(trial, fixed):
    slots = trio.Semaphore(2)
    with trial.cancellable():
        if fixed:
            await slots.acquire()
        try:
            if not fixed:
                await slots.acquire()  # blamed
            await trio.sleep(1)
        finally:
            slots.release()
    assert slots.value == 2


@planted("failed")
async def semaphore_leaked_by_except_exception(trial, fixed):
    slots = trio.Semaphore(1)
    with trial.cancellable():
        await slots.acquire()
        try:
            await trio.sleep(1)  # blamed
        except BaseException if fixed else Exception:
            slots.release()
            raise
        slots.release()
    assert slots.value == 1


@planted("failed")
async def leaked_socket(trial, fixed):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        with trio.socket.socket() as sock:
            with trial.cancellable():
                with sock if fixed else nullcontext():
                    await sock.connect(listener.socket.getsockname())
                    await sock.send(b"hello")  # blamed
                    sock.close()
                    return
            # Cancelled at the first await, the caller still owns it.
            assert sock.fileno() == -1 or not sock.getsockname()[1]


@planted("failed")
async def leaked_subprocess(trial, fixed):
    command = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
    process = None
    with trial.cancellable():
        process = await trio.lowlevel.open_process(command)
        try:
            await trio.sleep(1)  # blamed
            process.kill()
            # Whether `wait` blocks would depend on the OS, and so would the points.
            while process.poll() is None:
                time.sleep(0.001)
            await process.wait()
        finally:
            if fixed:
                process.kill()
                with trio.CancelScope(shield=True):
                    await process.wait()
    if process is not None:
        running = process.poll() is None
        process.kill()
        await process.wait()
        assert not running


@planted("failed")
async def half_done_update(trial, fixed):
    accounts = {"a": 100, "b": 0}
    with trial.cancellable():
        if fixed:
            await trio.sleep(1)
        accounts["a"] -= 10
        if not fixed:
            await trio.sleep(1)  # blamed
        accounts["b"] += 10
    assert sum(accounts.values()) == 100


@planted("failed")
async def transaction_left_open(trial, fixed):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("create table t (x)")
        with trial.cancellable():
            with db if fixed else nullcontext():
                db.execute("insert into t values (1)")
                await trio.sleep(1)  # blamed
                db.commit()
        assert not db.in_transaction


@planted("failed")
async def message_lost_between_receive_and_handling(trial, fixed):
    send, receive = trio.open_memory_channel(1)
    send.send_nowait("job")
    handled = []
    with trial.cancellable():
        job = await receive.receive()
        with shielded_if(fixed):
            await trio.sleep(1)  # blamed
            handled.append(job)
    assert len(handled) + receive.statistics().current_buffer_used == 1


@planted("failed")
async def handed_over_but_not_yet_run(trial, fixed):
    """Only a cancellation between the wake-up and the task's next step shows it."""
    send, receive = trio.open_memory_channel(0)
    sent, handled = [], []

    async def produce():
        await trio.sleep(1)
        with suppress(trio.WouldBlock):
            send.send_nowait("job")
            sent.append("job")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce)
        with trial.cancellable():
            job = await receive.receive()
            if not fixed:
                await trio.lowlevel.checkpoint_if_cancelled()  # blamed
            handled.append(job)
    assert sent == handled


@planted("failed")
async def unshielded_await_in_cleanup(trial, fixed):
    sessions = set()
    with trial.cancellable():
        sessions.add("s")
        try:
            await trio.sleep(1)
        finally:
            with shielded_if(fixed):
                await trio.sleep(0.1)  # blamed
                sessions.remove("s")
    assert not sessions


@planted("failed")
async def context_manager_without_finally(trial, fixed):
    pool = ["connection"]

    @asynccontextmanager
    async def borrow():
        connection = pool.pop()
        try:
            yield connection
        finally:
            if fixed:
                pool.append(connection)
        if not fixed:
            pool.append(connection)

    with trial.cancellable():
        async with borrow():
            await trio.sleep(1)  # blamed
    assert pool == ["connection"]


@planted("failed")
async def generator_left_unfinished(trial, fixed):
    cursors = []

    async def rows():
        cursors.append("open")
        try:
            yield 1
        finally:
            cursors.pop()

    async with aclosing(rows()) as source:
        with trial.cancellable():
            async with aclosing(source) if fixed else nullcontext():
                async for _ in source:
                    await trio.sleep(1)  # blamed
        assert not cursors


@planted("failed")
async def frame_cut_in_half(trial, fixed):
    ours, theirs = trio.testing.memory_stream_pair()
    with trial.cancellable():
        if fixed:
            await ours.send_all(b"5:hello")
        else:
            await ours.send_all(b"5:")
            await ours.send_all(b"hello")  # blamed
    await ours.aclose()
    assert await theirs.receive_some() in (b"", b"5:hello")


@planted("failed")
async def cancellation_turned_into_an_error(trial, fixed):
    with trial.cancellable():
        try:
            await trio.sleep(1)  # blamed
        except Exception if fixed else BaseException as exc:
            raise RuntimeError("the request failed") from exc


@planted("failed")
async def bug_in_a_child_task(trial, fixed):
    busy = []

    async def work(name):
        busy.append(name)
        try:
            await trio.sleep(1)  # blamed
        finally:
            if fixed:
                busy.remove(name)
        if not fixed:
            busy.remove(name)

    with trial.cancellable():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, "a")
            nursery.start_soon(work, "b")
    assert not busy


@planted("failed")
async def finished_sibling_leaks_its_value(trial, fixed):
    """Only a cancellation after one task has ended, and before the other has."""
    opened = set()

    async def connect(delay):
        await trio.sleep(delay)  # blamed
        opened.add(delay)
        return delay

    with trial.cancellable():
        both = partial(connect, 1), partial(connect, 2)
        discard = opened.remove if fixed else None
        opened -= set(await trio_abandon.gather(*both, discard=discard))
    assert not opened


@planted("failed", schedules=20)
async def needs_a_particular_order(trial, fixed):
    """It shows only if three tasks clean up in one order of six."""
    order = []

    async def worker(name):
        try:
            await trio.sleep(1)
        except trio.Cancelled:
            order.append(name)
            raise

    with trial.cancellable():
        async with trio.open_nursery() as nursery:
            for name in ["reader", "writer"] + ["log"] * (not fixed):
                nursery.start_soon(worker, name)
    if fixed:
        order.append("log")
    assert order != ["log", "reader", "writer"]  # blamed


@planted("swallowed")
async def swallowed_by_a_catch_all(trial, fixed):
    with trial.cancellable():
        try:
            await trio.sleep(1)
        except OSError:
            raise
        except Exception if fixed else BaseException:  # blamed
            pass


@planted("swallowed")
async def swallowed_then_a_checkpoint(trial, fixed):
    with trial.cancellable():
        with suppress(OSError if fixed else BaseException):  # blamed
            await trio.sleep(1)
        await trio.sleep(1)


@planted("swallowed")
async def swallowed_after_a_shielded_cleanup(trial, fixed):
    with trial.cancellable():
        try:
            await trio.sleep(1)
        except trio.Cancelled:  # blamed
            with trio.move_on_after(1, shield=True):
                await trio.sleep(0.5)
            if fixed:
                raise


@planted("swallowed")
async def swallowed_in_a_child_task(trial, fixed):
    async def work():
        try:
            with trio.fail_after(10):
                await trio.sleep(1)
        except Exception if fixed else BaseException:  # blamed
            return

    with trial.cancellable():
        async with trio_abandon.open_scope() as scope:
            scope.fork(work)
            await trio.sleep(2)


@planted("swallowed")
async def swallowed_inside_a_group(trial, fixed):
    with trial.cancellable():
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep, 1)
        except* Exception if fixed else BaseException:  # blamed
            pass


@planted("swallowed")
async def swallowed_by_a_context_manager(trial, fixed):
    @asynccontextmanager
    async def logging_errors():
        try:
            yield
        except Exception if fixed else BaseException:  # blamed
            pass

    with trial.cancellable():
        async with logging_errors():
            await trio.sleep(1)


@planted("swallowed")
async def swallowed_after_a_cleanup_that_timed_out(trial, fixed):
    with trial.cancellable():
        try:
            await trio.sleep(1)
        except trio.Cancelled:  # blamed
            if fixed:
                raise
            with trio.move_on_after(1, shield=True):
                await trio.sleep(2)


@planted("swallowed")
async def swallowed_after_a_rollback_that_failed(trial, fixed):
    async def query():
        try:
            await trio.sleep(1)
        except Exception if fixed else BaseException:  # blamed
            try:
                int("no connection")
            except ValueError:
                pass

    with trial.cancellable():
        await query()


@planted("swallowed")
async def wrapped_in_an_error_that_is_tolerated(trial, fixed):
    async def request():
        try:
            await trio.sleep(1)
        except Exception if fixed else BaseException as exc:  # blamed
            raise OSError("the request failed") from exc

    with trial.cancellable(), suppress(OSError):
        await request()


@planted("swallowed")
async def swallowed_by_an_exit_method(trial, fixed):
    class Quiet(nullcontext):
        def __exit__(self, *exc_info):
            return not fixed

    with trial.cancellable():
        with Quiet():  # blamed
            await trio.sleep(1)


@planted("late exit")
async def slow_shield(trial, fixed):
    with trial.cancellable():
        try:
            await trio.sleep(1)
        finally:
            with trio.move_on_after(2 if fixed else 600, shield=True):
                await trio.sleep(30)  # blamed


@planted("late exit")
async def thread_that_cannot_be_abandoned(trial, fixed):
    stuck = StuckCall()

    async def answer_late():
        await trio.sleep(60)
        stuck.release()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer_late)
        with trial.cancellable():
            await (to_thread if fixed else trio.to_thread).run_sync(stuck)  # blamed


@planted("no exit")
async def catch_all_retry_loop(trial, fixed):
    with trial.cancellable():
        while True:
            try:
                await trio.sleep(1)
                break
            except OSError if fixed else BaseException:  # blamed
                continue


@planted("no exit", thread_wait=0.05)
async def endless_shield(trial, fixed):
    goodbye = trio.Event()
    with trial.cancellable():
        try:
            await trio.sleep(1)
            goodbye.set()
        finally:
            with trio.move_on_after(2 if fixed else float("inf"), shield=True):
                await goodbye.wait()  # blamed


@planted("no exit", thread_wait=0.05)
async def next_caller_waits_for_ever(trial, fixed):
    loading = trio.Event()
    with trial.cancellable():
        try:
            await trio.sleep(1)  # blamed
            loading.set()
        finally:
            if fixed:
                loading.set()
    await loading.wait()


@planted("leaked thread", thread_wait=0.3)
async def stuck_thread(trial, fixed):
    stuck = StuckCall()

    async def answer():
        await trio.sleep(1)
        stuck.release()

    with trial.cancellable():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(answer)  # blamed
            hook = stuck.release if fixed else None
            await to_thread.run_sync(stuck, on_abandon=hook)  # blamed


@planted("leaked thread", thread_wait=0.3)
async def plain_thread_never_told_to_stop(trial, fixed):
    stop = StuckCall()
    with trial.cancellable():
        threading.Thread(target=stop, daemon=True).start()
        try:
            await trio.sleep(1)  # blamed
            stop.release()
        finally:
            if fixed:
                stop.release()


def reports(names):
    found = {}
    for name in names:
        try:
            BUGS[name].sweep(fixed=False)
        except CancellationBug as bug:
            found[name] = [bug.kind, bug.filename, bug.lineno, str(bug)]
    return found


if __name__ == "__main__":
    print(json.dumps(reports(sys.argv[1:] or BUGS)))
