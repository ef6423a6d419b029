"""Answers in memory, and on scratch disk under ids that tell how each went."""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgpack

from mmbatch.jobs.spec.each import Excerpt
from mmbatch.pipeline.keys import HASH_BYTES
from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import execute_for_rows, select_columns

HASH_AT_KEY = f"substr(?2, key * {HASH_BYTES} + 1, {HASH_BYTES})"
"""SQL for a join with `json_each(?1)`: the hash at the same position, among those joined in ?2."""
PREFIX_AT_KEY = f"substr(?2, key * {HASH_BYTES} + 1, 16)"
"""Its first 128 bits, which tell requests apart just as well, in an index of half the size."""

# An id is a number with these flags below it, so that rows can be counted without their answers.
# This run's numbers are positive, and those of earlier runs negative.
FAILED = 1
CUT_OFF = 2
FLAG_BITS = 2
NO_ANSWER = 0

ANSWERS_A_QUERY = 1024


@dataclass
class AnsweredRows:
    """`requests` and `answers` have an entry for each row and task, row by row.

    `RowColumns` says what a row's key is.
    """

    task_count: int
    row_keys: list[int] = field(default_factory=list)
    requests: list[RequestHash] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    excerpts: list[Excerpt] = field(default_factory=list)  # with `each`, for each row

    def __len__(self) -> int:
        return len(self.row_keys)

    def positions_of(self, row: int) -> slice:
        return slice(row * self.task_count, (row + 1) * self.task_count)

    def errors(self) -> dict[int, str]:
        """By position."""
        return {at: answer.error for at, answer in enumerate(self.answers) if answer.error}

    def extend(self, other: "AnsweredRows") -> None:
        self.row_keys += other.row_keys
        self.requests += other.requests
        self.answers += other.answers
        self.excerpts += other.excerpts

    def select(self, rows: Iterable[int]) -> "AnsweredRows":
        selected = AnsweredRows(self.task_count)
        for row in rows:
            selected.row_keys.append(self.row_keys[row])
            selected.excerpts += self.excerpts[row : row + 1]
            selected.requests += self.requests[self.positions_of(row)]
            selected.answers += self.answers[self.positions_of(row)]
        return selected


def answer_id(number: int, answer: Answer) -> int:
    if answer.error:
        return number << FLAG_BITS | FAILED
    if answer.finish_reason == "length":
        return number << FLAG_BITS | CUT_OFF
    return number << FLAG_BITS


def size_of(answers: Iterable[Answer]) -> int:
    """About their bytes in memory, with their details as Python floats."""
    return sum([len(answer.response or "") + 4 * len(answer.details or b"") for answer in answers])


class Unsaved:
    """This run's answers since the last commit."""

    def __init__(self) -> None:
        self.answers: dict[RequestHash, Answer] = {}
        self.size = 0

    def add(self, answers: Mapping[RequestHash, Answer]) -> None:
        succeeded = {request: answer for request, answer in answers.items() if not answer.error}
        self.answers |= succeeded
        self.size += size_of(succeeded.values())

    def drop(self, requests: Iterable[RequestHash]) -> None:
        for request in requests:
            self.answers.pop(request, None)
        self.size = size_of(self.answers.values())

    def clear(self) -> None:
        self.answers = {}
        self.size = 0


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
