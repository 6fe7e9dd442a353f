"""Blocking objects that a test can steer, and real files of every kind."""

import contextlib
import os
import queue
import select
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import trio

from tests.helpers import PATIENCE

cpython_only = pytest.mark.skipif(
    sys.implementation.name != "cpython", reason="needs CPython's collector"
)


class Steered:
    """A file and an iterator, each of whose steps blocks until it is given a result."""

    def __init__(self, *results):
        self._results = queue.SimpleQueue()
        self.steps = 0
        self.written = []
        self.closed_on = []
        self.close_error = None
        self.give(*results)

    def give(self, *results):
        for result in results:
            self._results.put(result)

    def _step(self):
        self.steps += 1
        result = self._results.get(timeout=PATIENCE)
        if isinstance(result, BaseException):
            raise result
        return result

    def read(self, size):
        return self._step()

    def write(self, data):
        count = self._step()
        self.written.append(bytes(data[:count]))
        return count

    def __iter__(self):
        return self

    def __next__(self):
        return self._step()

    def close(self):
        self.closed_on.append(threading.current_thread())
        if self.close_error is not None:
            raise self.close_error

    def closed_once_off_this_thread(self):
        return len(self.closed_on) == 1 and self.closed_on != [
            threading.current_thread()
        ]


async def until(condition):
    """Wait for a worker to get somewhere that sets no event."""
    with trio.fail_after(PATIENCE):
        while not condition():
            await trio.sleep(0.001)


async def cancel_when_blocked(async_fn, *args, reason="gave up", once=lambda: True):
    """Call it, and cancel it when it is blocked. Return whether it raised Cancelled."""
    scope = trio.CancelScope()

    async def cancel():
        await until(once)
        await trio.testing.wait_all_tasks_blocked()
        scope.cancel(reason)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel)
        with scope:
            await async_fn(*args)
    return scope.cancelled_caught


def run_until_ctrl_c(async_fn, *, once):
    """Run it in a Trio run of its own, which must end with the Ctrl-C that it gets."""

    async def press():
        await until(once)
        await trio.testing.wait_all_tasks_blocked()
        trio.lowlevel.current_trio_token().run_sync_soon(
            signal.raise_signal, signal.SIGINT
        )

    async def main():
        trio.lowlevel.spawn_system_task(press)
        await async_fn()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)


def open_pipe(buffering=-1):
    read_fd, write_fd = os.pipe()
    return open(read_fd, "rb", buffering), open(write_fd, "wb", buffering)


def fill(fd):
    """Fill a pipe, and return how many bytes that took."""
    total = 0
    os.set_blocking(fd, False)
    for size in (4096, 1):
        with contextlib.suppress(BlockingIOError):
            while True:
                total += os.write(fd, b"." * size)
    os.set_blocking(fd, True)
    return total


async def receive_all(stream):
    return b"".join([chunk async for chunk in stream])


def program(body, *, poll=True):
    """The command for a program whose ``main`` has this body."""
    source = (
        "import gzip, os, signal, subprocess, sys, trio\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from trio_abandon import to_thread\n"
        + ("" if poll else "to_thread._streams._files.CAN_POLL = False\n")
        + "async def main():\n"
        + textwrap.indent(textwrap.dedent(body), "    ")
        + "\ntrio.run(main)\n"
    )
    return [sys.executable, "-W", "error", "-c", source]


#: Children buffer their output as they would for a user.
ENV = {
    **{key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"},
    "PYTHONIOENCODING": "utf-8",
}


def run(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(command, **{"env": ENV, "timeout": PATIENCE, **options})


# Makes the terminal the controlling one, so that Ctrl-C sends a signal.
_LOG_IN = (
    "import os, signal, sys; os.login_tty(os.dup(0));"
    " signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    """Runs a command on a pseudo-terminal, and plays its user."""

    def __init__(self, command):
        self._master, self._slave = os.openpty()
        self._mode = self.mode()
        self.screen = ""
        self._seen = 0
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LOG_IN, *map(str, command)],
            stdin=self._slave,
            env=ENV,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    def mode(self):
        import termios

        return termios.tcgetattr(self._slave), os.get_blocking(self._slave)

    def mode_unchanged(self):
        return self.mode() == self._mode

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait_until_read(self):
        """Wait until the program has read every whole line that was typed."""
        deadline = time.monotonic() + PATIENCE
        while select.select([self._slave], [], [], 0)[0]:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def _read(self, timeout):
        ready = select.select([self._master], [], [], max(0, timeout))[0]
        if ready:
            self.screen += os.read(self._master, 65536).decode().replace("\r", "")
        return ready

    def expect(self, text):
        """Wait for `text`, and return what came between the last match and it."""
        deadline = time.monotonic() + PATIENCE
        while (at := self.screen.find(text, self._seen)) < 0:
            assert self._read(deadline - time.monotonic()), (text, self.screen)
        between, self._seen = self.screen[self._seen : at], at + len(text)
        return between

    def finish(self):
        """Wait for the exit, and return its status and the rest of the screen."""
        status = self.process.wait(PATIENCE)
        while self._read(0):
            pass
        return status, self.screen[self._seen :]


class Forwarder:
    """A wrapper that leaves all that it does not define to the file inside it."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Hostile:
    """Fails at everything that it was not asked to do."""

    def _refuse(self, *args):
        raise KeyError("hostile")

    __getattr__ = __repr__ = __str__ = __bool__ = __eq__ = __hash__ = _refuse
