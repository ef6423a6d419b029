"""Cuts the input into splits, where the last run cut it if that is known."""

import os
import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from blake3 import blake3
from numpy.typing import NDArray

from mmbatch.jobs.run.scanning.record import Record, Span
from mmbatch.jobs.run.scanning.sizes import MOST_BYTES, SplitSizes
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.scan.splits import BatchSplit, FileSplit, Split, stamp_of_input, version_of_input
from mmbatch.jobs.scan.stamps import Stamper
from mmbatch.jobs.sources.rows import RowFile, RowGroup, Rows

LIGHT_ROW_BYTES = 1024  # such rows hold text, paths or URLs


@dataclass(frozen=True)
class Cut:
    split: Split
    first_row: int  # in the input
    span: Span
    batches: list[pa.RecordBatch]  # with the columns that the driver needs itself
    follows: bool = False  # it goes on in a large row group, so the same reader should go on
    sampled: list[int] | None = None  # with `sample`, the offsets of the rows that were drawn


class Cutter:
    """Parquet and tar files that may hold media go to the workers. The driver reads others."""

    def __init__(
        self,
        rows: Rows,
        settings: ScanSettings,
        own_names: list[str],
        record: Record,
        sizes: SplitSizes,
        drawn: NDArray[np.int64] | None = None,
    ) -> None:
        """`own_names` are the columns that the driver needs itself. `drawn` is for `sample`."""
        self._drawn = drawn
        self._rows = rows
        self._scan_names = settings.column_names
        self._own_names = own_names
        self._names = list(dict.fromkeys([*self._scan_names, *own_names]))
        self._record = record
        self._sizes = sizes
        self._stamper = Stamper()
        self._next_row = 0
        self._end = sys.maxsize
        types = [str(rows.schema.field(name).type) for name in self._scan_names]
        self._has_bytes = settings.may_have_media and any("binary" in name for name in types)

    def cuts(self, limit: int | None) -> Iterator[Cut]:
        for cut in self._all_cuts(limit):
            if self._drawn is None:
                yield cut
                continue
            start, stop = self._drawn.searchsorted(
                [cut.first_row, cut.first_row + cut.span.row_count]
            )
            offsets = (self._drawn[start:stop] - cut.first_row).tolist()
            # Without a version, its notes never stand for the whole split.
            yield replace(cut, span=cut.span._replace(version=None), sampled=offsets)

    def _all_cuts(self, limit: int | None) -> Iterator[Cut]:
        self._next_row = 0
        self._end = sys.maxsize if limit is None else limit
        if not self._rows.files:
            yield from self._cut_batches("", self._rows.batches(self._names, limit))
            return
        for number, file in enumerate(self._rows.files(self._names)):
            if self._next_row >= self._end:
                return
            yield from self._cut_file(file, number)

    def _cut_file(self, file: RowFile, number: int) -> Iterator[Cut]:
        origin = blake3(os.fsencode(file.file.address)).hexdigest(16)  # an address may hold secrets
        groups = [group for group in file.row_groups(self._scan_names) if group.stop > group.start]
        if not (self._has_bytes or any(map(_is_heavy, groups))):
            yield from self._cut_batches(origin, file.read(self._names))
            return
        version = version_of_input(file.file, self._stamper)
        stamp = version or stamp_of_input(file.file)
        own = _Slicer(file.read(self._own_names)) if self._own_names else None
        stops = [group.stop for group in groups]
        start = 0
        while groups and start < stops[-1] and self._next_row < self._end:
            group = groups[bisect_right(stops, start)]
            count = self._record.row_count_at(origin, start, version)
            if not count:
                fitting = MOST_BYTES * (group.stop - group.start) // max(group.size, 1)
                count = max(1, min(self._rows_for(origin, start), fitting))
                if group.stop <= start + count:  # whole row groups are the quickest to read
                    count = stops[bisect_right(stops, start + count) - 1] - start
            count = min(count, self._end - self._next_row)
            yield Cut(
                FileSplit(file, number, stamp, start, count),
                self._next_row,
                Span(origin, start, count, version),
                own.take(count) if own else [],
                follows=start > group.start and _is_heavy(group),
            )
            start += count
            self._next_row += count

    def _cut_batches(self, origin: str, source: Iterator[pa.RecordBatch]) -> Iterator[Cut]:
        slicer = _Slicer(source)
        start = 0
        while self._next_row < self._end:
            count = self._record.row_count_at(origin, start) or self._rows_for(origin, start)
            batches = slicer.take(min(count, self._end - self._next_row), self._sizes.most_bytes)
            if not batches:
                return
            unread = set(self._own_names).difference(self._scan_names)
            split = BatchSplit.of([batch.drop_columns(list(unread)) for batch in batches])
            span = Span(origin, start, split.row_count, split.version())
            yield Cut(split, self._next_row, span, batches if self._own_names else [])
            start += split.row_count
            self._next_row += split.row_count

    def _rows_for(self, origin: str, start: int) -> int:
        return min(self._sizes.rows, self._record.rows_to_next(origin, start))


class _Slicer:
    """Deals the rows of some batches out again."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = filter(len, batches)
        self._rest: pa.RecordBatch | None = None

    def take(self, rows: int, most_bytes: int = sys.maxsize) -> list[pa.RecordBatch]:
        """At least one row, however large, until there are no more."""
        taken: list[pa.RecordBatch] = []
        while rows:
            batch = self._rest or next(self._batches, None)
            if batch is None:
                break
            count = min(rows, len(batch))
            while count > 1 and batch.slice(0, count).nbytes > most_bytes:
                count //= 2
            most_bytes -= batch.slice(0, count).nbytes
            if taken and most_bytes < 0:
                self._rest = batch
                break
            taken.append(batch.slice(0, count))
            self._rest = batch.slice(count)
            rows -= count
        return taken


def _is_heavy(group: RowGroup) -> bool:
    return group.size > LIGHT_ROW_BYTES * (group.stop - group.start)
