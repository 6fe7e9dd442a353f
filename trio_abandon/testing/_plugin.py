"""The pytest plugin: two fixtures, and no hook, so other tests run as before."""

from __future__ import annotations

import time
from collections.abc import Iterator

import pytest

from ..to_thread._calls import _registry
from ._places import render, thread_stack
from ._stuck import StuckCall
from ._sweep._sweep import THREAD_WAIT


@pytest.fixture
def _trio_abandon_stuck_call() -> Iterator[StuckCall]:
    stuck = StuckCall()
    yield stuck
    stuck.release()


@pytest.fixture
def stuck_call(_trio_abandon_stuck_call: StuckCall) -> StuckCall:
    """A `StuckCall` that is released when the test is over."""
    return _trio_abandon_stuck_call


# Depending on the fixture that releases `stuck_call` puts this check ahead of the
# release, whichever order the test names the two in.
@pytest.fixture
def no_abandoned_threads(_trio_abandon_stuck_call: StuckCall) -> Iterator[None]:
    """Fail if a call that the test abandoned is still running a second after it."""
    earlier = set(_registry.snapshot())
    yield
    deadline = time.monotonic() + THREAD_WAIT
    lines = []
    for call in _registry.snapshot():
        if (
            call not in earlier
            and call.abandoned
            and not call.done.wait_sync(max(0, deadline - time.monotonic()))
        ):
            lines.append(f"{call.name!r}, abandoned with reason {call.reason!r}")
            lines += render(thread_stack(call.thread_id()))
    if lines:
        summary = f"abandoned calls are still running {THREAD_WAIT:g} s after the test:"
        pytest.fail("\n".join([summary, *lines]), pytrace=False)
