import os
import re
import subprocess

import pytest

from ..helpers import ROOT, posix_only, run_python

EXAMPLE = ROOT / "docs" / "examples" / "hedged_http.py"


@pytest.mark.slow
def test_hedging_cuts_the_tail_within_the_budget():
    done = run_python(EXAMPLE, 600)
    assert (done.returncode, done.stderr) == (0, "")
    rows = re.findall(r"^(\w+) +\d+ ms +(\d+) ms +(\S+)%$", done.stdout, re.MULTILINE)
    p99 = {name: int(ms) for name, ms, _ in rows}
    extra = {name: float(percent) for name, _, percent in rows}
    assert p99["hedged"] < 1000 <= p99["plain"]
    assert extra["plain"] == 0 < extra["hedged"] <= round(5 + 100 * 10 / 600, 1)


@posix_only
def test_a_terminal_shows_progress():
    screen, terminal = os.openpty()
    try:
        pipes = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": terminal}
        assert run_python(EXAMPLE, 2, **pipes).returncode == 0
        os.set_blocking(screen, False)
        assert b"hedged  [" + b"#" * 15 + b" " * 15 + b"] 1/2" in os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)
