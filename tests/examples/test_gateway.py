import re

import pytest

from ..helpers import ROOT, run_python

EXAMPLE = ROOT / "docs" / "examples" / "gateway.py"
BACKENDS = dict.fromkeys(["replica A", "database"], "client-disconnected")


@pytest.mark.slow
def test_each_scene_cancels_every_part_and_says_why():
    done = run_python(EXAMPLE)
    assert (done.returncode, done.stderr) == (0, "")
    *scenes, last = done.stdout.strip().split("\n\n")
    assert [re.search("s  the client (.*)", scene)[1] for scene in scenes] == [
        "got 200: an answer from replica B, with 3 rows",
        "hung up",
        "got 504: Gateway Timeout",
        "got 503: Service Unavailable",
    ]
    first, *others = [
        dict(re.findall("s  (.*) stopped: (.*)", scene)) for scene in scenes
    ]
    assert first == {"replica A": "client-disconnected"}
    reasons = ["client-disconnected", "deadline", "SIGTERM"]
    for parts, reason in zip(others, reasons, strict=True):
        parts.pop("replica B", None)  # a loaded machine may hedge here too
        assert parts == {"gateway": reason, "worker thread": reason, **BACKENDS}
    assert last == "Left running: 0 handlers, 0 worker threads, 0 tasks"
