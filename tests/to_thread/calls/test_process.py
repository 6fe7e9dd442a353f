"""Exit, signals and `os.fork`, each in an interpreter of its own."""

import textwrap

import pytest

from ...helpers import posix_only, run_script

PRELUDE = """
import concurrent.futures, functools, os, random, signal, sys, threading, time
import trio
from trio_abandon import CancelToken, cancel_on_signals, to_thread

entered, freed = threading.Event(), threading.Event()

def work():
    entered.set()
    freed.wait()
    return "row"

def slowly(text):
    time.sleep(0.05)
    print(text, flush=True)

def free():
    slowly("hook")
    freed.set()

async def abandon(**options):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(functools.partial(to_thread.run_sync, work, **options))
        await trio.to_thread.run_sync(entered.wait)
        nursery.cancel_scope.cancel()
"""


def output(source, patience=True):
    if patience:  # so that a loaded machine does not run into the real limit
        source = (
            "\n    from trio_abandon._util import _exit; _exit.EXIT_WAIT = 30" + source
        )
    done = run_script(PRELUDE + textwrap.dedent(source))
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("on_abandon=free, discard=slowly", ["hook", "row"]),
        ("on_abandon=lambda: slowly('hook')", ["hook"]),
        ("", []),
    ],
)
def test_exit_waits_for_cleanups(options, expected):
    assert expected == output(f"""
    trio.run(functools.partial(abandon, {options}))
    """)


def test_exit_waits_only_so_long():
    (seconds,) = output(
        """
    import atexit
    atexit.register(lambda: print(time.monotonic() - start))
    for _ in range(50):
        entered.clear()
        trio.run(functools.partial(abandon, on_abandon=freed.wait, discard=print))
    to_thread.submit(work)
    start = time.monotonic()
    """,
        patience=False,
    )
    assert 1 <= float(seconds) < 25


@posix_only
def test_exit_waits_for_a_call_that_a_signal_has_only_just_cancelled():
    assert output("""
    from trio_abandon._cancel import _futures

    def late(fn, deliver, name, start=_futures.start_thread_soon):
        start(lambda: (time.sleep(0.2), fn()), deliver, name)

    _futures.start_thread_soon = late
    token = CancelToken()
    with cancel_on_signals(token):
        to_thread.submit(work, token=token, on_abandon=free, discard=slowly)
        entered.wait()
        signal.raise_signal(signal.SIGTERM)
    """) == ["hook", "row"]


@posix_only
@pytest.mark.parametrize("target", ["process", "other thread"])
def test_ctrl_c_wakes_the_main_thread_from_the_future(target):
    tries = 500 if target == "process" else 3
    assert (
        output(f"""
    rng, made, discarded = random.Random(0), [], []

    def interrupted(delay):
        made.append(None)
        time.sleep(delay)
        if {target == "process"}:
            os.kill(os.getpid(), signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)
        to_thread.current_token().wait_cancelled_sync()

    for _ in range({tries}):
        with cancel_on_signals(token := CancelToken()):
            delay = rng.choice([0, rng.random() / 5000]) if {tries} > 3 else 0.02
            future = to_thread.submit(
                interrupted, delay, token=token, discard=discarded.append
            )
            start = time.monotonic()
            try:
                future.result(30)
            except concurrent.futures.CancelledError as exc:
                assert exc.__cause__.reason is signal.SIGINT
            assert future.cancelled() and time.monotonic() - start < 20
    trio.run(to_thread.wait_abandoned_done)
    print(len(made), len(discarded))
    """)
        == [str(tries)] * 2
    )


@posix_only
def test_a_forked_child_starts_with_empty_books():
    assert output("""
    import socket, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # fork with threads
    limiter = to_thread.AbandonLimiter(1, 2)
    trio.run(functools.partial(abandon, limiter=limiter, discard=len))
    server = socket.create_server(("127.0.0.1", 0))

    def receive():
        with socket.create_connection(server.getsockname()) as sock:
            return sock.recv(1)

    running = to_thread.submit(
        receive, limiter=limiter, on_abandon=free, interrupt_sockets=True
    )
    peer, _ = server.accept()
    waiting = to_thread.submit(print, "waiting", limiter=limiter)
    if (pid := os.fork()) == 0:
        assert "0/1 running, 0/2 abandoned" in repr(limiter)
        assert running.cancel() and waiting.cancel()  # and no hook runs
        assert to_thread.submit(abs, -1, limiter=limiter).result(30) == 1
        assert trio.run(to_thread.run_sync, abs, -1) == 1
        print(*list(vars(to_thread.statistics()).values())[:3])
    else:
        assert os.waitpid(pid, 0)[1] == 0
        print(*list(vars(to_thread.statistics()).values())[:3])
        peer.send(b"x")
        assert running.result(30) == b"x"
        waiting.result(30)
        freed.set()
    peer.close()
    server.close()
    """) == ["0", "0", "0", "1", "1", "1", "waiting"]


@posix_only
def test_a_worker_can_fork_while_others_keep_the_books():
    assert (
        output("""
    import socket, warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    def churn():
        while not freed.is_set():
            to_thread.submit(abs, 1).result()

    def fork():
        if (pid := os.fork()) == 0:
            with socket.create_connection(server.getsockname()):
                ok = not to_thread.current_token().cancelled
            os._exit(to_thread.submit(int, not ok).result(30))
        return os.waitpid(pid, 0)[1]

    threading.Thread(target=churn, daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as server:
        for _ in range(20):
            print(to_thread.submit(fork, interrupt_sockets=True).result())
    freed.set()
    """)
        == ["0"] * 20
    )


