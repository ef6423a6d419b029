"""A loopback server that misbehaves on request, and notes every request."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.media import photo


class Handler(BaseHTTPRequestHandler):
    """The path is /BEHAVIOUR/SEED.png."""

    def do_GET(self):
        behaviour, name = self.path.split("?")[0].split("/")[-2:]
        self.server.requests.append((behaviour, time.monotonic(), self.headers))
        self.image = photo(int(name.split(".")[0]))
        self.is_first = len(self.server.times(behaviour)) == 1
        with suppress(OSError):
            getattr(self, behaviour)()

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def drip(self):
        while not self.server.closing.wait(0.05):
            self.wfile.write(b"x")

    def ok(self):
        self.reply(200, self.image)

    def missing(self):
        self.reply(404, b"the page's own words")

    def busy_once(self):
        if self.is_first:
            self.reply(429, Retry_After=1)
        else:
            self.ok()

    def busy(self):
        self.reply(429)

    def busy_for_a_day(self):
        self.reply(503, Retry_After=86_400)

    def cut_once(self):
        if self.is_first:
            self.reply(200, self.image[:50], Content_Length=len(self.image))
        else:
            self.ok()

    def stalled(self):
        self.reply(200, self.image[:50], Content_Length=len(self.image))
        self.server.closing.wait()

    def endless(self):
        self.reply(200, Content_Length=None)
        while True:
            self.wfile.write(bytes(1 << 16))

    def dripping(self):
        self.reply(200, Content_Length=None)
        self.drip()

    def moved(self):
        self.reply(302, Location=self.path.replace("moved", "ok"))

    def moved_with_an_open_body(self):
        self.reply(
            302, Location=self.path.replace("moved_with_an_open_body", "ok"), Content_Length=None
        )
        self.drip()

    def busy_with_an_open_body(self):
        self.reply(429, Content_Length=None)
        self.drip()

    def circling(self):
        self.reply(302, Location=self.path)

    def to_a_file(self):
        self.reply(302, Location="file:///nowhere/0.png")

    def to_another_host(self):
        self.reply(302, Location=f"http://127.0.0.1:{self.server.server_port}/ok/0.png")

    def together(self):
        self.server.meeting.wait(20)
        self.ok()

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = []
        self.connections = 0
        self.closing = threading.Event()
        self.meeting = threading.Barrier(4)

    def verify_request(self, request, address):
        self.connections += 1
        return True

    def url(self, behaviour, seed=0, host="127.0.0.1"):
        return f"http://{host}:{self.server_port}/{behaviour}/{seed}.png"

    def times(self, behaviour):
        return [moment for name, moment, _ in self.requests if name == behaviour]


@contextmanager
def serving(tls=None):
    with Server() as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
