"""Times rivals in turn, so that a noisy machine slows them all alike."""

import gc
import statistics
import time


async def measure(rivals, *, calls=1, rounds=31):
    """Time each async function in `rivals`: the seconds per call, a list by name."""
    times = {name: [] for name in rivals}
    order = list(rivals.items())
    for round_ in range(-1, rounds):  # the first one warms up
        for name, async_fn in order:
            gc.collect()
            start = time.perf_counter()
            for _ in range(calls):
                await async_fn()
            if round_ >= 0:
                times[name].append((time.perf_counter() - start) / calls)
        order = order[1:] + order[:1]
    return times


def ratio(times, ours, theirs):
    """The median of the rounds' ratios."""
    pairs = zip(times[ours], times[theirs], strict=True)
    return statistics.median(a / b for a, b in pairs)


def report(work, figure, target=None, *, unit="x", note=""):
    """Print one row. `target` is the most that `figure` may be."""
    verdict = ""
    if target is not None:
        verdict = f"target {target:g}{unit}: {'met' if figure <= target else 'MISSED'}"
    print(f"{work:<58}{figure:>9.2f}{unit:<4}{verdict:<22}{note}".rstrip(), flush=True)


async def compare(work, ours, rivals, **options):
    """Report `ours` against each of `rivals`, a dict of name: (async_fn, target)."""
    fns = {"ours": ours} | {name: fn for name, (fn, _) in rivals.items()}
    times = await measure(fns, **options)
    for name, (_, target) in rivals.items():
        us = [statistics.median(times[key]) * 1e6 for key in ("ours", name)]
        note = "{:,.1f} against {:,.1f} us".format(*us)
        report(f"{work} / {name}", ratio(times, "ours", name), target, note=note)
