"""What the tests of abandonable calls share."""

import contextlib
import gc
import threading
import time

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.to_thread._calls import _registry, _slots

from ..helpers import PATIENCE


class Gate:
    """A blocking call that ends when it is opened."""

    def __init__(self, value=None, error=None):
        self.value, self.error = value, error
        self.entered = threading.Event()
        self.opened = threading.Event()

    def __call__(self, *args):
        self.entered.set()
        assert self.opened.wait(PATIENCE)
        if self.error is not None:
            raise self.error
        return self.value

    def open(self):
        self.opened.set()


def wait_for(condition):
    """Poll for what another thread is about to do, with the Trio thread held still."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.0005)
        await trio.lowlevel.checkpoint()


async def abandon(fn, *args, when=None, reason="bored", **options):
    """Call `fn`, and cancel the call once `when()` holds or the gate is entered."""

    async def cancel():
        await until(when or fn.entered.is_set)
        nursery.cancel_scope.cancel(reason)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel)
        await to_thread.run_sync(fn, *args, **options)
        pytest.fail("the call was not cancelled")


def counts(source=to_thread):
    stats = source.statistics()
    return stats.running, stats.waiting, stats.abandoned


def settle():
    """Wait until no call is left. One that is stuck fails this test, and no other."""
    try:
        wait_for(lambda: counts() == (0, 0, 0))
    except AssertionError:
        write_off_calls()
        raise


def write_off_calls():
    """Take every open call off the process's books, as a forked child does."""
    with _slots.lock:
        for call in _registry.snapshot():
            call.forget()


@pytest.fixture(autouse=True)
def leaves_no_call():
    write_off_calls()  # those of an earlier test that does not settle
    yield
    settle()


@contextlib.contextmanager
def no_threads():
    """Have the OS refuse new threads, with none idle in Trio's cache."""

    def refuse(self):
        raise RuntimeError("can't start new thread")

    cache = trio._core._thread_cache
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "THREAD_CACHE", cache.ThreadCache())
        patch.setattr(threading.Thread, "start", refuse)
        yield


@contextlib.contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Thing:
    """Something to take a weak reference to."""

    def method(self, *args):
        pass


class Peak:
    """Notes the most threads that were ever inside it at once."""

    def __init__(self):
        self.most = self._inside = 0
        self._lock = threading.Lock()

    def __enter__(self):
        with self._lock:
            self._inside += 1
            self.most = max(self.most, self._inside)

    def __exit__(self, *exc_info):
        with self._lock:
            self._inside -= 1

    def work(self, value=None):
        with self:
            time.sleep(0.0002)
        return value


def started(gate, **options):
    """Submit `gate`, and return the future once its worker is inside."""
    future = to_thread.submit(gate, **options)
    assert gate.entered.wait(PATIENCE)
    return future
