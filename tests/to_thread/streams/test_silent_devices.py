"""Files whose silence looks like their end, or like an error."""

import os
import socket
import ssl
import threading

import pytest
import trio
import trustme

from tests.helpers import PATIENCE, posix_only
from trio_abandon.to_thread import wrap_reader, wrap_writer


async def assert_silent(reader):
    with trio.move_on_after(0.03) as scope:
        await reader.receive_some()
    assert scope.cancelled_caught


@posix_only
@pytest.mark.parametrize("timeout", [0, 0.005, None])
async def test_a_serial_port(timeout):
    serial = pytest.importorskip("serial")

    master, slave = os.openpty()
    with open(master, "wb", 0) as device, open(slave):
        port = serial.Serial(os.ttyname(slave), timeout=timeout)
        async with wrap_reader(port) as reader:
            await assert_silent(reader)
            device.write(b"a few bytes\n")
            assert await reader.readline() == b"a few bytes\n"


@pytest.fixture(scope="module")
def contexts():
    authority = trustme.CA()
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("localhost").configure_cert(server)
    authority.configure_trust(client)
    return server, client


@pytest.mark.parametrize("buffering", [0, -1])
async def test_non_blocking_tls(contexts, buffering):
    # Not a socketpair: newer OpenSSLs answer a bare close, which gives EPIPE there.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        right = socket.create_connection(listener.getsockname())
        left, _ = listener.accept()
    later = {"do_handshake_on_connect": False}
    with (
        contexts[0].wrap_socket(left, server_side=True, **later) as server,
        contexts[1].wrap_socket(right, server_hostname="localhost", **later) as client,
    ):
        (thread := threading.Thread(target=server.do_handshake)).start()
        client.do_handshake()
        thread.join()
        server.setblocking(False)
        client.setblocking(False)
        reader = wrap_reader(client.makefile("rb", buffering))
        writer = wrap_writer(server.makefile("wb", buffering))
    async with reader:
        async with writer:
            await assert_silent(reader)
            await writer.send_all(line := bytes(2_000_000) + b"\n")
            with trio.fail_after(PATIENCE):
                assert await reader.readline() == line
        assert await reader.receive_some() == b""
