import json
import sys
import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import dump, open_scope, to_thread

from ..helpers import PATIENCE

KEYS = ["kind", "name", "state", "deadline", "reason", "stack", "children"]


def nodes(node):
    yield node
    for child in node["children"]:
        yield from nodes(child)


def find(kind, name):
    tree = json.loads(dump().to_json())
    assert all(list(node) == KEYS for node in nodes(tree))
    [node] = [n for n in nodes(tree) if (n["kind"], n["name"]) == (kind, name)]
    return node


def sources(node):
    return [frame["source"] for frame in node["stack"]]


@pytest.fixture
def blocker():
    class Blocker:
        started = threading.Event()
        released = threading.Event()

        def __call__(self):
            self.started.set()
            self.released.wait()

        async def wait_blocked(self):
            await trio.to_thread.run_sync(self.started.wait)
            while "self.released.wait()" not in str(dump()):
                await trio.lowlevel.checkpoint()

    yield Blocker()
    Blocker.released.set()


async def leaf():
    await trio.sleep_forever()


async def branch():
    async with open_scope(name="inner") as scope:
        scope.fork(leaf)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leaf, name="plain")


async def test_shows_the_tree_and_the_line_each_task_waits_on(mock_clock):
    async with open_scope(name="outer", timeout=3) as scope:
        scope.fork(branch)
        await wait_all_tasks_blocked()
        mock_clock.jump(1)
        outer, text = find("scope", "outer"), str(dump())
        scope.cancel()

    assert [(n["kind"], n["name"], n["state"]) for n in nodes(outer)] == [
        ("scope", "outer", "running"),
        ("subtask", "branch", "waiting"),
        ("scope", "inner", "running"),
        ("subtask", "leaf", "waiting"),
        ("nursery", None, "running"),
        ("task", "plain", "waiting"),
    ]
    assert [n["deadline"] for n in nodes(outer)] == [2, None, None, None, None, None]
    assert "await trio.sleep_forever()" in sources(list(nodes(outer))[3])
    lines = text.splitlines()
    at = next(i for i, line in enumerate(lines) if "subtask 'leaf'" in line)
    line = leaf.__code__.co_firstlineno + 1
    expected = f"at {__file__}:{line} in leaf: await trio.sleep_forever()"
    assert lines[at + 1].strip() == expected
    assert "scope 'outer': running, deadline in 2.000 s" in text
    assert "str(dump())" in text  # the task that is running has its stack too


async def test_a_thread_is_under_its_caller_and_then_at_the_top(blocker, mock_clock):
    async def caller():
        await to_thread.run_sync(blocker, thread_name="query")

    async with open_scope(timeout=5) as scope:
        scope.fork(caller, name="caller")
        await blocker.wait_blocked()
        [thread] = find("subtask", "caller")["children"]
        scope.cancel("user left")
    assert (thread["state"], thread["deadline"]) == ("running", 5)

    thread = find("thread", "query")
    assert thread in json.loads(dump().to_json())["children"]
    assert (thread["state"], thread["reason"]) == ("abandoned", "user left")
    assert "self.released.wait()" in sources(thread)
    blocker.released.set()
    await to_thread.wait_abandoned_done()
    assert "query" not in [n["name"] for n in nodes(json.loads(dump().to_json()))]


def test_without_trio_it_lists_threads(blocker):
    limiter = to_thread.AbandonLimiter(max_running=1)
    first = to_thread.submit(blocker, limiter=limiter, thread_name="first")
    second = to_thread.submit(blocker, limiter=limiter, thread_name="second")
    assert find("thread", "first")["state"] == "running"
    assert find("thread", "second")["state"] == "waiting"
    assert find("thread", "second")["stack"] == []
    assert repr(dump()) == "<dump of process: running>"
    blocker.released.set()
    assert first.result() is second.result() is None


async def test_it_does_not_fire_a_deadline(mock_clock):
    with pytest.raises(trio.TooSlowError):
        async with open_scope(name="late", timeout=1) as scope:
            subtask = scope.fork(leaf)
            await wait_all_tasks_blocked()
            mock_clock.jump(2)
            node = find("scope", "late")
            assert trio.lowlevel.current_statistics().tasks_runnable == 0
            await subtask.wait_done()
    assert (node["state"], node["deadline"]) == ("cancelled", 0)
    assert node["reason"] == "timeout"


