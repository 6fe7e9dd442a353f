"""Four ways to call a fleet of simulated replicas that have queues, in virtual time.

``python -m tests.benchmarks.bench_fleet docs/replicas-fleet.svg`` prints the manual's
table and draws its plot, and needs matplotlib. It takes a few minutes.
"""

import itertools
import math
import random
import statistics
import sys
from dataclasses import dataclass
from functools import partial

import trio

from trio_abandon import Hedger, Replicas, ScopeFailed

from .bench_hedging import percentile, virtual
from .harness import compare, report

REPLICAS, WORKERS = 6, 2
MEAN_SECONDS = 0.01
SEEDS = 1, 2
PATIENCE = 2  # the seconds after which a caller gives up


@dataclass(frozen=True)
class Scenario:
    load: float  # the share of the time that the workers would be busy without hedges
    stalls: float = 0  # the share of attempts that take 50 times as long
    heavy: float = 0  # the share of calls that take 20 times as long, on any replica
    run_on: bool = False  # a replica finishes an attempt whose caller has left
    sick: str | None = None  # the first replica is "slow", "silent" or "refusing"

    def draw(self, rng):
        """The seconds of work for one call's first attempt and for its second."""
        mean = MEAN_SECONDS / (1 + 19 * self.heavy) / (1 + 49 * self.stalls)
        if rng.random() < self.heavy:
            mean *= 20
        stalls = [50 if rng.random() < self.stalls else 1 for _ in range(2)]
        return [mean * stall * rng.lognormvariate(-1 / 8, 1 / 2) for stall in stalls]


SCENARIOS = {
    "stalls": Scenario(0.5, stalls=0.01),
    "busy": Scenario(0.95),
    "busy, losers run on": Scenario(0.95, run_on=True),
    "mixed sizes": Scenario(0.8, heavy=0.03),
    "mixed, losers run on": Scenario(0.8, heavy=0.03, run_on=True),
    "mixed, busy, losers run on": Scenario(0.9, heavy=0.03, run_on=True),
    "one slow": Scenario(0.7, sick="slow"),
    "one silent": Scenario(0.5, sick="silent"),
    "one refusing": Scenario(0.5, sick="refusing"),
}


class Server:
    """A few workers behind one queue."""

    def __init__(self, run_on, sick):
        self.run_on, self.sick = run_on, sick
        self.workers = trio.CapacityLimiter(WORKERS)
        self.booked_until = [0.0] * WORKERS

    async def work(self, seconds):
        if self.sick == "silent":
            await trio.sleep_forever()
        if self.sick == "refusing":
            await trio.sleep(0.0005)
            raise ConnectionRefusedError
        if self.sick == "slow":
            seconds *= 3
        if self.run_on:
            self.booked_until.sort()
            done = max(self.booked_until[0], trio.current_time()) + seconds
            self.booked_until[0] = done
            await trio.sleep_until(done)
        else:
            async with self.workers:
                await trio.sleep(seconds)


# A client is made from the servers, and is called with `attempt(server)`.


def round_robin(servers):
    turns = itertools.cycle(servers)
    return lambda attempt: attempt(next(turns))


def hedged_round_robin(servers):
    hedger = Hedger()
    turns = itertools.cycle(itertools.pairwise([*servers, servers[0]]))
    return lambda attempt: hedger.run(*(partial(attempt, s) for s in next(turns)))


def two_choices(servers):
    """The less busy of two at random. One that fails is left out for a second."""
    rng, running = random.Random(0), dict.fromkeys(servers, 0)
    back_at = dict.fromkeys(servers, -math.inf)

    async def client(attempt):
        usable = [each for each in servers if back_at[each] <= trio.current_time()]
        server = min(rng.sample(usable, 2), key=running.get)
        running[server] += 1
        try:
            await attempt(server)
        except OSError:
            back_at[server] = trio.current_time() + 1
            raise
        finally:
            running[server] -= 1

    return client


def replicas(servers):
    return Replicas(servers).run


CLIENTS = {
    "round robin": round_robin,
    "round robin, Hedger()": hedged_round_robin,
    "two choices": two_choices,
    "Replicas": replicas,
}


