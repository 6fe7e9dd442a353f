"""Correct code, Trio's and httpx's included, must pass a sweep without a warning."""

import contextlib
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import httpx
import pytest
import trio
import trio.testing

from trio_abandon import to_thread
from trio_abandon.testing import StuckCall, sweep_cancellation
from trio_abandon.testing._sweep._clock import _covers

from ...helpers import PATIENCE, posix_only, run_script
from .tools import concerns


def sweep(scenario, **options):
    report = sweep_cancellation(scenario, **{"thread_wait": PATIENCE, **options})
    assert concerns(report) == []
    assert report.points >= 3
    return report


async def nested_nurseries():
    async def child(depth, task_status=trio.TASK_STATUS_IGNORED):
        await trio.sleep(1)
        task_status.started()
        async with trio.open_nursery() as nursery:
            for _ in range(depth):
                nursery.start_soon(child, depth - 1)

    async with trio.open_nursery() as nursery:
        await nursery.start(child, 2)


async def inner_timeouts():
    with trio.move_on_after(1):
        await trio.sleep(2)
    with contextlib.suppress(trio.TooSlowError), trio.fail_after(1):
        await trio.sleep(2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
        await trio.sleep(1)
        nursery.cancel_scope.cancel()


async def shield_set_after_entry():
    """Such a scope inherits the sweep's reason, and then ends its own Cancelled."""
    try:
        await trio.sleep(1)
    finally:
        with trio.move_on_after(1) as scope:
            scope.shield = True
            await trio.sleep_forever()
        with contextlib.suppress(trio.TooSlowError), trio.fail_after(1) as scope:
            scope.shield = True
            await trio.sleep_forever()
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.shield = True
            nursery.cancel_scope.relative_deadline = 1
            nursery.start_soon(trio.sleep_forever)
            await trio.sleep_forever()


async def caught_and_raised_again():
    try:
        await trio.sleep(1)
    except BaseException:
        with trio.move_on_after(1, shield=True):
            await trio.sleep(2)
        raise
    saved = None
    try:
        await trio.sleep(1)
    except trio.Cancelled as exc:
        saved = exc
    if saved is not None:
        raise saved
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 1)
    except* trio.Cancelled:
        raise
    try:
        await trio.sleep(1)
    except* OSError:
        pass


async def awaits_in_cleanup():
    try:
        try:
            await trio.sleep(1)
        finally:
            with contextlib.nullcontext():
                await trio.sleep(1)
    finally:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 1)


async def one_member_of_a_group_raised_later():
    first = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 1)
            nursery.start_soon(trio.sleep, 2)
    except BaseExceptionGroup as group:
        first = group.exceptions[0]
    if first is not None:
        raise first


async def a_cleanup_that_fails():
    async def child():
        try:
            await trio.sleep(1)
        finally:
            with threading.Lock(), contextlib.suppress(KeyError):
                int("x")

    try:
        try:
            await trio.sleep(1)
        finally:
            int("x")
    except ValueError:
        pass
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child)
    except* ValueError:
        pass


async def context_managers():
    @contextlib.asynccontextmanager
    async def service():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            try:
                yield
            finally:
                await trio.sleep(1)
            nursery.cancel_scope.cancel()

    class Resource(trio.abc.AsyncResource):
        async def aclose(self):
            await trio.lowlevel.checkpoint()

    async with service(), Resource():
        await trio.sleep(1)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(trio.sleep, 1)
        await stack.enter_async_context(service())
        stack.enter_context(trio.move_on_after(1))
        stack.push_async_callback(trio.sleep, 1)
        await trio.sleep(2)


async def async_generators():
    async def numbers():
        try:
            for number in range(2):
                await trio.sleep(1)
                yield number
        finally:
            await trio.lowlevel.checkpoint()

    async with contextlib.aclosing(numbers()) as source:
        async for _ in source:
            await trio.sleep(1)
    async with trio.as_safe_channel(numbers)() as source:
        async for _ in source:
            await trio.sleep(1)


async def anyio_task_group():
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.sleep, 1)
        with anyio.move_on_after(1):
            await anyio.sleep(2)


async def plain_threads():
    with trio.fail_after(3600):
        await trio.to_thread.run_sync(time.sleep, 0.005)
        await trio.to_thread.run_sync(time.sleep, 0.005, abandon_on_cancel=True)
        limiter = trio.CapacityLimiter(1)
        await trio.to_thread.run_sync(time.sleep, 0.005, limiter=limiter)
        await trio.to_thread.run_sync(trio.from_thread.run, trio.sleep, 0)


