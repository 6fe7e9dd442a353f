"""What ASGI cannot ask of Hypercorn 0.18, done through its internals.

It all needs the server's own ``send``, a method of its object for the request. Given
any other, or a Hypercorn that has changed, the functions do nothing and return false.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import trio

from ._types import Send

_INTERNAL_ERROR, _CANCEL = 2, 8  # HTTP/2's error codes


def stream_of(send: Send) -> Any:
    """Hypercorn's object for the request, or ``None``."""
    stream = getattr(send, "__self__", None)
    ours = type(stream).__module__ == "hypercorn.protocol.http_stream"
    return stream if ours else None


class _EndedStream:
    async def handle(self, event: object) -> None:
        pass


class _Streams(dict[int, object]):
    def __missing__(self, stream_id: int) -> _EndedStream:
        return _EndedStream()


def mend_http2(send: Send) -> bool:
    """Mend two faults of this HTTP/2 connection, which a cancelled request runs into.

    When request body arrives after its response, Hypercorn looks up a stream that it
    has forgotten, and the `KeyError` ends the whole server: a 504 during an upload is
    enough. And when the client leaves, a send that waits for it is never woken.
    """
    try:
        protocol = stream_of(send).send.__self__
        if type(protocol.streams) is dict:
            protocol.handle = partial(
                _handle, protocol, protocol.handle, protocol.stream_buffers
            )
            protocol.streams = _Streams(protocol.streams)
    except AttributeError:
        return False
    return type(protocol.streams) is _Streams


async def _handle(protocol: Any, handle: Send, buffers: Any, event: object) -> None:
    await handle(event)
    if protocol.closed:
        for buffer in list(buffers.values()):
            await buffer.close()


async def break_off(send: Send, http2: bool) -> bool:
    """Close the connection, or reset the HTTP/2 stream, of a response that has begun.

    Hypercorn closes only once the app has returned, and never resets: an HTTP/2
    client would wait for the rest for as long as its connection stays busy.
    """
    stream = stream_of(send)
    try:
        if stream.state.name == "REQUEST":
            return False  # it refused the app's headers, and will answer 500 itself
        if http2:
            await _reset(stream, _CANCEL)
    except Exception:  # it has changed, or h2 says that the connection is closing
        return False
    await send(None)  # what Hypercorn does itself when an app returns
    return True


async def reset_unfinished(send: Send, patience: float) -> None:
    """Reset the HTTP/2 stream of an app that has ended halfway through its response.

    What the app did send, which may explain why, gets `patience` seconds to go first.
    """
    stream = stream_of(send)
    try:
        if stream.state.name == "REQUEST":
            return  # as in `break_off`
        buffer = stream.send.__self__.stream_buffers[stream.stream_id]
        if buffer.buffer:
            with trio.move_on_after(patience):
                await buffer.drain()
        await _reset(stream, _INTERNAL_ERROR)
    except Exception:  # as in `break_off`, or the client has reset the stream first
        pass


async def _reset(stream: Any, code: int) -> None:
    protocol = stream.send.__self__
    state = protocol.connection.streams.get(stream.stream_id)
    if state is not None and not state.closed and not protocol.closed:
        protocol.connection.reset_stream(stream.stream_id, code)
        # The sending task forgets a closed buffer when it next looks at it.
        await protocol.stream_buffers[stream.stream_id].close()
        await protocol._window_updated(stream.stream_id)
        await protocol._flush()
