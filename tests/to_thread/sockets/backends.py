"""Loopback servers for real clients, and a relay that makes any server go silent."""

import contextlib
import http.server
import json
import select
import socket
import socketserver
import struct
import threading


@contextlib.contextmanager
def running(handler, tls=None, **attributes):
    """Serve `handler` with a thread for each connection. Yields the server."""

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 256

        def finish_request(self, request, address):
            with contextlib.suppress(OSError):  # clients hang up, as they should
                request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if tls is not None:
                    request = tls.wrap_socket(request, server_side=True)
                with request:
                    handler(request, address, self)

    with Server(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, port=server.server_address[1])
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def relay(port):
    """Passes everything on to `port`, but for the next request once `silent` is set."""
    events = {name: threading.Event() for name in ["silent", "swallowed", "hung_up"]}
    return running(_Relay, upstream=port, **events)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client, relay = self.request, self.server
        with socket.create_connection(("127.0.0.1", relay.upstream)) as upstream:
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return None
                if source is client and relay.silent.is_set():
                    return self.swallow()
                (upstream if source is client else client).sendall(data)

    def swallow(self):
        self.server.silenced = self.request
        self.server.silent.clear()
        self.server.swallowed.set()
        with contextlib.suppress(ConnectionError):
            while self.request.recv(65536):
                pass
        self.server.hung_up.set()


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


class Json(http.server.BaseHTTPRequestHandler):
    """Answers anything with an empty list of models and of tables, and keeps alive."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer()

    do_POST = do_GET

    def answer(self):
        body = json.dumps({"data": [], "TableNames": []}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class Model(Json):
    """Holds each POST until the client leaves, after one chunk if it asks for a stream.

    The server needs a `requests` list, and the events `stalled` and `hung_up`.
    """

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.held = self.request
        self.server.requests.append(request)
        if request.get("stream"):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            chunk = {"choices": [{"index": 0, "delta": {"content": "Once"}}]}
            event = f"data: {json.dumps(chunk)}\n\n"
            self.wfile.write(f"{len(event):x}\r\n{event}\r\n".encode())
        self.server.stalled.set()
        with contextlib.suppress(ConnectionError):
            self.rfile.read()
        self.server.hung_up.set()


def model_server():
    events = {name: threading.Event() for name in ["stalled", "hung_up"]}
    return running(Model, requests=[], **events)


class MySql(socketserver.StreamRequestHandler):
    """Greets with protocol 10, and answers OK to the login and to every command."""

    def handle(self):
        capabilities = 0x0200 | 0x8000  # protocol 4.1, and its password scramble
        details = struct.pack("<HBHHB10x", capabilities, 45, 2, 0, 0)
        self.send(0, b"\x0a8.0.0\0\1\0\0\0" + b"s" * 8 + b"\0" + details + b"s" * 13)
        while header := self.rfile.read(4):
            self.rfile.read(int.from_bytes(header[:3], "little"))
            self.send(header[3] + 1, b"\0\0\0\2\0\0\0")

    def send(self, number, payload):
        self.wfile.write(len(payload).to_bytes(3, "little") + bytes([number]) + payload)
