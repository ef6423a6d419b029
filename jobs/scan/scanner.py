"""Scans a few rows in this process, for commands that need their requests with their content."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.scan.digests import LazyContent, MediaReader, loaded
from mmbatch.jobs.scan.prompts import PromptFiller, sources_in
from mmbatch.jobs.scan.request_hashes import RequestHasher
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.scan.slots import Slot, SlotMaker
from mmbatch.jobs.spec.each import Excerpt
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.request import Answer, Request

logger = logging.getLogger("mmbatch")


class Scanned(NamedTuple):
    """One task of one row."""

    request: Request
    contents: dict[Digest, LazyContent]
    failure: Answer | None = None

    def content(self, digest: Digest) -> Content:
        return loaded(self.contents[digest])


class Scanner:
    def __init__(self, settings: ScanSettings, answer_settings: dict[str, Any]) -> None:
        self.column_names = settings.columns.names
        self._settings = settings
        self._filler = PromptFiller(settings, warn=lambda message: logger.warning("%s", message))
        self._media = MediaReader(settings.fetch, settings.limits)
        self._hasher = RequestHasher(settings.tasks, answer_settings, settings.steps)

    def scan_rows(
        self, batches: Iterable[pa.RecordBatch], only: Excerpt | None = None
    ) -> Iterator[list[Scanned]]:
        """The output rows of these input rows. `only` is the one excerpt that is wanted."""
        for batch in batches:
            filled = self._filler.fill(batch)
            digests = self._media.for_split()
            digests.prefetch({one: None for one in sources_in(filled) if isinstance(one, str)})
            maker = SlotMaker(self._settings, digests)
            for row in filled:
                for output_row in maker.rows_of(row, only):
                    yield self._requests_of(output_row.slots)

    def close(self) -> None:
        self._hasher.close()
        self._media.close()

    def _requests_of(self, slots: list[Slot]) -> list[Scanned]:
        seeds = {task: slot.seed for task, slot in enumerate(slots) if slot.seed is not None}
        hashes = self._hasher.hashes([slot.row_hash for slot in slots], seeds)
        self._hasher.count(hashes)
        scanned = []
        for task, slot in enumerate(slots):
            seed = hashes.seeds.get(task, b"")
            request = Request(hashes.requests[task], seed, slot.messages, task, slot.options)
            contents = {digest: origin.content for digest, origin in slot.origins.items()}
            scanned.append(Scanned(request, contents, slot.failure))
        return scanned
