"""The first lines of a report."""

from dataclasses import dataclass

import pytest
import trio

from ...helpers import Problems, fail
from .tools import bug_in


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


class Touchy(Exception):
    def __eq__(self, other):
        raise ValueError

    def __getattr__(self, name):
        raise ValueError


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize(
    ("errors", "words"),
    [
        ([KeyError("k")], "KeyError: 'k'"),
        ([OSError("first\nsecond")], "OSError: first"),
        ([OSError("x" * 1000)], "OSError: " + "x" * 191 + "..."),
        ([OSError("a"), OSError("a")], "OSError: a, and 1 more"),
        ([ExceptionGroup("", [ExceptionGroup("", [OSError()])])], "OSError"),
        ([Problems()], "Problems"),
        ([Unprintable()], "Unprintable: <its str() failed>"),
        ([Touchy("t")], "Touchy: t"),
        ([Frozen(3)], "Frozen: 3"),
    ],
    ids=range(9),
)
def test_it_names_the_kind_the_real_error_and_the_line(errors, words):
    async def work(error):
        try:
            await trio.sleep(1)
        except trio.Cancelled:
            raise error  # noqa: B904

    async def scenario(trial):
        with trial.cancellable():
            async with trio.open_nursery() as nursery:
                for error in errors:
                    nursery.start_soon(work, error)

    first, _, _, replay = str(bug_in(scenario)).splitlines()[:4]
    line = work.__code__.co_firstlineno + 2
    assert first == f"[failed] the scenario failed: {words} (test_verdict.py:{line})"
    assert replay.startswith(
        "Replay it with: sweep_cancellation(scenario, only='cancel"
    )


def test_a_cancellation_in_the_group_is_not_the_error():
    async def scenario(trial):
        with trial.cancellable(), trio.CancelScope() as scope:
            scope.cancel()
            try:
                await fail(None)
            except trio.Cancelled as exc:
                cancelled = exc
        raise BaseExceptionGroup("both", [cancelled, OSError("real")])

    assert "failed: OSError: real (" in str(bug_in(scenario)).splitlines()[0]
