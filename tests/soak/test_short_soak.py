import re

import pytest

from ..helpers import ROOT, posix_only, run_python
from ..servers import find_program


@posix_only
@pytest.mark.slow
@pytest.mark.servers
def test_a_short_soak_loses_nothing():
    find_program("redis-server", "redis-server")
    done = run_python("-m", "tests.soak", "--operations", 10_000, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    counts = dict(re.findall(r"^(.+): ([\d,]+)$", done.stdout, re.MULTILINE))
    assert int(counts["operations"].replace(",", "")) >= 10_000
    assert "0" not in (counts["Ctrl-Cs"], counts["forks"])
    for source in ["deadline", "signal", "task", "thread"]:
        assert f"cancelled by {source}" in done.stdout
