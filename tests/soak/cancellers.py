"""Cancels tokens a random moment later: from a task, a thread or a signal handler."""

import queue
import signal
import threading
from collections import deque
from contextlib import contextmanager

import trio


async def by_task(token, ticks):
    for _ in range(ticks):
        await trio.lowlevel.checkpoint()
    token.cancel("task")


@contextmanager
def by_thread():
    def run():
        while token := tokens.get():
            token.cancel("thread")

    tokens = queue.SimpleQueue()
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield tokens.put
    finally:
        tokens.put(None)
        thread.join()


@contextmanager
def by_signal():
    def handle(number, frame):
        try:
            token = tokens.popleft()
        except IndexError:
            return
        token.cancel("signal")

    tokens = deque()
    earlier = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        yield tokens.append
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
