"""Loopback servers for real clients, and a relay that makes any server go silent."""

import contextlib
import http.server
import json
import select
import socket
import socketserver
import struct
import threading

import h2.config
import h2.connection
import h2.events
import h2.exceptions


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


class Http2(socketserver.BaseRequestHandler):
    """Answers each whole request with ``server.answer(path)``, or never if it is None.

    It adds each path to ``server.paths``, and each reset stream's to ``server.resets``.
    """

    def handle(self):
        config = h2.config.H2Configuration(client_side=False, header_encoding="ascii")
        self.h2, self.paths, self.unsent = h2.connection.H2Connection(config), {}, {}
        self.h2.initiate_connection()
        while data := self.receive():
            for event in self.h2.receive_data(data):
                # The same read may have held a reset of the event's stream.
                with contextlib.suppress(h2.exceptions.StreamClosedError):
                    self.on_event(event)
            for stream in list(self.unsent):
                self.send_body(stream)
            self.request.sendall(self.h2.data_to_send())

    def receive(self):
        # httpcore's upload waits for the next frame, even if another thread has just
        # read the one that opened its window. So there must always be a next one.
        self.request.settimeout(0.05)
        while True:
            try:
                return self.request.recv(65536)
            except TimeoutError:
                self.h2.ping(bytes(8))
                self.request.sendall(self.h2.data_to_send())

    def on_event(self, event):
        stream = getattr(event, "stream_id", None)
        if isinstance(event, h2.events.RequestReceived):
            self.paths[stream] = dict(event.headers)[":path"]
            self.server.paths.append(self.paths[stream])
        elif isinstance(event, h2.events.DataReceived):
            self.h2.acknowledge_received_data(event.flow_controlled_length, stream)
        elif isinstance(event, h2.events.StreamReset):
            self.server.resets.append(self.paths[stream])
            self.unsent.pop(stream, None)
        elif isinstance(event, h2.events.StreamEnded):
            body = self.server.answer(self.paths[stream])
            if body is not None:
                self.h2.send_headers(stream, [(":status", "200")])
                self.unsent[stream] = memoryview(body)

    def send_body(self, stream):
        body = self.unsent.pop(stream)
        while size := min(len(body), self.h2.local_flow_control_window(stream), 16384):
            self.h2.send_data(stream, bytes(body[:size]))
            body = body[size:]
        if body:
            self.unsent[stream] = body
        else:
            self.h2.end_stream(stream)
