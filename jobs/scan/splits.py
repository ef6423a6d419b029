"""Stretches of the input's rows, in the forms in which they go to whoever scans them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from blake3 import blake3

from mmbatch.jobs.scan.stamps import Stamper, same_file, stamp_now
from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.rows import RowFile
from mmbatch.models.errors import JobError

LARGE_GROUP_BYTES = 256 << 20


class OutOfReach(JobError):
    """This process can't read a split's file, or sees another file in its place."""


@dataclass(frozen=True)
class BatchSplit:
    """Rows that the driver has read, since their source can only be read from its start."""

    streams: list[bytes]  # each batch in Arrow's stream format, which leaves other rows behind
    row_count: int

    @classmethod
    def of(cls, batches: list[pa.RecordBatch]) -> "BatchSplit":
        return cls(list(map(_as_stream, batches)), sum(map(len, batches)))

    @property
    def size(self) -> int:
        return sum(map(len, self.streams))

    def version(self) -> str:
        """Equal versions mean equal rows."""
        hasher = blake3()
        for stream in self.streams:
            hasher.update(stream)
        return hasher.hexdigest()

    def batches(self) -> list[pa.RecordBatch]:
        return [pa.ipc.open_stream(stream).read_next_batch() for stream in self.streams]


@dataclass(frozen=True)
class FileSplit:
    """Rows of a Parquet or tar file, which are read where they lie."""

    file: RowFile
    file_number: int  # in the input
    stamp: str | None  # of the file, as the driver saw it
    start: int  # in the file
    row_count: int


Split = BatchSplit | FileSplit


class _Cursor(NamedTuple):
    file_key: tuple[str, str | None]
    position: int
    batches: Iterator[pa.RecordBatch]


class SplitReader:
    """Parquet can only be read from the start of a row group. So this goes on where it stopped,
    and keeps the batches that it passed last. Threads may share it.
    """

    def __init__(self, names: list[str], kept_bytes: int) -> None:
        self._names = names
        self._kept_bytes = kept_bytes
        self._lock = threading.Lock()
        self._cursor: _Cursor | None = None
        self._group_starts: list[int] = []  # of the cursor's file
        self._large_group_stops: set[int] = set()
        self._recent: OrderedDict[tuple[tuple[str, str | None], int], pa.RecordBatch]
        self._recent = OrderedDict()
        self._recent_bytes = 0

    def read(self, split: Split, offsets: list[int] | None = None) -> list[pa.RecordBatch]:
        """All of the split's rows, or those at these offsets in it, which ascend."""
        stretches = [(0, split.row_count)] if offsets is None else _stretches(offsets)
        if isinstance(split, BatchSplit):
            batches = split.batches()
            return [piece for stretch in stretches for piece in _cut(batches, *stretch)]
        with self._lock:
            _check_stamp(split)
            pieces = []
            try:
                for start, stop in stretches:
                    pieces += self._read_rows(split, split.start + start, split.start + stop)
            except BaseException:
                self._cursor = None
                raise
            _check_stamp(split)
            return pieces

    def _read_rows(self, split: FileSplit, start: int, stop: int) -> list[pa.RecordBatch]:
        pieces = []
        while start < stop:
            first, batch = self._batch_with(split, start)
            pieces.append(batch.slice(start - first, stop - start))
            start += len(pieces[-1])
        return pieces

    def _batch_with(self, split: FileSplit, row: int) -> tuple[int, pa.RecordBatch]:
        """A batch that holds this row of the file, after the number of its first row."""
        file_key = (split.file.file.address, split.stamp)
        for (key, first), batch in reversed(self._recent.items()):
            if first <= row < first + len(batch) and key == file_key:
                return first, batch
        _, position, batches = self._cursor_before(split, row)
        for batch in batches:
            self._remember(file_key, position, batch)
            position += len(batch)
            if row < position:
                self._cursor = _Cursor(file_key, position, batches)
                if position in self._large_group_stops:  # Arrow would hold on to its last page
                    self._cursor = None
                return position - len(batch), batch
        raise _changed(split)

    def _cursor_before(self, split: FileSplit, row: int) -> _Cursor:
        file_key = (split.file.file.address, split.stamp)
        cursor = self._cursor
        if not cursor or cursor.file_key != file_key:
            cursor = None
            groups = split.file.row_groups(self._names)
            self._group_starts = [group.start for group in groups]
            self._large_group_stops = {one.stop for one in groups if one.size > LARGE_GROUP_BYTES}
        group = sum(start <= row for start in self._group_starts) - 1
        if group < 0:
            raise _changed(split)
        if cursor and self._group_starts[group] <= cursor.position <= row:
            return cursor
        return _Cursor(file_key, self._group_starts[group], split.file.read(self._names, group))

    def _remember(
        self, file_key: tuple[str, str | None], first: int, batch: pa.RecordBatch
    ) -> None:
        if (file_key, first) in self._recent:
            return
        self._recent[file_key, first] = batch
        self._recent_bytes += _weight(batch)
        while self._recent_bytes > self._kept_bytes:
            _, oldest = self._recent.popitem(last=False)
            self._recent_bytes -= _weight(oldest)


def _weight(batch: pa.RecordBatch) -> int:
    """Even a small batch counts as much, so that they are few enough to search."""
    return max(int(batch.nbytes), 256 << 10)


def _check_stamp(split: FileSplit) -> None:
    file = split.file.file
    stamp = stamp_of_input(file)
    is_copy = not file.filesystem and same_file(stamp, split.stamp)
    if split.stamp and stamp != split.stamp and not is_copy:
        raise _changed(split)


def version_of_input(file: InputFile, stamper: Stamper) -> str | None:
    """Its stamp, unless the file is so fresh that another write could leave that as it is."""
    if file.filesystem:
        return stamp_of_input(file)
    try:
        return stamper.settled_stamp(os.stat(file.path))
    except OSError:
        return None


def stamp_of_input(file: InputFile) -> str | None:
    if not file.filesystem:
        return stamp_now(file.path)
    from mmbatch.jobs.scan.fetch.object_stores import stamp_of

    try:
        file.filesystem.invalidate_cache(file.path)
        return stamp_of(file.filesystem.info(file.path), hasattr(file.filesystem, "fo"))
    except Exception:  # each filesystem has errors of its own, and reading will name the cause
        return None


def _changed(split: FileSplit) -> OutOfReach:
    return OutOfReach(f"The input {split.file.file.shown} changed during the run. Run it again.")


def _stretches(offsets: list[int]) -> list[tuple[int, int]]:
    stretches: list[tuple[int, int]] = []
    for offset in offsets:
        if stretches and stretches[-1][1] == offset:
            stretches[-1] = (stretches[-1][0], offset + 1)
        else:
            stretches.append((offset, offset + 1))
    return stretches


def _cut(batches: Iterable[pa.RecordBatch], start: int, stop: int) -> Iterator[pa.RecordBatch]:
    first = 0
    for batch in batches:
        if first < stop and start < first + len(batch):
            begin = max(start - first, 0)
            yield batch.slice(begin, stop - first - begin)
        first += len(batch)


def _as_stream(batch: pa.RecordBatch) -> bytes:
    for index, column in enumerate(batch.columns):
        if pa.types.is_dictionary(column.type):  # or the whole dictionary would go along
            batch = batch.set_column(index, batch.schema.names[index], column.dictionary_decode())
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    return bytes(sink.getvalue().to_pybytes())
