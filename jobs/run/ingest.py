"""The one pass over the input, which fills the ledger, the request queue and the kept columns."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.run.accuracy import LabelReader
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.scan.scanner import Scanned, Scanner
from mmbatch.jobs.sources.rows import Rows
from mmbatch.pipeline.request import Answer, HashedItem, Request
from mmbatch.pipeline.stages.ordering import RequestQueue

OBJECTS_BETWEEN_COLLECTIONS = 100_000


@dataclass(frozen=True)
class Ingestion:
    ledger: Ledger
    queue: RequestQueue
    kept: KeptColumns
    stats: RunStats
    progress: ProgressDisplay
    labels: LabelReader | None = None
    on_failure: Callable[[Answer], None] | None = None  # hears of rows that fail in the scan
    modalities: set[str] = field(default_factory=set)  # of the queued requests

    def run(self, rows: Rows, scanner: Scanner, limit: int | None) -> None:
        names = [*scanner.column_names, *self.kept.schema.names]
        if self.labels:
            names += self.labels.column_names
        batches = rows.batches(list(dict.fromkeys(names)), limit)
        with closing(scanner), collecting_rarely():
            for batch, scanned_rows in scanner.scan(batches):
                self.kept.append(batch)
                if self.labels:
                    self.ledger.add_labels(self.labels.read(batch))
                for tasks in scanned_rows:
                    self._add_row(tasks)
                self.progress.note(f"scanned {self.ledger.row_count:,} rows")
        self.ledger.end_scan()
        self.queue.seal()
        self.stats.counts["rows"] = self.ledger.row_count
        self.stats.counts["media_unique"] = self.queue.content_count

    def _add_row(self, tasks: list[Scanned]) -> None:
        queued = []
        first_failure = None
        for request, contents, failure in tasks:
            self.ledger.add(request.hash)
            if failure:
                self.ledger.learn([(request.hash, failure)])
                first_failure = first_failure or failure
            elif not self.ledger.has_answer(request.hash):
                self.queue.add(request, contents)
                queued.append(request)
                self.modalities.update(part.item.modality for part in request.media())
        if queued:
            self.stats.counts["media_items"] += _media_count(queued)
        elif first_failure:
            self.stats.count_row(first_failure)
            if self.on_failure:
                self.on_failure(first_failure)
        else:
            self.stats.counts["rows_reused"] += 1


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Going through each batch's many small objects would take a fifth of the scan's time."""
    young, *older = gc.get_threshold()
    if young:  # zero means that the caller has turned collection off
        gc.set_threshold(max(young, OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _media_count(requests: list[Request]) -> int:
    """A cell that several tasks use counts once."""
    if len(requests) == 1:
        return len(requests[0].media())
    most: Counter[HashedItem] = Counter()
    for request in requests:
        most |= Counter(request.media())
    return most.total()
