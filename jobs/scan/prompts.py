"""Fills each task's prompt with a row's cells. Media is located, and not yet read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.scan.cells import cells_of, conversations_of, media_values, text_of
from mmbatch.jobs.scan.columns import CONVERSATION, Columns
from mmbatch.jobs.scan.locator import Locator
from mmbatch.jobs.scan.openai_messages import CellItem, Draft, read_conversation
from mmbatch.jobs.sources.rows import OPTIONS, PROBLEM
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.locations import Location
from mmbatch.jobs.spec.template import Column, Template
from mmbatch.models.errors import RowError
from mmbatch.pipeline.request import Answer


class DraftedRow(NamedTuple):
    drafts: list[Draft | Answer]  # for each task: its messages, or why it has none
    options: str | None


class Drafter:
    def __init__(self, job: Job, columns: Columns, folder: Location, pooled: bool = False) -> None:
        """With `pooled`, a row has one draft, which holds the media of all its tasks."""
        self._columns, self._pooled = columns, pooled
        self.column_names = list(columns.kinds)
        self._tasks = [(task.templates, task.messages_column) for task in job.all_tasks.values()]
        self._locate = Locator(job.media_root or folder, job.confine_media, not job.media_root)
        self._urls: dict[str, None] = {}

    def draft(self, batch: pa.RecordBatch) -> tuple[list[DraftedRow], list[str]]:
        """The rows, and the URLs that they need."""
        self._urls = {}
        read = {name: self._read_column(name, batch[name]) for name in self.column_names}
        problems, options = (
            batch[name].to_pylist() if name in batch.schema.names else [None] * len(batch)
            for name in (PROBLEM, OPTIONS)
        )
        rows = []
        for index, problem in enumerate(problems):
            cells = {name: column[index] for name, column in read.items()}
            drafts = [
                Answer.failed("input", problem) if problem else _filled(*task, cells)
                for task in self._tasks
            ]
            rows.append(
                DraftedRow([_only_media(drafts)] if self._pooled else drafts, options[index])
            )
        return rows, list(self._urls)

    def _read_column(self, name: str, column: pa.Array) -> list[Any]:
        kind = self._columns.kinds[name]
        cells = conversations_of(column) if kind == CONVERSATION else cells_of(column)
        # The commonest columns need no look at each cell.
        types = set(map(type, cells))
        if kind == "text" and types == {str}:
            return [[cell] for cell in cells]
        if kind in self._columns.modalities and types == {bytes}:
            return [[CellItem(kind, cell, name)] for cell in cells]
        return [self._read(name, cell) for cell in cells]

    def _read(self, name: str, cell: Any) -> Sequence[str | CellItem] | Draft | Answer:
        kind = self._columns.kinds[name]
        try:
            if isinstance(cell, RowError):
                raise cell
            if kind == "text":
                return [text_of(cell)]
            if kind != CONVERSATION:
                return [self._located(kind, value, name) for value in media_values(cell)]
            return [
                (role, [part if isinstance(part, str) else self._located(*part) for part in parts])
                for role, parts in read_conversation(cell, name)
            ]
        except RowError as error:
            return Answer.failed("scan", str(error), name)

    def _located(self, modality: str, value: Any, column: str) -> CellItem:
        if modality not in self._columns.modalities:
            raise RowError(f"the model takes no {modality}")
        if isinstance(content := self._locate(value), str):
            self._urls[content] = None
        return CellItem(modality, content, column)


def _filled(
    templates: dict[str, Template], conversation: str | None, cells: dict[str, Any]
) -> Draft | Answer:
    draft: Draft = []
    for role, template in templates.items():
        parts: list[str | CellItem] = []
        for piece in template:
            cell = cells[piece.name] if isinstance(piece, Column) else [piece]
            if isinstance(cell, Answer):
                return cell
            for part in cell:
                if isinstance(part, str) and parts and isinstance(parts[-1], str):
                    parts[-1] += part
                elif part:
                    parts.append(part)
        if parts:
            draft.append((role, parts))
    if conversation:
        turns: Draft | Answer = cells[conversation]
        return turns if isinstance(turns, Answer) or turns[0][0] == "system" else draft + turns
    if not draft or draft[-1][0] != "user":
        return Answer.failed("scan", "the prompt is empty, because its cells are")
    return draft


def _only_media(drafts: list[Draft | Answer]) -> Draft | Answer:
    media: dict[int, str | CellItem] = {}
    for draft in drafts:
        if isinstance(draft, Answer):
            return draft
        media |= {id(one): one for _, parts in draft for one in parts if isinstance(one, CellItem)}
    if not media:
        return Answer.failed("scan", "the row has no media, so it has no embedding")
    return [("user", list(media.values()))]