async def test_control_characters_are_escaped():
    nasty = "a\nb\x1b[2J\x9b\u202e\ud800"
    namespace = {"trio": trio}
    exec(compile("async def f(): await trio.sleep(9)", "x\x1b\ny", "exec"), namespace)
    async with open_scope(name=nasty) as scope:
        scope.fork(namespace["f"], name=nasty)
        await wait_all_tasks_blocked()
        scope.cancel(nasty)
        snapshot, node = dump(), find("scope", nasty)
    assert all(line.isprintable() for line in str(snapshot).split("\n"))
    assert str(snapshot).count(repr(nasty)) == 3
    assert r"x\x1b\ny:1 in f" in str(snapshot)
    assert snapshot.to_json().isascii()
    assert node["reason"] == nasty


@pytest.mark.slow
async def test_ten_thousand_tasks():
    async with open_scope(name="wide") as scope:
        for _ in range(10_000):
            scope.fork(leaf)
        await wait_all_tasks_blocked()
        text, node = str(dump()), find("scope", "wide")
        scope.cancel()
    assert text.count("subtask 'leaf'") == len(node["children"]) == 10_000


@pytest.mark.slow
async def test_nesting_deeper_than_the_recursion_limit():
    async def nest(depth):
        async with open_scope() as scope:
            scope.fork(*((nest, depth - 1) if depth else (leaf,)), name="level")

    async with open_scope() as scope:
        scope.fork(nest, 1500)
        await wait_all_tasks_blocked()
        snapshot = dump()
        scope.cancel()
    text, as_json = str(snapshot), snapshot.to_json()
    assert text.count("subtask 'level'") == as_json.count('"name": "level"') == 1501
    assert max(map(len, text.splitlines())) < 400
    assert as_json.count("{") == as_json.count("}")
    assert snapshot.format(brief=True).count("subtask 'level'") == 1501


def test_it_works_at_every_line_of_a_run_from_start_to_end():
    dumps, errors = set(), []

    def interrupt(frame, event, arg):  # a signal handler can run at any of these lines
        try:
            dumps.add(dump().to_json().count('"kind"'))
        except Exception as exc:
            errors.append(exc)
        return interrupt

    async def main():
        async with open_scope(timeout=60) as scope:
            scope.fork(trio.sleep, 0)

    earlier = sys.gettrace()
    sys.settrace(interrupt)
    try:
        trio.run(main)
    finally:
        sys.settrace(earlier)
    assert errors == []
    assert max(dumps) - min(dumps) >= 3  # the task, its scope and the subtask


def test_the_top_holds_the_main_and_system_tasks_without_trios_own():
    async def main():
        trio.lowlevel.spawn_system_task(leaf, name="system")
        return [node.name for node in dump().children if node.kind == "task"]

    assert trio.run(main) == ["system", f"{__name__}.{main.__qualname__}"]


async def test_a_stopped_scope_shows_its_reason():
    async with open_scope(name="stopped") as scope:
        scope.cancel("user left")
        node, text = find("scope", "stopped"), str(dump())
    assert (node["state"], node["reason"]) == ("cancelled", "user left")
    assert "scope 'stopped': cancelled, reason 'user left'" in text


async def test_an_abandoned_call_shows_its_stuck_hook_and_no_deadline(blocker):
    def work():
        trio.from_thread.run_sync(scope.cancel)
        blocker.started.wait()

    with trio.move_on_after(1000) as scope:
        await to_thread.run_sync(work, on_abandon=blocker, thread_name="query")
    with trio.fail_after(PATIENCE):
        await blocker.wait_blocked()
    thread = find("thread", "query")
    blocker.released.set()
    await to_thread.wait_abandoned_done()
    assert (thread["state"], thread["deadline"]) == ("abandoned", None)
    functions = [frame["function"] for frame in thread["stack"]]
    assert functions[0] == "_bootstrap"  # outermost first