def simulate(scenario, make_client, seed=1, calls=4000):
    """The p99 of the calls that were answered, and the share that were not."""
    rng, latencies = random.Random(seed), []

    async def call(client, work):
        start = trio.current_time()
        try:
            with trio.fail_after(PATIENCE):
                await client(lambda server: server.work(work.pop()))
        except (ConnectionRefusedError, ScopeFailed, trio.TooSlowError):
            return
        latencies.append(trio.current_time() - start)

    async def arrivals():
        health = [scenario.sick] + [None] * (REPLICAS - 1)
        client = make_client([Server(scenario.run_on, sick) for sick in health])
        rate = scenario.load * REPLICAS * WORKERS / MEAN_SECONDS
        async with trio.open_nursery() as nursery:
            for _ in range(calls):
                await trio.sleep(rng.expovariate(rate))
                nursery.start_soon(call, client, scenario.draw(rng))

    virtual(arrivals)
    return percentile(latencies, 99), 1 - len(latencies) / calls


def average(scenario, make_client, seeds):
    p99s, failed = zip(
        *(simulate(scenario, make_client, s) for s in seeds), strict=True
    )
    return statistics.geometric_mean(p99s), statistics.mean(failed)


def describe(p99, failed):
    text = f"{p99 * 1e3:,.0f}"
    return f"{text}, {failed:.1%} fail" if failed else text


def plot(table, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fleet"})
    figure = Figure(figsize=(8, 5), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
    colors = ["#999999", "#e69f00", "#009e73", "#0072b2"]
    for number, (client, color) in enumerate(zip(CLIENTS, colors, strict=True)):
        p99s, failed = zip(*(row[client] for row in table.values()), strict=True)
        rows = [row + (number - 1.5) * 0.2 for row in range(len(table))]
        left.barh(rows, [p99 * 1e3 for p99 in p99s], 0.2, color=color, label=client)
        right.barh(rows, [share * 100 for share in failed], 0.2, color=color)
    left.set_yticks(range(len(table)), table)
    left.invert_yaxis()
    left.set(xscale="log", xlim=(10, None), xlabel="p99 of the answered calls (ms)")
    left.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 3)))
    left.xaxis.set_major_formatter("{x:,.0f}")
    right.set(xlabel="calls that fail (%)")
    for axes in left, right:
        axes.minorticks_off()
        axes.grid(axis="x", color="#e5e5e5")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4)
    figure.suptitle(f"{REPLICAS} simulated replicas with queues")
    figure.savefig(path, metadata={"Date": None})


async def report_costs():
    async def quick(target=None):
        await trio.lowlevel.checkpoint()

    def calling(count, **options):
        fleet = Replicas(range(count), hedger=Hedger(delay=60), **options)
        return partial(fleet.run, quick)

    def picking(count):
        roster = Replicas(range(count))._roster

        async def pick():
            roster.lease_first(can_move=True).release()

        return pick

    rivals = {"10": (picking(10), 2)}
    await compare("a pick among 1,000 targets", picking(1000), rivals, calls=500)
    rivals = {
        "10 targets": (calling(10), 2),
        "Hedger.run": (partial(Hedger(delay=60).run, quick, quick), None),
    }
    await compare("Replicas.run, 1,000 targets", calling(1000), rivals, calls=30)


def main():
    for name, scenario in SCENARIOS.items():
        ours, theirs = simulate(scenario, replicas), simulate(scenario, two_choices)
        note = f"{describe(*ours)} against {describe(*theirs)} (ms)"
        report(f"{name}: p99 / two choices", ours[0] / theirs[0], 1.5, note=note)
    trio.run(report_costs)


if __name__ == "__main__":
    table = {}
    for name, scenario in SCENARIOS.items():
        row = {key: average(scenario, make, SEEDS) for key, make in CLIENTS.items()}
        table[name] = row
        cells = [describe(*cell) for cell in row.values()]
        print(f"| {name} | {scenario.load:.0%} | {' | '.join(cells)} |", flush=True)
    for path in sys.argv[1:]:
        plot(table, path)
