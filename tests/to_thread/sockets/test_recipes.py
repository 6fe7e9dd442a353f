"""The recipes that docs/unblocking.md includes, against the real thing."""

import contextlib
import runpy
import socket
import sqlite3
import urllib.parse

import pytest
import trio

from trio_abandon import TokenCancelled, to_thread

from ...helpers import PATIENCE, ROOT, logged, posix_only
from ..tools import counts, settle, until, wait_for
from .backends import model_server, relay
from .tools import after_abandonment, blocked, caught, needs_proc


def recipe(name):
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"unblock_{name}.py"))


async def cancel_when(condition, async_fn, *args):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(async_fn, *args)
        await until(condition)
        nursery.cancel_scope.cancel()


async def settled():
    await until(lambda: counts() == (0, 0, 0))


@contextlib.contextmanager
def database(library, url):
    """Yields an async function from SQL to rows, over a pool of one connection."""
    import psycopg_pool
    import sqlalchemy

    recipes = recipe("postgres")
    if library == "psycopg_pool":
        with psycopg_pool.ConnectionPool(url, min_size=1, open=True) as pool:
            yield lambda sql: recipes["query"](pool, sql)
        return
    url = url.replace("postgresql:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0)
    yield lambda sql: recipes["query_sqlalchemy"](engine, sqlalchemy.text(sql))
    engine.dispose()


@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.parametrize("library", ["psycopg_pool", "sqlalchemy"])
async def test_a_postgres_query_stops_and_is_rolled_back(library, postgres, caplog):
    import psycopg

    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute(f"CREATE TABLE {library} (n int)")
        sql = f"INSERT INTO {library} SELECT 1 FROM pg_sleep(100) RETURNING n"

        def running():
            active = "SELECT 1 FROM pg_stat_activity WHERE state='active' AND query=%s"
            return admin.execute(active, [sql]).fetchall()

        with database(library, postgres) as query:
            await cancel_when(running, query, sql)
            await until(lambda: not running())
            await settled()
            assert await query(f"SELECT count(*) FROM {library}") == [(0,)]
        admin.execute(f"DROP TABLE {library}")
    assert "ERROR" not in dict(logged(caplog))


@needs_proc
@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.parametrize("library", ["psycopg_pool", "sqlalchemy"])
async def test_a_postgres_connection_that_goes_silent(library, postgres):
    port = urllib.parse.urlsplit(postgres).port
    with relay(port) as server:
        with database(library, postgres.replace(str(port), str(server.port))) as query:
            assert await query("SELECT 1") == [(1,)]
            server.silent.set()
            await cancel_when(server.swallowed.is_set, query, "SELECT 2")
            await until(server.hung_up.is_set)
            await settled()
            assert await query("SELECT 3") == [(3,)]


@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.parametrize("job_comes", ["while it waits", "later"])
async def test_an_abandoned_blpop_eats_no_job(job_comes, redis_server):
    import redis

    next_job = recipe("redis")["next_job"]
    with redis.Redis.from_url(redis_server) as client:
        await cancel_when(
            lambda: client.info("clients")["blocked_clients"], next_job, client, "jobs"
        )
        if job_comes == "later":
            await settled()
        client.rpush("jobs", "first", "second")
        await settled()
        assert [await next_job(client, "jobs") for _ in "12"] == [b"first", b"second"]
        assert client.llen("jobs") == 0


@pytest.mark.slow
async def test_an_sdk_call_is_retried_until_it_is_abandoned():
    import openai

    complete = recipe("sdk")["complete"]
    with model_server() as server:
        url = f"http://127.0.0.1:{server.port}"
        with openai.OpenAI(api_key="none", base_url=url) as client:

            async def ask():
                await complete(client, model="m", messages=[])

            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask)
                await until(server.stalled.is_set)
                server.held.shutdown(socket.SHUT_RDWR)
                await until(lambda: len(server.requests) == 2)
                await until(server.hung_up.is_set)
                server.hung_up.clear()
                nursery.cancel_scope.cancel()
            await until(server.hung_up.is_set)
            await settled()
        assert len(server.requests) == 2


@posix_only
@pytest.mark.parametrize("abandoned", ["before", "while it waits"])
def test_a_blocking_subprocess_call_ends_its_whole_group(abandoned, tmp_path):
    output_of, started = recipe("subprocess")["output_of"], tmp_path / "started"
    assert to_thread.submit(output_of, ["echo", "hi"]).result(PATIENCE) == b"hi\n"
    # Each of the three holds the pipe open.
    command = ["sh", "-c", 'sleep 100 | { touch "$0"; cat; }', started]
    if abandoned == "before":
        assert type(after_abandonment(caught, output_of, command)) is TokenCancelled
    else:
        future = to_thread.submit(output_of, command)
        wait_for(started.exists)
        assert future.cancel()
        settle()


@pytest.fixture
def connect(tmp_path):
    with contextlib.ExitStack() as stack:

        def connect():
            conn = sqlite3.connect(
                tmp_path / "db", timeout=PATIENCE, check_same_thread=False
            )
            return stack.enter_context(contextlib.closing(conn))

        connect().executescript(
            "CREATE TABLE t (i); INSERT INTO t VALUES (1), (2), (3)"
        )
        yield connect


def test_a_half_read_sqlite_cursor_keeps_the_interrupt_pending(connect):
    conn = connect()
    cursor = conn.execute("SELECT i FROM t")
    conn.interrupt()
    with pytest.raises(sqlite3.OperationalError, match="interrupted"):
        conn.execute("SELECT 1")
    cursor.close()
    assert conn.execute("SELECT 1").fetchall() == [(1,)]


def test_the_wait_for_a_locked_sqlite_database_ignores_the_interrupt(connect):
    holder, conn, rounds = connect(), connect(), []
    holder.execute("BEGIN IMMEDIATE")
    future = blocked(
        conn.execute,
        "INSERT INTO t VALUES (4)",
        interrupt_sockets=False,
        on_abandon=lambda: rounds.append(conn.interrupt()),
        repeat_every=0.01,
    )
    future.cancel()
    wait_for(lambda: len(rounds) > 10 or counts() == (0, 0, 0))
    assert counts() == (0, 0, 1)
    holder.rollback()
    settle()
