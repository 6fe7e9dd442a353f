"""Real Ctrl-Cs and forks, while the soak's clients are busy."""

import inspect
import io
import multiprocessing
import os
import signal
import threading
import warnings
from contextlib import contextmanager

import trio

from trio_abandon import CancelToken, gather, to_thread

PATIENCE = 60


def protected(cls):
    """Keep Ctrl-C out of the soak's own books, so that any loss is the library's."""
    for member in vars(cls).values():
        if inspect.isfunction(member):
            trio.lowlevel.enable_ki_protection(member)
    return cls


@contextmanager
def in_thread(fn):
    """Call `fn` again and again during the block, with an event that marks its end."""

    def run():
        while not stop.is_set():
            fn(stop)

    stop = threading.Event()
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@trio.lowlevel.enable_ki_protection
async def under_ctrl_c(client, count, tally):
    """Run `count` operations in the main task, and interrupt about half of them."""
    rng, ledger = client.rng, client.ledger
    # Python warns when Ctrl-C lands between a call and its `await`. No work is lost.
    for name in ["ServiceClient.app", "ServiceClient.chunks", "plain_error.*"]:
        warnings.filterwarnings("ignore", f"coroutine .*'{name}' was never awaited")
    # A thread has to wait for the GIL, and would only ever find us idle. So a timer
    # sends the SIGINT, and Trio's handler is told the frame that the timer interrupted.
    trios_handler, interrupted = signal.getsignal(signal.SIGINT), []

    def on_timer(number, frame):
        interrupted.append(frame)
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, lambda n, _: trios_handler(n, interrupted.pop()))
    earlier = signal.signal(signal.SIGALRM, on_timer)
    for _ in range(count):
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-3))
                await rng.choice(client.operations)(CancelToken())
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except BaseException as error:
            tally["Ctrl-Cs"] += ledger.see_interrupted(error)
        try:
            await trio.lowlevel.checkpoint()
        except KeyboardInterrupt:
            tally["Ctrl-Cs"] += 1
        tally["operations"] += 1
    signal.signal(signal.SIGALRM, earlier)
    signal.signal(signal.SIGINT, trios_handler)
    await client.finish()


def forking(ledger, tally):
    """A function that forks one child, which must start clean and drain its write."""
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")

    def fork_once(stop):
        token = CancelToken()
        token.on_cancel(lambda: os._exit(3))
        read_fd, write_fd = os.pipe()
        context = multiprocessing.get_context("fork")
        child = context.Process(target=in_child, args=[token, write_fd])
        child.start()
        os.close(write_fd)
        with io.FileIO(read_fd) as pipe:
            size = len(pipe.readall())
        child.join(PATIENCE)
        if (child.exitcode, size) != (0, 200_000):
            ledger.problems.append(f"a child gave {child.exitcode}, and {size} bytes")
        child.close()
        tally["forks"] += 1
        stop.wait(0.5)

    return fork_once


def in_child(token, write_fd):
    async def main():
        assert await gather(lambda: to_thread.run_sync(int, "7")) == (7,)
        await to_thread.wrap_writer(io.FileIO(write_fd, "w")).send_all(bytes(200_000))

    signal.set_wakeup_fd(-1)  # the parent's run's
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(PATIENCE)
    stats = to_thread.statistics()
    assert (stats.running, stats.waiting, stats.abandoned) == (0, 0, 0)
    token.cancel()
    trio.run(main)
