"""Scenarios recorded from OpenJDK 25.0.2's StructuredTaskScope."""

import json
from pathlib import Path

import pytest
import trio

from trio_abandon import Joiner, ScopeFailed, SubtaskState, open_scope

LINES = Path(__file__).with_name("jdk25-cases.jsonl").read_text().splitlines()
JAVA_STATE = {
    SubtaskState.SUCCEEDED: "SUCCESS",
    SubtaskState.FAILED: "FAILED",
    SubtaskState.CANCELLED: "UNAVAILABLE",
}


def make_joiner(name):
    if name == "all_until_failure":
        return Joiner.all_until(lambda subtask: subtask.state is SubtaskState.FAILED)
    if name == "all_until_two_successes":
        seen = []

        def second_success(subtask):
            seen.append(subtask.state)
            return seen.count(SubtaskState.SUCCEEDED) == 2

        return Joiner.all_until(second_success)
    return getattr(Joiner, name)()


async def play(index, ticks, ok):
    await trio.sleep(ticks)
    if not ok:
        raise ValueError(index)
    return index


def test_every_case_is_here():
    assert len(LINES) == 300


@pytest.mark.parametrize("number", range(len(LINES)))
async def test_matches_java(number, autojump_clock):
    case = json.loads(LINES[number])
    name = case["joiner"]
    keeps_subtasks = name == "await_all" or name.startswith("all_until")
    try:
        async with open_scope(make_joiner(name), timeout=case["timeout"]) as scope:
            subtasks = [
                scope.fork(play, index, spec["ticks"], spec["ok"])
                for index, spec in enumerate(case["subtasks"])
            ]
    except ScopeFailed as failed:
        first = failed.exceptions[0]
        join = {"failed": None if isinstance(first, LookupError) else first.args[0]}
    except trio.TooSlowError:
        assert not keeps_subtasks
        join = {"timeout": True}
    else:
        answer = scope.result()
        if keeps_subtasks:  # the two intended differences
            assert answer == subtasks
            states = [JAVA_STATE[subtask.state] for subtask in answer]
            answer = None if name == "await_all" else states
        join = {"timeout": True} if scope.timed_out else {"returns": answer}
    assert join == case["join"]
    assert scope.timed_out == ("timeout" in case["join"])
    assert [JAVA_STATE[subtask.state] for subtask in subtasks] == case["states"]
