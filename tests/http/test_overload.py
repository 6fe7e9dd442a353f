"""Hedging never makes things worse for a service that turns requests away."""

from functools import partial

import pytest
import trio

from trio_abandon import Hedger

from .overload import SERVICES, ChecksIdempotencyKeys, success_share
from .tools import URL, hedged


def check_no_worse(httpx, *case):
    plain = success_share(httpx, lambda inner: inner, *case)
    assert success_share(httpx, partial(hedged, httpx), *case) >= plain - 0.5
    assert (plain == 100) == (case[0] is ChecksIdempotencyKeys)


@pytest.mark.parametrize("httpx", ["httpx"], indirect=True)
@pytest.mark.parametrize("kind", SERVICES)
def test_as_many_calls_succeed(httpx, kind):
    check_no_worse(httpx, kind, 0.8, 0, True, 300)


@pytest.mark.slow
@pytest.mark.parametrize("httpx", ["httpx2"], indirect=True)
@pytest.mark.parametrize("hears_hangups", [True, False])
@pytest.mark.parametrize(("load", "seed"), [(0.45, 1), (0.6, 2), (0.8, 3), (1.5, 4)])
@pytest.mark.parametrize("kind", SERVICES)
def test_at_any_load(httpx, kind, load, seed, hears_hangups):
    check_no_worse(httpx, kind, load, seed, hears_hangups, 2000)


async def rounds_hedged(scripted, refusal, quiet_calls=0, crowded=True, rounds=8):
    """In each round, a call is hedged and then others are refused."""
    inner, hedger, hedged_rounds = scripted(), Hedger(delay=2, budget=1), []
    client = inner.client(hedger)

    async def get(*steps):
        inner.steps[len(inner.starts) :] = steps
        await client.get(URL)

    for _ in range(rounds):
        before = hedger.statistics().hedges
        await get((3, 200), (0, 200))
        for _ in range(quiet_calls):
            await hedger.run(trio.lowlevel.checkpoint)
        hedged_rounds.append(hedger.statistics().hedges > before)
        async with trio.open_nursery() as nursery:
            if crowded:
                nursery.start_soon(get, (1, 200))
            await trio.sleep(0.1)
            for _ in range(3):
                await get((0, *refusal), (0, *refusal))
        await trio.sleep(20)
    return hedged_rounds


@pytest.mark.parametrize("refusal", [[429], [503, ("Retry-After", "1")]])
async def test_refusals_that_keep_following_hedges_pause_them_for_a_minute(
    scripted, autojump_clock, caplog, refusal
):
    caplog.set_level("INFO", "trio_abandon")
    rounds = await rounds_hedged(scripted, refusal, rounds=11)
    assert caplog.text.count("sends no hedges for 60 s") == 2
    assert rounds == [True] * 6 + [False, False, True, False, False]


@pytest.mark.parametrize(
    ("refusal", "quiet_calls", "crowded"),
    [([429], 120, True), ([429], 0, False), ([503], 0, True)],
    ids=["rare", "with no other call running", "a bare 503"],
)
async def test_other_refusals_do_not(
    scripted, autojump_clock, refusal, quiet_calls, crowded
):
    assert all(await rounds_hedged(scripted, refusal, quiet_calls, crowded))
