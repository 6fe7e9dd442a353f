"""The totals and the log lines that an operator sees."""

import contextvars
import dataclasses
import http.client
import logging
import signal
import socket
import sqlite3
import threading

import pytest
import trio

from trio_abandon import CancelToken, to_thread
from trio_abandon.to_thread import AbandonLimiter, CallStatistics, submit

from ...helpers import PATIENCE, logged
from ..tools import (
    Gate,
    abandon,
    leaves_no_call,  # noqa: F401
    no_threads,
    settle,
    started,
    until,
    wait_for,
)

ENDLESS = (
    "WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
)
request = contextvars.ContextVar("request", default=None)


def totals(stats):
    return stats.total_started, stats.total_abandoned, stats.total_refused


def lines(caplog):
    return [each for each in caplog.records if each.name == "trio_abandon.to_thread"]


async def test_the_totals_count_each_event_once():
    before, limiter = totals(to_thread.statistics()), AbandonLimiter(1, 1)
    await to_thread.run_sync(int, limiter=limiter)
    await to_thread.run_sync(int, limiter=trio.CapacityLimiter(1))
    running = started(gate := Gate(), limiter=limiter)
    submit(int, limiter=limiter).cancel()  # never started, so not abandoned
    submit(int, limiter=limiter)  # refused while it waits
    running.cancel()
    running.cancel()
    with pytest.raises(to_thread.TooManyAbandoned):
        await to_thread.run_sync(int, limiter=limiter)
    gate.open()
    settle()
    assert totals(limiter.statistics()) == (2, 1, 2)
    after = totals(to_thread.statistics())
    assert [now - then for now, then in zip(after, before, strict=True)] == [3, 1, 2]


def test_the_totals_are_fields_like_the_counts():
    stats = CallStatistics(1, 2, 3, 4, 5, 6)
    assert dataclasses.astuple(stats) == (1, 2, 3, *totals(stats)) == (1, 2, 3, 4, 5, 6)
    assert stats != CallStatistics(1, 2, 3, 0, 0, 0)


async def test_each_abandonment_is_one_line_in_the_callers_context(caplog):
    def add_request(record):
        record.request = request.get()
        return True

    def work():
        request.set("worker's")
        gates[1]()

    gates, token = [Gate(), Gate()], CancelToken()
    caplog.handler.addFilter(add_request)
    try:
        request.set("task's")
        await abandon(gates[0], thread_name="a\nb %s", reason="x\ny")
        request.set("submitter's")
        submit(work, token=token, thread_name="b", limiter=(one := AbandonLimiter(1)))
        submit(int, limiter=one).cancel()
        await until(gates[1].entered.is_set)
        request.set("canceller's")
        token.cancel(signal.SIGTERM)
    finally:
        caplog.handler.removeFilter(add_request)
        for gate in gates:
            gate.open()
    assert [(r.call_name, r.call_reason, r.request) for r in caplog.records] == [
        ("a\nb %s", "x\ny", "task's"),
        ("b", "SIGTERM", "submitter's"),
    ]
    for record in lines(caplog):
        assert (record.levelno, 0 <= record.call_age < PATIENCE) == (logging.INFO, True)
    assert len(caplog.text.splitlines()) == 2


def test_a_signal_handler_does_not_log(caplog):
    token = CancelToken()
    future = started(gate := Gate(), token=token)
    earlier = signal.signal(signal.SIGINT, lambda number, frame: token.cancel())
    try:
        with no_threads():  # so the handler has to cancel the future itself
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, earlier)
    seen = future.cancelled(), lines(caplog)
    gate.open()
    assert seen == (True, [])
    wait_for(lambda: len(lines(caplog)) == 1)


async def test_a_stuck_write_is_logged_once_it_ends(caplog):
    """The log may go to the very file that is stuck."""

    class File:
        write = Gate(1)
        flush = close = int

    writer = to_thread.wrap_writer(File())
    await writer.send_all(b"x")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(writer.flush)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    early = lines(caplog)
    File.write.open()
    await until(lambda: len(lines(caplog)) == 1)
    await writer.aclose()
    assert early == []


@pytest.mark.parametrize("bug", [False, True])
def test_the_error_of_a_socket_that_we_shut_down_is_one_line(bug, caplog):
    def get():
        client = http.client.HTTPConnection(*server.getsockname(), timeout=PATIENCE)
        try:
            client.request("GET", "/")
            client.getresponse()
        except to_thread.Interrupted:
            if bug:
                raise KeyError from None
            raise
        finally:
            client.close()

    with socket.create_server(("127.0.0.1", 0)) as server:
        future = submit(get, interrupt_sockets=True, thread_name="get")
        with server.accept()[0] as peer:
            peer.recv(1)
            future.cancel()
            settle()
    [(level, error)] = logged(caplog)
    assert (level, type(error)) == ("INFO", KeyError if bug else type(None))
    if not bug:
        assert "'get' was interrupted: " in caplog.text
        assert len(caplog.text.splitlines()) == 2


async def test_an_error_with_no_socket_shut_down_keeps_its_traceback(caplog):
    await abandon(gate := Gate(error=OSError()), interrupt_sockets=True)
    gate.open()
    settle()
    assert logged(caplog) == [("INFO", gate.error)]


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("bug", [False, True])
def test_the_error_of_a_drivers_interrupt_is_one_line(in_block, bug, caplog):
    conn = sqlite3.connect(":memory:", check_same_thread=False)
    hook = {"on_abandon": conn.interrupt, "repeat_every": 0.001}
    conn.set_progress_handler((entered := threading.Event()).set, 10_000)

    def query():
        try:
            conn.execute(ENDLESS).fetchall()
        finally:
            if bug:
                raise KeyError

    def query_in_block():
        with to_thread.on_abandon(conn.interrupt, repeat_every=0.001):
            query()

    future = submit(query_in_block) if in_block else submit(query, **hook)
    assert entered.wait(PATIENCE)
    future.cancel()
    settle()
    conn.close()
    [(_, error)] = logged(caplog)
    assert type(error) is (KeyError if bug else type(None))
    assert ("interrupted: OperationalError(" in caplog.text) is not bug


def test_a_built_in_method_is_no_driver(caplog):
    gate, box = Gate(error=KeyError()), [None]
    started(gate, on_abandon=box.clear).cancel()
    wait_for(lambda: not box)
    gate.open()
    settle()
    assert logged(caplog) == [("INFO", gate.error)]


def test_an_interrupts_error_cannot_add_a_line(caplog):
    class DriverError(Exception):
        def __repr__(self):
            return "one\ntwo"

    class Driver(Gate):
        def interrupt(self):
            self.open()

    driver = Driver(error=DriverError())
    started(driver, on_abandon=driver.interrupt).cancel()
    settle()
    assert "was interrupted: one two\n" in caplog.text


def test_a_drivers_error_before_its_interrupt_keeps_its_traceback(caplog):
    conn = sqlite3.connect(":memory:")
    conn.close()
    gate = Gate(error=sqlite3.OperationalError())

    def work():
        try:
            with to_thread.on_abandon(conn.interrupt):
                raise gate.error
        finally:
            gate()

    future = submit(work)
    assert gate.entered.wait(PATIENCE)
    future.cancel()
    gate.open()
    settle()
    assert logged(caplog) == [("INFO", gate.error)]
