import re
import runpy

import pytest
import trio

from ..asgi.exchange import DISCONNECT, Exchange, upload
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


async def test_replica_stops_when_its_client_leaves_during_a_send():
    class Leaves(Exchange):
        async def send(self, message):
            if message.get("body"):
                self.put(DISCONNECT)
                await trio.sleep_forever()

    example = runpy.run_path(str(EXAMPLE))
    exchange = Leaves(upload(), path="/model/B/easy", http_version="1.1")
    await example["make_backends"]()(exchange.scope, exchange.receive, exchange.send)
    assert example["running"] == []
    [(_, event)] = example["events"]
    assert event == "replica B stopped: client-disconnected"
