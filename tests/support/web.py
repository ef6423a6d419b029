"""Loopback servers that misbehave on request, and note every request."""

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

    def __init__(self, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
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


class SiteHandler(Handler):
    """Serves a site's pages on kept connections, and answers conditional requests."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site = self.server
        path = self.path.split("?")[0]
        site.requests.append((path, time.monotonic(), self.headers))
        with suppress(OSError):
            with site.counting():
                fault = site.faults.get(path, site.fault)
                if callable(fault):
                    fault = fault()
            self.close_connection = fault in ("silent", "broken")
            if fault == "silent":
                site.closing.wait()
            elif isinstance(fault, int):
                self.reply(fault, Retry_After=site.retry_after)
            elif not fault:
                self.serve(*site.pages[path])

    do_HEAD = do_GET

    def serve(self, body, headers):
        etag = headers.get("ETag")
        date = headers.get("Last_Modified")
        is_same = etag and self.headers["If-None-Match"] == etag
        is_same = is_same or (date and self.headers["If-Modified-Since"] == date)
        if "Location" in headers:
            self.reply(302, **headers)
        elif is_same and self.server.takes_conditions:
            self.reply(304, Content_Length=None, **headers)
        elif self.command == "HEAD":
            self.reply(200, Content_Length=len(body), **headers)
        else:
            self.server.bodies_sent += 1
            self.reply(200, body, **headers)


class Site(Server):
    """A fault is a status, "silent", "broken", None, or a function that gives one of these."""

    def __init__(self):
        super().__init__(SiteHandler)
        self.pages = {}
        self.fault = None
        self.faults = {}  # of single paths
        self.retry_after = None
        self.takes_conditions = True
        self.bodies_sent = 0
        self.most_at_once = 0
        self._at_once = 0
        self._lock = threading.Lock()

    def put(self, name, body, **headers):
        """Gives the page's URL."""
        self.pages[f"/{name}"] = (body, headers)
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def put_many(self, count, prefix=""):
        names = [f"{prefix}{number}" for number in range(count)]
        return [self.put(name, name.encode(), ETag=f'"{name}"') for name in names]

    @contextmanager
    def counting(self):
        with self._lock:
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        yield
        with self._lock:
            self._at_once -= 1

    def handle_error(self, request, address):
        """A client may hang up on a kept connection."""


@contextmanager
def serving(tls=None, server=None):
    with server or Server() as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
