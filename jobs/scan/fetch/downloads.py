"""Fetches the URLs in cells ahead of the scan, several at once, and each only once in a run."""

import re
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from multiprocessing import TimeoutError as StillRunning
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any
from urllib.parse import urlsplit

from blake3 import blake3

from mmbatch.jobs.scan.fetch.addresses import HOW_TO_ALLOW, public_addresses
from mmbatch.jobs.scan.fetch.http import PIECE_BYTES, HttpClient, too_slow
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import START_BYTES
from mmbatch.pipeline.scratch import scratch_database
from mmbatch.pipeline.settings import Limits

# What follows these names a bucket or a file, never a host that the cell could choose.
WITHOUT_HOST = re.compile(r"s3a?|gc?s|az|abfss?|adl|oss|oci|hf|memory|file|local|zip|tar")
WITH_HOST = re.compile(r"s?ftp|ssh|smb|hdfs")


class Downloads:
    """Content waits on disk until it is released. Digests and failures are kept for the run."""

    def __init__(self, settings: FetchSettings, limits: Limits) -> None:
        self._settings = settings
        self._http = HttpClient(settings)
        self._max_bytes = int(min(limits.bytes, settings.bytes))
        self._max_bytes_key = "limits.bytes" if limits.bytes < settings.bytes else "fetch.bytes"
        # Unlike an executor's, these threads don't hold up the exit after Ctrl-C.
        self._pool = ThreadPool(settings.connections)
        self._running: dict[str, AsyncResult[Digest]] = {}
        self._lock = threading.Lock()
        self._database = scratch_database(
            """
            CREATE TABLE outcomes (url BLOB PRIMARY KEY, digest BLOB, error TEXT) WITHOUT ROWID;
            CREATE TABLE starts (url BLOB PRIMARY KEY, start BLOB) WITHOUT ROWID;
            CREATE TABLE pieces (url BLOB, piece BLOB); CREATE INDEX by_url ON pieces (url)
            """
        )

    def start(self, url: str) -> None:
        if url not in self._running and not self._outcome(url):
            self._running[url] = self._pool.apply_async(self._download, [url])

    def digest(self, url: str) -> Digest:
        self.start(url)
        if url in self._running:
            self._wait_for(url)
        digest, cause = self._outcome(url)[0]
        if cause:
            raise RowError(cause)
        return Digest(digest)

    def first_bytes(self, url: str) -> bytes:
        """Of a URL whose digest is known. They outlast its release."""
        return bytes(self._execute("SELECT start FROM starts WHERE url = ?", url)[0][0])

    def content(self, url: str) -> bytes:
        """What was released is fetched again. Empty if that fails."""
        pieces = self._stored_pieces(url)
        if not pieces:
            try:
                self._download(url)
            except RowError:
                return b""
            pieces = self._stored_pieces(url)
        return b"".join(pieces)

    def release(self, urls: Iterable[str]) -> None:
        for url in urls:
            self._execute("DELETE FROM pieces WHERE url = ?", url)

    def close(self) -> None:
        self._http.close()
        self._pool.terminate()
        with self._lock:
            self._database.close()

    def _wait_for(self, url: str) -> None:
        """Records how a running download ends."""
        digest = None
        cause = None
        try:
            digest = self._running.pop(url).get(self._settings.total_seconds + 1)
        except RowError as error:
            cause = str(error)
        except StillRunning:
            cause = too_slow(self._settings)
        self._execute("INSERT INTO outcomes VALUES (?, ?, ?)", url, digest, cause)

    def _download(self, url: str) -> Digest:
        try:
            if url.lower().startswith(("http://", "https://")):
                return self._http.fetch(url, partial(self._receive, url))
            return self._receive(url, self._from_filesystem(url), stated_size=None)
        except RowError:
            self.release([url])
            raise

    def _receive(self, url: str, pieces: Iterator[bytes], stated_size: int | None) -> Digest:
        self.release([url])  # what an earlier try left
        hasher = blake3()
        size = 0
        start = b""
        for piece in pieces:
            start += piece[: START_BYTES - len(start)]
            size += len(piece)
            if max(size, stated_size or 0) > self._max_bytes:
                raise RowError(f"the download is over {self._max_bytes_key} ({self._max_bytes})")
            hasher.update(piece)
            self._execute("INSERT INTO pieces VALUES (?, ?)", url, piece)
        if not size:
            raise RowError("the file is empty")
        self._execute("INSERT OR REPLACE INTO starts VALUES (?, ?)", url, start)
        return Digest(hasher.digest())

    def _from_filesystem(self, url: str) -> Iterator[bytes]:
        import fsspec

        protocol = url.partition(":")[0]
        deadline = time.monotonic() + self._settings.total_seconds
        try:
            if not self._settings.allow_private:
                for link in url.split("::"):
                    _check_link(link)
            filesystem, path = fsspec.core.url_to_fs(url)
            with filesystem.open(path, "rb") as stream:
                while piece := stream.read(8 * PIECE_BYTES):
                    if time.monotonic() > deadline:
                        raise RowError(too_slow(self._settings))
                    yield piece
        except RowError:
            raise
        except ImportError as error:
            raise RowError(f"a {protocol} URL needs another package: {error}") from None
        except Exception as error:  # its text may repeat the URL, secrets and all
            raise RowError(f"the {protocol} URL can't be read ({type(error).__name__})") from None

    def _outcome(self, url: str) -> list[tuple[bytes, str]]:
        return self._execute("SELECT digest, error FROM outcomes WHERE url = ?", url)

    def _stored_pieces(self, url: str) -> list[bytes]:
        rows = self._execute("SELECT piece FROM pieces WHERE url = ? ORDER BY rowid", url)
        return [piece for (piece,) in rows]

    def _execute(self, query: str, url: str, *values: object) -> list[Any]:
        """The query's first parameter is the URL's hash."""
        key = blake3(url.encode(errors="surrogatepass")).digest(16)
        with self._lock:
            return self._database.execute(query, (key, *values)).fetchall()


def _check_link(link: str) -> None:
    """fsspec makes its own connections, so what it may reach is settled before it starts."""
    protocol = link.partition("://")[0]
    if WITH_HOST.fullmatch(protocol):
        try:
            public_addresses(urlsplit(link).hostname or "localhost")
        except socket.gaierror:
            raise RowError(f"the host of the {protocol} URL can't be found") from None
    elif not (WITHOUT_HOST.fullmatch(protocol) or link.startswith("/")):
        raise RowError(
            f"where this {protocol.partition(':')[0]:.20} URL leads can't be checked; "
            f"to fetch it all the same, {HOW_TO_ALLOW}"
        )
