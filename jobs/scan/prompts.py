"""Fills each task's prompt with a row's cells. Media is located, and not yet read."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.scan import tags
from mmbatch.jobs.scan.cells import CellItem, cells_of, media_cells_of, media_values, text_of
from mmbatch.jobs.scan.clips import Clip, cell_items, values_of
from mmbatch.jobs.scan.columns import MESSAGES, TEXT, holds_anything
from mmbatch.jobs.scan.openai_messages import MessageReader
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.sources.rows import OPTIONS, PROBLEM
from mmbatch.jobs.spec.steps import Step, field_of
from mmbatch.jobs.spec.template import Column, Template
from mmbatch.models.errors import RowError
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.pipeline.request import EXAMPLES, SKIPPED, Answer

MOST_WARNINGS = 10

Parts = list[str | CellItem]
Filled = list[Message[CellItem]] | Answer
"""A task's messages for one row, or the answer that says why it has none."""


class Blank(str):
    """The place of another task's answer. It is a part of its own, and reads as `{name}`."""

    @property
    def name(self) -> str:
        return self[1:-1]


class FilledRow(NamedTuple):
    tasks: list[Filled]
    options: str | None  # a batch line's own answer keys


class PromptFiller:
    def __init__(self, settings: ScanSettings, warn: Callable[[str], None]) -> None:
        self._columns = settings.columns
        self._tasks = [(task.templates, task.messages_column) for task in settings.tasks.values()]
        self._steps = settings.steps
        self._examples = settings.examples
        self._locate = settings.locator
        self._warn = warn
        self._warnings: set[str] = set()

    def fill(self, batch: pa.RecordBatch) -> list[FilledRow]:
        columns = {name: self._read_column(name, batch) for name in self._columns.kinds}
        for step in self._steps:
            columns |= {name: [[Blank(f"{{{name}}}")]] * len(batch) for name in step.fills}
        options = _optional_column(batch, OPTIONS)
        problems = _optional_column(batch, PROBLEM)
        rows = []
        for index, problem in enumerate(problems):
            tasks: list[Filled] = []
            for templates, messages_column in self._tasks:
                if problem:
                    tasks.append(Answer.failed("input", problem))
                else:
                    tasks.append(_fill_task(templates, messages_column, columns, index))
            rows.append(FilledRow(tasks, options[index]))
        for task, step in enumerate(self._steps):
            for index, unasked in _unasked_rows(step, batch).items():
                if not problems[index]:
                    rows[index].tasks[task] = unasked
        for task, turns in enumerate(self._examples):
            for row in rows if turns else ():
                row.tasks[task] = _with_turns(row.tasks[task], turns)
        return rows

    def _read_column(self, name: str, batch: pa.RecordBatch) -> list[Any]:
        kind = self._columns.kinds[name]
        cells = self._columns.cells(name, batch[name])
        if kind == MESSAGES:
            return [self._read_messages(name, cell, batch, row) for row, cell in enumerate(cells)]
        # The commonest columns need no look at each cell.
        types = set(map(type, cells))
        if kind == TEXT and types == {str}:
            return [[cell] for cell in cells]
        if kind in self._columns.modalities and types == {bytes}:
            return [[CellItem(kind, cell, name)] for cell in cells]
        return [self._read_cell(name, cell) for cell in cells]

    def _read_cell(self, name: str, cell: Any) -> Parts | Answer:
        kind = self._columns.kinds[name]
        try:
            if kind == TEXT:
                return [text_of(_readable(cell))]
            return self._located(_items_in(cell, kind, name))
        except RowError as error:
            return Answer.failed("scan", str(error), name)

    def _read_messages(self, name: str, cell: Any, batch: pa.RecordBatch, row: int) -> Filled:
        reader = MessageReader(name)
        try:
            messages = reader.read(_readable(cell))
            for modality, beside in self._columns.beside_messages.items():
                messages = self._with_media_beside(messages, modality, beside, batch.slice(row, 1))
            for item in filter(tags.is_empty, items_of(messages)):
                raise RowError(f"a part of type '{item.modality}' has no URL, path or data")
            located = [Message(role, self._located(parts)) for role, parts in messages]
        except RowError as error:
            return Answer.failed("scan", str(error), name)
        for key in reader.ignored_keys:
            self._warn_once(
                f"{key[:40]!r} in the media parts of the column '{name}' is ignored. "
                "The job's `processor` sets the size of images and frames."
            )
        return located

    def _with_media_beside(
        self, messages: tags.Messages, modality: str, name: str, row: pa.RecordBatch
    ) -> tags.Messages:
        (cell,) = media_cells_of(row[name], self._columns.schema.field(name))
        is_listed = holds_anything(cell)
        has_own = any(item.modality == modality for item in items_of(messages))
        # Beside parts that say where the media goes, a tag is text like any other.
        if not has_own:
            messages = tags.with_tags_as_items(messages, modality, name)
        if tags.empty_items(messages, modality):
            return tags.with_items(messages, modality, name, _items_in(cell, modality, name))
        if is_listed and not has_own:
            self._warn_once(
                f"The column '{name}' goes unused in rows whose messages have no <{modality}> "
                f"tag. If that is meant, set `media: {{{name}: text}}`."
            )
        return messages

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < MOST_WARNINGS:
            self._warnings.add(message)
            self._warn(message)

    def _located(self, parts: Sequence[str | CellItem]) -> Parts:
        located: Parts = []
        for part in parts:
            if isinstance(part, str):
                located.append(part)
                continue
            if part.modality not in self._columns.modalities:
                raise RowError(f"the model takes no {part.modality}")
            located.append(CellItem(part.modality, self._place_of(part.value), part.column))
        return located

    def _place_of(self, value: Any) -> Any:
        if isinstance(value, Clip):
            return Clip(list(map(self._place_of, value.values)), value.view)
        return self._locate(value)


