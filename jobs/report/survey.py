"""One pass over an output's parts, in bounded memory: distributions, failures and a few rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.parts import Footer, StoredPart, batches_of_part, has_vanished, stored_part
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.run.breaker import without_particulars
from mmbatch.models.errors import JobError

FIRST_ROWS = 24
MOST_VALUES = 10_000  # counted at once for a column; past that, the rarest are forgotten
MOST_CHARACTERS = 200  # of a value that is counted
MOST_FIELDS = 12
MOST_CAUSES = 1000
ROWS_PER_CAUSE = 8

RowId = tuple[int, int]
"""A row's `row_index` and `part_index`."""


def id_of(row: dict[str, Any]) -> RowId:
    return row["row_index"], row.get("part_index", 0)


@dataclass
class Distribution:
    """How often each value came. `total` is exact; `counts` may have forgotten rare values."""

    counts: Counter[Any] = field(default_factory=Counter)
    total: int = 0

    def add(self, values: pa.Array) -> None:
        self.total += len(values)
        if pa.types.is_string(values.type):
            values = pc.utf8_slice_codeunits(values, 0, MOST_CHARACTERS)
        counted = values.value_counts()
        pairs = zip(counted.field(0).to_pylist(), counted.field(1).to_pylist(), strict=True)
        self.counts.update(dict(pairs))
        if len(self.counts) > 2 * MOST_VALUES:
            self.counts = Counter(dict(self.counts.most_common(MOST_VALUES)))


@dataclass
class Cause:
    """Failures whose errors differ only in their particulars. `rows` are the first of them."""

    example: str
    count: int = 0
    rows: list[tuple[RowId, str]] = field(default_factory=list)  # with their names


class Survey:
    """What the page shows of an output. It reads every part as it is made, and keeps few rows."""

    def __init__(self, folder: OutputFiles, wanted_rows: set[RowId]) -> None:
        """Keeps the `wanted_rows`, and the first rows that were answered."""
        self.footer: Footer | None = None
        self.row_count = self.failed_count = 0
        self.answers: dict[str, Distribution] = defaultdict(Distribution)
        self.lengths: dict[str, Distribution] = defaultdict(Distribution)
        self.cut_off: Counter[str] = Counter()
        self.causes: dict[str, Cause] = {}
        self.first_rows: list[dict[str, Any]] = []
        self.wanted_rows: dict[RowId, dict[str, Any]] = {}
        self._wanted = wanted_rows
        for part in folder.parts():
            try:
                with stored_part(folder, part) as stored:
                    self._add_part(stored)
            except JobError as error:
                if not has_vanished(error):  # a run that is at work may have merged it
                    raise

    @property
    def kept_rows(self) -> dict[RowId, dict[str, Any]]:
        """The wanted rows and the first ones."""
        return self.wanted_rows | {id_of(row): row for row in self.first_rows}

    def _add_part(self, part: StoredPart) -> None:
        self.footer = self.footer or part.footer
        tasks = part.footer.tasks
        rows = part.footer.rows
        names = [*rows.names, "error"]
        if rows.excerpts:
            names.append("path")  # of a folder's file
        for task in tasks:
            names += task.names
        for batch in batches_of_part(part.file, names):
            self._add(batch, tasks, rows)
            # The tasks differ until every shard has run after a change, and cards have one form.
            if (tasks, rows) == (self.footer.tasks, self.footer.rows):
                self._keep_rows(batch)

    def _add(
        self, batch: pa.RecordBatch, tasks: tuple[AnswerColumns, ...], rows: RowColumns
    ) -> None:
        failed = batch.filter(batch["error"].is_valid())
        self.row_count += len(batch)
        self.failed_count += len(failed)
        for row in failed.select([*rows.names, "error"]).to_pylist():
            self._add_failure((id_of(row), rows.name_of(row)), row["error"])
        for task in tasks:
            self._add_answers(batch, task)

    def _add_answers(self, batch: pa.RecordBatch, task: AnswerColumns) -> None:
        answered = batch.filter(batch[task.outcome("error")].is_null())
        reasons = answered[task.outcome("finish_reason")]
        answered = answered.filter(pc.not_equal(reasons, "skipped"))
        if task.form != "embedding":
            for name, values in islice(_leaves(task.value, answered[task.value]), MOST_FIELDS):
                self.answers[name].add(values)
        if task.form == "text" and not task.scores:
            self.lengths[task.value].add(answered[task.outcome("output_tokens")])
            self.cut_off[task.value] += pc.equal(reasons, "length").true_count

    def _keep_rows(self, batch: pa.RecordBatch) -> None:
        indices = pa.array([row_index for row_index, _ in self._wanted], pa.int64())
        for row in batch.filter(pc.is_in(batch["row_index"], indices)).to_pylist():
            if id_of(row) in self._wanted:
                self.wanted_rows[id_of(row)] = row
        # A part's rows ascend.
        first = batch.filter(batch["error"].is_null()).slice(0, FIRST_ROWS).to_pylist()
        self.first_rows = sorted(self.first_rows + first, key=id_of)
        del self.first_rows[FIRST_ROWS:]

    def _add_failure(self, row: tuple[RowId, str], error: str) -> None:
        key = without_particulars(error)
        if key not in self.causes and len(self.causes) >= MOST_CAUSES:
            key = ""
            error = "other causes"
        cause = self.causes.setdefault(key, Cause(error))
        cause.count += 1
        cause.rows = sorted([*cause.rows, row])[:ROWS_PER_CAUSE]


def _leaves(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if pa.types.is_struct(values.type):
        for inner, column in zip(values.type.names, values.flatten(), strict=True):
            yield from _leaves(f"{name}.{inner}", column)
    elif pa.types.is_list(values.type):
        yield from _leaves(f"{name}[]", values.flatten())
    elif not pa.types.is_null(values.type):
        yield name, values
