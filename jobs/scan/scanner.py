"""Turns input rows into requests. Media is hashed here, and never decoded."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.scan.columns import Columns
from mmbatch.jobs.scan.openai_messages import CellItem, Draft
from mmbatch.jobs.scan.prompts import DraftedRow, Drafter
from mmbatch.jobs.sources.openai_batch import own_answer_keys
from mmbatch.jobs.spec.job import Job, settings_by_task
from mmbatch.jobs.spec.locations import Location
from mmbatch.models.errors import RowError
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import Digest, canonical, hash_fields
from mmbatch.pipeline.media.content import Content, hash_content
from mmbatch.pipeline.request import Answer, HashedItem, Item, Request, RequestHash
from mmbatch.pipeline.scratch import scratch_database

if TYPE_CHECKING:
    from mmbatch.jobs.scan.downloads import Downloads

REMEMBERED_FILES = 100_000
BATCHES_AHEAD = 8  # so that one slow host doesn't leave the other connections idle

Contents = dict[Digest, Content | Callable[[], bytes]]


class Scanned(NamedTuple):
    """One task of one row."""

    request: Request
    contents: Contents
    failure: Answer | None = None

    def with_content(self) -> tuple[Request, dict[Digest, Content]]:
        """For use after the scan, which drops what it has downloaded."""
        return self.request, {
            d: one() if callable(one) else one for d, one in self.contents.items()
        }


class Scanner:
    def __init__(
        self, job: Job, columns: Columns, folder: Location, settings: dict[str, Any]
    ) -> None:
        """With `pooled` among the settings, a row makes one request, of its media alone."""
        self._job, self._tasks = job, list(job.all_tasks.values())
        self._pooled = "pooled" in settings
        self._drafter = Drafter(job, columns, folder, self._pooled)
        self.column_names = self._drafter.column_names
        by_task = settings_by_task(settings)
        self._settings = [
            hash_fields(canonical(by_task.get(name, settings))) for name in job.all_tasks
        ]
        self._file_digests: dict[Path, Digest] = {}
        self._downloads: Downloads | None = None
        self._repeats = scratch_database(
            "CREATE TABLE seen (content BLOB PRIMARY KEY, repeats INTEGER) WITHOUT ROWID"
        )

    def scan(
        self, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, Iterator[list[Scanned]]]]:
        """Each batch with its rows, which are to be used before the next is asked for."""
        for batch, rows, urls in self._fetching_ahead(batches):
            yield batch, map(self._scan_row, rows)
            if self._downloads:
                self._downloads.release(urls)

    def close(self) -> None:
        self._repeats.close()
        if self._downloads:
            self._downloads.close()

    def _fetching_ahead(
        self, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, list[DraftedRow], list[str]]]:
        ahead: deque[tuple[pa.RecordBatch, list[DraftedRow], list[str]]] = deque()
        for batch in batches:
            rows, urls = self._drafter.draft(batch)
            for url in urls:
                self._downloader().start(url)
            ahead.append((batch, rows, urls))
            while ahead and (not ahead[0][2] or len(ahead) > BATCHES_AHEAD):
                yield ahead.popleft()
        yield from ahead

    def _downloader(self) -> "Downloads":
        if self._downloads is None:
            from mmbatch.jobs.scan.downloads import Downloads

            self._downloads = Downloads(self._job.fetch, self._job.limits)
        return self._downloads

    def _scan_row(self, row: DraftedRow) -> list[Scanned]:
        hashed: dict[int, HashedItem] = {}  # tasks share their `CellItem`
        contents: Contents = {}
        return [
            self._scan_task(task, draft, row.options, hashed, contents)
            for task, draft in enumerate(row.drafts)
        ]

    def _scan_task(
        self,
        task: int,
        draft: Draft | Answer,
        options: str | None,
        hashed: dict[int, HashedItem],
        contents: Contents,
    ) -> Scanned:
        if isinstance(draft, Answer):
            return self._failed(task, draft)
        messages, own_contents, column = [], {}, None
        try:
            own = own_answer_keys(options, self._tasks[task]) if options else {}
            for role, parts in draft:
                messages.append(message := Message[HashedItem](role, []))
                for part in parts:
                    if isinstance(part, str):
                        message.parts.append(part)
                        continue
                    if id(part) not in hashed:
                        column = part.column
                        hashed[id(part)] = self._hashed(part, contents)
                    message.parts.append(media := hashed[id(part)])
                    own_contents[media.item.digest] = contents[media.item.digest]
        except RowError as error:
            return self._failed(task, Answer.failed("scan", str(error), column))
        if self._pooled:
            return Scanned(self._request(task, messages, [], {}, sampled=False), own_contents)
        sampled = bool(own.get("temperature", self._tasks[task].temperature))
        extra = [canonical(own)] if own else []
        return Scanned(self._request(task, messages, extra, own, sampled), own_contents)

    def _failed(self, task: int, failure: Answer) -> Scanned:
        return Scanned(self._request(task, [], [str(failure.error)], {}, False), {}, failure)

    def _hashed(self, media: CellItem, contents: Contents) -> HashedItem:
        content = media.value
        if isinstance(content, bytes):
            digest = hash_content(content, self._job.limits)
        elif isinstance(content, Path):
            digest = self._file_digest(content)
        else:
            digest = self._downloader().digest(content)
            content = partial(self._downloader().content, content)
        contents[digest] = content
        return HashedItem(Item(media.modality, digest), media.column)

    def _file_digest(self, file: Path) -> Digest:
        if file not in self._file_digests:
            if len(self._file_digests) >= REMEMBERED_FILES:
                self._file_digests.clear()
            self._file_digests[file] = hash_content(file, self._job.limits)
        return self._file_digests[file]

    def _request(
        self,
        task: int,
        messages: list[Message[HashedItem]],
        extra: list[str],
        own: dict[str, Any],
        sampled: bool,
    ) -> Request:
        fields: list[str | bytes] = list(extra)
        for message in messages:
            fields += ["role", message.role]
            for part in message.parts:
                fields += ["text", part] if isinstance(part, str) else part.item
        content, seed = hash_fields(*fields), b""
        if sampled and not self._tasks[task].choices:
            # Repeated rows get different samples, whichever other rows and tasks come and go.
            content = hash_fields(content, str(self._count_repeat(content + task.to_bytes(4))))
            seed = hash_fields(content, str(own.get("seed", self._tasks[task].seed)))
        name = RequestHash(hash_fields(self._settings[task], content))
        return Request(name, seed, messages, task, json.dumps(own) if own else "")

    def _count_repeat(self, content: bytes) -> int:
        query = "INSERT INTO seen VALUES (?, 0) ON CONFLICT DO UPDATE SET repeats = repeats + 1"
        return int(self._repeats.execute(f"{query} RETURNING repeats", (content,)).fetchone()[0])
