"""What frees a stuck worker and what does not, as docs/unblocking.md has it."""

import contextlib
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
import trio

from trio_abandon import to_thread

from ...helpers import PATIENCE, posix_only
from ..tools import abandon, counts, until, wait_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Linux behaviour")

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) "
ENDLESS += "SELECT count(*) FROM n"


async def abandon_blocked(fn, *args, **options):
    """Abandon `fn` once it is inside its system call; return a list for its value."""
    threads, got = [], []

    def work():
        threads.append(threading.get_native_id())
        return fn(*args)

    def blocked():
        if not threads or sys.platform != "linux":
            return threads
        for _ in range(5):  # once could be a wait for the GIL
            time.sleep(0.002)
            with open(f"/proc/self/task/{threads[0]}/stat") as stat:
                if stat.read().rpartition(")")[2].split()[0] != "S":
                    return False
        return True

    await abandon(work, when=blocked, discard=got.append, **options)
    return got


@posix_only
async def test_shutdown_frees_a_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert await abandon_blocked(
            ours.recv,
            1,
            on_abandon=lambda: ours.shutdown(socket.SHUT_RDWR),
            wait_on_abandon=PATIENCE,
        ) == [b""]


@linux_only
async def test_close_does_not_free_a_socket():
    ours, theirs = socket.socketpair()
    with theirs:
        got = await abandon_blocked(ours.recv, 1, on_abandon=ours.close)
        await until(lambda: ours.fileno() == -1)
        theirs.send(b"x")
        await to_thread.wait_abandoned_done()
    assert got == [b"x"]


@posix_only
async def test_closing_a_buffered_file_blocks_the_hook_and_not_the_caller():
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as file:
        got = await abandon_blocked(
            file.read, 1, on_abandon=file.close, wait_on_abandon=0.05
        )
        assert counts() == (0, 0, 1)
        os.write(write_end, b"x")
        await to_thread.wait_abandoned_done()
        assert (got, file.closed) == ([b"x"], True)
    os.close(write_end)


@posix_only
async def test_a_descriptor_that_the_worker_closes_stays_its_own():
    read_end, write_end = os.pipe()

    def read():
        try:
            return os.read(read_end, 1) + os.read(read_end, 1)
        finally:
            os.close(read_end)

    got = await abandon_blocked(read)
    with open(__file__, "rb") as other:
        assert other.fileno() != read_end
        os.write(write_end, b"ok")
        await to_thread.wait_abandoned_done()
    os.close(write_end)
    assert got == [b"ok"]


@posix_only
async def test_kill_frees_a_pipe():
    with subprocess.Popen(["sleep", "100"], stdout=subprocess.PIPE) as child:
        assert await abandon_blocked(
            child.stdout.read, on_abandon=child.kill, wait_on_abandon=PATIENCE
        ) == [b""]


@posix_only
async def test_only_killpg_frees_a_pipe_that_a_grandchild_holds():
    command = ["sh", "-c", "sleep 100 & echo; wait"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        child.stdout.readline()
        got = await abandon_blocked(
            child.stdout.read, on_abandon=child.kill, wait_on_abandon=0.05
        )
        child.wait()
        still_stuck = counts() == (0, 0, 1)
        os.killpg(child.pid, signal.SIGKILL)
        await to_thread.wait_abandoned_done()
    assert (still_stuck, got) == (True, [b""])


@pytest.fixture
def conn():
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        yield db


async def test_repeat_every_catches_a_query_that_starts_after_the_interrupt(conn):
    entered, rounds = threading.Event(), []

    def query():
        entered.set()
        wait_for(lambda: rounds)
        conn.execute(ENDLESS).fetchall()

    def interrupt():
        conn.interrupt()
        rounds.append(None)

    await abandon(query, when=entered.is_set, on_abandon=interrupt, repeat_every=0.005)
    with trio.fail_after(PATIENCE):
        await to_thread.wait_abandoned_done()
    assert len(rounds) > 1


@pytest.mark.slow
async def test_wait_on_abandon_keeps_the_interrupt_off_the_next_query(conn):
    def count_to(n):
        entered.set()
        sql = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ?)"
        return conn.execute(f"{sql} SELECT count(*) FROM n", [n]).fetchone()[0]

    for _ in range(300):
        entered = threading.Event()
        await abandon(
            count_to,
            -1,
            when=entered.is_set,
            on_abandon=conn.interrupt,
            repeat_every=0.0005,
            wait_on_abandon=PATIENCE,
        )
        assert await to_thread.run_sync(count_to, 3000) == 3000


async def test_a_lock_that_comes_late_is_released():
    lock = threading.Lock()
    lock.acquire()
    entered = threading.Event()
    await abandon(
        lambda: (entered.set(), lock.acquire()),
        when=entered.is_set,
        discard=lambda _: lock.release(),
    )
    lock.release()
    await to_thread.wait_abandoned_done()
    assert not lock.locked()
