"""Hashes and stamps the files that cells name, each only once in a process."""

import threading
from concurrent.futures import CancelledError
from pathlib import Path

from blake3 import blake3

from mmbatch.jobs.scan.recent import Recent
from mmbatch.jobs.scan.stamps import Seen, Stamper
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import START_BYTES, reading
from mmbatch.pipeline.settings import Limits

REMEMBERED_FILES = 50_000


class FileHasher:
    """Threads may share it."""

    def __init__(self, limits: Limits, closed: threading.Event) -> None:
        self._limits = limits
        self._closed = closed
        self._stamper = Stamper()
        self._changed = threading.Condition(threading.Lock())
        self._being_read: set[bytes] = set()
        self._seen: Recent[bytes, Seen] = Recent(REMEMBERED_FILES)

    def hash(self, key: bytes, file: Path) -> tuple[Seen, int]:
        """Also gives the number of bytes that this call read."""
        with self._changed:
            while key in self._being_read:
                self._changed.wait(0.1)
                self._check_open()
            seen = self._seen.get(key)
            if seen:
                return seen, 0
            self._being_read.add(key)
        try:
            seen = self._read(file)
            return seen, seen.size
        finally:
            with self._changed:
                self._being_read.remove(key)
                if seen:
                    self._seen.put(key, seen)
                self._changed.notify_all()

    def _read(self, file: Path) -> Seen:
        hasher = blake3()
        size = 0
        start = b""
        with reading(file, self._limits) as (status, pieces):
            # Taken first, so that a write during the reading leaves the file with another stamp.
            stamp = self._stamper.settled_stamp(status)
            for piece in pieces:
                self._check_open()
                start += piece[: START_BYTES - len(start)]
                size += len(piece)
                hasher.update(piece)
        if size != status.st_size:
            stamp = None
        return Seen(Digest(hasher.digest()), size, start, derived=None, stamp=stamp)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError
