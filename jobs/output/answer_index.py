"""Where each answer of earlier runs lies. An answer itself is read only when it is needed."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmbatch.jobs.output.answer_table import (
    CUT_OFF,
    FLAG_BITS,
    NO_ANSWER,
    PREFIX_AT_KEY,
    AnswerTable,
)
from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.parts import Outcomes, StoredPart, stored_part
from mmbatch.jobs.output.setting_changes import max_tokens_of, with_max_tokens
from mmbatch.models.errors import JobError, RunError
from mmbatch.pipeline.keys import HASH_BYTES, canonical, hash_fields
from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database, select_columns

POSITION_BITS = 32
"""An earlier answer's number is its file's, counted down from -1, with its position below it."""


class Former(NamedTuple):
    """A slot's request under a lower `max_tokens`, and the id of the answer to it."""

    request: bytes
    answer: int


class Found(NamedTuple):
    answers: list[int]  # for each position, the id of an answer that can be reused, or NO_ANSWER
    formers: dict[int, Former]  # by position


class _FormerTask(NamedTuple):
    number: int
    max_tokens: int
    settings_hash: bytes


@dataclass
class _File:
    folder: OutputFiles
    name: str
    was_read: bool = False
    is_copied: bool = False


class AnswerIndex:
    """`add` each file, and `seal`. Then threads may share it."""

    def __init__(self) -> None:
        self._database = scratch_database(
            """
            CREATE TABLE requests (request BLOB, answer INTEGER);
            CREATE TABLE looped (answer INTEGER PRIMARY KEY, output_tokens INTEGER)
            """,
            page_bytes=2048,
        )
        self._answers = AnswerTable(self._database)
        self._lock = threading.Lock()
        self._reading = threading.Lock()  # no file is replaced while another thread reads it
        self._files: list[_File] = []
        self._numbers: dict[str, int] = {}  # of the files, by name
        self._former_tasks: list[_FormerTask] = []
        self._task_count = 1

    def add(
        self, folder: OutputFiles, name: str, part: StoredPart, outcomes: Outcomes, *, copy: bool
    ) -> None:
        """`copy` reads the answers at once, for a file that may vanish."""
        number = len(self._files)
        self._files.append(_File(folder, name))
        ids = _ids(number, outcomes)
        looped = []
        if outcomes.looped.any():
            lengths = part.counts("output_tokens")[outcomes.looped].tolist()
            looped = list(zip(ids[outcomes.looped].tolist(), lengths, strict=True))
        if copy:
            self._copy_all(number, part, outcomes)
        # The file counts only now that all reading has gone well.
        self._numbers[name] = number
        execute_for_rows(self._database, "INSERT INTO looped {rows}", looped)
        hashes = np.frombuffer(outcomes.hashes, np.uint8).reshape(-1, HASH_BYTES)
        self._database.execute(
            f"INSERT INTO requests SELECT {PREFIX_AT_KEY}, value FROM json_each(?1)",
            (json.dumps(ids[~outcomes.failed].tolist()), hashes[~outcomes.failed].tobytes()),
        )

    def seal(self, tasks: Sequence[dict[str, Any]], earlier_max_tokens: Iterable[int]) -> None:
        """`tasks` has each task's settings. Some answers were given under `earlier_max_tokens`."""
        self._database.execute("CREATE INDEX by_request ON requests (request, answer)")
        self._task_count = len(tasks)
        for max_tokens in sorted(earlier_max_tokens, reverse=True):
            for number, settings in enumerate(tasks):
                if max_tokens < max_tokens_of(settings):
                    settings_hash = hash_fields(canonical(with_max_tokens(settings, max_tokens)))
                    self._former_tasks.append(_FormerTask(number, max_tokens, settings_hash))

    def find(
        self, requests: Sequence[RequestHash], row_hashes: Sequence[bytes], task: int | None = None
    ) -> Found:
        """Both have an entry for each row and task, or are all of this `task`."""
        if not self._numbers:
            return Found([NO_ANSWER] * len(requests), {})
        with self._lock:
            found = Found(self._look_up(requests), {})
            for former in self._former_tasks:
                if task is None:
                    own = range(former.number, len(requests), self._task_count)
                    self._find_formers(former, own, row_hashes, found)
                elif task == former.number:
                    self._find_formers(former, range(len(requests)), row_hashes, found)
        return found

    def answers_to(self, requests: Sequence[RequestHash]) -> dict[RequestHash, Answer]:
        """Of those that have one."""
        with self._lock:
            ids = dict(zip(requests, self._look_up(requests), strict=True))
        answers = self.get(filter(None, ids.values()))
        return {request: answers[one] for request, one in ids.items() if one}

    def get(self, ids: Iterable[int]) -> dict[int, Answer]:
        with self._reading:
            return self._get(set(ids))

    def copy(self, name: str) -> None:
        """Before this file is replaced or removed."""
        with self._reading:
            if name in self._numbers and not self._files[self._numbers[name]].is_copied:
                self._read(self._numbers[name], None)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _get(self, wanted: set[int]) -> dict[int, Answer]:
        with self._lock:
            answers = self._answers.get(wanted)
        by_file = defaultdict(list)
        for lacking in wanted - answers.keys():
            by_file[~(lacking >> FLAG_BITS >> POSITION_BITS)].append(lacking)
        for number, file_ids in by_file.items():
            # No file is read more than twice, however its answers are scattered over the rows.
            self._read(number, None if self._files[number].was_read else file_ids)
            with self._lock:
                answers |= self._answers.get(file_ids)
        return answers

    def _look_up(self, requests: Sequence[bytes]) -> list[int]:
        """Not by a join, which would give every row that has made the same request."""
        found = f"(SELECT max(answer) FROM requests WHERE request = {PREFIX_AT_KEY})"
        (ids,) = select_columns(
            self._database,
            [f"coalesce({found}, {NO_ANSWER})"],
            "json_each(?1)",
            json.dumps([0] * len(requests)),
            b"".join(requests),
        )
        return ids

    def _find_formers(
        self, task: _FormerTask, own: range, row_hashes: Sequence[bytes], found: Found
    ) -> None:
        positions = []
        for position in own:
            if not found.answers[position] and position not in found.formers:
                positions.append(position)
        requests = [hash_fields(task.settings_hash, row_hashes[at]) for at in positions]
        ids = self._look_up(requests)
        # A loop is also looked for at the last token, and it hides a window that was cut off.
        (looped,) = select_columns(
            self._database,
            ["answer"],
            "json_each(?) CROSS JOIN looped ON answer = value WHERE output_tokens >= ?",
            json.dumps(ids),
            task.max_tokens,
        )
        looped_at_the_cap = set(looped)
        for position, request, former in zip(positions, requests, ids, strict=True):
            if not former:
                continue
            found.formers[position] = Former(request, former)
            if not (former & CUT_OFF or former in looped_at_the_cap):
                found.answers[position] = former

    def _read(self, number: int, ids: list[int] | None) -> None:
        """Of that file, these answers, or all."""
        file = self._files[number]
        try:
            with stored_part(file.folder, file.name) as part:
                if ids is None:
                    self._copy_all(number, part, part.outcomes())
                else:
                    self._copy_some(part, ids)
        except JobError as error:  # the job has long been accepted
            raise RunError(str(error)) from error
        file.was_read = True

    def _copy_all(self, number: int, part: StoredPart, outcomes: Outcomes) -> None:
        self._copy_some(part, _ids(number, outcomes)[~outcomes.failed].tolist())
        self._files[number].is_copied = True

    def _copy_some(self, part: StoredPart, ids: list[int]) -> None:
        pairs = part.answers_at([(one >> FLAG_BITS) % (1 << POSITION_BITS) for one in ids])
        with self._lock:
            self._answers.put({one: answer for one, (_, answer) in zip(ids, pairs, strict=True)})


def _ids(file_number: int, outcomes: Outcomes) -> np.ndarray:
    numbers = (~file_number << POSITION_BITS) + np.arange(len(outcomes.failed))
    return np.asarray((numbers << FLAG_BITS) + outcomes.cut_off * CUT_OFF)
