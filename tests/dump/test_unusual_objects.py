"""Names, reasons and awaitables of the user's stay text, and never break a dump."""

import json
import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import dump, open_scope, to_thread

from ..helpers import PATIENCE


def refuse(*args):
    raise ValueError("not me")


class Forging(str):
    def __repr__(self):
        return "\nforged: running"

    __lt__ = __gt__ = __eq__ = __bool__ = refuse
    __hash__ = None


class Unprintable:
    __str__ = __repr__ = __bool__ = __eq__ = __getattr__ = refuse


class Anything:
    def __getattr__(self, name):
        return self


def check(snapshot):
    for text in str(snapshot), snapshot.format(brief=True):
        assert "forged" not in text
        assert all(line.isprintable() for line in text.split("\n"))
    assert json.loads(snapshot.to_json())["kind"] == "process"


@pytest.mark.parametrize(
    "make", [lambda: Forging("a\nb"), Unprintable, Anything, int, str]
)
async def test_names_and_reasons(make):
    value = make()
    name = value if isinstance(value, str) else "plain"
    release = threading.Event()

    async def renamed():
        task = trio.lowlevel.current_task()
        task.name = value
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(release.wait, PATIENCE, thread_name="t")
        finally:
            task.name = "renamed"

    future = to_thread.submit(release.wait, PATIENCE, thread_name=name)
    async with open_scope(name=name) as scope:
        scope.fork(renamed)
        scope.fork(renamed)
        await wait_all_tasks_blocked()
        scope.cancel(value)
        try:
            snapshot = dump()
        finally:
            release.set()
    assert future.result()
    check(snapshot)
    assert "2 x subtask" in snapshot.format(brief=True)


@pytest.mark.parametrize("base", [Unprintable, Anything])
async def test_awaitable_that_answers_any_attribute_or_raises(base, nursery):
    class Awaitable(base):
        def __await__(self):
            self.inner = event.wait().__await__()
            return self

        def __next__(self):
            return next(self.inner)

        def send(self, value):
            return self.inner.send(value)

    async def waiter():
        await Awaitable()

    event = trio.Event()
    nursery.start_soon(waiter)
    await wait_all_tasks_blocked()
    snapshot = dump()
    event.set()
    check(snapshot)
    assert "in waiter: await Awaitable()" in str(snapshot)
