"""Ctrl-C at each instruction of ours, in turn, loses no value."""

import gc
import signal
import sys
from functools import partial

import pytest
import trio

from trio_abandon import (
    CancelToken,
    Hedger,
    Joiner,
    as_completed,
    gather,
    map_concurrently,
    open_scope,
    race,
)

from ..helpers import posix_only


class Ledger:
    """Makes values, and records where each goes. Ctrl-C does not split its steps."""

    def __init__(self):
        self.made, self.ended = [], []

    async def make(self, item=None):
        return self.new_value()

    @trio.lowlevel.enable_ki_protection
    def new_value(self):
        self.made.append(len(self.made))
        return self.made[-1]

    def discard(self, value):
        self.ended += (value,)

    async def async_discard(self, value):
        self.ended += (value,)

    def discard_and_return_a_coroutine(self, value):
        self.ended += (value,)
        return self.nothing()

    async def nothing(self):
        pass


@trio.lowlevel.enable_ki_protection
async def use_race(ledger, discard):
    ledger.ended.append(await race(ledger.make, ledger.make, discard=discard))


@trio.lowlevel.enable_ki_protection
async def use_accept(ledger, discard):
    makers = [ledger.make] * 2
    ledger.ended.append(await race(*makers, accept=bool, discard=discard))


@trio.lowlevel.enable_ki_protection
async def use_gather(ledger, discard):
    ledger.ended += await gather(ledger.make, ledger.make, discard=discard)


@trio.lowlevel.enable_ki_protection
async def use_map(ledger, discard):
    ledger.ended += await map_concurrently(ledger.make, "ab", limit=1, discard=discard)


@trio.lowlevel.enable_ki_protection
async def use_as_completed(ledger, discard):
    async with as_completed(ledger.make, "abc", limit=2, discard=discard) as done:
        ledger.ended.append((await anext(done)).result())


@trio.lowlevel.enable_ki_protection
async def use_options(ledger, discard):
    async with open_scope(
        Joiner.any_successful(), limiter=trio.Semaphore(2), discard=discard
    ) as scope:
        scope.fork(ledger.make, token=CancelToken())
        scope.fork(ledger.make)
    ledger.ended.append(scope.result())


class Stream:
    """Like an SDK's: its iterator does not close it."""

    def __init__(self, ledger, discard):
        self.value, self.discard = ledger.new_value(), discard

    async def __aiter__(self):
        yield "token"

    async def close(self):
        self.discard(self.value)


@trio.lowlevel.enable_ki_protection
async def use_stream(ledger, discard):
    async def open_stream():
        return trio.lowlevel.enable_ki_protection(lambda: Stream(ledger, discard))()

    async with Hedger().stream(open_stream) as items:
        assert await anext(items) == "token"


class Interrupter:
    """A trace function that gives Trio's SIGINT handler the frame of one step.

    The steps are the start of each function, ours or the user's, and each instruction
    of ours that is open to Ctrl-C. Where we are protected, Trio only notes the
    interrupt for the next checkpoint, so one step stands for the whole function.
    """

    def __init__(self, target):
        self.remaining = target
        self.hit = None
        self._passing_a_value = False

    def __call__(self, frame, event, arg):
        module = frame.f_globals["__name__"]
        ours = module.startswith("trio_abandon.")
        if self.hit or not (ours or module == __name__):
            return None
        if event == "return":
            # From a `return` to the next call or line, the value is only on the stack.
            # CPython runs no signal handler there, and no code could survive one.
            self._passing_a_value = True
            return self
        if event == "call":
            frame.f_trace_opcodes = ours and not trio.lowlevel.currently_ki_protected()
        if event in ("call", "line"):
            self._passing_a_value = False
        starting = event == "call" and frame.f_lineno == frame.f_code.co_firstlineno
        if starting or (event == "opcode" and ours and not self._passing_a_value):
            self.remaining -= 1
            if self.remaining < 0:
                self.hit = f"{frame.f_code.co_qualname}, line {frame.f_lineno}"
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return self


@pytest.fixture
def default_sigint():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # CPython drops an interrupt that lands in a finalizer
    yield
    gc.collect(0)  # while the test's warning filter still applies
    gc.enable()
    signal.signal(signal.SIGINT, earlier)


DISCARDS = {
    "sync": lambda ledger: ledger.discard,
    "async": lambda ledger: partial(ledger.async_discard),
    "mixed": lambda ledger: ledger.discard_and_return_a_coroutine,
    "written in C": lambda ledger: ledger.ended.append,
}


# Any code drops a coroutine if it is interrupted between a call and its `await`.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (use_race, "sync"),
        (use_race, "async"),
        (use_race, "mixed"),
        (use_race, "written in C"),
        (use_accept, "async"),
        pytest.param(use_stream, "sync", marks=pytest.mark.slow),
        pytest.param(use_options, "sync", marks=pytest.mark.slow),
        pytest.param(use_gather, "sync", marks=pytest.mark.slow),
        pytest.param(use_map, "sync", marks=pytest.mark.slow),
        pytest.param(use_as_completed, "sync", marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_at_each_step(use, kind, default_sigint):
    @trio.lowlevel.enable_ki_protection
    async def main():
        earlier = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # CPython 3.12 needs to be told early
        sys.settrace(interrupter)
        try:
            await use(ledger, DISCARDS[kind](ledger))
        finally:
            sys.settrace(earlier)

    for step in range(10_000):
        ledger, interrupter = Ledger(), Interrupter(step)
        try:
            trio.run(main)
        except* KeyboardInterrupt:
            pass
        else:
            assert interrupter.hit is None, "the interrupt was swallowed"
            break
        assert sorted(ledger.ended) == ledger.made, interrupter.hit
    assert step > 40


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "async", "written in C"])
def test_real_signals(kind, default_sigint):
    @trio.lowlevel.enable_ki_protection
    async def main():
        signal.setitimer(signal.ITIMER_REAL, 1e-5 + round_ * 2e-7)
        while True:
            for use in [use_race, use_accept, use_options]:
                await use(ledger, DISCARDS[kind](ledger))

    def ctrl_c(number, frame):
        signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    earlier = signal.signal(signal.SIGALRM, ctrl_c)
    try:
        for round_ in range(3000):
            ledger = Ledger()
            with pytest.raises((KeyboardInterrupt, BaseExceptionGroup)):
                trio.run(main)
            assert sorted(ledger.ended) == ledger.made, round_
    finally:
        signal.signal(signal.SIGALRM, earlier)
