"""What ``interrupt_sockets`` takes from others without their promise.

`test_frames` has the bytecode of a call, and `test_watcher` the kernel's numbers.
"""

import concurrent.futures
import contextlib
import inspect
import queue
import socket
import sys
import threading
from unittest.mock import Mock

import httpx
import pytest

from trio_abandon.to_thread._sockets import (
    _audit,
    _frames,
    _helpers,
    _made,
    _next_use,
    _references,
)

from ...helpers import PATIENCE, posix_only
from ..tools import Gate
from .tools import blocked, needs_gil, watched

pytestmark = posix_only


def frame_of(fn):
    """The future of a call, and the innermost frame in which it blocks."""
    threads = []
    future = blocked(lambda: threads.append(threading.get_ident()) or fn())
    return future, _frames.innermost_frames()[threads[0]]


@needs_gil
@pytest.mark.parametrize("how", ["accept", "makefile", "TLS"])
def test_the_frame_in_which_a_socket_waits(how, server, tls):
    sock = server.listener if how == "accept" else server.connect()
    if how == "TLS":
        sock = server.stack.enter_context(
            tls[1].wrap_socket(
                sock, server_hostname="127.0.0.1", do_handshake_on_connect=False
            )
        )
    file = server.stack.enter_context(sock.makefile("rb"))

    def wait():
        with contextlib.suppress(OSError):
            return sock.accept()[0].close() if how == "accept" else file.read(1)

    future, frame = frame_of(wait)
    call = _frames.socket_call(frame)
    (server.connect if how == "accept" else server.accept)().close()
    future.result(PATIENCE)
    message = "`socket` or `ssl` has changed: see `_frames.SOCKET_METHODS`"
    assert call is not None and call.sock is sock, message


def test_undocumented_functions():
    assert hasattr(socket, "dup"), "`socket.dup` has gone: see `_target._duplicate`"
    assert hasattr(inspect, "getargs"), "`inspect.getargs` has gone: see `_made`"


def test_a_frames_repr_has_its_address_and_line():
    frame = sys._getframe()
    before = repr(frame)
    message = "a frame's repr has changed: see `_frames.stays_at`"
    assert repr(frame) != before and f"{id(frame):x}" in before, message


@needs_gil
@pytest.mark.parametrize("how", ["result", "wait", "as_completed", "map"])
def test_the_frames_of_an_executor_and_its_waits(how):
    gate, threads = Gate(), []

    def job(*_):
        threads.append(threading.get_ident())
        gate()

    waits = {
        "result": lambda: executor.submit(job).result(),
        "wait": lambda: concurrent.futures.wait([executor.submit(job)]),
        "as_completed": lambda: list(
            concurrent.futures.as_completed([executor.submit(job)])
        ),
        "map": lambda: list(executor.map(job, [1])),
    }
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        future, frame = frame_of(waits[how])
        assert gate.entered.wait(PATIENCE)
        running = _helpers._job(_frames.innermost_frames()[threads[0]])
        waited_on = _helpers._waited_on(frame)
        gate.open()
        future.result(PATIENCE)
    message = "`concurrent.futures` has other variables now: see `_helpers.%s`"
    assert isinstance(running, concurrent.futures.Future), message % "_job"
    assert id(running) in waited_on, message % "_waited_on"


@pytest.mark.skipif(not _audit.SEES_THREAD_STARTS, reason="needs Python 3.12")
def test_the_audit_event_of_a_threads_start():
    gate = Gate()
    thread = threading.Thread(target=gate)

    def work():
        thread.start()
        return _audit.workers[threading.get_ident()].own_threads()

    started = watched(work).result(PATIENCE)
    gate.open()
    thread.join()
    assert started == {thread.ident}, "the event has changed: see `_audit._HANDLERS`"


def test_the_bytecode_of_what_a_function_makes():
    def work(given, **options):
        display = []
        built = {x + 1 for x in given}
        called = queue.Queue()
        either = given or []
        return display, built, called, either

    made = _made._made_variables(work.__code__)
    message = "the bytecode has changed: see `_made._made_variables`"
    assert made == {"options", "display", "built", "called"}, message


def test_the_bytecode_of_what_a_function_reads_next():
    def work(finished, looped, replaced, later):
        finished.close()
        while looped.poll():
            yield
            replaced = later.get()
            replaced.send(looped, later)

    steps = work(*[Mock()] * 4)
    next(steps)
    ahead = _next_use._ahead(work.__code__, steps.gi_frame.f_lasti)
    message = "the bytecode has changed: see `_next_use._ahead`"
    assert ahead.variables == {"looped", "later"}, message
    assert ahead.names - ahead.variables == {"poll", "get", "send"}, message


def test_httpx_keeps_is_closed_in_a_responses_dict():
    response = httpx.Response(200, content=iter([b""]))
    message = "httpx has changed: see `is_closed` in `_held` and `_references`"
    assert _references.attributes_of(response).get("is_closed") is False, message
    response.close()
    assert _references.referents(response) == [], message
