"""Turns input rows into requests. Media is hashed here, and never decoded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.cells import cells_of, media_values, source_of, text_of
from mmbatch.jobs.columns import Columns
from mmbatch.jobs.job import Job
from mmbatch.jobs.template import Column, Template
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest, canonical, hash_fields
from mmbatch.pipeline.media.source import Source, hash_source
from mmbatch.pipeline.request import Answer, Item, MediaPart, Message, Request, RequestHash
from mmbatch.pipeline.scratch import scratch_database

REMEMBERED_FILES = 100_000


class ScannedRow(NamedTuple):
    request: Request
    sources: dict[Digest, Source]
    failure: Answer | None = None


class Scanner:
    def __init__(self, job: Job, columns: Columns, folder: Path, settings: dict[str, Any]) -> None:
        self._job, self._templates, self._kinds = job, job.templates, columns.kinds
        self.column_names = list(columns.kinds)
        self._root = job.media_root or folder
        self._settings = hash_fields(canonical(settings))
        self._file_digests: dict[Path, Digest] = {}
        self._repeats = scratch_database(
            "CREATE TABLE seen (content BLOB PRIMARY KEY, repeats INTEGER) WITHOUT ROWID"
        )

    def scan(self, batch: pa.RecordBatch) -> Iterator[ScannedRow]:
        cells = {name: cells_of(batch[name]) for name in self._kinds}
        for index in range(len(batch)):
            yield self._scan_row({name: values[index] for name, values in cells.items()})

    def close(self) -> None:
        self._repeats.close()

    def _scan_row(self, row: dict[str, Any]) -> ScannedRow:
        sources: dict[Digest, Source] = {}
        parts = {}
        for name, cell in row.items():
            try:
                parts[name] = self._parts(name, cell, sources)
            except RowError as error:
                failure = Answer.failed("scan", str(error), name)
                return ScannedRow(self._request([], str(failure.error)), {}, failure)
        filled = (
            Message(role, _fill(template, parts)) for role, template in self._templates.items()
        )
        messages = [message for message in filled if message.parts]
        if not messages or messages[-1].role != "user":
            failure = Answer.failed("scan", "the prompt is empty, because its cells are")
            return ScannedRow(self._request([], str(failure.error)), {}, failure)
        return ScannedRow(self._request(messages), sources)

    def _parts(self, name: str, cell: Any, sources: dict[Digest, Source]) -> list[str | MediaPart]:
        if isinstance(cell, RowError):
            raise cell
        if self._kinds[name] == "text":
            return [text_of(cell)]
        parts: list[str | MediaPart] = []
        for value in media_values(cell):
            source = source_of(value, self._root)
            digest = self._digest(source)
            sources[digest] = source
            parts.append(MediaPart(Item(self._kinds[name], digest), name))
        return parts

    def _digest(self, source: Source) -> Digest:
        if isinstance(source, bytes):
            return hash_source(source, self._job.limits)
        if source not in self._file_digests:
            if len(self._file_digests) >= REMEMBERED_FILES:
                self._file_digests.clear()
            self._file_digests[source] = hash_source(source, self._job.limits)
        return self._file_digests[source]

    def _request(self, messages: list[Message], *extra: str) -> Request:
        fields: list[str | bytes] = list(extra)
        for message in messages:
            fields += ["role", message.role]
            for part in message.parts:
                fields += ["text", part] if isinstance(part, str) else part.item
        content, seed = hash_fields(*fields), b""
        if self._job.temperature:
            # Repeated rows get different samples, whichever other rows come and go.
            content = hash_fields(content, str(self._count_repeat(content)))
            seed = hash_fields(content, str(self._job.seed))
        return Request(RequestHash(hash_fields(self._settings, content)), seed, messages)

    def _count_repeat(self, content: bytes) -> int:
        query = "INSERT INTO seen VALUES (?, 0) ON CONFLICT DO UPDATE SET repeats = repeats + 1"
        return int(self._repeats.execute(f"{query} RETURNING repeats", (content,)).fetchone()[0])


def _fill(template: Template, cells: dict[str, list[str | MediaPart]]) -> list[str | MediaPart]:
    """Neighbouring text becomes one part."""
    parts: list[str | MediaPart] = []
    for piece in template:
        for part in cells[piece.name] if isinstance(piece, Column) else [piece]:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
    return parts