async def waiting_for_all_tasks_blocked():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep, 1)
        start = trio.current_time()
        await trio.testing.wait_all_tasks_blocked()
        await trio.testing.wait_all_tasks_blocked(0.002)
        assert trio.current_time() == start


@pytest.mark.parametrize(
    "work",
    [
        nested_nurseries,
        inner_timeouts,
        shield_set_after_entry,
        caught_and_raised_again,
        awaits_in_cleanup,
        one_member_of_a_group_raised_later,
        a_cleanup_that_fails,
        context_managers,
        async_generators,
        anyio_task_group,
        plain_threads,
        waiting_for_all_tasks_blocked,
    ],
)
def test_idiom(work):
    async def scenario(trial):
        with trial.cancellable():
            await work()

    sweep(scenario, schedules=2)


def test_trio_lock_and_condition():
    async def scenario(trial):
        lock, condition, ready = trio.Lock(), trio.Condition(), []

        async def wait():
            async with condition:
                while not ready:
                    await condition.wait()
            async with lock:
                await trio.sleep(1)

        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(wait)
                nursery.start_soon(wait)
                await trio.sleep(1)
                async with condition:
                    ready.append(True)
                    condition.notify_all()
        for each in (lock, condition):
            assert (each.locked(), each.statistics().tasks_waiting) == (False, 0)

    sweep(scenario, schedules=3)


@pytest.mark.parametrize("size", [0, 1])
def test_trio_memory_channel(size):
    async def scenario(trial):
        send, receive = trio.open_memory_channel(size)
        sent, got = [], []

        async def produce():
            for item in range(3):
                await send.send(item)
                sent.append(item)

        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(produce)
                for _ in range(3):
                    got.append(await receive.receive())
        send.close()
        assert got + [item async for item in receive] == sent

    sweep(scenario, schedules=3)


async def answer_slowly(stream):
    with contextlib.suppress(trio.BrokenResourceError):
        while await stream.receive_some():
            await trio.sleep(1)
            await stream.send_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\no")
            await trio.sleep(1)
            await stream.send_all(b"k")


