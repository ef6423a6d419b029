"""Turns input rows into requests. Media is hashed here, and never decoded."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.scan.columns import Columns
from mmbatch.jobs.scan.digests import ItemDigests, LazyContent, loaded
from mmbatch.jobs.scan.items import hash_items
from mmbatch.jobs.scan.locator import Locator
from mmbatch.jobs.scan.prompts import Filled, FilledBatch, FilledRow, PromptFiller, media_alone
from mmbatch.jobs.scan.request_hashes import RequestHasher
from mmbatch.jobs.sources.openai_batch import own_answer_keys
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import RowError
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.request import Answer, HashedItem, Request

BATCHES_AHEAD = 8  # so that one slow host doesn't leave the other connections idle

_HashedCells = dict[int, tuple[list[HashedItem], LazyContent]]
"""By the identity of each `CellItem`, which the tasks of a row share."""


class Scanned(NamedTuple):
    """One task of one row."""

    request: Request
    contents: dict[Digest, LazyContent]
    failure: Answer | None = None

    def content(self, digest: Digest) -> Content:
        return loaded(self.contents[digest])


class Scanner:
    def __init__(
        self,
        tasks: Mapping[str, Task],
        columns: Columns,
        locator: Locator,
        digests: ItemDigests,
        answer_settings: dict[str, Any],
    ) -> None:
        """With `pooled` among the settings, a row makes one request, of its media alone."""
        self.column_names = columns.names
        self._tasks = list(tasks.values())
        self._pooled = "pooled" in answer_settings
        self._filler = PromptFiller(self._tasks, columns, locator)
        self._digests = digests
        self._hasher = RequestHasher(tasks, answer_settings)

    def scan(
        self, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, Iterator[list[Scanned]]]]:
        """Each batch with its rows, which are to be used before the next is asked for."""
        for filled in self._fetching_ahead(batches):
            yield filled.batch, map(self._scan_row, filled.rows)
            self._digests.release(filled.urls)

    def scan_rows(self, batches: Iterable[pa.RecordBatch]) -> Iterator[list[Scanned]]:
        """Like `scan`, for callers that need no batches."""
        for _, rows in self.scan(batches):
            yield from rows

    def close(self) -> None:
        self._hasher.close()
        self._digests.close()

    def _fetching_ahead(self, batches: Iterable[pa.RecordBatch]) -> Iterator[FilledBatch]:
        ahead: deque[FilledBatch] = deque()
        for batch in batches:
            filled = self._filler.fill(batch)
            self._digests.prefetch(filled.urls)
            ahead.append(filled)
            while ahead and (not ahead[0].urls or len(ahead) > BATCHES_AHEAD):
                yield ahead.popleft()
        yield from ahead

    def _scan_row(self, row: FilledRow) -> list[Scanned]:
        tasks = [media_alone(row.tasks)] if self._pooled else row.tasks
        hashed: _HashedCells = {}
        scanned = []
        for task, filled in enumerate(tasks):
            scanned.append(self._scan_task(task, filled, row.options, hashed))
        return scanned

    def _scan_task(
        self, task: int, filled: Filled, options: str | None, hashed: _HashedCells
    ) -> Scanned:
        if isinstance(filled, Answer):
            return self._failed(task, filled)
        messages: list[Message[HashedItem]] = []
        contents = {}
        column = None
        try:
            answer_keys = own_answer_keys(options, self._tasks[task]) if options else {}
            for message in filled:
                parts: list[str | HashedItem] = []
                for part in message.parts:
                    if isinstance(part, str):
                        parts.append(part)
                        continue
                    if id(part) not in hashed:
                        column = part.column
                        hashed[id(part)] = hash_items(part, self._digests)
                    items, content = hashed[id(part)]
                    parts += items
                    contents[items[0].item.digest] = content
                messages.append(Message(message.role, parts))
        except RowError as error:
            return self._failed(task, Answer.failed("scan", str(error), column))
        if self._pooled:
            return Scanned(self._hasher.to_embed(messages), contents)
        return Scanned(self._hasher.to_answer(task, messages, answer_keys), contents)

    def _failed(self, task: int, failure: Answer) -> Scanned:
        return Scanned(self._hasher.failed(task, failure), {}, failure)
