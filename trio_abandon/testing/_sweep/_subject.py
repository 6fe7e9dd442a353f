"""What a sweep runs: a scenario, or a pytest test with its fixtures."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import trio
import trio.testing

from ..._util._checks import call_async
from ._trial import Trial

Scenario: TypeAlias = Callable[[Trial], Awaitable[object]]


class Setup(NamedTuple):
    """The arguments of one `trio.run`."""

    async_fn: Callable[[], Awaitable[object]]
    clock: trio.testing.MockClock | None = None
    instruments: Sequence[trio.abc.Instrument] = ()


class Subject(Protocol):
    """`set_up` and `tear_down` are called on each run's thread, outside Trio."""

    has_fixtures: bool

    def set_up(self, trial: Trial) -> Setup: ...

    def tear_down(self) -> None: ...

    def replay_command(self, replay: dict[str, Any]) -> str: ...


class ScenarioSubject:
    has_fixtures = False

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario

    def set_up(self, trial: Trial) -> Setup:
        return Setup(lambda: call_async("scenario", self._scenario, (trial,)))

    def tear_down(self) -> None:
        pass

    def replay_command(self, replay: dict[str, Any]) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in replay.items())
        return f"sweep_cancellation(scenario, {arguments})"