@contextlib.asynccontextmanager
async def server():
    async with trio.open_nursery() as nursery:
        serve = partial(trio.serve_tcp, answer_slowly, 0, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        yield listener.socket.getsockname()[1]
        nursery.cancel_scope.cancel()


def test_a_server_in_the_same_run():
    async def scenario(trial):
        async with server() as port:
            with trial.cancellable(), trio.fail_after(10):
                with trio.socket.socket() as sock:
                    await sock.connect(("127.0.0.1", port))
                    await sock.send(b"?")
                    assert (await sock.recv(100)).startswith(b"HTTP")

    start = time.monotonic()
    sweep(scenario)
    assert time.monotonic() - start < PATIENCE  # the clock did not wait for it


def test_a_server_whose_listener_comes_from_the_standard_library():
    async def scenario(trial):
        sock = socket.create_server(("127.0.0.1", 0))
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
        async with trio.open_nursery() as nursery:
            await nursery.start(trio.serve_listeners, answer_slowly, [listener])
            async with await trio.open_tcp_stream(*sock.getsockname()) as stream:
                await stream.send_all(b"?")
                await stream.receive_some()
            nursery.cancel_scope.cancel()
        with trial.cancellable():
            pass

    start = time.monotonic()
    sweep_cancellation(scenario, thread_wait=PATIENCE, only=1)
    assert time.monotonic() - start < PATIENCE  # the clock did not wait for it


@pytest.mark.slow
def test_httpx():
    async def scenario(trial):
        async with server() as port:
            async with httpx.AsyncClient(verify=False, trust_env=False) as client:
                url = f"http://127.0.0.1:{port}/"
                with trial.cancellable():
                    assert (await client.get(url)).text == "ok"
                assert (await client.get(url)).text == "ok"

    assert sweep(scenario).points > 15


def test_a_peer_on_an_older_thread():
    def serve():
        while True:
            with listener.accept()[0] as conn, contextlib.suppress(ConnectionError):
                if conn.recv(4) == b"stop":
                    return
                time.sleep(0.01)
                conn.send(b"!")

    async def scenario(trial):
        with trial.cancellable(), trio.fail_after(10), trio.socket.socket() as sock:
            await sock.connect(listener.getsockname())
            await sock.send(b"?")
            assert await sock.recv(1) == b"!"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            sweep(scenario)
        finally:
            with socket.create_connection(listener.getsockname()) as sock:
                sock.send(b"stop")
            thread.join()


@posix_only
@pytest.mark.slow
def test_a_socket_pair_and_a_subprocess():
    async def scenario(trial):
        ours, theirs = trio.socket.socketpair()
        command = [sys.executable, "-SI", "-c", "import os; os.write(1, b'!')"]
        with ours, theirs, trial.cancellable(), trio.fail_after(10):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(partial(trio.run_process, command, stdout=theirs))
                assert await ours.recv(1) == b"!"

    sweep(scenario)


@pytest.mark.parametrize("run_sync", [trio.to_thread.run_sync, to_thread.run_sync])
def test_the_clock_waits_for_a_thread(run_sync):
    async def scenario(trial):
        with trial.cancellable(), trio.fail_after(3600):
            await run_sync(time.sleep, 0.005)
        assert trio.current_time() == 0

    for _ in range(10):  # since it is a race
        sweep(scenario)


def test_the_clock_waits_for_a_thread_of_the_scenarios_own():
    async def scenario(trial):
        done, run = trio.Event(), trio.lowlevel.current_trio_token()
        timer = threading.Timer(0.005, run.run_sync_soon, [done.set])
        timer.start()
        with trial.cancellable(), trio.fail_after(3600):
            await done.wait()
        timer.join()

    sweep(scenario)


@pytest.mark.parametrize(
    "run_sync",
    [partial(trio.to_thread.run_sync, abandon_on_cancel=True), to_thread.run_sync],
)
def test_the_clock_never_waits_for_a_stuck_call(run_sync):
    async def scenario(trial):
        stuck = StuckCall()
        with trial.cancellable(), trio.move_on_after(3600):
            await run_sync(stuck)
        stuck.release()

    start = time.monotonic()
    sweep(scenario)
    assert time.monotonic() - start < PATIENCE


def test_the_clock_waits_only_so_long_for_any_other_thread():
    async def scenario(trial):
        gate = threading.Event()
        with trial.cancellable(), trio.move_on_after(3600):
            await to_thread.run_sync(gate.wait)
        gate.set()
        await to_thread.wait_abandoned_done()

    sweep(scenario, thread_wait=0.2)


def test_threads_that_are_started_once_and_stay_are_no_leak():
    stop, lasting = threading.Event(), []

    async def scenario(trial):
        if not lasting:
            lasting.append(threading.Thread(target=stop.wait))
            lasting[0].start()
        pools.append(ThreadPoolExecutor(1))
        pools[-1].submit(int).result()
        with trial.cancellable():
            await trio.sleep(1)

    pools = []
    try:
        sweep(scenario, thread_wait=0.2)
    finally:
        stop.set()
        lasting[0].join()
        for pool in pools:
            pool.shutdown()


def test_the_clock_waits_for_an_executor_that_outlives_the_run():
    async def scenario(trial):
        done, run = trio.Event(), trio.lowlevel.current_trio_token()
        pool.submit(lambda: (time.sleep(0.005), run.run_sync_soon(done.set)))
        with trial.cancellable(), trio.fail_after(3600):
            await done.wait()
        await done.wait()

    with ThreadPoolExecutor(1) as pool:
        for _ in range(10):  # since it is a race
            sweep(scenario)


@posix_only
@pytest.mark.slow
def test_the_clock_waits_for_a_subprocess_to_connect():
    done = run_script("""
        import sys, trio
        from trio_abandon.testing import sweep_cancellation

        async def scenario(trial):
            [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
            address = listener.socket.getsockname()
            source = f"import socket; socket.create_connection({address}).close()"
            child = await trio.lowlevel.open_process([sys.executable, "-Sc", source])
            async with listener:
                with trial.cancellable(), trio.fail_after(10):
                    (await listener.accept()).socket.close()
                await child.wait()

        print(sweep_cancellation(scenario, thread_wait=30).truncated)
    """)
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_a_listener_on_every_interface_is_in_the_run_too():
    assert _covers(("0.0.0.0", 8000), ("127.0.0.1", 8000))
    assert not _covers(("0.0.0.0", 8000), ("127.0.0.1", 8001))


@posix_only
@pytest.mark.slow
def test_the_clock_does_not_wait_for_a_socket_pair():
    # In a process of its own, since that rule needs one that has no children.
    done = run_script("""
        import trio
        from trio_abandon.testing import sweep_cancellation

        async def scenario(trial):
            ours, theirs = trio.socket.socketpair()
            with ours, theirs, trial.cancellable(), trio.move_on_after(1):
                await ours.recv(1)

        print(sweep_cancellation(scenario, thread_wait=3600).points)
    """)
    assert (done.stdout, done.stderr) == ("3\n", "")
