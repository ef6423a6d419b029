"""One pass over several outputs side by side, in bounded memory. The first is the baseline."""

import heapq
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from mmbatch.jobs.compare.intervals import Estimate, paired_difference, share_of
from mmbatch.jobs.export.answers import as_text
from mmbatch.jobs.export.ordered import BATCH_ROWS, OrderedRows
from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.parts import kept_names, own_columns
from mmbatch.jobs.report.survey import RowId, id_of
from mmbatch.jobs.run.accuracy import LabelReader, Marker
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.locations import without_secrets
from mmbatch.models.errors import JobError

DIFFERENCES_KEPT = 24


class Row(NamedTuple):
    cells: dict[str, Any]
    labels: dict[str, Any]  # by task, for those that have one


class Side:
    """One of the outputs."""

    def __init__(self, output: str, rows: OrderedRows) -> None:
        self.output = output
        self.name = without_secrets(output)
        self.rows = rows
        if not rows.report:
            raise JobError(f"{self.name} has no report.json, which says what its job was.")
        self.job = Job.model_validate(rows.report["job"] | {"output": output})
        self.columns = {task.task: task for task in rows.footer.tasks}
        if any(task.form == "embedding" for task in rows.footer.tasks):
            raise JobError(f"{self.name} holds embeddings, and only answers are compared.")
        own = own_columns(rows.footer.tasks, rows.footer.rows)
        self.kept = [name for name in rows.schema.names if name not in own]
        self.row_count = 0
        self._labelled = {}
        for name, task in self.job.all_tasks.items():
            column = kept_names([task.label], own)[task.label] if task.label else None
            if column in self.kept:
                self._labelled[name] = task.model_copy(update={"label": column})

    def read(self, number: int) -> Iterator[tuple[RowId, int, Row]]:
        reader = LabelReader(self._labelled.values(), self.rows.schema)
        for table in self.rows.tables():
            for batch in table.to_batches(BATCH_ROWS):
                labels = iter(reader.read(batch))
                for cells in batch.to_pylist():
                    own = {name: next(labels) for name in self._labelled}
                    self.row_count += 1
                    parsed = {name: json.loads(label) for name, label in own.items() if label}
                    yield id_of(cells), number, Row(cells, parsed)


@dataclass
class Difference:
    row: dict[str, Any]  # of the first output
    answers: list[str]
    label: Any


@dataclass
class TaskComparison:
    """Of the rows that every output has answered. Lists have an entry for each output."""

    name: str
    columns: list[AnswerColumns]
    markers: list[Marker]
    counts: list[Counter[str]]
    rows: int = 0
    differing: int = 0
    labelled: int = 0
    differences: list[Difference] = field(default_factory=list)

    def add(self, rows: list[Row]) -> None:
        pairs = list(zip(rows, self.columns, strict=True))
        reasons = [row.cells[task.outcome("finish_reason")] for row, task in pairs]
        for counts, reason in zip(self.counts, reasons, strict=True):
            counts[reason] += 1
        if "error" in reasons or set(reasons) == {"skipped"}:
            return
        self.rows += 1
        answers = [as_text(row.cells[task.value]) for row, task in pairs]
        for counts, answer, (row, task) in zip(self.counts, answers, pairs, strict=True):
            counts["differing"] += answer != answers[0]
            for name in ("prompt_tokens", "output_tokens"):
                counts[name] += row.cells[task.outcome(name)]
        labels = [row.labels[task.task] for row, task in pairs if task.task in row.labels]
        if labels and "skipped" not in reasons:
            self._mark(labels[0], answers)
        if len(set(answers)) > 1:
            self.differing += 1
            if len(self.differences) < DIFFERENCES_KEPT:
                self.differences.append(
                    Difference(rows[0].cells, answers, next(iter(labels), None))
                )

    def accuracy(self, side: int) -> Estimate | None:
        return share_of(self.counts[side]["right"], self.labelled) if self.labelled else None

    def gain(self, side: int) -> Estimate | None:
        """In accuracy, over the first output."""
        if not (side and self.labelled):
            return None
        counts = self.counts[side]
        return paired_difference(counts["gained"], counts["lost"], self.labelled)

    def _mark(self, label: Any, answers: list[str]) -> None:
        self.labelled += 1
        marks = [one.mark(label, answer) for one, answer in zip(self.markers, answers, strict=True)]
        for counts, is_right in zip(self.counts, marks, strict=True):
            counts["right"] += is_right
            counts["gained"] += is_right and not marks[0]
            counts["lost"] += marks[0] and not is_right


class Comparison:
    """Rows are paired by their place in the input, if their kept columns agree."""

    def __init__(self, outputs: list[str]) -> None:
        with ExitStack() as files:
            self.sides = [
                Side(one, files.enter_context(closing(OrderedRows(one)))) for one in outputs
            ]
            if len({side.rows.footer.rows for side in self.sides}) > 1:
                raise JobError("The outputs differ in `each`, so their rows can't be paired.")
            self.tasks = _shared_tasks(self.sides)
            self.paired = self.mismatched = 0
            self._pair_rows()
        if not self.paired:
            cause = " At equal places, their kept columns differ." if self.mismatched else ""
            raise JobError(f"The outputs have no row in common.{cause}")

    def _pair_rows(self) -> None:
        shared = set.intersection(*(set(side.kept) for side in self.sides))
        streams = [side.read(number) for number, side in enumerate(self.sides)]
        for _, group in groupby(heapq.merge(*streams, key=itemgetter(0, 1)), itemgetter(0)):
            rows = [row for _, _, row in group]
            if len(rows) != len(self.sides):
                continue
            if any(len({as_text(row.cells[name]) for row in rows}) > 1 for name in shared):
                self.mismatched += 1
                continue
            self.paired += 1
            for task in self.tasks:
                task.add(rows)


def _shared_tasks(sides: list[Side]) -> list[TaskComparison]:
    """Those of one name. If each output has only one, their names don't matter."""
    if all(len(side.columns) == 1 for side in sides):
        named = [[next(iter(side.columns)) for side in sides]]
    else:
        shared = [name for name in sides[0].columns if all(name in one.columns for one in sides)]
        named = [[name] * len(sides) for name in shared]
    if not named:
        raise JobError("The outputs have no task in common. Tasks are paired by their names.")
    tasks = []
    for names in named:
        pairs = list(zip(sides, names, strict=True))
        columns = [side.columns[name] for side, name in pairs]
        markers = [Marker(side.job.all_tasks.get(name, side.job)) for side, name in pairs]
        tasks.append(TaskComparison(columns[0].value, columns, markers, [Counter() for _ in sides]))
    return tasks
