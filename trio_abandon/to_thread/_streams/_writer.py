"""`wrap_writer`: a send stream over a blocking binary file."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio
from trio.lowlevel import enable_ki_protection

from ._files import check_binary_file, describe, write_all
from ._worker import SerialWorker, UsageGuard


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Writer(trio.abc.SendStream):
    """The `trio.abc.SendStream` that `wrap_writer`, `stdout` and `stderr` return.

    A cancelled call leaves at once. A cancelled `send_all` sends none of its data, and
    the data of earlier calls is still written.

    If `wrap_writer` was given ``close_on_abandon``, ``on_abandon`` or
    ``interrupt_sockets``, a cancelled call also closes the stream. The last two free
    the worker, so they can cut short a write that was already accepted.

    As with Trio's own streams, one task writes at a time. A second gets
    `trio.BusyResourceError`.
    """

    def __init__(
        self,
        worker: SerialWorker,
        start_write: Callable[[bytes], Awaitable[None]],
        close_on_abandon: bool = False,
    ) -> None:
        self._worker = worker
        self._start_write = start_write
        self._guard = UsageGuard(worker, close_on_abandon)

    @enable_ki_protection
    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """Wait for the previous write to end, then accept all of ``data``.

        If it returns, the data will be written, in order. If it is cancelled, none of
        it is, so it is safe to retry. An error in the write shows at the next call.
        """
        if not isinstance(data, bytes):  # copy it, since the caller may change it
            try:
                data = memoryview(data).tobytes()
            except TypeError:
                raise TypeError(
                    f"data must be bytes-like, not {type(data).__name__}"
                ) from None
        with self._guard:
            await self._drain()
            if data:
                await self._start_write(data)

    @enable_ki_protection
    async def flush(self) -> None:
        """Wait until all accepted data has been written, and the file flushed.

        If cancelled, the write goes on, unless the stream has ``on_abandon`` or
        ``interrupt_sockets`` to stop it.
        """
        with self._guard:
            await self._drain()

    @enable_ki_protection
    async def wait_send_all_might_not_block(self) -> None:
        """Wait until `send_all` would accept data at once.

        It is the same as `flush`, so cancelling it ends the wait and not the write,
        unless the stream has ``on_abandon`` or ``interrupt_sockets``.
        """
        await self.flush()

    async def _drain(self) -> None:
        await self._worker.wait()
        self._worker.raise_if_failed()

    @enable_ki_protection
    async def aclose(self) -> None:
        """Wait for the accepted data, and close the file off the Trio thread.

        If cancelled it leaves at once, and the worker still writes and closes. With
        ``on_abandon`` or ``interrupt_sockets``, the write is stopped before the close.

        Raises:
            trio.BrokenResourceError: A write that no call has reported failed, or
                the close did.
        """
        await self._worker.aclose()


def wrap_writer(
    file: Writable,
    *,
    close_on_abandon: bool = False,
    on_abandon: Callable[[], object] | None = None,
    interrupt_sockets: bool = False,
) -> Writer:
    """Wrap a blocking binary file in a `trio.abc.SendStream` that never half sends.

    A write that is abandoned in a plain thread goes on, so a retry sends it twice. Here
    ``send_all`` does all its waiting *before* it accepts the data. If it is cancelled,
    none of the data is sent, and if it returns, all of it will be::

        async with to_thread.wrap_writer(process.stdin) as writer:
            with trio.move_on_after(1) as scope:
                await writer.send_all(request)
            if scope.cancelled_caught:
                await writer.send_all(request)  # it arrives once

    The stream holds the data of one call at most, and flushes the file after each. A
    write's error shows at the next call and stays, as a `trio.BrokenResourceError` from
    it. If no call comes, it is logged. The stream owns the file from here on.

    The interpreter's exit waits for accepted data, as long as that takes. If a call was
    cancelled while it waited for that data, the exit waits one second, and then says on
    stderr that it gave up.

    Args:
        close_on_abandon: A cancelled call closes the stream for good, and the file
            once its worker is free.
        on_abandon: Frees the worker, as a socket's ``shutdown`` or a process's ``kill``
            does. It runs once, on another thread, when a call is cancelled. It implies
            ``close_on_abandon``.
        interrupt_sockets: When a call is cancelled, hang up on the socket that the
            worker is blocked on, and raise `Interrupted` there, as `run_sync` does. The
            close that follows counts as cleanup. It implies ``close_on_abandon``.
    """
    check_binary_file(file, "write", "pass its .buffer, or use to_thread.print()")
    worker = SerialWorker(
        f"wrap_writer({describe(file)})",
        file,
        writes=True,
        close=getattr(file, "close", None),
        on_abandon=on_abandon,
        interrupt_sockets=interrupt_sockets,
    )

    async def start_write(data: bytes) -> None:
        worker.start(write_all, file, data)

    return Writer(worker, start_write, close_on_abandon)
