"""The pytest plugin. Its hooks leave alone every test that is not marked ``sweep``.

pytest imports this module in every run of every project that has us installed. So it
stands outside the package, whose ``__init__`` imports Trio, and each function imports
what it needs only once a test asks for it.
"""

from __future__ import annotations

import inspect
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import pytest

if TYPE_CHECKING:
    from trio_abandon.testing import StuckCall, Trial
    from trio_abandon.testing._swept_test import SweptTest

_SWEPT: pytest.StashKey[SweptTest] = pytest.StashKey()
_HAS_OWN_MARK = pytest.StashKey[bool]()
_WARNINGS = "sweep warnings"


def _parse_replay(text: str) -> object:
    from trio_abandon.testing._swept_test import parse_replay

    return parse_replay(text)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("trio_abandon").addoption(
        "--sweep-replay",
        type=_parse_replay,
        metavar="only=RUN",
        help="repeat one run of a sweep, as its failure printed it",
    )


def pytest_configure(config: pytest.Config) -> None:
    marks = [re.split(r"[(:]", line)[0].strip() for line in config.getini("markers")]
    config.stash[_HAS_OWN_MARK] = "sweep" in marks
    config.addinivalue_line(
        "markers",
        "sweep(**options): cancel the `with trial.cancellable():` block of this async"
        " test at every point; the options are those of sweep_cancellation()",
    )


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not isinstance(item, pytest.Function) or not item.get_closest_marker("sweep"):
        return
    # A project may have a mark or a fixture of its own under either name.
    if _SWEPT in item.stash or "_trio_abandon_trial" in item.fixturenames:
        from trio_abandon.testing._swept_test import SweptTest

        item.stash[_SWEPT] = item.stash.get(_SWEPT, None) or SweptTest(item)
        item.stash[_SWEPT].prepare()
    elif (
        inspect.iscoroutinefunction(item.function)
        and "trial" not in item.fixturenames
        and not item.config.stash[_HAS_OWN_MARK]
    ):
        message = "a test that is marked `sweep` must take the fixture `trial`"
        pytest.fail(message, pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    if _SWEPT not in pyfuncitem.stash:
        return None
    if warnings := pyfuncitem.stash[_SWEPT].sweep().warnings:
        # Not Python's warnings, which `-W error` would turn back into failures.
        pyfuncitem.add_report_section("call", _WARNINGS, "\n".join(warnings))
    return True


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    for report in terminalreporter.stats.get("passed", ()):
        for title, text in getattr(report, "sections", ()):
            if _WARNINGS in title:
                terminalreporter.section(f"{_WARNINGS}: {report.nodeid}", sep="-")
                terminalreporter.line(text)


@pytest.fixture
def _trio_abandon_trial(request: pytest.FixtureRequest) -> Trial:
    """Among a test's fixtures, this name shows that its `trial` is ours."""
    swept = request.node.stash.get(_SWEPT, None)
    if swept is None:
        message = "the fixture `trial` is for async tests with `@pytest.mark.sweep`"
        pytest.fail(message, pytrace=False)
    return cast("Trial", swept.trial)


@pytest.fixture
def trial(_trio_abandon_trial: Trial) -> Trial:
    """The `Trial` of the current run, in a test that is marked ``sweep``."""
    return _trio_abandon_trial


@pytest.fixture
def _trio_abandon_stuck_call() -> Iterator[StuckCall]:
    from trio_abandon.testing import StuckCall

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
    from trio_abandon.testing._stacks import render, thread_stack
    from trio_abandon.testing._sweep._options import THREAD_WAIT
    from trio_abandon.to_thread._calls import _registry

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
