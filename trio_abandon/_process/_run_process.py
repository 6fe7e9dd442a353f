"""`run_process`. Each system has a module that finds and stops the processes."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import trio
from trio.abc import ReceiveStream, SendStream
from trio.lowlevel import current_clock, enable_ki_protection

from .._util._checks import check_callable, check_number, require_trio
from .._util._clock import runs_in_real_time
from .._util._errors import raise_as_is

if sys.platform == "win32":
    from ._windows import Job as ProcessTree
    from ._windows import open_tree, read_what_is_left
else:
    from ._posix import ProcessGroup as ProcessTree
    from ._posix import read_what_is_left

    if sys.platform == "linux":
        from ._linux import open_tree
    else:
        from ._posix import open_tree

_DeliverCancel: TypeAlias = Callable[[trio.Process], Awaitable[object]]


@enable_ki_protection
async def run_process(
    command: str | bytes | os.PathLike[Any] | Sequence[str | bytes | os.PathLike[Any]],
    *,
    grace: float = 2,
    stdin: Any = b"",
    capture_stdout: bool = False,
    capture_stderr: bool = False,
    check: bool = True,
    deliver_cancel: Callable[[trio.Process], Awaitable[object]] | None = None,
    task_status: trio.TaskStatus[trio.Process] = trio.TASK_STATUS_IGNORED,
    **options: Any,
) -> subprocess.CompletedProcess[bytes]:
    """Like `trio.run_process`, but no process of the command outlives the call.

    Trio stops only the process that it started. If that is a shell, the programs that
    the shell started run on. This stops them all::

        with trio.move_on_after(60):
            await run_process("make test | tee log", shell=True)

    However the call ends, the processes that are left get SIGTERM, and those that are
    still there ``grace`` seconds later get SIGKILL. That includes a normal end: once
    the command itself has exited, its background children are stopped and do not hold
    up the result. A filter, as in ``exec > >(tee log)``, first gets time to finish.
    On Windows, which has no SIGTERM, they are all killed at once.

    If cancelled, this raises `trio.Cancelled` after the last process has gone. Ctrl-C
    during the grace cuts it short.

    The other arguments, the result and the use with `trio.Nursery.start` are those of
    `trio.run_process`. A ``deliver_cancel`` function runs before the SIGTERM, until the
    command exits, and its time counts towards ``grace``.

    On Unix the command runs in a session of its own. The trade-off is that it has no
    controlling terminal, so a program that asks ``/dev/tty`` for a password fails. A
    daemon that starts yet another session is not stopped.
    """
    require_trio("run_process()")
    check_number("grace", grace)
    if deliver_cancel is not None:
        check_callable("deliver_cancel", deliver_cancel)
    if isinstance(stdin, str):
        raise UnicodeError("process stdin must be bytes, not str")
    options["stdin"] = stdin
    if task_status is trio.TASK_STATUS_IGNORED:
        for name in ["stdin", "stdout", "stderr"]:
            if options.get(name) == subprocess.PIPE:
                raise ValueError(
                    f"{name}=subprocess.PIPE needs nursery.start, since nobody could"
                    " use the pipe otherwise"
                )
    has_input = isinstance(stdin, (bytes, bytearray, memoryview))
    if has_input:
        options["stdin"] = subprocess.PIPE
    for name, is_captured in [("stdout", capture_stdout), ("stderr", capture_stderr)]:
        if is_captured:
            if name in options:
                raise ValueError(f"can't specify both {name} and capture_{name}")
            options[name] = subprocess.PIPE

    # From here to the `finally` in `_supervise` nothing is a checkpoint, and Ctrl-C is
    # held off. So a process that has started is always stopped.
    tree = await open_tree(command, options)
    process = tree.process
    pipes = _Pipes(process)
    try:
        if has_input:
            pipes.take_stdin(stdin)
        if capture_stdout:
            pipes.take_output("stdout")
        if capture_stderr:
            pipes.take_output("stderr")
        await _supervise(tree, pipes, grace, deliver_cancel, task_status)
        stdout = await pipes.finish_output("stdout")
        stderr = await pipes.finish_output("stderr")
    finally:
        tree.close()
        pipes.close()

    returncode = process.returncode
    assert returncode is not None
    if check and returncode != 0:
        raise subprocess.CalledProcessError(returncode, process.args, stdout, stderr)
    return subprocess.CompletedProcess(process.args, returncode, stdout, stderr)


async def _supervise(
    tree: ProcessTree,
    pipes: _Pipes,
    grace: float,
    deliver_cancel: _DeliverCancel | None,
    task_status: trio.TaskStatus[trio.Process],
) -> None:
    """Serve the pipes until the command exits or we are cancelled, and end the tree."""
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            is_gone = False
            try:
                pipes.start(nursery)
                task_status.started(tree.process)
                was_killed = await tree.process.wait() < 0
                # On a virtual clock, even a short wait might never end.
                if not was_killed and runs_in_real_time(current_clock()):
                    is_gone = await tree.let_finish(grace)
            finally:
                try:
                    if not is_gone:
                        await _end(tree, grace, deliver_cancel)
                finally:
                    pipes.stop()
    except BaseExceptionGroup as group:
        # Errors stay grouped, as Trio's are. A lone Ctrl-C does not, so that
        # `except KeyboardInterrupt` works and the program exits as it should.
        first = group.exceptions[0]
        if len(group.exceptions) == 1 and not isinstance(first, Exception):
            raise_as_is(first)
        raise


async def _end(
    tree: ProcessTree, grace: float, deliver_cancel: _DeliverCancel | None
) -> None:
    """Return when the tree is gone. Neither a cancel nor Ctrl-C makes it give up."""
    stopped = False
    try:
        with trio.move_on_after(grace, shield=True):
            if deliver_cancel is not None and tree.process.returncode is None:
                await _deliver(tree.process, deliver_cancel)
            await tree.stop()
            stopped = True
    finally:
        interrupt = None
        while not stopped:
            try:
                with trio.CancelScope(shield=True):
                    await tree.kill()
                stopped = True
            except KeyboardInterrupt as error:  # a shield does not keep this out
                interrupt = error
        if interrupt is not None:
            raise interrupt


async def _deliver(process: trio.Process, deliver_cancel: _DeliverCancel) -> None:
    """Run the user's request to stop until the command has exited, as Trio does."""
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            nursery.start_soon(deliver_cancel, process)
            await process.wait()
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) == 1:
            raise_as_is(group.exceptions[0])
        raise


class _Pipes:
    """The pipes that we serve ourselves, and that the `trio.Process` does not show.

    Their tasks are shielded, and run until the tree has gone. If a cancel closed the
    pipes, a process that reports its cleanup would die of SIGPIPE halfway, and one that
    reads its input would take a part of it for the whole.
    """

    def __init__(self, process: trio.Process) -> None:
        self._process = process
        self._input: tuple[SendStream, bytes] | None = None
        self._outputs: dict[str, tuple[ReceiveStream, list[bytes | bytearray]]] = {}
        self._scopes: list[trio.CancelScope] = []

    def take_stdin(self, data: bytes) -> None:
        assert self._process.stdin is not None
        self._input = (self._process.stdin, data)
        self._process.stdin = self._process.stdio = None

    def take_output(self, name: str) -> None:
        self._outputs[name] = (getattr(self._process, name), [])
        setattr(self._process, name, None)
        if name == "stdout":
            self._process.stdio = None

    def start(self, nursery: trio.Nursery) -> None:
        if self._input is not None:
            nursery.start_soon(self._feed, self._new_scope(), *self._input)
        for stream, chunks in self._outputs.values():
            nursery.start_soon(self._collect, self._new_scope(), stream, chunks)

    def _new_scope(self) -> trio.CancelScope:
        self._scopes.append(trio.CancelScope(shield=True))
        return self._scopes[-1]

    @enable_ki_protection
    async def _feed(
        self, scope: trio.CancelScope, stream: SendStream, data: bytes
    ) -> None:
        with scope:
            try:
                await stream.send_all(data)
            except trio.BrokenResourceError:
                pass  # a command need not read its input
            await stream.aclose()

    @enable_ki_protection
    async def _collect(
        self,
        scope: trio.CancelScope,
        stream: ReceiveStream,
        chunks: list[bytes | bytearray],
    ) -> None:
        with scope:
            while chunk := await stream.receive_some():
                chunks.append(chunk)

    def stop(self) -> None:
        """End the tasks. A daemon that has escaped could keep a pipe open for ever."""
        for scope in self._scopes:
            scope.cancel()

    async def finish_output(self, name: str) -> bytes | None:
        if name not in self._outputs:
            return None
        stream, chunks = self._outputs[name]
        chunks.append(await read_what_is_left(stream))
        return b"".join(chunks)

    def close(self) -> None:
        """Not ``aclose``, whose checkpoint could put a cancel in place of an error."""
        streams: list[Any] = [stream for stream, _ in self._outputs.values()]
        if self._input is not None:
            streams.append(self._input[0])
        for stream in streams:
            stream.close()
