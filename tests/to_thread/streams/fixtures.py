"""The fixtures that the tests of streams and of stdio share."""

import time

import pytest

from tests.helpers import PATIENCE
from trio_abandon.to_thread._calls import _registry
from trio_abandon.to_thread._streams import _files


@pytest.fixture(autouse=True)
def no_worker_is_left():
    earlier = set(_registry.snapshot())
    yield
    deadline = time.monotonic() + PATIENCE
    for call in set(_registry.snapshot()) - earlier:
        assert call.done.wait_sync(max(0, deadline - time.monotonic())), call.name


@pytest.fixture(params=["polled", "plain thread"])
def poll(request, monkeypatch):
    """Run the test on the POSIX path, and on the one for other systems."""
    if request.param == "polled" and not _files.CAN_POLL:
        pytest.skip("needs POSIX")
    monkeypatch.setattr(_files, "CAN_POLL", request.param == "polled")
    return _files.CAN_POLL
