"""Orders all requests so that those which share media or a prefix are neighbours."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from blake3 import blake3

from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.request import Item, Request
from mmbatch.pipeline.scratch import Appender, scratch_database

PARCEL_REQUESTS = 256
PARCEL_BYTES = 64 << 20
PIECE_BYTES = 256 << 20  # SQLite holds no value over 1 GB
REMEMBERED_CONTENTS = 1_000_000


class RequestQueue:
    """Filled in one pass over the input, sealed, then read in parcels by any number of threads.

    Filling only appends to a file, which is then sorted, so memory does not grow with the input.
    Bytes from cells are copied there; media files are read where they are.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database = scratch_database(
            """
            CREATE TABLE requests (sort_key BLOB, record BLOB);
            CREATE TABLE contents (
                digest BLOB, start INTEGER, size INTEGER, path BLOB, changed INTEGER, piece BLOB
            )
            """
        )
        self._requests = Appender(self._database, "requests")
        self._contents = Appender(self._database, "contents")
        self._copied: set[bytes] = set()  # forgetting one costs only a second copy
        self._sorted: Iterator[Request] = iter(())
        self._next: Request | None = None
        self.content_count = 0

    @property
    def has_more(self) -> bool:
        return self._next is not None

    @property
    def next_items(self) -> list[Item]:
        """Those of the next request, which stays in the queue."""
        return self._next.distinct_items() if self._next else []

    def add(
        self, request: Request, contents: Mapping[Digest, Content | Callable[[], bytes]]
    ) -> None:
        """A function stands for a download, and is called only if the queue lacks that item."""
        record = request.to_bytes()
        self._requests.add((sort_key(request) + request.hash, record), len(record))
        for digest, content in contents.items():
            if digest in self._copied:
                continue
            if len(self._copied) >= REMEMBERED_CONTENTS:
                self._copied.clear()
            if isinstance(content, Path):
                self._add_file(digest, content)
            else:
                self._add_bytes(digest, content() if callable(content) else content)

    def seal(self) -> None:
        self._requests.flush()
        self._contents.flush()
        self._copied.clear()
        self._database.execute(
            "CREATE INDEX by_digest ON contents (digest, start, size, path, changed)"
        )
        query = "SELECT count(DISTINCT digest) FROM contents"
        (self.content_count,) = self._database.execute(query).fetchone()
        self._sorted = self._distinct_in_order()
        self._next = next(self._sorted, None)

    def content(self, digest: Digest) -> Content:
        """Of several files with these bytes, the first that is still as the scan found it."""
        with self._lock:
            query = """
                SELECT piece FROM contents WHERE digest = ? AND path IS NULL
                GROUP BY start ORDER BY start
            """
            if pieces := self._database.execute(query, (digest,)).fetchall():
                return b"".join(piece for (piece,) in pieces)
            query = "SELECT path, size, changed FROM contents WHERE digest = ?"
            files = self._database.execute(query, (digest,))
            fallback = None
            for path, size, changed in files:
                status = _status_of(path)
                if status == (size, changed):
                    return Path(os.fsdecode(path))
                if fallback is None or status[0] == size:  # it may only have been touched
                    fallback = Path(os.fsdecode(path))
            assert fallback
            return fallback

    def next_parcel(self, most_items: int, enough_requests: int = PARCEL_REQUESTS) -> list[Request]:
        """The next requests in order. A parcel ends where a new item begins, if it can."""
        with self._lock:
            parcel: list[Request] = []
            items: set[Item] = set()
            size = 0
            while self._next and len(parcel) < PARCEL_REQUESTS:
                new = set(self._next.distinct_items()) - items
                size += sum(self._size(item.digest) for item in new)
                if parcel and new and (len(items) >= most_items or size > PARCEL_BYTES):
                    break
                if len(parcel) >= enough_requests and (new or not items):
                    break
                parcel.append(self._next)
                items |= new
                self._next = next(self._sorted, None)
            return parcel

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _add_file(self, digest: Digest, file: Path) -> None:
        """Every copy is noted, since the first may be deleted during the run."""
        path = bytes(file)
        if digest + path not in self._copied:
            self._copied.add(digest + path)
            size, changed = _status_of(path)
            self._contents.add((digest, 0, size, path, changed, None))

    def _add_bytes(self, digest: Digest, content: bytes) -> None:
        self._copied.add(digest)
        for start in range(0, len(content) or 1, PIECE_BYTES):
            piece = content[start : start + PIECE_BYTES]
            self._contents.add((digest, start, len(content), None, None, piece), len(piece))

    def _size(self, digest: Digest) -> int:
        query = "SELECT size FROM contents WHERE digest = ?"
        return int(self._database.execute(query, (digest,)).fetchone()[0])

    def _distinct_in_order(self) -> Iterator[Request]:
        previous = None
        for key, record in self._database.execute("SELECT * FROM requests ORDER BY sort_key"):
            if key != previous:
                yield Request.from_bytes(record)
            previous = key


def _status_of(path: bytes) -> tuple[int, int]:
    """A file's size and time of change. Zeros if it has gone."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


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
