"""Orders all requests so that those which share media or a prefix are neighbours."""

import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.source import Source
from mmbatch.pipeline.request import Item, Request
from mmbatch.pipeline.scratch import scratch_database

SHARD_REQUESTS = 256
SHARD_BYTES = 64 << 20
BLOB_BYTES = 256 << 20  # SQLite holds no value over 1 GB


class Plan:
    """Filled in one pass over the input, then read in shards by any number of threads.

    It keeps one copy of each distinct request and item, on disk. Files are read where they are.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database = scratch_database(
            """
            CREATE TABLE requests (hash BLOB UNIQUE, sort_key BLOB, record BLOB);
            CREATE TABLE sources (digest BLOB PRIMARY KEY, size INTEGER, path BLOB) WITHOUT ROWID;
            CREATE TABLE contents (digest BLOB, content BLOB);
            CREATE INDEX contents_by_digest ON contents (digest)
            """
        )
        self._sorted: Iterator[Request] | None = None
        self._next: Request | None = None
        self.request_count = 0
        self.source_count = 0

    def add(self, request: Request, sources: dict[Digest, Source]) -> None:
        added = self._database.execute(
            "INSERT OR IGNORE INTO requests VALUES (?, ?, ?)",
            (request.hash, sort_key(request), request.to_bytes()),
        )
        self.request_count += added.rowcount
        for digest, source in sources.items():
            self._add_source(digest, source)

    def source(self, digest: Digest) -> Source:
        with self._lock:
            _, path = self._size_and_path(digest)
            if path is not None:
                return Path(path.decode())
            query = "SELECT content FROM contents WHERE digest = ? ORDER BY rowid"
            return b"".join(piece for (piece,) in self._database.execute(query, (digest,)))

    def next_shard(self, most_items: int) -> list[Request]:
        """The next requests in order. A shard ends where a new item begins, if it can."""
        with self._lock:
            if self._sorted is None:
                self._sorted = self._in_order()
                self._next = next(self._sorted, None)
            shard: list[Request] = []
            items: set[Item] = set()
            size = 0
            while self._next and len(shard) < SHARD_REQUESTS:
                new = {part.item for part in self._next.media()} - items
                size += sum(self._size_and_path(item.digest)[0] for item in new)
                if shard and new and (len(items) >= most_items or size > SHARD_BYTES):
                    break
                shard.append(self._next)
                items |= new
                self._next = next(self._sorted, None)
            return shard

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _add_source(self, digest: Digest, source: Source) -> None:
        size, path = (0, bytes(source)) if isinstance(source, Path) else (len(source), None)
        query = "INSERT OR IGNORE INTO sources VALUES (?, ?, ?)"
        if self._database.execute(query, (digest, size, path)).rowcount:
            self.source_count += 1
            for start in range(0, size, BLOB_BYTES):
                assert isinstance(source, bytes)
                piece = sqlite3.Binary(source)[start : start + BLOB_BYTES]
                self._database.execute("INSERT INTO contents VALUES (?, ?)", (digest, piece))

    def _size_and_path(self, digest: Digest) -> tuple[int, bytes | None]:
        query = "SELECT size, path FROM sources WHERE digest = ?"
        size, path = self._database.execute(query, (digest,)).fetchone()
        return size, path

    def _in_order(self) -> Iterator[Request]:
        for (record,) in self._database.execute("SELECT record FROM requests ORDER BY sort_key"):
            yield Request.from_bytes(record)


def sort_key(request: Request) -> bytes:
    """Short hashes of the prompt's pieces in order. A poor key costs speed, never correctness."""
    key = bytearray()
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, str):
                # Ever longer starts of the text, so that texts which begin alike sort together.
                text, length = part.encode(), 16
                while length < len(text):
                    key += blake3(text[:length]).digest(2)
                    length *= 2
                key += blake3(text).digest(4)
            else:
                key += part.item.digest[:8]
    return bytes(key)
