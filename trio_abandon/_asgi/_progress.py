"""How far a response has got, going by the messages that the app has sent."""

from __future__ import annotations

import math

from ._types import Message

#: The messages that carry the body, ASGI's extensions included.
BODY_TYPES = {
    "http.response.body",
    "http.response.pathsend",
    "http.response.zerocopysend",
}


class Progress:
    __slots__ = ("_missing", "_needs_end", "_trailers", "begun", "complete", "ended")

    def __init__(self, method: str, http2: bool) -> None:
        self._missing = 0 if method == "HEAD" else math.inf
        # An HTTP/2 client may wait for its stream's end. And after the headers of a
        # HEAD, a framework goes on to make the whole body, which may be endless.
        self._needs_end = http2 or method == "HEAD"
        self._trailers = False
        #: It is too late for another status.
        self.begun = False
        #: The client has all that it waits for, and may hang up. With a stated length
        #: or no body, that can be before the app's last message.
        self.complete = False
        #: The app has sent its last message.
        self.ended = False

    def meets_deadline(self) -> bool:
        return self.ended if self._needs_end else self.complete

    def record(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            self._trailers = message.get("trailers", False)
            self._missing = min(self._missing, _body_length(message))
        elif kind in BODY_TYPES:
            self._missing -= len(message.get("body", b""))
            self.ended = not (message.get("more_body", False) or self._trailers)
        elif kind == "http.response.trailers":
            self.ended = not message.get("more_trailers", False)
        else:
            return  # such as an early hint or a push
        self.begun = True
        self.complete = self.ended or (self._missing <= 0 and not self._trailers)


def _body_length(start: Message) -> float:
    if start["status"] in (204, 304):
        return 0
    headers = start.get("headers")
    if isinstance(headers, (list, tuple)):  # an iterator is for the server to use up
        for name, value in headers:
            if name.lower() == b"content-length" and value.isdigit():
                return int(value)
    return math.inf
