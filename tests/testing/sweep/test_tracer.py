"""The trace functions, called by hand: nothing can measure them while they trace."""

import sys

import pytest
import trio

from trio_abandon.testing._sweep._swallowing import Tracer, _both


@pytest.fixture
def tracer():
    tracer = Tracer()
    tracer.stop()
    tracer._traces_plumbing = True
    return tracer


def kinds(tracer):
    return [(kind, error) for kind, _, error, _ in tracer._events]


def frame_of(source, module, **names):
    """The frame of a call that has returned, as `source` leaves it in ``frames``."""
    space = {"__name__": module, "sys": sys, "frames": [], **names}
    exec(source, space)
    return space["frames"][0]


EXIT = """
def __exit__(self, kind, error, traceback):
    frames.append(sys._getframe())
    return False
def caller():
    __exit__(None, None, error, None)
caller()
"""


@pytest.mark.parametrize(
    ("module", "expected"),
    [("trio.fake", ["handling", "offered", "declined"]), ("user", ["handling"])],
)
def test_only_a_trusted_exit_takes_custody(tracer, module, expected):
    error = KeyError()
    frame = frame_of(EXIT, module, error=error)
    assert tracer._on_call(frame, "call", None) is None  # no error is in flight
    try:
        raise error
    except KeyError:
        trace = tracer._on_call(frame, "call", None)
    trace(frame, "return", True)
    trace(frame, "return", False)
    assert kinds(tracer) == [(kind, error) for kind in expected]


def test_errors_are_noted_but_not_finished_awaits(tracer):
    frame, error = frame_of(EXIT, "user", error=None), KeyError()
    tracer._on_event(frame, "exception", (StopIteration, StopIteration(), None))
    tracer._on_event(frame, "line", None)
    tracer._on_event(frame, "exception", (KeyError, error, None))
    try:
        raise error
    except KeyError:
        tracer._on_event(frame, "line", None)
        tracer._on_call(frame, "call", None)  # an `__exit__` that has no error
    assert kinds(tracer) == [("raised", error), ("handling", error)]


def test_another_tracer_gets_every_event(tracer, monkeypatch):
    seen, installed = [], []

    def other(frame, event, arg):
        seen.append(event)
        return other

    async def users():
        pass

    tracer._other = other
    monkeypatch.setattr(sys, "settrace", installed.append)
    conduit, coro = trio.sleep(1), users()
    assert tracer._on_shared_call(conduit.cr_frame, "call", None) is other
    tracer._on_shared_call(coro.cr_frame, "call", None)(coro.cr_frame, "line", None)
    assert coro.cr_frame.f_trace_lines
    _both(other, None)(coro.cr_frame, "return", None)
    conduit.close()
    coro.close()
    assert seen == ["call", "call", "line", "return"]
    assert installed == [tracer._hook] * 2
