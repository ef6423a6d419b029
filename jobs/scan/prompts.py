"""Fills each task's prompt with a row's cells. Media is located, and not yet read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.scan.cells import CellItem, cells_of, media_values, message_cells_of, text_of
from mmbatch.jobs.scan.columns import MESSAGES, TEXT, Columns
from mmbatch.jobs.scan.locator import Locator
from mmbatch.jobs.scan.openai_messages import read_messages
from mmbatch.jobs.sources.rows import OPTIONS, PROBLEM
from mmbatch.jobs.spec.task import Task
from mmbatch.jobs.spec.template import Column, Template
from mmbatch.models.errors import RowError
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.pipeline.request import Answer

Parts = list[str | CellItem]
Filled = list[Message[CellItem]] | Answer
"""A task's messages for one row, or the failure that says why it has none."""


class FilledRow(NamedTuple):
    tasks: list[Filled]
    options: str | None  # a batch line's own answer keys


class FilledBatch(NamedTuple):
    batch: pa.RecordBatch
    rows: list[FilledRow]
    urls: list[str]  # that the rows need


class PromptFiller:
    def __init__(self, tasks: Iterable[Task], columns: Columns, locator: Locator) -> None:
        self._columns = columns
        self._tasks = [(task.templates, task.messages_column) for task in tasks]
        self._locate = locator
        self._urls: dict[str, None] = {}

    def fill(self, batch: pa.RecordBatch) -> FilledBatch:
        self._urls = {}
        columns = {name: self._read_column(name, batch[name]) for name in self._columns.kinds}
        options = _optional_column(batch, OPTIONS)
        rows = []
        for index, problem in enumerate(_optional_column(batch, PROBLEM)):
            tasks: list[Filled] = []
            for templates, messages_column in self._tasks:
                if problem:
                    tasks.append(Answer.failed("input", problem))
                else:
                    tasks.append(_fill_task(templates, messages_column, columns, index))
            rows.append(FilledRow(tasks, options[index]))
        return FilledBatch(batch, rows, list(self._urls))

    def _read_column(self, name: str, column: pa.Array) -> list[Any]:
        kind = self._columns.kinds[name]
        cells = message_cells_of(column) if kind == MESSAGES else cells_of(column)
        # The commonest columns need no look at each cell.
        types = set(map(type, cells))
        if kind == TEXT and types == {str}:
            return [[cell] for cell in cells]
        if kind in self._columns.modalities and types == {bytes}:
            return [[CellItem(kind, cell, name)] for cell in cells]
        return [self._read_cell(name, cell) for cell in cells]

    def _read_cell(self, name: str, cell: Any) -> Parts | Filled:
        kind = self._columns.kinds[name]
        try:
            if isinstance(cell, RowError):
                raise cell
            if kind == TEXT:
                parts: Parts = [text_of(cell)]
                return parts
            if kind == MESSAGES:
                messages = read_messages(cell, name)
                return [Message(role, self._located(parts)) for role, parts in messages]
            return self._located([CellItem(kind, value, name) for value in media_values(cell)])
        except RowError as error:
            return Answer.failed("scan", str(error), name)

    def _located(self, parts: Parts) -> Parts:
        located: Parts = []
        for part in parts:
            if isinstance(part, str):
                located.append(part)
                continue
            if part.modality not in self._columns.modalities:
                raise RowError(f"the model takes no {part.modality}")
            place = self._locate(part.value)
            if isinstance(place, str):
                self._urls[place] = None
            located.append(CellItem(part.modality, place, part.column))
        return located


def media_alone(tasks: list[Filled]) -> Filled:
    """One message with the media of all of a row's tasks, for its embedding."""
    items: dict[int, str | CellItem] = {}  # by identity, since tasks share a cell's items
    for messages in tasks:
        if isinstance(messages, Answer):
            return messages
        for item in items_of(messages):
            items[id(item)] = item
    if not items:
        return Answer.failed("scan", "the row has no media, so it has no embedding")
    return [Message("user", list(items.values()))]


def _optional_column(batch: pa.RecordBatch, name: str) -> list[str | None]:
    if name not in batch.schema.names:
        return [None] * len(batch)
    return list(batch[name].to_pylist())


def _fill_task(
    templates: dict[str, Template],
    messages_column: str | None,
    columns: dict[str, list[Any]],
    index: int,
) -> Filled:
    messages: list[Message[CellItem]] = []
    for role, template in templates.items():
        parts = _fill_template(template, columns, index)
        if isinstance(parts, Answer):
            return parts
        if parts:
            messages.append(Message(role, parts))
    if messages_column:
        from_cell: Filled = columns[messages_column][index]
        if isinstance(from_cell, Answer) or from_cell[0].role == "system":
            return from_cell
        return messages + from_cell
    if not messages or messages[-1].role != "user":
        return Answer.failed("scan", "the prompt is empty, because its cells are")
    return messages


def _fill_template(template: Template, columns: dict[str, list[Any]], index: int) -> Parts | Answer:
    """Texts that meet become one part."""
    parts: Parts = []
    for piece in template:
        cell = columns[piece.name][index] if isinstance(piece, Column) else [piece]
        if isinstance(cell, Answer):
            return cell
        for part in cell:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
    return parts
