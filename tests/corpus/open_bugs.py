"""What the sweep finds in current releases, shown with plain Trio.

Each function has its scenario's name, and returns whether the bug is there.
"""

import gc
import importlib
import os
import socket
import warnings

import trio
import trio.testing

from .peers import HOST, answer_http, answer_http2, serving, tls_contexts


async def portal_passes_cancellation_on():
    """A timeout ends the portal's task, and the block looks as if it had finished."""
    from anyio.from_thread import BlockingPortal

    with trio.CancelScope() as timeout:
        async with BlockingPortal() as portal:
            start = portal.start_task_soon
            task = await trio.to_thread.run_sync(start, trio.sleep_forever)
            timeout.relative_deadline = 0.1
    return task.cancelled() and not timeout.cancelled_caught


async def pool_survives_a_queue():
    """The pool makes a connection for a waiter that is already cancelled."""
    import httpcore

    async def wait_in_queue():
        with waiter:
            await pool.request("GET", url)

    async def cancel_at_hand_over(event, info):
        if event == "http11.response_closed.complete":
            waiter.cancel()

    waiter = trio.CancelScope()
    pool = httpcore.AsyncConnectionPool(max_connections=1)
    async with serving(answer_http) as port, pool:
        url, trace = f"http://{HOST}:{port}", {"trace": cancel_at_hand_over}
        async with trio.open_nursery() as nursery:
            async with pool.stream("GET", url, extensions=trace):
                nursery.start_soon(wait_in_queue)
                await trio.testing.wait_all_tasks_blocked()
        return [each.info() for each in pool.connections] == ["CONNECTING"]


async def http2_survives_a_request():
    """A new connection takes 99 of its 100 permits, one checkpoint at a time."""
    httpcore = importlib.import_module(os.environ["CORPUS_LIBRARY"])

    async def cancel_after_preface(event, info):
        if event == "http2.send_connection_init.complete":
            first.cancel()

    pool = httpcore.AsyncConnectionPool(http1=False, http2=True)
    async with serving(answer_http2) as port, pool:
        url, trace = f"http://{HOST}:{port}", {"trace": cancel_after_preface}
        with trio.CancelScope() as first:
            await pool.request("GET", url, extensions=trace)
        try:
            await pool.request("GET", url)
        except ValueError as error:
            return "released too many times" in str(error)
    return False


async def http2_goes_idle():
    """A request marks the connection active, then awaits outside any `try`."""
    httpcore = importlib.import_module(os.environ["CORPUS_LIBRARY"])

    pool = httpcore.AsyncConnectionPool(http1=False, http2=True)
    async with serving(answer_http2) as port, pool:
        url = f"http://{HOST}:{port}"
        await pool.request("GET", url)
        for ticks in range(10):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pool.request, "GET", url)
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            if any("ACTIVE" in each.info() for each in pool.connections):
                return True
    return False


async def handshake_closes_its_socket():
    """`start_tls` closes the socket after an `Exception`, and `Cancelled` is none."""
    import httpcore

    with socket.create_server((HOST, 0)) as silent:
        stream = await httpcore.TrioBackend().connect_tcp(*silent.getsockname())
        with stream.get_extra_info("socket") as client:
            with trio.move_on_after(0.1):
                await stream.start_tls(tls_contexts()[1], HOST)
            return client.fileno() != -1


async def client_closes():
    """Only a finalizer closes the socket while `open_websocket` shakes hands."""
    import trio_websocket

    with (
        socket.create_server((HOST, 0)) as silent,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        with trio.move_on_after(0.5):
            async with trio_websocket.open_websocket(
                *silent.getsockname(), "/", use_ssl=False
            ):
                pass
        gc.collect()
    return any("unclosed <socket" in str(each.message) for each in caught)
