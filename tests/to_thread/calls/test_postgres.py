"""`on_abandon` with a real PostgreSQL, and a pool that requests share."""

import random
import threading

import pytest
import trio

from trio_abandon import to_thread
from trio_abandon.to_thread._calls import _hooks

from ...helpers import PATIENCE, logged
from ..tools import leaves_no_call  # noqa: F401

pytestmark = pytest.mark.servers

POOL_SIZE = 8
ACTIVE = """
    SELECT count(*) FROM pg_stat_activity
    WHERE state = 'active' AND application_name = 'on_abandon'
"""


@pytest.mark.parametrize(
    ("requests", "interrupt_sockets"),
    [
        (60, False),
        (60, True),
        pytest.param(1000, False, marks=pytest.mark.slow),
        pytest.param(1000, True, marks=pytest.mark.slow),
    ],
)
async def test_abandoned_queries_stop_and_no_other_does(
    requests, interrupt_sockets, postgres, caplog, monkeypatch
):
    import psycopg
    from psycopg_pool import ConnectionPool

    # On a loaded machine a worker may not even have sent its query by the real limit.
    monkeypatch.setattr(_hooks, "SOCKET_DELAY", PATIENCE)
    rng, answers, numbers = random.Random(0), [], iter(range(requests))
    run = trio.lowlevel.current_trio_token()

    def query(n, seconds, cancel):
        with (
            pool.connection() as conn,
            to_thread.on_abandon(conn.cancel_safe, repeat_every=0.05),
        ):
            if cancel is not None:
                cancel.start()
            return conn.execute("SELECT %s, pg_sleep(%s)", [n, seconds]).fetchone()[0]

    async def client():
        for n in numbers:
            with trio.CancelScope() as scope:
                cancel, seconds = None, rng.random() / 200
                if n % 3 == 0:
                    # Half never end. The others end about when they are abandoned,
                    # which is when a late cancel would hit the next borrower.
                    cancel = threading.Timer(seconds, run.run_sync_soon, [scope.cancel])
                    seconds = 3600 if n % 2 else seconds
                answer = await to_thread.run_sync(
                    query, n, seconds, cancel, interrupt_sockets=interrupt_sockets
                )
                answers.append(answer)
                assert answer == n

    options = {"application_name": "on_abandon"}
    with (
        ConnectionPool(postgres, min_size=POOL_SIZE, kwargs=options, open=True) as pool,
        psycopg.connect(postgres, autocommit=True) as observer,
        trio.fail_after(3 * PATIENCE),
    ):
        pool.wait(PATIENCE)
        async with trio.open_nursery() as nursery:
            for _ in range(2 * POOL_SIZE):
                nursery.start_soon(client)
        await to_thread.wait_abandoned_done()
        while (
            observer.execute(ACTIVE).fetchone() != (0,)
            or pool.get_stats()["pool_available"] != POOL_SIZE
        ):
            await trio.sleep(0.01)
        replaced = pool.get_stats().get("returns_bad", 0)
    assert {n for n in range(requests) if n % 3} <= set(answers)
    assert len(answers) <= requests - requests // 6
    assert interrupt_sockets or replaced == 0
    assert set(logged(caplog)) == {("INFO", None)}  # a line each, and no traceback
