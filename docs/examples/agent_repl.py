"""A prompt loop over a blocking SDK, where every way to end a turn has its own name.

Type anything to have it streamed back. A message with the word "hang" stalls there.
Ctrl-C stops the turn, and Ctrl-D ends the program. The optional argument is the number
of seconds of silence that count as a stall.
"""

import signal
import sys
import time

import trio

from trio_abandon import CancelToken, cancel_on_signals, stall_watchdog, to_thread

STALLED = "stalled"


def stream_reply(message):
    """Stands in for an SDK that blocks, and knows nothing of Trio or cancellation."""
    for word in message.split():
        time.sleep(3600 if word == "hang" else 0.1)
        yield word.upper()


async def run_turn(message, token, stall_seconds):
    async with (
        stall_watchdog(token, stall_seconds, reason=STALLED) as watchdog,
        to_thread.wrap_iterator(stream_reply(message)) as reply,
    ):
        async for word in reply:
            watchdog.feed()
            await to_thread.print(word, end=" ")


async def read_messages(messages):
    # Read during turns too: Ctrl-C makes a terminal drop the lines nobody has read.
    with messages:
        try:
            while True:
                await messages.send(await to_thread.input())
        except EOFError:
            pass


async def prompt_and_answer(messages, stall_seconds):
    token = CancelToken()
    message = None
    with cancel_on_signals(token, signal.SIGINT):
        with token.move_on_cancel() as scope:
            await to_thread.print("> ", end="")
            message = await messages.receive()
            await run_turn(message, token, stall_seconds)

        if not scope.cancelled_caught:
            await to_thread.print("[done]")
        elif token.reason == STALLED:
            await to_thread.print(f"[stalled: no reply for {stall_seconds:g} s]")
        elif message is not None:
            await to_thread.print("[interrupted]")
        else:
            await to_thread.print("[Ctrl-D quits]")


async def main(stall_seconds):
    send, receive = trio.open_memory_channel(100)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(read_messages, send)
        try:
            while True:
                await prompt_and_answer(receive, stall_seconds)
        except trio.EndOfChannel:
            await to_thread.print("[bye]")


if __name__ == "__main__":
    trio.run(main, float(sys.argv[1]) if len(sys.argv) > 1 else 3.0)
