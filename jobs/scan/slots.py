"""Turns a row into one slot for each task. Media is hashed here, and never decoded."""

from typing import Any, NamedTuple

from mmbatch.jobs.scan.digests import ItemDigests, LazyContent
from mmbatch.jobs.scan.items import hash_items
from mmbatch.jobs.scan.prompts import Filled, FilledRow, media_alone
from mmbatch.jobs.scan.request_hashes import options_as_text, row_hash_of, row_hash_of_failure
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.sources.openai_batch import own_answer_keys
from mmbatch.models.errors import RowError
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
    failure: Answer | None = None


class SlotMaker:
    def __init__(self, settings: ScanSettings, digests: ItemDigests) -> None:
        self._tasks = list(settings.tasks.values())
        self._pooled = settings.pooled
        self._digests = digests

    def slots_of(self, row: FilledRow) -> list[Slot]:
        tasks = [media_alone(row.tasks)] if self._pooled else row.tasks
        hashed: _HashedCells = {}
        return [self._slot(task, filled, row.options, hashed) for task, filled in enumerate(tasks)]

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
                    if id(part) not in hashed:
                        column = part.column
                        hashed[id(part)] = hash_items(part, self._digests)
                    items, content = hashed[id(part)]
                    parts += items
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


def _failed(failure: Answer) -> Slot:
    return Slot(row_hash_of_failure(failure), [], {}, failure=failure)
