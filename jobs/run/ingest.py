"""The one pass over the input, which fills the ledger, the plan and the kept columns."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import or_

from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.run.accuracy import LabelReader
from mmbatch.jobs.scan.scanner import Scanned, Scanner
from mmbatch.jobs.sources.rows import Rows
from mmbatch.pipeline.request import Answer, Request
from mmbatch.pipeline.stages.ordering import RequestQueue

OBJECTS_BETWEEN_COLLECTIONS = 100_000


@dataclass(frozen=True)
class Intake:
    ledger: Ledger
    plan: RequestQueue
    kept: KeptColumns
    labels: LabelReader | None = None

    def take(
        self,
        rows: Rows,
        scanner: Scanner,
        limit: int | None,
        on_settled: Callable[[Answer | None], None],
        on_batch: Callable[[], None],
    ) -> int:
        """`on_settled` hears of each row with nothing to run: its failure, or None if an earlier
        run answered it.

        Returns the number of media items in the rows that are left to run.
        """
        items = 0
        names = [*scanner.column_names, *self.kept.schema.names]
        names += self.labels.column_names if self.labels else []
        with closing(scanner), _collecting_rarely():
            for batch, scanned in scanner.scan(rows.batches(list(dict.fromkeys(names)), limit)):
                self.kept.append(batch)
                if self.labels:
                    self.ledger.add_labels(self.labels.read(batch))
                for tasks in scanned:
                    if planned := [one.request for one in tasks if self._take_task(one)]:
                        items += _media_cells(planned)
                    else:
                        on_settled(next((one.failure for one in tasks if one.failure), None))
                on_batch()
        self.ledger.end_scan()
        self.plan.seal()
        return items

    def _take_task(self, scanned: Scanned) -> bool:
        """True if it is still to be answered."""
        request, contents, failure = scanned
        self.ledger.add(request.hash)
        if failure:
            self.ledger.learn([(request.hash, failure)])
        elif not self.ledger.has_answer(request.hash):
            self.plan.add(request, contents)
            return True
        return False


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Going through each batch's many small objects would take a fifth of the scan's time."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _media_cells(requests: list[Request]) -> int:
    """A cell that several tasks use counts once."""
    if len(requests) == 1:
        return len(list(requests[0].media()))
    return reduce(or_, (Counter(request.media()) for request in requests)).total()
