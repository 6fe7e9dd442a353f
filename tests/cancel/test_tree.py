"""A tree of tokens is cancelled whole before any callback runs."""

import itertools
import random
import sys
import threading
from functools import partial

import pytest

from trio_abandon import CancelToken


@pytest.mark.parametrize("seed", range(20))
def test_no_callback_sees_a_live_descendant_or_changes_its_reason(seed):
    rng, tokens, seen = random.Random(seed), [CancelToken()], []

    def look(index):
        seen.append((index, {token.reason for token in tokens}))
        tokens[-1].cancel("a callback's")

    for index in range(40):
        rng.choice(tokens).on_cancel(partial(look, index))
        tokens.append(CancelToken(*rng.choices(tokens, k=rng.randint(1, 3))))
    tokens[0].cancel("root")
    assert sorted(seen, key=lambda each: each[0]) == [(n, {"root"}) for n in range(40)]


def test_callbacks_keep_their_order_across_the_tree():
    root, calls = CancelToken(), []
    root.on_cancel(partial(calls.append, 1))
    CancelToken(root).on_cancel(partial(calls.append, 2))
    root.on_cancel(partial(calls.append, 3))
    root.cancel()
    assert calls == [1, 2, 3]


def test_a_childs_callbacks_are_run_by_the_cancel_that_reached_it_first():
    first, second, calls = CancelToken(), CancelToken(), []
    first.on_cancel(lambda: (second.cancel("second"), calls.append("first")))
    child = CancelToken(first, second)
    child.on_cancel(partial(calls.append, "child"))
    first.cancel("first")
    assert (calls, child.reason) == (["first", "child"], "first")


def test_a_live_parent_lets_go_of_a_child_that_is_born_cancelled():
    cancelled, live = CancelToken(), CancelToken()
    cancelled.cancel()
    child = CancelToken(cancelled, live)
    assert child.cancelled
    assert not live._state._listeners


@pytest.mark.parametrize("rival", ["adds a callback", "cancels the root"])
def test_another_thread_at_each_line_of_a_cancel_finds_the_tree_whole(rival):
    def look(name):
        calls.append((name, leaf.cancelled))

    def interfere():
        if rival == "adds a callback":
            middle.on_cancel(partial(look, "late"))
        else:
            root.cancel()

    def trace(frame, event, arg):
        if event == "line" and next(lines) == point:
            thread = threading.Thread(target=interfere)
            thread.start()
            thread.join()
        return trace

    earlier = sys.gettrace()
    for point in itertools.count():
        root, lines, calls = CancelToken(), itertools.count(), []
        root.on_cancel(partial(look, "root"))
        middle = CancelToken(root)
        leaf = CancelToken(CancelToken(middle))
        leaf.on_cancel(partial(look, "leaf"))
        sys.settrace(trace)
        try:
            middle.cancel()
        finally:
            sys.settrace(earlier)
        if next(lines) <= point:
            break
        other = "late" if rival == "adds a callback" else "root"
        assert sorted(calls) == sorted([(other, True), ("leaf", True)]), point
    assert point > 20
