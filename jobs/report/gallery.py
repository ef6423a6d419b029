"""Reads a few rows from the input again, for their prompts and thumbnails."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from mmbatch.jobs.output.parts import Footer
from mmbatch.jobs.report.survey import RowId
from mmbatch.jobs.report.thumbnails import thumbnail
from mmbatch.jobs.run.preflight import make_scanner, open_input
from mmbatch.jobs.scan.scanner import Scanned
from mmbatch.jobs.sources.rows import OPTIONS, Rows
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.steps import Step, find_steps
from mmbatch.models.errors import RowError
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.request import EXAMPLES, HashedItem, Item

THUMBNAILS_A_ROW = 4
MOST_THUMBNAILS = 96


@dataclass
class Asked:
    """What a row asked. A prompt is its messages, each as its role and its text."""

    thumbnails: list[str] = field(default_factory=list)
    prompts: list[list[tuple[str, str]]] = field(default_factory=list)  # for each task


class Gallery:
    def __init__(self, job: Job, kinds: dict[str, str] | None, footer: Footer) -> None:
        """`kinds` says what the run took each column for."""
        self._job = job
        self._kinds = kinds
        self._footer = footer
        self._steps: tuple[Step, ...] = ()
        self._thumbnails: dict[Item, str | None] = {}

    def read(self, answered: Mapping[RowId, dict[str, Any]]) -> dict[RowId, Asked]:
        """For these output rows. One that has changed since the run is left out."""
        rows, columns = open_input(self._job, self._job.output)
        columns = replace(columns, kinds=self._kinds or columns.kinds)
        self._steps = find_steps(self._job.all_tasks, rows.schema)
        ids = sorted(answered)
        found = {}
        with closing(make_scanner(self._job, rows, columns, self._footer.settings)) as scanner:
            batches = _single_rows(rows, scanner.column_names, [index for index, _ in ids])
            for row_id, batch in zip(ids, batches, strict=False):
                row = answered[row_id]
                tasks = next(scanner.scan_rows([batch], self._footer.rows.excerpt_in(row)))
                if self._is_unchanged(batch, tasks, row):
                    found[row_id] = self._asked(tasks)
        return found

    def _is_unchanged(
        self, batch: pa.RecordBatch, tasks: list[Scanned], output_row: dict[str, Any]
    ) -> bool:
        stored = [output_row[task.outcome("request_hash")] for task in self._footer.tasks]
        current = [scanned.request.hash.hex() for scanned in tasks]
        # Sampling settings, and a line's own, put more than the row's content into its hash.
        is_sampled = any(task.temperature for task in self._job.all_tasks.values())
        has_options = OPTIONS in batch.schema.names and not batch[OPTIONS].null_count
        if is_sampled or has_options:
            return len(current) == len(stored)
        # So do the answers that a step needs, and what another model takes of a cell.
        own = [task.model is None for task in self._job.all_tasks.values()]
        checks = zip(current, stored, self._steps, own, strict=False)
        return len(current) == len(stored) and all(
            now == before for now, before, step, is_own in checks if is_own and not step.needs
        )

    def _asked(self, tasks: list[Scanned]) -> Asked:
        asked = Asked()
        owners: dict[Item, Scanned] = {}
        for scanned in tasks:
            messages = scanned.request.messages
            asked.prompts.append([(message.role, _text_of(message)) for message in messages])
            own = [item for item, column in scanned.request.media() if column != EXAMPLES]
            owners.update(dict.fromkeys(own, scanned))
        for item, scanned in islice(owners.items(), THUMBNAILS_A_ROW):
            picture = self._thumbnail(item, scanned)
            if picture:
                asked.thumbnails.append(picture)
        return asked

    def _thumbnail(self, item: Item, scanned: Scanned) -> str | None:
        if item not in self._thumbnails and len(self._thumbnails) < MOST_THUMBNAILS:
            self._thumbnails[item] = None
            with suppress(RowError):
                content = scanned.content(item.digest)
                self._thumbnails[item] = thumbnail(item, content, self._job)
        return self._thumbnails.get(item)


def _text_of(message: Message[HashedItem]) -> str:
    texts = [part if isinstance(part, str) else f"[{part.item.modality}]" for part in message.parts]
    return " ".join(texts)


def _single_rows(rows: Rows, names: list[str], indices: list[int]) -> Iterator[pa.RecordBatch]:
    """A batch for each of these rows."""
    first = 0
    for batch in rows.batches(names, max(indices, default=-1) + 1):
        for index in indices:
            if first <= index < first + len(batch):
                yield batch.slice(index - first, 1)
        first += len(batch)
