import json
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import PATIENCE, ROOT, posix_only

pytestmark = pytest.mark.slow

INGEST = [sys.executable, "-W", "error", ROOT / "docs" / "examples" / "ingest.py"]
COUNT = 20


class Handler(BaseHTTPRequestHandler):
    """Document n has n words. Number 3 is missing, and number 5 waits to be let go."""

    def do_GET(self):
        number = int(self.path[1:])
        self.server.fetched.append(number)
        if number == 12:  # the last for which there is room while number 5 waits
            self.server.is_full.set()
        if number == 5:
            self.server.let_go.wait(PATIENCE)
        self.answer(404 if number == 3 else 200, b"word " * number)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.indexed.append(body["url"])
        self.answer(200, b"")

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = COUNT

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.urls = [f"{self.url}/{number}" for number in range(COUNT)]
        self.fetched, self.indexed = [], []
        self.is_full, self.let_go = threading.Event(), threading.Event()


@pytest.fixture
def server():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.let_go.set()
        server.shutdown()
        thread.join()


def start(server, folder, rate=1000):
    (folder / "urls").write_text("\n".join(server.urls))
    return subprocess.Popen(
        [*INGEST, "urls", f"{server.url}/index", "report", f"--rate={rate}"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )


def assert_each_was_done_once(server, folder):
    lines = [json.loads(line) for line in (folder / "report").read_text().splitlines()]
    assert [line["url"] for line in lines] == server.urls
    assert "404" in lines.pop(3)["error"]
    assert [line["words"] for line in lines] == [n for n in range(COUNT) if n != 3]
    assert sorted(server.fetched) == list(range(COUNT))
    assert sorted(server.indexed) == sorted(line["url"] for line in lines)


def test_a_whole_run_keeps_the_order_and_the_rate(server, tmp_path):
    with start(server, tmp_path, rate=20) as process:
        assert server.is_full.wait(PATIENCE)
        server.let_go.set()
        let_go_at = time.monotonic()
        output, progress = process.communicate(timeout=PATIENCE)
    assert time.monotonic() - let_go_at >= 7 / 20  # eight posts were still to come
    assert output == "0 done earlier, 19 indexed, 1 failed, 0 left\n"
    assert process.returncode == 1
    assert "20/20" in progress
    assert_each_was_done_once(server, tmp_path)


@posix_only
def test_sigterm_drains_it_and_the_next_run_goes_on(server, tmp_path):
    with start(server, tmp_path) as process:
        assert server.is_full.wait(PATIENCE)
        process.send_signal(signal.SIGTERM)
        server.let_go.set()
        output, _ = process.communicate(timeout=PATIENCE)
    assert output == "0 done earlier, 12 indexed, 1 failed, 7 left\n"
    assert process.returncode == 3

    with start(server, tmp_path) as process:
        output, _ = process.communicate(timeout=PATIENCE)
    assert output == "13 done earlier, 7 indexed, 0 failed, 0 left\n"
    assert process.returncode == 0
    assert_each_was_done_once(server, tmp_path)
