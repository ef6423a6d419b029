"""Keeps downloads on temporary disk between their scan and their decoding, within an allowance.

It only saves a second download, so what it can't keep is left out without an error.
"""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mmbatch.pipeline.keys import Digest

BLOCK_BYTES = 4096  # the smallest file takes as much


class Spool:
    """A folder with a file for each content, named by its digest. Threads may share it."""

    def __init__(self, folder: Path, allowance: int) -> None:
        self.folder = folder
        self.allowance = allowance
        self.size = 0  # on disk
        self._lock = threading.Lock()

    def file(self, digest: Digest) -> Path:
        """It exists only if there was room for that content."""
        return self.folder / digest.hex()

    def link(self, digest: Digest, size: int, other_file: Path) -> None:
        """Takes content from another spool, which may be cleared before this one."""
        if other_file == self.file(digest) or not self.reserve(_on_disk(size)):
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._lock:
                self.file(digest).hardlink_to(other_file)
        except OSError:
            self.reserve(-_on_disk(size))

    @contextmanager
    def writer(self) -> Iterator["SpoolWriter"]:
        """What is written is deleted again, unless `keep` is called."""
        writer = SpoolWriter(self)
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

    def rename_if_new(self, unfinished: Path, digest: Digest) -> bool:
        with self._lock:
            is_new = not self.file(digest).exists()
            if is_new:
                unfinished.rename(self.file(digest))
            return is_new


class SpoolWriter:
    """Content that outgrows the allowance or the disk is dropped, and further writes do nothing."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._unfinished = spool.folder / f"{uuid.uuid4().hex}.partial"
        self._stream: BinaryIO | None = None
        self._size = 0
        self._reserved = 0
        self._has_ended = False

    def write(self, piece: bytes) -> None:
        self._size += len(piece)
        needed = _on_disk(self._size)
        if self._has_ended or not self._spool.reserve(needed - self._reserved):
            self.drop()
            return
        self._reserved = needed
        try:
            if self._stream is None:
                self._spool.folder.mkdir(parents=True, exist_ok=True)
                self._stream = self._unfinished.open("wb")
            self._stream.write(piece)
        except OSError:
            self.drop()

    def keep(self, digest: Digest) -> bool:
        """Whether that added a file to the spool."""
        if self._stream and not self._has_ended:
            with suppress(OSError):
                self._stream.close()
                self._has_ended = self._spool.rename_if_new(self._unfinished, digest)
                return self._has_ended
        return False

    def drop(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if self._stream:
            with suppress(OSError):
                self._stream.close()  # an open file would still take its space
            self._unfinished.unlink(missing_ok=True)
        self._spool.reserve(-self._reserved)


def _on_disk(size: int) -> int:
    return size + -size % BLOCK_BYTES
