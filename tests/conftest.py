import logging

import pytest
from hypothesis import settings

pytest_plugins = ["tests.servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def caplog(caplog):
    caplog.set_level(logging.INFO, logger="trio_abandon")
    return caplog
