"""Gives each request its hash. Outputs are matched by it, so it must never change."""

import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mmbatch.jobs.spec.answer_settings import settings_by_task
from mmbatch.jobs.spec.steps import Step, ancestors
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import canonical, hash_fields
from mmbatch.pipeline.request import Answer, HashedItem, RequestHash, View
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database

SKIPPED_ROW = hash_fields("skipped", "")
"""The row hash of every skipped slot."""


class Hashes(NamedTuple):
    """Of some slots, row by row."""

    requests: list[RequestHash]
    row_hashes: list[bytes]  # a sampled slot's includes the number of its repeat
    seeds: dict[int, bytes]  # by the position of each sampled slot
    repeats: dict[bytes, int]  # how often each sampled row has now come


def row_hash_of(messages: list[Message[HashedItem]], options: dict[str, Any]) -> bytes:
    """`options` are the answer keys of this row alone."""
    fields = _fields_of(messages)
    if options:
        fields.insert(0, canonical(options))
    return hash_fields(*fields)


def row_hash_of_failure(failure: Answer) -> bytes:
    """A row that can't be read still needs a hash, for its place in the output."""
    return SKIPPED_ROW if failure.is_skipped else hash_fields(str(failure.error))


def options_as_text(options: dict[str, Any]) -> str:
    return json.dumps(options) if options else ""


class RequestHasher:
    """A hash covers the task's settings and the row's content, and never a name or a place.

    Repeats of a sampled row are numbered in the input's order, so that they get different samples
    whichever other rows and tasks come and go. Threads may share it.
    """

    def __init__(
        self, task_names: Iterable[str], answer_settings: dict[str, Any], steps: Sequence[Step] = ()
    ) -> None:
        by_task = settings_by_task(answer_settings)
        self._settings_hashes = [
            hash_fields(canonical(by_task.get(name, answer_settings))) for name in task_names
        ]
        if "pooled" in answer_settings:  # a row then makes one request
            del self._settings_hashes[1:]
        # A prompt with blanks may be the same in all rows, so the tasks before it tell them apart.
        self._told_by = {
            task: before for task, before in enumerate(ancestors(steps)) if steps[task].fills
        }
        self._lock = threading.Lock()
        self._repeats = scratch_database(
            "CREATE TABLE seen (row BLOB PRIMARY KEY, repeats INTEGER) WITHOUT ROWID"
        )

    def hashes(self, row_hashes: list[bytes], seeds: Mapping[int, str]) -> Hashes:
        """As if these slots came next. `seeds` has the `seed` setting of each sampled one."""
        tasks = len(self._settings_hashes)
        numbered = list(row_hashes)
        own_seeds = {}
        repeats: dict[bytes, int] = {}
        for position in sorted(seeds):
            task = position % tasks
            key = row_hashes[position] + task.to_bytes(4)
            if task in self._told_by:
                first = position - task
                key = hash_fields(key, *(row_hashes[first + one] for one in self._told_by[task]))
            repeat = repeats[key] if key in repeats else self._repeats_of(key)
            repeats[key] = repeat + 1
            numbered[position] = hash_fields(row_hashes[position], str(repeat))
            own_seeds[position] = hash_fields(numbered[position], seeds[position])
        requests = [
            RequestHash(hash_fields(self._settings_hashes[position % tasks], row_hash))
            for position, row_hash in enumerate(numbered)
        ]
        return Hashes(requests, numbered, own_seeds, repeats)

    def request_of(self, task: int, row_hash: bytes) -> RequestHash:
        return RequestHash(hash_fields(self._settings_hashes[task], row_hash))

    def settings_hash(self, task: int) -> bytes:
        return self._settings_hashes[task]

    def count(self, hashes: Hashes) -> None:
        """Notes that those slots did come next."""
        with self._lock:
            execute_for_rows(self._repeats, "REPLACE INTO seen {rows}", [*hashes.repeats.items()])

    def close(self) -> None:
        with self._lock:
            self._repeats.close()

    def _repeats_of(self, key: bytes) -> int:
        with self._lock:
            query = "SELECT repeats FROM seen WHERE row = ?"
            found = self._repeats.execute(query, (key,)).fetchone()
        return int(found[0]) if found else 0


def _fields_of(messages: list[Message[HashedItem]]) -> list[str | bytes]:
    fields: list[str | bytes] = []
    for message in messages:
        fields += ("role", message.role)
        for part in message.parts:
            if isinstance(part, str):
                fields += ("text", part)
                continue
            modality, digest, view = part.item
            if view and view.page and not view.is_lone_page:  # the digest stands for all pages
                continue
            fields += (modality, digest)
            if view:
                fields += _view_fields(view)
    return fields


def _view_fields(view: View) -> list[str]:
    fields = []
    if view.video_keys():
        fields += ["video", canonical(view.video_keys())]
    if view.dpi:
        fields += ["dpi", str(view.dpi)]
    if view.is_lone_page:
        fields += ["page", str(view.page)]
    if view.stretch:
        fields += ["stretch", canonical(view.stretch)]
    return fields
