"""One stuck worker fails its own test, and no later one."""

import pytest

from . import tools
from .tools import Gate, counts, leaves_no_call, settle, started  # noqa: F401


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_settle_writes_a_stuck_worker_off(is_abandoned, monkeypatch):
    future = started(gate := Gate())
    if is_abandoned:
        future.cancel()
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(tools, "PATIENCE", 0)
        settle()
    assert counts() == (0, 0, 0)
    gate.open()
