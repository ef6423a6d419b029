"""A loopback server of photos with ETags, which counts the bytes that it sends."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.scale.data import photo

FETCH = {"allow_private": True}


class PhotoServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bits_per_second: float | None = None  # of bodies, over all connections
        self.body_bytes = 0
        self._free_at = 0.0
        self._lock = threading.Lock()

    def wait_to_send(self, size: int) -> None:
        with self._lock:
            self.body_bytes += size
            if not self.bits_per_second:
                return
            now = time.monotonic()
            self._free_at = max(self._free_at, now) + size * 8 / self.bits_per_second
            wait = self._free_at - now
        time.sleep(wait)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: PhotoServer

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        number = int(self.path.removeprefix("/").removesuffix(".jpg"))
        etag = f'"{number}"'
        is_known = self.headers["If-None-Match"] == etag
        self.send_response(304 if is_known else 200)
        self.send_header("ETag", etag)
        if is_known:
            self.end_headers()
            return
        body = photo(number)
        self.server.wait_to_send(len(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details: object) -> None:
        """It would print a line for each request."""


@contextmanager
def serving_photos() -> Iterator[PhotoServer]:
    with PhotoServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
