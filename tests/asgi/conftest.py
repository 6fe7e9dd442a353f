import logging
import threading

import pytest
import trio
import trio.testing


@pytest.fixture
def clock():
    """Real time, for the sockets, that a test can also move forward."""
    return trio.testing.MockClock(rate=1)


@pytest.fixture(params=["1.1", "2"])
def version(request):
    return request.param


@pytest.fixture
def no_server_errors(caplog):
    yield
    records = caplog.get_records("call")
    assert [each for each in records if each.levelno >= logging.WARNING] == []


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()
