"""The one pass over the input, which fills the ledger, the plan and the kept columns."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from mmbatch.jobs.kept import KeptColumns
from mmbatch.jobs.ledger import Ledger
from mmbatch.jobs.scan import Scanner
from mmbatch.jobs.sources import Rows
from mmbatch.pipeline.plan import Plan
from mmbatch.pipeline.request import Answer


@dataclass(frozen=True)
class Intake:
    ledger: Ledger
    plan: Plan
    kept: KeptColumns

    def take(
        self,
        rows: Rows,
        scanner: Scanner,
        limit: int | None,
        on_settled: Callable[[Answer | None], None],
        on_batch: Callable[[], None],
    ) -> int:
        """`on_settled` gets each failure, and None for a row that an earlier run answered.

        Returns the number of media items in the rows that are left to run.
        """
        ledger, items = self.ledger, 0
        names = list(dict.fromkeys([*scanner.column_names, *self.kept.schema.names]))
        with closing(scanner):
            for batch in rows.batches(names, limit):
                self.kept.append(batch)
                for request, sources, failure in scanner.scan(batch):
                    ledger.add_row(request.hash)
                    if failure:
                        ledger.learn([(request.hash, failure)])
                        on_settled(failure)
                    elif ledger.has_answer(request.hash):
                        on_settled(None)
                    else:
                        self.plan.add(request, sources)
                        items += sum(1 for _ in request.media())
                on_batch()
        ledger.end_scan()
        self.plan.seal()
        return items
