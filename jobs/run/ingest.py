"""Takes scanned splits into the ledger, the request queues, the kept columns and the record."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Intake, Ledger
from mmbatch.jobs.run.accuracy import LabelReader
from mmbatch.jobs.run.scanning.assembly import Scanning
from mmbatch.jobs.run.scanning.split_in_scan import SplitInScan
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.run.steps.flow import Flow
from mmbatch.pipeline.stages.ordering import Unhashed

OBJECTS_BETWEEN_COLLECTIONS = 100_000


@dataclass(frozen=True)
class Ingestion:
    scanning: Scanning
    ledger: Ledger
    flow: Flow
    stats: RunStats
    kept: KeptColumns | None = None
    labels: LabelReader | None = None
    modalities: set[str] = field(default_factory=set)  # of the queued requests

    def add_split(self, split: SplitInScan) -> Intake:
        """The next split of the input."""
        cut = split.cut
        scanned = split.scanned
        for batch in cut.batches:
            if self.kept:
                self.kept.append(batch)
            if self.labels:
                self.ledger.add_labels(self.labels.read(batch))
        notes = scanned.notes
        rows = [cut.first_row + offset for offset in notes.offsets]
        if notes.excerpts:
            rows = list(map(self.ledger.row_columns.key_of, rows, notes.part_indices()))
            self.ledger.add_excerpts(rows, notes.excerpts)
        intake = self.flow.add_split(split, rows)
        if intake.new or split.resolution.deferred:
            self.modalities.update(scanned.modalities)
        if notes == split.recorded:
            self.scanning.record.confirm(cut.span)
        else:
            self.scanning.record.add(cut.span, notes)

        stats = self.stats
        stats.count_scanned(input_rows=cut.span.row_count, rows=len(rows), reused=intake.reused)
        stats.counts["media_bytes_read"] += scanned.bytes_read
        stats.counts["media_items"] += self._media_count(split.lacking, scanned.requests)
        stats.counts["media_unique"] = self.flow.queues.content_count
        stats.counts["rows_unchecked"] += self._rows_unchecked(split)
        return intake

    def _media_count(self, lacking: list[int], requests: dict[int, Unhashed]) -> int:
        """A cell that several tasks use counts once."""
        positions = [position for position in lacking if position in requests]
        if self.ledger.task_count == 1:
            return sum(len(requests[position].cells) for position in positions)
        count = 0
        for _, of_row in groupby(positions, lambda position: position // self.ledger.task_count):
            most: Counter[int] = Counter()
            for position in of_row:
                most |= Counter(requests[position].cells)
            count += most.total()
        return count

    def _rows_unchecked(self, split: SplitInScan) -> int:
        kept = split.scanned.unchecked.difference(split.lacking)
        return len({position // self.ledger.task_count for position in kept})


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Going through each batch's many small objects would take a fifth of the driver's time."""
    young, *older = gc.get_threshold()
    if young:  # zero means that the caller has turned collection off
        gc.set_threshold(max(young, OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
