"""Keeps content on temporary disk between its scan and its decoding, within an allowance."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mmbatch.pipeline.keys import Digest


class Spool:
    """A folder with a file for each content, named by its digest. Threads may share it."""

    def __init__(self, folder: Path, allowance: int) -> None:
        self.folder = folder
        self.allowance = allowance
        self.size = 0
        self._lock = threading.Lock()

    def add(self, digest: Digest, content: bytes) -> None:
        if not self.file(digest).exists():
            with self.writer() as writer:
                writer.write(content)
                writer.keep(digest)

    def file(self, digest: Digest) -> Path:
        """It exists only if there was room for that content."""
        return self.folder / digest.hex()

    @contextmanager
    def writer(self) -> Iterator["SpoolWriter"]:
        """What is written is deleted again, unless `keep` is called."""
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.folder / f"{uuid.uuid4().hex}.partial"
        with unfinished.open("wb") as stream:
            writer = SpoolWriter(self, unfinished, stream)
            try:
                yield writer
            finally:
                writer.drop()

    def reserve(self, size: int) -> bool:
        """A negative size gives room back."""
        with self._lock:
            fits = size <= 0 or self.size + size <= self.allowance
            if fits:
                self.size += size
            return fits


class SpoolWriter:
    """Content that outgrows the allowance is dropped, and further writes do nothing."""

    def __init__(self, spool: Spool, unfinished: Path, stream: BinaryIO) -> None:
        self._spool = spool
        self._unfinished = unfinished
        self._stream = stream
        self._size = 0
        self._is_open = True

    def write(self, piece: bytes) -> None:
        if self._is_open and self._spool.reserve(len(piece)):
            self._size += len(piece)
            self._stream.write(piece)
        else:
            self.drop()

    def keep(self, digest: Digest) -> None:
        target = self._spool.file(digest)
        if self._is_open and not target.exists():
            self._stream.close()
            self._unfinished.rename(target)
            self._is_open = False

    def drop(self) -> None:
        if self._is_open:
            self._is_open = False
            self._stream.close()  # an open file would still take its space
            self._unfinished.unlink(missing_ok=True)
            self._spool.reserve(-self._size)
