"""A small agent with a streamed reply, two tools and a stop key.

The model is a stand-in that needs no account. It understands these messages:

    run COMMAND    it calls the shell tool, which asks for your approval
    fetch URL      it calls a tool that blocks, in urllib
    anything else  it says it back, and stalls at the word "hang"

Ctrl-C stops the turn and whatever it has started, and Ctrl-D ends the program. The
optional argument is the number of seconds of silence that count as a stall.
"""

import http.client
import signal
import subprocess
import sys
import urllib.request
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NamedTuple

import trio

from trio_abandon import (
    CancelToken,
    cancel_on_signals,
    run_process,
    stall_watchdog,
    to_thread,
)

STALLED = "stalled"
TOOL_SECONDS = 60
TOOL_BYTES = 4000  # the most of a tool's output that the model gets


class ToolCall(NamedTuple):
    name: str
    argument: str


def stream_reply(history):
    """Stands in for a blocking SDK: it yields pieces of text, and tool calls."""
    role, text = history[-1]
    name, _, argument = text.partition(" ")
    if role == "user" and name in ("run", "fetch"):
        yield ToolCall(name, argument)
        return
    for word in text.split():
        # A real SDK waits on a socket here, from which `interrupt_sockets` frees it.
        to_thread.sleep(3600 if word == "hang" else 0.02)
        yield word.upper() + " "


async def shell_tool(command):
    """Run a command. Nothing that it starts outlives this call, however that ends."""
    start = partial(
        run_process,
        command,
        shell=True,
        check=False,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    # We read the output ourselves, so that the model sees it after a timeout too.
    output = b""
    async with AsyncExitStack() as pipes:
        with trio.move_on_after(TOOL_SECONDS) as limit:
            async with trio.open_nursery() as nursery:
                process = await nursery.start(start)
                # Closed last, or a program that reports its cleanup would get SIGPIPE.
                await pipes.enter_async_context(process.stdout)
                async for chunk in process.stdout:
                    output = (output + chunk)[-TOOL_BYTES:]
    status = "timed out" if limit.cancelled_caught else f"status {process.returncode}"
    return f"{output.decode(errors='replace')}\n({status})"


def fetch(url):
    if not url.startswith(("http://", "https://")):
        raise ValueError("the URL must begin with http:// or https://")
    with urllib.request.urlopen(url) as response:
        return response.read(TOOL_BYTES).decode(errors="replace")


async def fetch_tool(url):
    """Call a blocking client. A cancel frees its thread and closes its connection."""
    try:
        with trio.fail_after(TOOL_SECONDS):
            return await to_thread.run_sync(fetch, url, interrupt_sockets=True)
    except (OSError, ValueError, http.client.HTTPException, trio.TooSlowError) as error:
        return f"(failed: {error!r})"


async def call_tool(call, lines):
    if call.name == "fetch":
        return await fetch_tool(call.argument)
    await to_thread.print(f"[run {call.argument!r}? y, or say why not] ", end="")
    answer = await lines.receive()
    if answer != "y":
        return f"(refused: {answer})"
    return await shell_tool(call.argument)


async def show_reply(history, token, stall_seconds):
    """Stream one reply of the model to the screen, and return its tool calls."""
    text, calls = "", []
    async with (
        stall_watchdog(token, stall_seconds, reason=STALLED) as watchdog,
        to_thread.wrap_iterator(stream_reply(history), interrupt_sockets=True) as reply,
    ):
        async for piece in reply:
            with watchdog.paused():  # a slow screen is no stall of the model's
                if isinstance(piece, ToolCall):
                    calls.append(piece)
                else:
                    text += piece
                    await to_thread.print(piece, end="")
    history.append(("model", text))
    return calls


async def run_turn(history, lines, stall_seconds):
    token = CancelToken()
    message = None
    with cancel_on_signals(token, signal.SIGINT):
        with token.move_on_cancel() as scope:
            await to_thread.print("> ", end="")
            message = await lines.receive()
            history.append(("user", message))
            while calls := await show_reply(history, token, stall_seconds):
                for call in calls:
                    history.append(("tool", await call_tool(call, lines)))

        if not scope.cancelled_caught:
            await to_thread.print("[done]")
        elif token.reason == STALLED:
            await to_thread.print(f"[stalled: no reply for {stall_seconds:g} s]")
        elif message is not None:
            await to_thread.print("[interrupted]")
        else:
            await to_thread.print("[Ctrl-D quits]")


async def read_lines(lines):
    # Read during turns too: Ctrl-C makes a terminal drop the lines nobody has read.
    with lines, suppress(EOFError):
        while True:
            try:
                await lines.send(await to_thread.input())
            except ValueError as error:  # such as a paste that the terminal has cut
                await to_thread.print(f"[line ignored: {error}]")


async def main(stall_seconds):
    history = []
    send, lines = trio.open_memory_channel(100)
    # SIGTERM and a closing terminal end the program, once they have stopped the tools.
    # So would Ctrl-C, but each turn takes the first one for itself.
    shutdown = CancelToken()
    with cancel_on_signals(shutdown), shutdown.move_on_cancel():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_lines, send)
            try:
                while True:
                    await run_turn(history, lines, stall_seconds)
            except trio.EndOfChannel:
                await to_thread.print("[bye]")


if __name__ == "__main__":
    trio.run(main, float(sys.argv[1]) if len(sys.argv) > 1 else 3.0)
