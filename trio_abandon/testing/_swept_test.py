"""A pytest test as the subject of a sweep, with fresh fixtures for each run.

pytest has no public way to set a test's fixtures up again, so this uses the private
parts that plugins for rerunning tests use.
"""

from __future__ import annotations

import argparse
import inspect
import re
import shlex
from contextlib import nullcontext, suppress
from dataclasses import fields
from functools import partial
from typing import Any, NoReturn

import pytest
import trio.testing

from ._sweep._options import Options
from ._sweep._report import CancellationBug, SweepReport, real_errors
from ._sweep._run import Setup
from ._sweep._search import Search
from ._sweep._trial import Trial


def parse_replay(text: str) -> dict[str, Any]:
    """The options that ``--sweep-replay=text`` stands for."""
    options: dict[str, Any] = {}
    try:
        for part in text.split(","):
            name, value = part.strip().split("=")
            if name not in ("seed", "only"):
                raise ValueError(name)
            options[name] = int(value) if re.fullmatch(r"-?\d+", value) else value
        Options(**options)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"give what the failure printed, such as only=cancel:0.2.1, not {text!r}"
        ) from None
    return options


class SweptTest:
    has_fixtures = True

    def __init__(self, item: pytest.Function) -> None:
        #: That of the current run.
        self.trial: Trial | None = None
        self._item: Any = item
        self._fixture_names = item.fixturenames
        self._stashed: dict[object, object] = {}
        if hasattr(item.obj, "hypothesis"):
            _refuse(
                "`@pytest.mark.sweep` does not work with Hypothesis's `@given`, since"
                " each would rerun the test. In a plain `def` test with `@given`, call"
                " sweep_cancellation(scenario)."
            )
        if not inspect.iscoroutinefunction(item.function):
            _refuse("a test that is marked `sweep` must be an `async def`")
        self._options = _options_of(item)
        # pytest-trio then hands over the test and its Trio fixtures, and runs nothing.
        self._with_pytest_trio = item.config.pluginmanager.hasplugin("trio")
        if self._with_pytest_trio:
            item.add_marker(pytest.mark.trio(run=_hand_over), append=False)

    def prepare(self) -> None:
        """Leave to pytest's own setup what outlives a run, and what it cannot find."""
        definitions = self._item._fixtureinfo.name2fixturedefs
        self._item.fixturenames = [
            name
            for name in self._fixture_names
            if not definitions.get(name) or definitions[name][-1].scope != "function"
        ]

    def sweep(self) -> SweepReport:
        __tracebackhide__ = True
        self._item.fixturenames = self._fixture_names
        self._stashed = dict(self._item.stash._storage)
        try:
            return Search(self, self._options).run()
        except CancellationBug as bug:
            # pytest-trio groups every error, and pytest prints such a chain twice.
            errors = [] if bug.__cause__ is None else real_errors(bug.__cause__)
            if len(errors) == 1:
                bug.__cause__ = errors[0]
            raise
        finally:
            self._tear_down_quietly()
            self._item.stash._storage.update(self._stashed)

    def set_up(self, trial: Trial) -> Setup:
        __tracebackhide__ = True
        item, self.trial = self._item, trial
        self._tear_down_quietly()
        # The teardown of `tmp_path` takes out an entry that pytest puts in only once.
        item.stash._storage.update(self._stashed)
        item._initrequest()
        item.session._setupstate.setup(item)
        if isinstance(caplog := item.funcargs.get("caplog"), pytest.LogCaptureFixture):
            caplog.clear()
        arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
        if not self._with_pytest_trio:
            return Setup(partial(item.obj, **arguments))
        for fixture in item.funcargs.values():
            if type(fixture).__name__ == "TrioFixture":
                fixture.user_done_events = _InOrder()
        return item.obj(**arguments)  # type: ignore[no-any-return]

    def tear_down(self) -> None:
        self._item.session._setupstate.teardown_exact(self._item.parent)

    def _tear_down_quietly(self) -> None:
        """A run that never ended has left its fixtures, and is reported already."""
        with suppress(Exception, BaseExceptionGroup, pytest.fail.Exception):
            self.tear_down()

    def replay_command(self, replay: dict[str, Any]) -> str:
        test = self._item.config.cwd_relative_nodeid(self._item.nodeid)
        command = f"pytest {shlex.quote(test)}"
        if "only" in replay:
            command += f" --sweep-replay=only={replay['only']}"
        return command

    def write(self, text: str, *, is_progress: bool) -> None:
        plugins = self._item.config.pluginmanager
        reporter = plugins.get_plugin("terminalreporter")
        if reporter is None or (is_progress and not reporter.isatty):
            return
        # The reporter's own `write` would count the text, and misplace its next dots.
        capture = plugins.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(text, end="", flush=True)


class _InOrder(list[trio.Event]):
    """Stands in for the set in which a Trio fixture keeps an event for each user.

    The fixture waits for them one by one. A set would order them by their addresses, so
    that its task took other steps in each run.
    """

    def add(self, event: trio.Event) -> None:
        if event not in self:
            self.append(event)


def _hand_over(async_fn: Any, *, clock: object, instruments: Any) -> Setup:
    """Stands in for `trio.run`."""
    if clock is not None and not isinstance(clock, trio.testing.MockClock):
        _refuse(f"a sweep runs on a MockClock, and cannot use {clock!r}")
    return Setup(async_fn, clock, instruments)


def _options_of(item: pytest.Function) -> Options:
    options: dict[str, Any] = {}
    for mark in item.iter_markers("sweep"):  # the test's own comes first
        if mark.args:
            _refuse("`@pytest.mark.sweep` takes keyword arguments only")
        options = {**mark.kwargs, **options}
    known = [field.name for field in fields(Options)]
    for name in options.keys() - known:
        _refuse(f"`@pytest.mark.sweep` has no option {name!r}: use {', '.join(known)}")
    if (replay := item.config.getoption("sweep_replay")) is not None:
        options |= {"schedules": 1, "only": None, **replay}
    try:
        return Options(**options)
    except (TypeError, ValueError) as error:
        message = f"`@pytest.mark.sweep`: {error}"
        raise pytest.fail.Exception(message, pytrace=False) from None


def _refuse(message: str) -> NoReturn:
    pytest.fail(message, pytrace=False)
