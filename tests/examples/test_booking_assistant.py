import re

import pytest

from ..helpers import ROOT, run_python

EXPECTED = {
    "slow extras": [
        "answer: flights:acme, hotels-west:acme, bookings:2, weather:acme\n",
        "cancelled hotels-east: subtask 'Assistant.fetch[1]' succeeded",
        "cancelled reviews: deadline",
    ],
    "required source down": [
        "failed: flights answered HTTP/1.0 503",
        "cancelled reviews: subtask 'Assistant.required[0]' failed",
    ],
    "runaway query": ["failed: too slow", "cancelled sql: deadline (interrupted)"],
    "stop key": [
        "stopped: user-esc, by thread 'keyboard' at ",
        "cancelled flights: user-esc",
    ],
    "silent backend": ["stopped: stall-watchdog", "cancelled flights: stall-watchdog"],
    "all well again": [
        "answer: flights:globex, hotels-east:globex, bookings:1, weather:globex,"
        " reviews:globex\n"
    ],
}


@pytest.mark.slow
def test_each_request_ends_as_it_should():
    done = run_python(ROOT / "docs/examples/booking_assistant.py")
    assert (done.returncode, done.stderr) == (0, "")
    reports = dict(
        re.findall(r"^(.+) \(tenant \w+\)\n((?:  .*\n)+)", done.stdout, re.M)
    )
    assert list(reports) == list(EXPECTED)
    for title, lines in EXPECTED.items():
        for line in lines:
            assert line in reports[title]
        assert re.search(r"took \d+\.\d\d s", reports[title])
    assert done.stdout.endswith("threads left behind: 0\n")
