"""Sweep other libraries' releases, before and after each mended a real bug.

It also sweeps every scenario on its library's current release. It prints a table, and
fails if a result differs from the one in records.py.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .records import (
    BUGS,
    CURRENT,
    DEFAULTS,
    OPEN_BUGS,
    kind_of,
    module_of,
    scenarios_of,
)
from .releases import Check, Release


class Row(NamedTuple):
    role: str
    check: Check


def all_rows():
    for bug in BUGS:
        buggy, mended = (Release(bug.library, v) for v in (bug.buggy, bug.mended))
        if bug.missed_because is None:
            yield Row("bug", Check(buggy, bug.scenario, bug.finding, bug.search))
        else:
            yield Row("bug, missed", Check(buggy, bug.scenario, None, bug.search))
        if bug.search != DEFAULTS:
            yield Row("bug, out of reach", Check(buggy, bug.scenario, None))
        yield Row("mend", Check(mended, bug.scenario, None, bug.search))
    searches = {(module_of(bug.library), bug.scenario): bug.search for bug in BUGS}
    for library, version in CURRENT.items():
        for scenario in scenarios_of(library):
            finding = OPEN_BUGS.get((library, scenario))
            search = searches.get((module_of(library), scenario), DEFAULTS)
            check = Check(Release(library, version), scenario, finding, search)
            yield Row("current, open bug" if finding else "current", check)


def chosen_rows():
    parser = argparse.ArgumentParser("python -m tests.corpus", description=__doc__)
    parser.add_argument("names", nargs="*", help="libraries or scenarios; default all")
    names = set(parser.parse_args().names)
    rows = {row: {row.check.release.library, row.check.scenario} for row in all_rows()}
    if unknown := names.difference(*rows.values()):
        parser.error(f"no such library or scenario: {', '.join(sorted(unknown))}")
    return [row for row, known_as in rows.items() if not names or names & known_as]


def run(checks):
    # A sweep of sockets or threads spends part of its time waiting.
    workers = 2 * (os.cpu_count() or 1)
    with tempfile.TemporaryDirectory() as parent, ThreadPoolExecutor(workers) as pool:
        releases = {check.release for check in checks}
        list(pool.map(lambda release: release.install(parent), releases))
        results = pool.map(lambda check: check.run(parent), checks)
        return dict(zip(checks, results, strict=True))


def print_table(rows, results):
    lines = [("Library", "Release", "Scenario", "Search", "Role", "Expected", "Is")]
    for role, check in rows:
        kind = kind_of(check.finding) if check.finding else "no bug"
        cells = *check.release, check.scenario, check.search, role, kind, results[check]
        lines.append(tuple(map(str, cells)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def main():
    rows = chosen_rows()
    results = run(list(dict.fromkeys(row.check for row in rows)))
    wrong = [check for check, result in results.items() if not result.is_as_recorded]
    for check in wrong:
        print(*check.release, check.scenario, "should give", check.finding or "no bug")
        print(results[check].reports, end="\n\n")
    print_table(rows, results)
    print(f"\n{len(results) - len(wrong)} of {len(results)} results are as recorded.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
