"""Ctrl-C loses no data that a call has already taken."""

import io
import signal
import sys
from functools import partial

import pytest
import trio

from trio_abandon import to_thread

LINES = ["a\n", "b\n", "c\n"]


def reader(monkeypatch):
    return to_thread.wrap_reader(io.BytesIO("".join(LINES).encode()), chunk_size=2)


def stdin(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(LINES)))
    return to_thread.stdin()


def iterator(monkeypatch):
    return to_thread.wrap_iterator(LINES)


WAYS = {
    "async for over a reader": lambda patch: partial(anext, reader(patch)),
    "readline": lambda patch: reader(patch).readline,
    "async for over an iterator": lambda patch: partial(anext, iterator(patch)),
    "async for over stdin": lambda patch: partial(anext, stdin(patch)),
    "input": lambda patch: stdin(patch) and to_thread.input,
}


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_as_the_data_is_on_its_way_out(way, monkeypatch):
    """Trio protects a frame if it protects its caller, so try the outermost one."""
    read, received, pressed = WAYS[way](monkeypatch), [], []
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def profile(frame, event, value):
        if (
            event == "return"
            and isinstance(value, (str, bytes))
            and not pressed
            and frame.f_back.f_code is main.__code__
        ):
            pressed.append(True)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    async def main():
        while len(received) < 2:
            try:
                received.append(await read())
            except KeyboardInterrupt:
                received.append("interrupted")

    sys.setprofile(profile)
    try:
        trio.run(main)
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    assert pressed
    assert received[0] in ("a", "a\n", b"a\n")
    assert received[1] == "interrupted"
