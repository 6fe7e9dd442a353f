import os
import sys

import pytest
import trio

from trio_abandon import to_thread

from ..streams.fixtures import no_worker_is_left, poll  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_streams():
    yield

    async def close():
        for stream in (to_thread.stdin, to_thread.stdout, to_thread.stderr):
            await stream().aclose()

    trio.run(close)


@pytest.fixture
def typed(monkeypatch):
    """Make stdin a pipe, and give its other end."""
    read_fd, write_fd = os.pipe()
    with open(read_fd, encoding="utf-8") as source, open(write_fd, "wb", 0) as sink:
        monkeypatch.setattr(sys, "stdin", source)
        yield sink
