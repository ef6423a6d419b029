"""Reads a few rows from the input again, for their prompts and thumbnails."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from mmbatch.jobs.output.parts import Footer
from mmbatch.jobs.report.thumbnails import thumbnail
from mmbatch.jobs.scan.columns import resolve_columns
from mmbatch.jobs.scan.scanner import Scanned, Scanner
from mmbatch.jobs.sources.open import open_input
from mmbatch.jobs.sources.rows import OPTIONS, Rows
from mmbatch.jobs.spec.job import Job
from mmbatch.models.errors import RowError
from mmbatch.pipeline.request import Item

THUMBNAILS_A_ROW = 4
MOST_THUMBNAILS = 96


@dataclass
class Asked:
    """What a row asked. A prompt is its turns, each with its role and its text."""

    thumbnails: list[str] = field(default_factory=list)
    prompts: list[list[tuple[str, str]]] = field(default_factory=list)  # for each task


class Gallery:
    def __init__(self, job: Job, kinds: dict[str, str] | None, footer: Footer) -> None:
        """`kinds` says what the run took each column for."""
        self._job, self._kinds, self._footer = job, kinds, footer
        self._thumbnails: dict[Item, str | None] = {}

    def read(self, answered: Mapping[int, dict[str, Any]]) -> dict[int, Asked]:
        """For output rows by their index. One that has changed since the run is left out."""
        job, indices = self._job, sorted(answered)
        rows = open_input(job, job.output)
        columns = resolve_columns(job, rows)
        columns = replace(columns, kinds=self._kinds or columns.kinds)
        # Sampling settings, and a line's own, put more than the row's content into its hash.
        is_sampled, found = any(task.temperature for task in job.all_tasks.values()), {}
        with closing(Scanner(job, columns, rows.folder, self._footer.settings)) as scanner:
            chosen = _chosen(rows, scanner.column_names, indices)
            scanned = ((batch, row) for batch, some in scanner.scan(chosen) for row in some)
            for index, (batch, tasks) in zip(indices, scanned, strict=False):
                has_options = OPTIONS in batch.schema.names and batch[OPTIONS].null_count < len(
                    batch
                )
                hashes = [answered[index][t.outcome("request_hash")] for t in self._footer.tasks]
                own = [one.request.hash.hex() for one in tasks]
                if own == hashes or ((is_sampled or has_options) and len(own) == len(hashes)):
                    found[index] = self._asked(tasks)
        return found

    def _asked(self, tasks: list[Scanned]) -> Asked:
        items = {part.item: one for one in tasks for part in one.request.media()}
        pictures = [self._thumbnail(*pair) for pair in list(items.items())[:THUMBNAILS_A_ROW]]
        prompts = [
            [
                (role, " ".join(p if isinstance(p, str) else f"[{p.item.modality}]" for p in parts))
                for role, parts in one.request.messages
            ]
            for one in tasks
        ]
        return Asked(list(filter(None, pictures)), prompts)

    def _thumbnail(self, item: Item, scanned: Scanned) -> str | None:
        if item not in self._thumbnails and len(self._thumbnails) < MOST_THUMBNAILS:
            self._thumbnails[item] = None
            with suppress(RowError):
                content = scanned.with_content()[1][item.digest]
                self._thumbnails[item] = thumbnail(item.modality, content, self._job.limits)
        return self._thumbnails.get(item)


def _chosen(rows: Rows, names: list[str], indices: list[int]) -> Iterator[pa.RecordBatch]:
    first = 0
    for batch in rows.batches(names, max(indices, default=-1) + 1):
        if places := [index - first for index in indices if first <= index < first + len(batch)]:
            yield from (batch.slice(place, 1) for place in places)
        first += len(batch)
