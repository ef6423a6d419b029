"""Answers on scratch disk, under ids that tell how each went."""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgpack

from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import execute_for_rows, select_columns

HASH_BYTES = 32
HASH_AT_KEY = f"substr(?2, key * {HASH_BYTES} + 1, {HASH_BYTES})"
"""SQL for a join with `json_each(?1)`: the hash at the same position, among those joined in ?2."""

# An id is a number with these flags below it, so that rows can be counted without their answers.
# This run's numbers are positive, and those of earlier runs negative.
FAILED = 1
CUT_OFF = 2
FLAG_BITS = 2
NO_ANSWER = 0

ANSWERS_A_QUERY = 1024


class AnsweredRow(NamedTuple):
    """With one request, and its answer, for each task."""

    row_index: int
    requests: list[RequestHash]
    answers: list[Answer]

    @property
    def failure(self) -> Answer | None:
        for answer in self.answers:
            if answer.error:
                return answer
        return None


def answer_id(number: int, answer: Answer) -> int:
    if answer.error:
        return number << FLAG_BITS | FAILED
    if answer.finish_reason == "length":
        return number << FLAG_BITS | CUT_OFF
    return number << FLAG_BITS


def size_of(answer: Answer) -> int:
    """About its bytes in memory, with its details as Python floats."""
    return len(answer.response or "") + 4 * len(answer.details or b"")


class AnswerTable:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE answers (id INTEGER PRIMARY KEY, answer BLOB)")

    def put(self, answers: Mapping[int, Answer]) -> None:
        pack = msgpack.Packer().pack
        rows = [(number, pack(answer)) for number, answer in answers.items()]
        execute_for_rows(self._database, "INSERT OR IGNORE INTO answers {rows}", rows)

    def get(self, ids: Iterable[int]) -> dict[int, Answer]:
        """Leaves out those that were not put."""
        wanted = sorted(set(ids))
        answers = {}
        for start in range(0, len(wanted), ANSWERS_A_QUERY):
            found, records = select_columns(
                self._database,
                ["answers.id", "hex(answer)"],
                "json_each(?) CROSS JOIN answers ON answers.id = value",
                json.dumps(wanted[start : start + ANSWERS_A_QUERY]),
            )
            for number, record in zip(found, records, strict=True):
                answers[number] = Answer(*msgpack.unpackb(bytes.fromhex(record)))
        return answers
