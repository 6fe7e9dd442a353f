"""A real SIGINT at each point where Python could run its handler."""

import concurrent.futures as cf
import itertools
import signal
import sys

import pytest
import trio

from trio_abandon import CancelToken, to_thread
from trio_abandon._util._ctrl_c import HoldCtrlC

from ...helpers import PATIENCE, logged
from ..tools import Gate, counts, leaves_no_call, settle  # noqa: F401


@pytest.fixture(autouse=True)
def default_handler():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


class Interrupter:
    """Sends SIGINT at the n-th function entry or return from C."""

    def __init__(self, n):
        self.left, self.fired = n, False

    def __call__(self, frame, event, arg):
        if event in ("call", "c_return") and not self.fired:
            # An exception in a finalizer is only printed.
            if any("__del__" in name or name == "remove" for name in stack(frame)):
                return
            self.left -= 1
            if self.left < 0:
                self.fired = True
                signal.raise_signal(signal.SIGINT)

    def run(self, fn):
        try:
            sys.setprofile(self)
            return fn()
        except KeyboardInterrupt:
            assert self.fired
            return KeyboardInterrupt
        finally:
            sys.setprofile(None)


class InTheLibrary(Interrupter):
    def __call__(self, frame, event, arg):
        if "trio_abandon" in frame.f_globals["__name__"]:
            super().__call__(frame, event, arg)


def stack(frame):
    while frame is not None:
        yield frame.f_code.co_name
        frame = frame.f_back


def every_point():
    for n in itertools.count():
        yield (interrupter := Interrupter(n))
        if not interrupter.fired:
            assert n > 20
            return


@pytest.mark.parametrize("quick", [False, True])
def test_during_submit(quick, monkeypatch):
    if quick:  # the worker ends before `submit` does
        monkeypatch.setattr(
            "trio_abandon.to_thread._calls._call.start_thread_soon",
            lambda job, deliver, name: job(),
        )
    for interrupter in every_point():
        gate, got, token = Gate("row"), [], CancelToken()
        if quick:
            gate.open()
        future = interrupter.run(
            lambda: to_thread.submit(gate, discard=got.append, token=token)  # noqa: B023
        )
        assert (future is KeyboardInterrupt) == interrupter.fired
        gate.open()
        if not interrupter.fired:
            got.append(future.result(PATIENCE))
        settle()
        assert got == ["row"] * gate.entered.is_set()


def test_an_error_that_comes_before_the_future_is_logged(monkeypatch, caplog):
    def start(job, deliver, name):
        job()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("trio_abandon.to_thread._calls._call.start_thread_soon", start)
    (gate := Gate(error=OSError())).open()
    with pytest.raises(KeyboardInterrupt):
        to_thread.submit(gate)
    assert logged(caplog) == [("INFO", gate.error)]


def test_during_cancel():
    for interrupter in every_point():
        gate, got, limiter = Gate("row"), [], to_thread.AbandonLimiter(1)
        future = to_thread.submit(
            gate, on_abandon=gate.open, discard=got.append, limiter=limiter
        )
        next_in_line = to_thread.submit(abs, -1, limiter=limiter)
        gate.entered.wait(PATIENCE)
        result = interrupter.run(future.cancel)
        assert (result is KeyboardInterrupt) == interrupter.fired
        if not future.cancelled():  # all or nothing
            assert counts() == (1, 1, 0)
            future.cancel()
        assert cf.wait([future], PATIENCE).done
        assert next_in_line.result(PATIENCE) == 1
        settle()
        assert got == ["row"]


def test_during_submit_and_cancel_in_a_trio_task():
    """There, the handler is Trio's, which puts Ctrl-C off until a checkpoint."""

    async def main(interrupter, gate):
        future = interrupter.run(lambda: to_thread.submit(gate, on_abandon=gate.open))
        assert gate.entered.wait(PATIENCE)
        assert interrupter.run(future.cancel) is True
        ended.append(future)

    for n in itertools.count():
        interrupter, ended = InTheLibrary(n), []
        try:
            trio.run(main, interrupter, Gate())
        except KeyboardInterrupt:
            assert interrupter.fired
        else:
            assert not interrupter.fired
        assert len(cf.wait(ended, 0).done) == 1
        settle()
        if not interrupter.fired:
            break
    assert n > 20


@pytest.mark.parametrize("cancelled", [False, True])
def test_during_run_sync(cancelled):
    async def main(interrupter, made, got):
        def work():
            made.append("row")
            if cancelled:
                trio.from_thread.run_sync(scope.cancel)
            return "row"

        with trio.CancelScope() as scope:
            try:
                sys.setprofile(interrupter)
                got.append(await to_thread.run_sync(work, discard=got.append))
            finally:
                sys.setprofile(None)

    for n in itertools.count():
        interrupter, made, got = InTheLibrary(n), [], []
        try:
            trio.run(main, interrupter, made, got)
        except KeyboardInterrupt:
            assert interrupter.fired
        else:
            assert not interrupter.fired
        settle()
        assert got == made
        if not interrupter.fired:
            break
    assert n > 10


def test_a_second_ctrl_c_gets_through():
    steps = []
    with pytest.raises(KeyboardInterrupt), HoldCtrlC():
        for step in range(3):
            signal.raise_signal(signal.SIGINT)
            steps.append(step)
    assert steps == [0]
