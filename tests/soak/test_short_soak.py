import pytest

from ..helpers import ROOT, posix_only, run_python


@posix_only
@pytest.mark.slow
def test_a_short_soak_loses_nothing():
    done = run_python("-m", "tests.soak", "--operations", 10_000, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "operations: 10,000" in done.stdout
    for source in ["deadline", "signal", "task", "thread"]:
        assert f"cancelled by {source}" in done.stdout
