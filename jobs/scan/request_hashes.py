"""Gives each request its hash. Outputs are matched by it, so it must never change."""

import json
from collections.abc import Mapping
from typing import Any

from mmbatch.jobs.spec.answer_settings import settings_by_task
from mmbatch.jobs.spec.task import Task
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import canonical, hash_fields
from mmbatch.pipeline.request import Answer, HashedItem, Request, RequestHash
from mmbatch.pipeline.scratch import scratch_database


class RequestHasher:
    """A hash covers the task's settings and the row's content, and never a name or a place."""

    def __init__(self, tasks: Mapping[str, Task], answer_settings: dict[str, Any]) -> None:
        self._tasks = list(tasks.values())
        by_task = settings_by_task(answer_settings)
        self._settings_hashes = [
            hash_fields(canonical(by_task.get(name, answer_settings))) for name in tasks
        ]
        self._repeats = scratch_database(
            "CREATE TABLE seen (row BLOB PRIMARY KEY, repeats INTEGER) WITHOUT ROWID"
        )

    def to_answer(
        self, task: int, messages: list[Message[HashedItem]], options: dict[str, Any]
    ) -> Request:
        """`options` are the answer keys of this row alone."""
        settings = self._tasks[task]
        fields = _fields_of(messages)
        if options:
            fields.insert(0, canonical(options))
        row_hash = hash_fields(*fields)
        seed = b""
        if options.get("temperature", settings.temperature) and settings.generates:
            # Repeated rows get different samples, whichever other rows and tasks come and go.
            row_hash = hash_fields(row_hash, str(self._count_repeat(task, row_hash)))
            seed = hash_fields(row_hash, str(options.get("seed", settings.seed)))
        options_json = json.dumps(options) if options else ""
        return Request(self._hash(task, row_hash), seed, messages, task, options_json)

    def to_embed(self, messages: list[Message[HashedItem]]) -> Request:
        return Request(self._hash(0, hash_fields(*_fields_of(messages))), b"", messages)

    def failed(self, task: int, failure: Answer) -> Request:
        """A row that can't be read still needs a hash, for its place in the output."""
        return Request(self._hash(task, hash_fields(str(failure.error))), b"", [], task)

    def close(self) -> None:
        self._repeats.close()

    def _hash(self, task: int, row_hash: bytes) -> RequestHash:
        return RequestHash(hash_fields(self._settings_hashes[task], row_hash))

    def _count_repeat(self, task: int, row_hash: bytes) -> int:
        query = """
            INSERT INTO seen VALUES (?, 0) ON CONFLICT DO UPDATE SET repeats = repeats + 1
            RETURNING repeats
        """
        (repeats,) = self._repeats.execute(query, (row_hash + task.to_bytes(4),)).fetchone()
        return int(repeats)


def _fields_of(messages: list[Message[HashedItem]]) -> list[str | bytes]:
    fields: list[str | bytes] = []
    for message in messages:
        fields += ("role", message.role)
        for part in message.parts:
            if isinstance(part, str):
                fields += ("text", part)
                continue
            modality, digest, view = part.item
            if view and view.page:  # a file's digest stands for all its pages
                continue
            fields += (modality, digest)
            if view and view.video_keys():
                fields += ("video", canonical(view.video_keys()))
    return fields
