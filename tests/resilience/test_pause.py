"""The two ways to hold extra attempts back: `Hedger.pause` and `NoMoreAttempts`."""

import math

import pytest
import trio

from trio_abandon import Hedger
from trio_abandon._resilience._hedge import NoMoreAttempts

from .attempts import Script, run_virtual


async def test_a_pause_stops_hedges_and_failovers_for_that_long(autojump_clock):
    script, hedger = Script(), Hedger(delay=1)
    hedger.pause(10)
    assert await hedger.run(script(5, "a"), script(0, "b")) == "a"
    with pytest.RaisesGroup(OSError):
        await hedger.run(script(4, OSError()), script(0, "b"))
    assert await hedger.run(script(5, "a"), script(0, "b")) == "b"
    assert script.starts == [0, 5, 9, 10]
    assert hedger.statistics().denied == 2


@pytest.mark.parametrize("seconds", [0.3, 5, 7.1])
async def test_a_waiting_call_hedges_when_the_pause_ends(autojump_clock, seconds):
    await trio.sleep(1000.1)  # so that the sums round
    script, hedger = Script(), Hedger(delay=0.1)
    hedger.pause(seconds)
    assert await hedger.run(script(99), script(0, "b")) == "b"
    assert script.starts == [0, pytest.approx(seconds)]
    assert hedger.statistics().denied == 1


async def test_a_pause_spends_no_budget(autojump_clock):
    script, hedger = Script(), Hedger(delay=1, budget=0, burst=1)
    hedger.pause(5)
    assert await hedger.run(script(99), script(0, "b")) == "b"


async def test_a_shorter_pause_never_cuts_a_longer_one_short(autojump_clock):
    script, hedger = Script(), Hedger(delay=1)
    for seconds in (2, 10, 0, 3):
        hedger.pause(seconds)
    assert await hedger.run(script(7, "a"), script(0, "b")) == "a"


@pytest.mark.parametrize(("seconds", "starts"), [(1000, [0]), (1e-9, [0, 1])])
@pytest.mark.parametrize("in_a_run", [True, False])
def test_in_another_run_a_pause_is_real_time(seconds, starts, in_a_run):
    hedger = Hedger(delay=1)

    async def pause():
        await trio.sleep(1e6)
        hedger.pause(seconds)

    async def call():
        script = Script()
        await hedger.run(script(5), script(0))
        return script.starts

    run_virtual(pause) if in_a_run else hedger.pause(seconds)
    assert run_virtual(call) == starts


@pytest.mark.parametrize(
    ("error", "seconds"), [(ValueError, -1), (ValueError, math.nan), (TypeError, "1")]
)
def test_a_bad_pause(error, seconds):
    with pytest.raises(error, match="seconds"):
        Hedger().pause(seconds)


async def test_no_more_attempts_waits_for_those_that_run(autojump_clock):
    script, hedger = Script(), Hedger(delay=1)
    fns = script(9, "a"), script(0, NoMoreAttempts()), script(0, "c")
    assert await hedger.run(*fns) == "a"
    with pytest.RaisesGroup(OSError, NoMoreAttempts):
        await hedger.run(script(0, OSError()), script(0, NoMoreAttempts()), fns[2])
    assert script.starts == [0, 1, 9, 9]
