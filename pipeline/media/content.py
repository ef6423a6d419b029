"""An item's content: bytes from a cell, or a file."""

import errno
import io
import stat
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Protocol

from blake3 import blake3

from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest, digest_of
from mmbatch.pipeline.settings import Limits

Content = bytes | Path
START_BYTES = 4  # enough to tell a TIFF


class HashedFile(NamedTuple):
    digest: Digest
    start: bytes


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
    return hash_file(content, limits).digest


def hash_file(file: Path, limits: Limits) -> HashedFile:
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise RowError(f"{_shown(file)} is not a file")
        check_size(status.st_size, limits)
        hasher = blake3()
        with file.open("rb") as stream:
            piece = stream.read(1 << 20)
            start = piece[:START_BYTES]
            while piece:
                hasher.update(piece)
                piece = stream.read(1 << 20)
        return HashedFile(Digest(hasher.digest()), start)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            # The cell may be the data itself, which an error must not quote.
            raise RowError("the cell is too long for a path") from None
        raise RowError(f"can't read {_shown(file)}: {error.strerror}") from error


def check_unchanged(content: Content, digest: Digest, limits: Limits) -> None:
    """A file replaced since the scan must not be stored under the old file's key."""
    if not content or hash_content(content, limits) != digest:
        raise RowError("the file changed or vanished during the run")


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
