"""Costs that must not grow with the square of the number of calls."""

import concurrent.futures as cf
import signal
import sys
import threading

import pytest

from trio_abandon import CancelToken, cancel_on_signals, to_thread
from trio_abandon.to_thread import AbandonLimiter, submit

from ...helpers import PATIENCE
from ..tools import Gate, leaves_no_call, settle, started, wait_for  # noqa: F401


def test_abandoned_calls_visits_the_threads_once(monkeypatch):
    gates, looks, real = [Gate() for _ in range(10)], [], sys._current_frames
    for gate in gates:
        started(gate).cancel()
    monkeypatch.setattr(sys, "_current_frames", lambda: looks.append(1) or real())
    stacks = [call.stack for call in to_thread.abandoned_calls()]
    for gate in gates:
        gate.open()
    assert (len(stacks), all(stacks), looks) == (10, True, [1])


@pytest.mark.parametrize("size", [500, pytest.param(50_000, marks=pytest.mark.slow)])
def test_one_signal_over_many_futures_starts_few_threads(size, monkeypatch):
    limiter, token, gate, hook = AbandonLimiter(4), CancelToken(), Gate(), Gate()
    ran, discarded, starts, real = [], [], [], threading.Thread.start
    options = {"limiter": limiter, "on_abandon": hook, "discard": discarded.append}
    futures = [
        submit(lambda: gate(ran.append(1)), token=token, **options) for _ in range(size)
    ]
    wait_for(lambda: len(ran) == 4)
    monkeypatch.setattr(threading.Thread, "start", lambda t: starts.append(real(t)))
    with cancel_on_signals(token):
        signal.raise_signal(signal.SIGTERM)
    assert not cf.wait(futures, 3 * PATIENCE).not_done
    gate.open()
    hook.open()
    settle()
    assert all(future.cancelled() for future in futures)
    assert (len(ran), len(discarded)) == (4, 4)
    assert len(starts) <= 16
