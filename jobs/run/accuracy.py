"""Reads the right answers from the input, and holds a run's answers against them."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa

from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.scan.cells import cells_of
from mmbatch.jobs.sources.features import features_of
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import RowError

MISTAKES_KEPT = 24
MOST_OTHER_LABELS = 100  # in a confusion matrix, beside the choices
OTHER = "(other)"
_TRUTH = {"true": "yes", "false": "no"}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d{1,30})?")


class LabelReader:
    """Gives each label as JSON. A class number of `datasets` becomes its class's name."""

    def __init__(self, job: Job, schema: pa.Schema) -> None:
        self._tasks = list(job.all_tasks.values())
        self.column_names = [task.label for task in self._tasks if task.label]
        self._classes = {
            name: dict(enumerate(feature["names"])) | {-1: None}
            for name, feature in features_of(schema).items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }

    def read(self, batch: pa.RecordBatch) -> list[str | None]:
        """Row by row, one for each task."""
        by_task = [self._of_task(task, batch) for task in self._tasks]
        return [label for row in zip(*by_task, strict=True) for label in row]

    def _of_task(self, task: Task, batch: pa.RecordBatch) -> list[str | None]:
        if not task.label:
            return [None] * len(batch)
        cells = cells_of(batch[task.label])
        numbered = task.choices and all(choice.isdigit() for choice in task.choices)
        if (classes := self._classes.get(task.label)) and not numbered:
            cells = [classes.get(cell, cell) for cell in cells]
        return [None if _is_blank(cell) else json.dumps(cell, default=_text) for cell in cells]


def score_job(job: Job, ledger: Ledger) -> dict[str, Any]:
    """The report's keys on accuracy. They cover reused rows too."""
    scores = {
        name: _score(task, ledger.labelled(number))
        for number, (name, task) in enumerate(job.all_tasks.items())
        if task.label
    }
    if not job.tasks:
        return scores[""]
    count, right = (sum(one[key] for one in scores.values()) for key in ("labelled", "right"))
    return _figures(count, right) | {"tasks": scores}


def _figures(count: int, right: int) -> dict[str, Any]:
    return {"accuracy": right / count if count else None, "labelled": count, "right": right}


def _score(task: Task, labelled: Iterable[tuple[int, str, str]]) -> dict[str, Any]:
    """A task's part of the report, from each row's index, label and response."""
    choices = {_plain(choice): choice for choice in task.choices or ()}
    if choices.keys() == {"yes", "no"}:
        choices |= {"1": choices["yes"], "0": choices["no"]}
    exact = set(task.choices or ())
    confusion: dict[str, Counter[str]] = defaultdict(Counter)
    count, right, others, mistakes = 0, 0, set[str](), list[dict[str, Any]]()
    for row_index, stored, response in labelled:
        label = json.loads(stored)
        shown = label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)
        if task.choices:
            accepted = [
                one if isinstance(one, str) and one in exact else choices.get(_plain(one))
                for one in (label if isinstance(label, list) else [label])
            ]
            agrees = response in accepted
            named = response if agrees else next(filter(None, accepted), None)
            if not named and len(others) < MOST_OTHER_LABELS:
                others.add(shown)
            confusion[named or (shown if shown in others else OTHER)][response] += 1
        elif task.schema_:
            agrees = _same_data(_parsed(label), json.loads(response))
        else:
            agrees = _plain(response) in map(_plain, label if isinstance(label, list) else [label])
        count, right = count + 1, right + agrees
        if not agrees and len(mistakes) < MISTAKES_KEPT:
            mistakes.append({"row_index": row_index, "label": shown[:500]})
    figures = _figures(count, right)
    if task.choices:
        figures["confusion_matrix"] = _matrix(confusion, task.choices)
    return figures | {"mistakes": mistakes}


def _matrix(counts: dict[str, Counter[str]], choices: list[str]) -> dict[str, dict[str, int]]:
    """By label, then by answer. With many choices, zeros are left out."""
    labels = dict.fromkeys([*choices, *counts])
    if len(choices) > 32:
        return {label: dict(counts[label]) for label in labels if label in counts}
    return {label: {choice: counts[label][choice] for choice in choices} for label in labels}


def _plain(value: Any) -> str:
    """Without case, and without the space and punctuation around it. 7.0 is 7, and true is yes."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    text = text.strip(" \"'`*").rstrip(" .,!?;:\u3002") or text
    if _NUMBER.fullmatch(text):
        return text if "." not in text else str(Decimal(text)).rstrip("0").rstrip(".")
    return _TRUTH.get(text, text)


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
    return (label is None) == (answer is None) and _plain(label) == _plain(answer)


def _is_blank(cell: Any) -> bool:
    is_missing = cell is None or isinstance(cell, RowError) or cell != cell  # NaN, from pandas
    return is_missing or (isinstance(cell, str) and not cell.strip())


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
