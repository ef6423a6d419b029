"""Turns a row into one slot for each task; with `each`, for each task of each excerpt."""

from typing import Any, NamedTuple

from mmbatch.jobs.scan.cells import CellItem
from mmbatch.jobs.scan.digests import ItemDigests, LazyContent
from mmbatch.jobs.scan.items import hash_items
from mmbatch.jobs.scan.prompts import Filled, FilledRow, own_items, to_embed
from mmbatch.jobs.scan.request_hashes import options_as_text, row_hash_of, row_hash_of_failure
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.sources.openai_batch import own_answer_keys
from mmbatch.jobs.spec.each import Excerpt
from mmbatch.models.errors import RowError
from mmbatch.models.families import FamilyEntry
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.request import Answer, HashedItem

_HashedCells = dict[int, tuple[list[HashedItem], LazyContent]]
"""By the identity of each `CellItem`, which the tasks of a row share."""


class Origin(NamedTuple):
    value: Any  # as its cell gives it: bytes, a path, a URL or a `Clip`
    content: LazyContent


class Slot(NamedTuple):
    """One task of one row."""

    row_hash: bytes
    messages: list[Message[HashedItem]]
    origins: dict[Digest, Origin]
    options: str = ""  # answer keys of this row alone, as JSON
    seed: str | None = None  # the setting, if the answer is sampled
    failure: Answer | None = None  # or `SKIPPED`


class OutputRow(NamedTuple):
    excerpt: Excerpt | None  # None without `each`
    slots: list[Slot]


class SlotMaker:
    def __init__(self, settings: ScanSettings, digests: ItemDigests) -> None:
        self._tasks = list(settings.tasks.values())
        self._pooled = settings.pooled
        self._embeds_text = settings.embeds_text
        self._families = settings.families
        self._excerpter = settings.excerpter
        self._digests = digests

    def rows_of(self, row: FilledRow, only: Excerpt | None = None) -> list[OutputRow]:
        """At least one. `only` is an excerpt that is known, which spares the search for all."""
        tasks = [to_embed(row.tasks, or_text=self._embeds_text)] if self._pooled else row.tasks
        hashed: _HashedCells = {}
        excerpter = self._excerpter
        if not excerpter:
            return [OutputRow(None, self._slots(tasks, row.options, hashed))]
        cells: list[CellItem] = []
        failures = []
        for filled in tasks:
            if isinstance(filled, Answer):
                failures.append(filled)
            else:
                cells += own_items(filled)
        failures.sort(key=lambda failure: failure.is_skipped)
        try:
            cell = excerpter.cell_in(cells)
            failures = []  # they are not why the file can't be cut
            items, content = hash_items(cell, self._digests)
            rows = []
            for excerpt in [only] if only else excerpter.excerpts(cell, items, self._digests):
                hashed[id(cell)] = [excerpter.item_of(excerpt, items)], content
                rows.append(OutputRow(excerpt, self._slots(tasks, row.options, hashed)))
            return rows
        except RowError as error:
            failures.append(Answer.failed("scan", str(error), excerpter.column))
            return [OutputRow(Excerpt(), [_failed(failures[0])] * len(tasks))]

    def _slots(self, tasks: list[Filled], options: str | None, hashed: _HashedCells) -> list[Slot]:
        return [self._slot(task, filled, options, hashed) for task, filled in enumerate(tasks)]

    def _slot(self, number: int, filled: Filled, options: str | None, hashed: _HashedCells) -> Slot:
        if isinstance(filled, Answer):
            return _failed(filled)
        task = self._tasks[number]
        messages: list[Message[HashedItem]] = []
        origins = {}
        column = None
        try:
            answer_keys = own_answer_keys(options, task) if options else {}
            for message in filled:
                parts: list[str | HashedItem] = []
                for part in message.parts:
                    if isinstance(part, str):
                        parts.append(part)
                        continue
                    column = part.column
                    if id(part) not in hashed:
                        hashed[id(part)] = hash_items(part, self._digests)
                    items, content = hashed[id(part)]
                    parts += _for_family(items, self._families[number]) if self._families else items
                    origins[items[0].item.digest] = Origin(part.value, content)
                messages.append(Message(message.role, parts))
        except RowError as error:
            return _failed(Answer.failed("scan", str(error), column))
        if self._pooled:
            return Slot(row_hash_of(messages, {}), messages, origins)
        seed = None
        if answer_keys.get("temperature", task.temperature) and task.generates:
            seed = str(answer_keys.get("seed", task.seed))
        row_hash = row_hash_of(messages, answer_keys)
        return Slot(row_hash, messages, origins, options_as_text(answer_keys), seed)


def _for_family(items: list[HashedItem], family: FamilyEntry) -> list[HashedItem]:
    """A speech model hears the sound track of a clip that another task's model sees."""
    modality = items[0].item.modality
    if family.transcribes and modality == "video":
        return [HashedItem(item._replace(modality="audio"), column) for item, column in items]
    if modality not in family.modalities:
        raise RowError(f"the model takes no {modality}")
    return items


def _failed(failure: Answer) -> Slot:
    return Slot(row_hash_of_failure(failure), [], {}, failure=failure)
