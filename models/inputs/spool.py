"""Arrays that grow with a recording's length, kept in a temporary file and read in slices."""

import os
import tempfile
import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbatch.models.errors import RowError

MOST_BYTES_IN_MEMORY = 8 << 20


class Spool:
    """Its file has no name, so it goes with the last process that holds it, however that ends.

    It is pickled as a plain array, unless `stays_on_host` is set. Then the receiver opens the
    same file, and the sender must hold it until that has happened.
    """

    def __init__(self, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._shape = shape
        self._dtype = dtype
        self._row_bytes = dtype.itemsize * int(np.prod(shape[1:]))
        self.nbytes = shape[0] * self._row_bytes
        self.stays_on_host = False

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        array = np.empty((max(0, stop - start), *self._shape[1:]), self._dtype)
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(start * self._row_bytes)
            file.readinto(array.data)
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.stays_on_host:
            return Spool, (_path_of(self._descriptor), self._shape, self._dtype)
        return np.asarray, (self[:],)


def gathered(pieces: Iterable[NDArray[Any]]) -> NDArray[Any] | Spool:
    """One or more pieces, end to end: as an array if that is small."""
    pieces = iter(pieces)
    first_pieces = []
    size = 0
    for piece in pieces:
        first_pieces.append(piece)
        size += piece.nbytes
        if size > MOST_BYTES_IN_MEMORY:
            return _spooled(chain(first_pieces, pieces))
    return np.concatenate(first_pieces)


def _spooled(pieces: Iterable[NDArray[Any]]) -> Spool:
    row_count = 0
    try:
        with tempfile.TemporaryFile() as file:
            for piece in pieces:
                file.write(piece.tobytes())
                row_count += len(piece)
            return Spool(_path_of(file.fileno()), (row_count, *piece.shape[1:]), piece.dtype)
    except OSError as error:
        raise RowError(
            f"a long recording needs room in {tempfile.gettempdir()} (TMPDIR): {error.strerror}"
        ) from error


def _path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"
