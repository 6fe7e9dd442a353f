"""What can be checked of the corpus without installing any release."""

import importlib.metadata

import pytest

from .records import BUGS, CURRENT, DEFAULTS, OPEN_BUGS, kind_of, scenarios_of
from .releases import ROOT, Check, Release

LOST = "[failed] the scenario failed: AssertionError: the item was lost"


def test_every_record_names_a_scenario():
    named = {(bug.library, bug.scenario) for bug in BUGS} | set(OPEN_BUGS)
    assert named <= {(each, name) for each in CURRENT for name in scenarios_of(each)}


def test_the_manual_lists_every_bug():
    manual = (ROOT / "docs/corpus.md").read_text(encoding="utf-8")
    tables = manual.split("| Library | Bug in |")[1:]
    rows = [row for each in tables for row in each.split("\n\n")[0].splitlines()[2:]]

    def how_found(bug):
        return kind_of(bug.finding) if bug.search == DEFAULTS else bug.search

    assert rows == [
        f"| {bug.library} | {bug.buggy} | {bug.mended} | {bug.effect}"
        f" | {bug.missed_because or f'`{how_found(bug)}`'} |"
        for bug in BUGS
    ]


@pytest.mark.parametrize(
    ("recorded", "found", "counts"),
    [
        (LOST, f"{LOST} (anyio.py:23)", True),
        (LOST, f"[fails uncancelled] with no cancellation at all, {LOST}", False),
        (LOST, "[failed] the scenario failed: ImportError: no such name", False),
        (LOST, None, False),
        (None, LOST, False),
        (None, None, True),
    ],
)
def test_only_the_recorded_finding_counts(recorded, found, counts):
    check = Check(Release("anyio", "4.3.0"), "stream_keeps_item", recorded)
    assert check.is_expected(found) is counts


@pytest.mark.slow
def test_a_release_that_is_not_installed_does_not_pass(tmp_path):
    def passes(version):
        check = Check(Release("trio", version), "file_is_closed", None)
        return check.run(tmp_path).is_as_recorded

    assert passes(importlib.metadata.version("trio"))
    assert not passes("0.1.0")
