"""A keep-alive HTTP server for the soak's pooled client, in a process of its own."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer


class Echo(StreamRequestHandler):
    """Answers ``GET /<milliseconds>/<text>`` with the text, that much later."""

    def handle(self):
        with suppress(OSError):
            while request := self.rfile.readline():
                while self.rfile.readline().strip():
                    pass
                _, delay, text = request.split()[1].split(b"/")
                time.sleep(int(delay) / 1000)
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(text)
                self.wfile.write(head + text)


class Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


@contextmanager
def backend():
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.terminate()


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Echo) as server:
        print(server.server_address[1], flush=True)
        server.serve_forever()
