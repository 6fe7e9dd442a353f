import contextlib
import json
import os
import signal
import sys
import time

import httpx
import pytest

from ..helpers import PATIENCE, ROOT
from ..servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.servers]


def events(response):
    for line in response.iter_lines():
        if line:
            yield json.loads(line.removeprefix("data: "))


@contextlib.contextmanager
def a_connection_to_each_worker(port):
    """The system picks the worker for a new connection, so try until both have one."""
    clients, deadline = {}, time.monotonic() + PATIENCE
    with contextlib.ExitStack() as stack:
        while len(clients) < 2:
            assert time.monotonic() < deadline
            client = httpx.Client(
                base_url=f"http://127.0.0.1:{port}",
                timeout=PATIENCE,
                limits=httpx.Limits(keepalive_expiry=None),
                trust_env=False,
                verify=False,  # no TLS here, and loading certificates is slow
            )
            stack.enter_context(client)
            worker = client.post("/replies/none/stop").headers["x-worker"]
            if clients.setdefault(worker, client) is not client:
                client.close()
        yield clients.values()


def test_stop_reaches_the_other_worker(redis_server, tmp_path):
    command = [sys.executable, "-m", "hypercorn", "-ktrio", "-w2", "--keep-alive=100"]
    folder = ROOT / "docs" / "examples"
    log = tmp_path / "server.log"
    stopped = {"stopped": "the user pressed Stop"}
    with (
        serving(
            lambda port: [
                *command,
                f"-b127.0.0.1:{port}",
                f"{folder}/stop_endpoint:app",
            ],
            tmp_path,
            ready=b"Running on",
            stop=signal.SIGTERM,
            env={**os.environ, "REDIS_URL": redis_server},
        ) as port,
        a_connection_to_each_worker(port) as (one, other),
    ):
        with one.stream("POST", "/replies/1") as response:
            stream = events(response)
            assert next(stream) == {"text": "word0"}
            stop = other.post("/replies/1/stop")
            assert stop.status_code == 204
            assert stop.headers["x-worker"] != response.headers["x-worker"]
            assert list(stream)[-1] == stopped

        one.post("/replies/2/stop")  # it overtakes the request for the reply
        assert list(events(other.post("/replies/2"))) == [stopped]

        with one.stream("POST", "/replies/3") as response:
            assert next(events(response)) == {"text": "word0"}
        deadline = time.monotonic() + PATIENCE
        while "reply '3' stopped: client-disconnected" not in log.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert "Traceback" not in log.read_text()
