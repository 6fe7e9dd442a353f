"""`Library`: the parts of httpx or httpx2 that the transport needs."""

from __future__ import annotations

from types import ModuleType

from ._read_ahead import ReadAhead


class Library:
    """The two have the same names, and each accepts only its own classes."""

    def __init__(self, module: ModuleType) -> None:
        self.name = module.__name__
        self.base_transport = module.AsyncBaseTransport
        self.default_transport = module.AsyncHTTPTransport
        self.in_memory_body = module.ByteStream
        self.read_ahead: type[ReadAhead] = type(
            "ReadAhead", (ReadAhead, module.AsyncByteStream), {}
        )
        # What another attempt might not meet. A bad URL or header would fail again.
        self.transient_errors: tuple[type[Exception], ...] = (
            module.TimeoutException,
            module.NetworkError,
            module.ProxyError,
            module.RemoteProtocolError,
        )
