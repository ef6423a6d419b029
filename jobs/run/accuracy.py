"""Reads the right answers from the input, and holds a run's answers against them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa

from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.scan.cells import cells_of
from mmbatch.jobs.sources.features import features_of
from mmbatch.jobs.spec.plain_values import plain_answer
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import RowError

MISTAKES_KEPT = 24
MOST_OTHER_LABELS = 100  # in a confusion matrix, beside the choices
MOST_DENSE_CHOICES = 32  # with more, a confusion matrix leaves its zeros out
OTHER = "(other)"


class LabelReader:
    """Gives each label as JSON. A class number of `datasets` becomes its class's name."""

    def __init__(self, tasks: Iterable[Task], schema: pa.Schema) -> None:
        self._tasks = list(tasks)
        self.column_names = [task.label for task in self._tasks if task.label]
        self._class_names = _class_names(schema)

    def read(self, batch: pa.RecordBatch) -> list[str | None]:
        """Row by row, one for each task. None where a row or a task has no label."""
        by_task = [self._of_task(task, batch) for task in self._tasks]
        return list(chain.from_iterable(zip(*by_task, strict=True)))

    def _of_task(self, task: Task, batch: pa.RecordBatch) -> list[str | None]:
        if not task.label:
            return [None] * len(batch)
        cells = cells_of(batch[task.label])
        class_names = self._class_names.get(task.label)
        asks_for_numbers = task.choices and all(choice.isdigit() for choice in task.choices)
        if class_names and not asks_for_numbers:
            cells = [class_names.get(cell, cell) for cell in cells]
        return [None if _is_blank(cell) else json.dumps(cell, default=_text) for cell in cells]


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str | None]]:
    """For each ClassLabel column, its names by number. -1 marks a row without a label."""
    names: dict[str, dict[int, str | None]] = {}
    for column, feature in features_of(schema).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names[column] = dict(enumerate(feature["names"])) | {-1: None}
    return names


def score_tasks(tasks: Mapping[str, Task], ledger: Ledger) -> dict[str, Any]:
    """The report's keys on accuracy. They cover reused rows too."""
    scores = {}
    for number, (name, task) in enumerate(tasks.items()):
        if task.label:
            scores[name] = _score(task, ledger.labelled(number), ledger.row_columns)
    if "" in tasks:  # a job without `tasks`
        return scores[""]
    labelled = sum(score["labelled"] for score in scores.values())
    right = sum(score["right"] for score in scores.values())
    return _figures(labelled, right) | {"tasks": scores}


def _figures(labelled: int, right: int) -> dict[str, Any]:
    accuracy = right / labelled if labelled else None
    return {"accuracy": accuracy, "labelled": labelled, "right": right}


def _score(task: Task, rows: Iterable[tuple[int, str, str]], columns: RowColumns) -> dict[str, Any]:
    """A task's part of the report, from each row's key, label and response."""
    marker = Marker(task)
    labelled = right = 0
    mistakes: list[dict[str, Any]] = []
    for row_key, label_json, response in rows:
        label = json.loads(label_json)
        labelled += 1
        if marker.mark(label, response):
            right += 1
        elif len(mistakes) < MISTAKES_KEPT:
            mistakes.append({**columns.cells_of(row_key), "label": _shown(label)[:500]})
    figures = _figures(labelled, right)
    if task.choices:
        figures["confusion_matrix"] = marker.confusion.counts()
    return figures | {"mistakes": mistakes}


class Marker:
    """Says whether a task's responses are right."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.confusion = _ConfusionMatrix(task.choices or [])

    def mark(self, label: Any, response: str) -> bool:
        if self._task.choices:
            return self.confusion.add(label, response)
        if self._task.schema_:
            return _same_data(_parsed(label), json.loads(response))
        return plain_answer(response) in map(plain_answer, _alternatives(label))


class _ConfusionMatrix:
    """Each row counts once: under the choice that its label names, or else under the label."""

    def __init__(self, choices: list[str]) -> None:
        self._choices = choices
        self._exact = set(choices)
        self._by_plain = {plain_answer(choice): choice for choice in choices}
        if self._by_plain.keys() == {"yes", "no"}:
            self._by_plain |= {"1": self._by_plain["yes"], "0": self._by_plain["no"]}
        self._other_labels: set[str] = set()
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, label: Any, response: str) -> bool:
        """Counts a row, and returns whether its response is right."""
        accepted = self._choices_named_by(label)
        is_right = response in accepted
        if is_right:
            name = response
        elif accepted:
            name = accepted[0]
        else:
            name = self._other_name(label)
        self._counts[name][response] += 1
        return is_right

    def counts(self) -> dict[str, dict[str, int]]:
        """By label, then by answer."""
        labels = dict.fromkeys([*self._choices, *self._counts])
        if len(self._choices) > MOST_DENSE_CHOICES:
            return {label: dict(self._counts[label]) for label in labels if label in self._counts}
        matrix = {}
        for label in labels:
            matrix[label] = {choice: self._counts[label][choice] for choice in self._choices}
        return matrix

    def _choices_named_by(self, label: Any) -> list[str]:
        choices = []
        for alternative in _alternatives(label):
            if isinstance(alternative, str) and alternative in self._exact:
                choices.append(alternative)
                continue
            choice = self._by_plain.get(plain_answer(alternative))
            if choice:
                choices.append(choice)
        return choices

    def _other_name(self, label: Any) -> str:
        name = _shown(label)
        if len(self._other_labels) < MOST_OTHER_LABELS:
            self._other_labels.add(name)
        return name if name in self._other_labels else OTHER


def _alternatives(label: Any) -> list[Any]:
    """A list accepts any of its values."""
    return label if isinstance(label, list) else [label]


def _shown(label: Any) -> str:
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def _parsed(label: Any) -> Any:
    if isinstance(label, str) and label.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(label)
    return label


def _same_data(label: Any, answer: Any) -> bool:
    """Only the fields that the label has are compared."""
    if isinstance(label, dict) and isinstance(answer, dict):
        return all(_same_data(value, answer.get(name)) for name, value in label.items())
    if isinstance(label, list) and isinstance(answer, list):
        return len(label) == len(answer) and all(map(_same_data, label, answer))
    if isinstance(answer, dict) and len(answer) == 1:
        return _same_data(label, *answer.values())
    return (label is None) == (answer is None) and plain_answer(label) == plain_answer(answer)


def _is_blank(cell: Any) -> bool:
    is_missing = cell is None or isinstance(cell, RowError) or cell != cell  # NaN, from pandas
    return is_missing or (isinstance(cell, str) and not cell.strip())


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
