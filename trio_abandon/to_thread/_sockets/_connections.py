"""What is done to a socket: hanging up, polling it, and leaving an HTTP/2 stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import select
import socket
import ssl
import struct
import sys
from types import FrameType
from typing import Any

from ._linux import CAN_LOOK, reset_steps

_CANCEL = 0x8  # HTTP/2's error code for a stream that is no longer needed


def hang_up(sock: socket.socket) -> None:
    """Shut `sock` down, which wakes a thread that waits on it. Its owner closes it."""
    # It may be closed, or not connected yet.
    with contextlib.suppress(OSError):
        # Not `ssl.SSLSocket.shutdown`, which drops the TLS state under the reader.
        socket.SocketType.shutdown(sock, socket.SHUT_RDWR)
    if sys.platform == "win32":
        # There, a read that has begun outlasts a shutdown until the peer answers.
        ctypes.WinDLL("kernel32").CancelIoEx(ctypes.c_ssize_t(sock.fileno()), None)


def reset_on_close(sock: socket.socket) -> bool:
    """Have the peer see a reset and not an end. False unless `sock` is open TCP.

    FTP, for one, would store the part of an upload that came before a clean end.
    """
    linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
    try:
        # A reset drops what is unsent. So send the short messages that TCP is holding
        # back to join them up, as one of them may release a lock.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    except OSError:
        return False
    return True


def break_off(sock: socket.socket) -> bool:
    """`reset_on_close`, or on Linux reset at once. True if it did the latter."""
    if not (reset_on_close(sock) and CAN_LOOK):
        return False
    return bool(list(reset_steps(functools.partial(socket.SocketType.fileno, sock))))


def is_ready(sock: socket.socket, *, to_send: bool, timeout: float = 0) -> bool:
    """Whether a read or a send would return at once, be it with an error."""
    if not to_send and isinstance(sock, ssl.SSLSocket) and sock.pending():
        return True
    try:
        if sys.platform == "win32":
            reads, sends = ([], [sock]) if to_send else ([sock], [])
            return any(select.select(reads, sends, [sock], timeout))
        poll = select.poll()  # `select` takes no descriptor above 1,023
        poll.register(sock, select.POLLOUT if to_send else select.POLLIN)
        return bool(poll.poll(timeout * 1000))
    except (OSError, ValueError):  # it is closed
        return True


def has_kernel_timeout(sock: socket.socket) -> bool:
    """Whether ``SO_RCVTIMEO`` is set, which ``gettimeout`` does not show."""
    try:
        return any(sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16))
    except OSError:
        return False


def is_http2(sock: socket.socket) -> bool:
    """Whether this thread is using `sock` for HTTP/2, which other threads may share.

    TLS says so. Without it, or inside a proxy's TLS, only the caller can tell us.
    """
    if isinstance(sock, ssl.SSLSocket) and sock.selected_alpn_protocol() == "h2":
        return True
    return _httpcore_frame("_read_incoming_data", "_write_outgoing_data") is not None


def reset_http2_stream() -> None:
    """Tell the server that the httpx request which this thread reads is cancelled.

    httpcore would only forget its stream. The server would go on sending, and httpcore
    would never give that data's share of the flow-control window back, so in the end
    the connection's other requests would get nothing. There is no public way.
    """
    frame = _httpcore_frame("_receive_response", "_receive_response_body")
    frame = frame or _httpcore_frame("_send_request_body")
    if frame is None:
        return
    # If the connection is broken, it tells each request that still uses it.
    with contextlib.suppress(Exception):
        variables: dict[str, Any] = frame.f_locals
        connection = variables["self"]
        connection._h2_state.reset_stream(variables["stream_id"], _CANCEL)
        connection._write_outgoing_data(variables["request"])


def _httpcore_frame(*functions: str) -> FrameType | None:
    """This thread's frame in one of the methods of httpcore's HTTP/2 connection."""
    if "h2" not in sys.modules:
        return None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in functions:
            module = frame.f_globals.get("__name__")
            if module in ("httpcore._sync.http2", "httpcore2._sync.http2"):
                break
        frame = frame.f_back
    return frame
