"""Sweep one scenario, in a process whose path starts with the release to be swept."""

import importlib
import importlib.metadata
import json
import sys

import trio

from trio_abandon.testing import CancellationBug, sweep_cancellation

from . import open_bugs
from .records import CURRENT, DEFAULTS, OPEN_BUGS, SEEDS, Search, module_of


def finding(scenario, **options):
    """The first line of the sweep's report, or None if it finds no bug."""
    try:
        report = sweep_cancellation(scenario, **options)
    except CancellationBug as bug:
        print(bug, file=sys.stderr)
        return str(bug).splitlines()[0]
    if report.truncated:
        raise RuntimeError(f"the sweep was cut short: {report}")
    return None


def main(library, version, name, expected, search):
    if (found := importlib.metadata.version(library)) != version:
        raise RuntimeError(f"{library} {found} is on the path, and not {version}")
    is_open = version == CURRENT[library] and (library, name) in OPEN_BUGS
    if is_open and not trio.run(getattr(open_bugs, name)):
        raise RuntimeError("the bug does not show without a sweep")
    scenario = getattr(importlib.import_module(module_of(library)), name)
    search = Search(*json.loads(search))
    if search != DEFAULTS:  # these take long, and the search needs no luck
        findings = [finding(scenario, **search._asdict())]
    elif expected == "bug":
        findings = [finding(scenario, seed=seed) for seed in range(SEEDS)]
    else:  # the same runs, without repeating those that no seed changes
        findings = [finding(scenario, schedules=SEEDS)]
    print(json.dumps(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
