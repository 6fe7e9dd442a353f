"""Hedging against simulated servers, in virtual time, and its cost in real time.

``python -m tests.benchmarks.bench_hedging docs/hedging-latency.svg`` draws the plot,
and needs matplotlib.
"""

import gc
import math
import multiprocessing
import random
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import trio
import trio.testing

from trio_abandon import Hedger, RateLimiter, ScopeFailed, gather, hedge, race

from .harness import compare, report

CALLS = 20_000
BUDGET = 0.05
SERVERS = 100  # that each request of the fan-out waits for


def around(rng, median, spread=0.3):
    return median * rng.lognormvariate(0, spread)


def stalling(rng, median, share, stall):
    return around(rng, median) + (around(rng, stall) if rng.random() < share else 0)


# name: (calls a second, one attempt's seconds at this point of the run, from 0 to 1)
SHAPES = {
    "rare stalls": (200, lambda rng, _: stalling(rng, 0.01, 0.01, 1)),
    "Pareto": (200, lambda rng, _: 0.01 * rng.paretovariate(1.5)),
    "slow model": (2, lambda rng, _: stalling(rng, 3, 0.02, 40)),
    "shifting median": (
        200,
        lambda rng, point: stalling(rng, 0.01 if point < 0.5 else 0.05, 0.01, 1),
    ),
}


def virtual(async_fn, *args):
    return trio.run(async_fn, *args, clock=trio.testing.MockClock(autojump_threshold=0))


def percentile(values, percent):
    return sorted(values)[math.ceil(round(len(values) * percent / 100, 6)) - 1]


def extra_load(hedger):
    stats = hedger.statistics()
    return (stats.hedges + stats.failovers) / stats.calls


async def arrive(rate, calls):
    """Start the calls at random, `rate` a second, and return how long each took."""
    rng, latencies = random.Random(0), []

    async def timed(call):
        start = trio.current_time()
        await call()
        latencies.append(trio.current_time() - start)

    async with trio.open_nursery() as nursery:
        for call in calls:
            nursery.start_soon(timed, call)
            await trio.sleep(rng.expovariate(rate))
    return latencies


def hedged(hedger, pair):
    return partial(hedger.run, *(partial(trio.sleep, seconds) for seconds in pair))


def tail(shape, calls=CALLS, seed=1):
    """The latencies of three clients that meet the same draws, and the extra load."""
    rate, draw = SHAPES[shape]
    rng, hedger = random.Random(seed), Hedger()
    pairs = [(draw(rng, i / calls), draw(rng, i / calls)) for i in range(calls)]
    plain = [first for first, _ in pairs]
    # A shorter delay slows no call, so the best is the shortest that the budget pays
    # for over the whole run. This rival never runs dry, and needs no warming up.
    best = percentile(plain, 100 * (1 - BUDGET))
    return {
        "no hedging": plain,
        "best fixed delay": [min(first, best + second) for first, second in pairs],
        "Hedger()": virtual(arrive, rate, (hedged(hedger, pair) for pair in pairs)),
    }, extra_load(hedger)


def report_tails():
    tails = {}
    for shape in SHAPES:
        tails[shape], load = tail(shape)
        plain, best, ours = (percentile(each, 99.9) for each in tails[shape].values())
        note = (
            f"{ours * 1e3:,.1f} against {best * 1e3:,.1f} ms;"
            f" unhedged {plain * 1e3:,.0f} ms; {load:.1%} extra"
        )
        report(f"{shape}: p99.9 / best fixed delay", ours / best, 1.15, note=note)
    return tails


def report_outage(name, broken):
    rng, hedger, attempts = random.Random(2), Hedger(), 0

    async def attempt():
        nonlocal attempts
        attempts += 1
        await broken(rng)

    async def call():
        try:
            await hedger.run(attempt, attempt)
        except ScopeFailed:
            pass

    healthy = [(around(rng, 0.01), around(rng, 0.01)) for _ in range(2000)]
    virtual(arrive, 200, (hedged(hedger, pair) for pair in healthy))
    virtual(arrive, 200, [call] * CALLS)
    allowed = 100 * (BUDGET + 10 / CALLS)
    report(f"{name}: extra load", 100 * (attempts / CALLS - 1), allowed, unit="%")


async def brownout(rng):
    await trio.sleep(around(rng, 0.5))


async def outage(rng):
    await trio.sleep(around(rng, 0.001))
    raise ConnectionRefusedError