def to_embed(tasks: list[Filled], *, or_text: bool) -> Filled:
    """One message with the media of all of a row's tasks, or else with its first task's text."""
    asked = []
    for messages in tasks:
        if not isinstance(messages, Answer):
            asked.append(messages)
        elif messages.error:
            return messages
    if not asked:
        return SKIPPED
    # By identity, since tasks share a cell's items.
    items = {id(item): item for messages in asked for item in own_items(messages)}
    if items:
        return [Message("user", list(items.values()))]
    if or_text:
        return asked[0][-1:]
    return Answer.failed("scan", "the row has no media, so it has no embedding")


def own_items(messages: list[Message[CellItem]]) -> list[CellItem]:
    """Without those of the examples."""
    return [item for item in items_of(messages) if item.column != EXAMPLES]


def sources_in(rows: Iterable[FilledRow]) -> list[Path | str]:
    """The files and URLs that they need."""
    sources = []
    for row in rows:
        for messages in row.tasks:
            if isinstance(messages, Answer):
                continue
            for item in items_of(messages):
                sources += [value for value in values_of(item) if not isinstance(value, bytes)]
    return sources


def _unasked_rows(step: Step, batch: pa.RecordBatch) -> dict[int, Answer]:
    """Those in which a cell does not meet `when`, or can't be held against it."""
    unasked: dict[int, Answer] = {}
    for column, path, condition in step.on_cells:
        for index, cell in enumerate(cells_of(batch[column])):
            try:
                if not condition.holds(field_of(_readable(cell), path)):
                    unasked[index] = SKIPPED
            except RowError as error:
                unasked.setdefault(index, Answer.failed("scan", str(error), column))
    return unasked


def _with_turns(messages: Filled, turns: list[Message[CellItem]]) -> Filled:
    if isinstance(messages, Answer):
        return messages
    return [*messages[:-1], *turns, messages[-1]]


def _readable(cell: Any) -> Any:
    if isinstance(cell, RowError):
        raise cell
    return cell


def _items_in(cell: Any, modality: str, column: str) -> list[CellItem]:
    return cell_items(modality, list(media_values(_readable(cell))), column)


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
        parts = fill_template(template, columns, index)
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


def fill_template(template: Template, columns: dict[str, list[Any]], index: int) -> Parts | Answer:
    """Texts that meet become one part, but for a `Blank`."""
    parts: Parts = []
    for piece in template:
        cell = columns[piece.name][index] if isinstance(piece, Column) else [piece]
        if isinstance(cell, Answer):
            return cell
        for part in cell:
            if type(part) is str and parts and type(parts[-1]) is str:
                parts[-1] += part
            elif part:
                parts.append(part)
    return parts
