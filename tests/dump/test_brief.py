import queue
import threading
import uuid
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_abandon import dump, gather, open_scope, to_thread

from ..helpers import PATIENCE


async def search():
    await trio.sleep(100)


async def rank():
    await trio.sleep(200)


def below(text, heading):
    """The lines from the first that has `heading`, without indents and places."""
    lines = [line.strip() for line in text.splitlines()]
    lines = [line.partition(" in ")[2] if line[:3] == "at " else line for line in lines]
    return lines[next(i for i, line in enumerate(lines) if heading in line) :]


async def brief_of(names, async_fn=search):
    async with open_scope(name="top") as scope:
        for name in names:
            scope.fork(async_fn, name=name)
        await wait_all_tasks_blocked()
        text = dump().format(brief=True)
        scope.cancel()
    return [line for line in below(text, "'top'") if "subtask" in line]


@pytest.mark.slow
async def test_500_requests_at_different_stages_fit_on_one_screen(mock_clock):
    async def request(number):
        async with open_scope(name=f"request {number}", timeout=1 + number) as scope:
            for bit in range(3):
                if number >> bit & 1:
                    scope.fork(search, name=f"search[{bit}]")
            await gather(rank, rank)

    async with open_scope(name="server") as server:
        for number in range(500):
            server.fork(request, number, name=str(uuid.UUID(int=number * 7**40)))
        await wait_all_tasks_blocked()
        snapshot = dump()
        server.cancel()
    text = snapshot.format(brief=True)
    assert len(text.splitlines()) <= 24
    assert sorted(below(text, "'server'")) == sorted(
        [
            "scope 'server': running",
            "500 x subtask '#': waiting",
            "request: await gather(rank, rank)",
            "500 x scope 'request #': running, deadline in 1.000 to 500.000 s",
            "748 x subtask 'search[#]': waiting",
            "search: await trio.sleep(100)",
            "500 x scope: running",
            "1000 x subtask 'rank[#]': waiting",
            "rank: await trio.sleep(200)",
        ]
    )
    assert snapshot.format() == str(snapshot)


async def test_the_odd_one_out_is_not_folded_away():
    async def work(odd):
        await (rank if odd else search)()

    async with open_scope(name="top") as scope:
        for number in range(5):
            scope.fork(partial(work, number == 3), name=f"job {number}")
        await wait_all_tasks_blocked()
        text = dump().format(brief=True)
        scope.cancel()
    assert below(text, "job") == [
        "4 x subtask 'job #': waiting",
        "search: await trio.sleep(100)",
        "subtask 'job 3': waiting",
        "rank: await trio.sleep(200)",
    ]


async def test_a_few_names_stay_apart_and_many_are_counted():
    assert await brief_of(["users", "users", "orders"]) == [
        "subtask 'orders': waiting",
        "2 x subtask 'users': waiting",
    ]
    assert await brief_of("abcdefghi") == ["9 x subtask 'a' and 8 more: waiting"]


async def test_states_reasons_and_partial_deadlines_show(mock_clock):
    async def request(timeout, reason):
        async with open_scope(timeout=timeout) as scope:
            if reason:
                scope.cancel(reason)
            with trio.CancelScope(shield=True):
                await done.wait()

    done = trio.Event()
    async with trio.open_nursery() as nursery:
        for args in (5, None), (None, None), (None, "left"), (None, "quota"):
            nursery.start_soon(request, *args, name="request")
        await wait_all_tasks_blocked()
        text = dump().format(brief=True)
        done.set()
    assert "nursery: running" not in text
    assert sorted(below(text, "4 x task 'request'")[2:]) == [
        "2 x scope: running, deadline in 5.000 s for 1",
        "scope: cancelled, reason 'left'",
        "scope: cancelled, reason 'quota'",
    ]


def test_a_threads_line_is_the_users_and_not_the_standard_librarys():
    jobs = queue.Queue()

    def take():
        jobs.get(timeout=PATIENCE)

    future = to_thread.submit(take, thread_name="taker")
    try:
        while "in get:" not in str(snapshot := dump()):
            threading.Event().wait(0.001)
    finally:
        jobs.put(None)
    future.result()
    line = below(snapshot.format(brief=True), "taker")[1]
    assert line == "take: jobs.get(timeout=PATIENCE)"


@pytest.mark.parametrize("called_by_user", [True, False])
async def test_an_installed_packages_line_is_the_last_resort(called_by_user):
    library = {"trio": trio, "__name__": "client"}
    source = "async def get(): await trio.sleep(9)"
    exec(compile(source, "/env/site-packages/client.py", "exec"), library)

    async def mine():
        await library["get"]()

    async with open_scope() as scope:
        scope.fork(mine if called_by_user else library["get"], name="caller")
        await wait_all_tasks_blocked()
        text = dump().format(brief=True)
        scope.cancel()
    expected = 'mine: await library["get"]()' if called_by_user else "get"
    assert below(text, "caller")[1:] == [expected]