@posix_only
def test_a_fork_waits_for_whoever_is_changing_the_books():
    assert output("""
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    def hold():
        with to_thread._calls._slots.lock:
            entered.set()
            time.sleep(0.2)

    to_thread.submit(hold)
    entered.wait()
    if (pid := os.fork()) == 0:
        signal.alarm(20)  # ends a deadlock
        os._exit(to_thread.submit(int).result())
    print(os.waitpid(pid, 0)[1])
    """) == ["0"]


@posix_only
def test_the_child_of_an_abandoned_worker_can_connect():
    assert output("""
    import socket, warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    def fork():
        work()
        if (pid := os.fork()) == 0:
            try:
                with socket.socket() as client:
                    os._exit(client.connect_ex(server.getsockname()))
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1]

    with socket.create_server(("127.0.0.1", 0)) as server:
        future = to_thread.submit(fork, interrupt_sockets=True, discard=print)
        entered.wait()
        future.cancel()
        freed.set()
        trio.run(to_thread.wait_abandoned_done)
    """) == ["0"]


@posix_only
@pytest.mark.slow
def test_1000_stuck_calls_leave_no_thread_or_descriptor():
    assert output("""
    import resource, socket
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard), hard))
    trio._core._thread_cache.IDLE_TIMEOUT = 0.2  # in place of 10 s

    def usage():
        return threading.active_count(), len(os.listdir("/dev/fd"))

    def connect(arrived):
        sock = socket.socket()
        trio.from_thread.run_sync(arrived.set)
        freed.wait()
        return sock

    async def stick():
        async with trio.open_nursery() as nursery:
            call = functools.partial(to_thread.run_sync, discard=socket.socket.close)
            nursery.start_soon(call, connect, arrived := trio.Event())
            await arrived.wait()
            nursery.cancel_scope.cancel()

    async def main():
        for _ in range(1000):
            await stick()
        assert all(now >= then + 1000 for now, then in zip(usage(), baseline))
        print(len(to_thread.abandoned_calls()))
        assert await trio.Path(".").exists()
        assert await trio.socket.getaddrinfo("localhost", 80)
        await trio.run_process([sys.executable, "-c", ""])
        try:
            await to_thread.run_sync(print, "ran")
        except to_thread.TooManyAbandoned:
            print("refused")
        freed.set()
        await to_thread.wait_abandoned_done()

    baseline = usage()
    trio.run(main)
    deadline = time.monotonic() + 30
    while usage() != baseline and time.monotonic() < deadline:
        time.sleep(0.05)
    print(usage() == baseline)
    """) == ["1000", "refused", "True"]


def test_only_interrupt_sockets_wraps_the_socket_methods_and_only_once():
    assert output("""
    import socket
    sys.addaudithook(lambda event, args: event == "sys.addaudithook" and print("hook"))
    trio.run(abandon)
    print("recv" in vars(socket.socket))
    for _ in range(2):
        to_thread.submit(abs, 1, interrupt_sockets=True).result()
    print(socket.socket.recv.__wrapped__ is socket.SocketType.recv)
    """) == ["False", "True"]


@posix_only
def test_a_forked_child_has_no_totals_and_no_slot_of_a_done_callback():
    assert output("""
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    limiter, go = to_thread.AbandonLimiter(1), threading.Event()
    to_thread.submit(go.wait, limiter=limiter).add_done_callback(lambda _: work())
    go.set()
    entered.wait()
    if (pid := os.fork()) == 0:
        to_thread.submit(int, limiter=limiter).result(20)
        to_thread.submit(int).result(20)
        for source in [limiter, to_thread]:
            print(source.statistics().total_started, flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
    """) == ["1", "2"]


@posix_only
def test_a_child_leaves_a_block_without_its_parents_callback():
    assert output("""
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    from trio_abandon.to_thread._calls import _hooks

    def fork(cancel):
        with to_thread.on_abandon(work):
            cancel()
            entered.wait()
            if pid := os.fork():
                freed.set()
            else:
                signal.alarm(20)  # ends a deadlock
        return os.waitpid(pid, 0)[1] if pid else os._exit(len(_hooks.open_blocks))

    async def main():
        with trio.CancelScope() as scope:
            cancel = functools.partial(trio.from_thread.run_sync, scope.cancel)
            await to_thread.run_sync(fork, cancel, discard=print, wait_on_abandon=30)

    trio.run(main)
    """) == ["0"]


@posix_only
def test_a_child_finds_pending_futures_cancelled_and_runs_no_callback_of_theirs():
    assert output("""
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    limiter = to_thread.AbandonLimiter(1)
    finished = to_thread.submit(abs, -1)
    finished.result()
    futures = [to_thread.submit(work, limiter=limiter) for _ in range(2)]
    for future in futures:
        future.add_done_callback(lambda _, pid=os.getpid(): os.getpid() == pid or 1 / 0)

    held = threading.Event()

    def hold(future):
        with future._condition:  # private to Future: see _calls/_submit.py
            held.set()
            freed.wait()

    threading.Thread(target=hold, args=[futures[0]]).start()
    held.wait()
    if (pid := os.fork()) == 0:
        signal.alarm(30)
        assert not concurrent.futures.wait(futures).not_done
        for future in futures:
            try:
                future.result()
            except concurrent.futures.CancelledError as error:
                print(error.__cause__.reason, future.cancel())
        print(finished.result(), flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
    freed.set()
    print(*(future.result() for future in futures))
    """) == [*["process", "forked", "True"] * 2, "1", "row", "row"]