def report_silent_replica(calls=5000):
    """One of three replicas never answers, and callers give up after 5 s."""
    rng, hedger = random.Random(4), Hedger()

    async def call():
        replicas = math.inf, around(rng, 0.01), around(rng, 0.01)
        with trio.move_on_after(5):
            await hedged(hedger, rng.sample(replicas, 2))()

    virtual(arrive, 200, [call] * calls)
    stats = hedger.statistics()
    note = f"delay {stats.delay * 1e3:.0f} ms; {extra_load(hedger):.2%} extra"
    report(
        "silent replica: calls rescued", 100 * stats.wins / calls, unit="%", note=note
    )


def fan_out(requests=2000):
    """The latencies without hedging and with it, and the extra load."""
    rng, hedger, plain = random.Random(3), Hedger(), []

    def request():
        draw = partial(stalling, rng, 0.01, 0.001, 1)
        pairs = [(draw(), draw()) for _ in range(SERVERS)]
        plain.append(max(first for first, _ in pairs))
        return partial(gather, *(hedged(hedger, pair) for pair in pairs))

    ours = virtual(arrive, 20, (request() for _ in range(requests)))
    return plain, ours, extra_load(hedger)


def report_fan_out(plain, ours, load):
    for percent in (50, 99, 99.9):
        note = f"unhedged {percentile(plain, percent) * 1e3:,.0f} ms; {load:.1%} extra"
        work = f"simulated fan-out to {SERVERS} servers: p{percent}"
        report(work, percentile(ours, percent) * 1e3, unit="ms", note=note)


async def quick():
    await trio.lowlevel.checkpoint()


async def report_memory():
    """Returns the hedger, which has then made 20,000 calls."""
    old = Hedger(min_delay=60)
    tracemalloc.start()
    for seen in (2000, 18_000):
        for _ in range(seen):
            await old.run(quick, quick)
        gc.collect()
        size = tracemalloc.get_traced_memory()[0] / 1024
        work = f"memory after {old.statistics().calls:,} calls, Trio's timers included"
        report(work, size, unit="KiB")
    tracemalloc.stop()
    return old


async def report_costs(old):
    async def by_hand():
        async def attempt():
            await quick()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(attempt)
            await trio.sleep(60)

    young = Hedger(min_delay=60)
    await compare(
        "Hedger.run after 20,000 calls",
        partial(old.run, quick, quick),
        {
            "a new one": (partial(young.run, quick, quick), None),
            "a nursery and a timer": (by_hand, None),
            "hedge": (partial(hedge, quick, quick, delay=60), None),
            "race": (partial(race, quick, quick), None),
        },
        calls=30,
    )

    async def semaphore():
        async with slots:
            pass

    slots = trio.Semaphore(1)
    limiter = RateLimiter(1e9, burst=1e9)
    rivals = {"trio.Semaphore": (semaphore, 1.3)}
    await compare("RateLimiter.acquire", limiter.acquire, rivals, calls=200)


def plot(tails, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hedging"})
    figure = Figure(figsize=(8, 5.4), layout="constrained")
    nines = [step / 20 for step in range(6, 61)]
    styles = [("#777777", "-"), ("#d55e00", "--"), ("#0072b2", "-")]
    for axes, (shape, clients) in zip(
        figure.subplots(2, 2).flat, tails.items(), strict=True
    ):
        for (name, values), (color, line) in zip(clients.items(), styles, strict=True):
            ms = [percentile(values, 100 - 10 ** (2 - n)) * 1e3 for n in nines]
            axes.plot(nines, ms, line, color=color, label=name, zorder=len(line) + 2)
        axes.set(title=shape, yscale="log", ylabel="latency (ms)")
        axes.set_xticks([0.3, 1, 2, 3], ["p50", "p90", "p99", "p99.9"])
        axes.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        axes.grid(color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3
    )
    figure.suptitle(f"Simulated servers, {CALLS:,} calls each, 5% budget")
    figure.savefig(path, metadata={"Date": None})


def main():
    # The fan-out takes as long as the other simulations together, so it gets its own
    # process. It leaves no cycles, and runs a fifth faster without the collector.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, gc.disable) as pool:
        fanned_out = pool.submit(fan_out)
        report_tails()
        report_outage("brownout", brownout)
        report_outage("outage", outage)
        report_silent_replica()
        old = trio.run(report_memory)
        report_fan_out(*fanned_out.result())
    trio.run(report_costs, old)  # in real time, so nothing may run beside it


if __name__ == "__main__":
    tails = report_tails()
    for path in sys.argv[1:]:
        plot(tails, path)
