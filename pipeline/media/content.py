"""An item's content: bytes from a cell, or a file."""

import errno
import io
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Protocol

from blake3 import blake3

from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest, digest_of
from mmbatch.pipeline.settings import Limits

Content = bytes | Path
START_BYTES = 4  # enough to tell a TIFF
CHANGED = "the file changed or vanished during the run"
SETTLED_SECONDS = 2.0  # the coarsest grain of files' times


class Openable(Protocol):
    """A file, or a segment of one."""

    def open(self, mode: Literal["rb"]) -> BinaryIO: ...


def open_content(content: bytes | Openable) -> BinaryIO:
    if isinstance(content, bytes):
        return io.BytesIO(content)
    return content.open("rb")


def hash_content(content: Content, limits: Limits) -> Digest:
    if isinstance(content, bytes):
        check_size(len(content), limits)
        return digest_of(content)
    hasher = blake3()
    with reading(content, limits) as (_, pieces):
        for piece in pieces:
            hasher.update(piece)
    return Digest(hasher.digest())


@contextmanager
def reading(file: Path, limits: Limits) -> Iterator[tuple[os.stat_result, Iterator[bytes]]]:
    """The status and the pieces of a regular file within the limits. Any failure is a RowError."""
    try:
        # Without these flags, a named pipe would wait for a writer, and a terminal become ours.
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise RowError(f"{_shown(file)} is not a file")
            check_size(status.st_size, limits)
            yield status, iter(partial(os.read, descriptor, min(status.st_size, 1 << 20)), b"")
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            # The cell may be the data itself, which an error must not quote.
            raise RowError("the cell is too long for a path") from None
        raise RowError(f"can't read {_shown(file)}: {error.strerror}") from error


def check_unchanged(content: Content, digest: Digest, limits: Limits) -> None:
    """A file replaced since the scan must not be stored under the old file's key."""
    state = state_of(content) if isinstance(content, Path) else None
    found = None
    if state and time.time_ns() > state.changed_ns + SETTLED_SECONDS * 1e9:
        found = _hash_in_state(state, limits)
    elif content:
        found = hash_content(content, limits)
    if found != digest:
        raise RowError(CHANGED)


class FileState(NamedTuple):
    """Any write changes it, once the grain of the file's times has passed."""

    path: Path
    inode: int
    size: int
    changed_ns: int


def state_of(file: Path) -> FileState | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return FileState(file, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(16)
def _hash_in_state(state: FileState, limits: Limits) -> Digest:
    """So that a long file is not hashed again for each of its excerpts."""
    return hash_content(state.path, limits)


def as_bytes(content: Content) -> bytes:
    """For a worker that doesn't share this filesystem. Empty if the file has gone."""
    if isinstance(content, bytes):
        return content
    try:
        return content.read_bytes()
    except OSError:
        return b""


def _shown(path: Path) -> str:
    return bytes(path)[:300].decode(errors="replace")


def check_size(size: int, limits: Limits) -> None:
    if size == 0:
        raise RowError("the file is empty")
    if size > limits.bytes:
        raise RowError(f"the file has {size} bytes, over limits.bytes ({int(limits.bytes)})")
